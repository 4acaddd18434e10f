/* Which instruction sets can run here, and choosing one. */
#pragma once

#include "cpu/kernels/kernels.h"

typedef struct tw_isa {
    const char *name;
    const tw_kernels *kernels;
    const tw_kernels *float32_kernels; /* For inputs that must not be rounded to bfloat16. */
    const char *(*obstacle)(void);     /* Why it cannot run here, or NULL if it can. */
    bool emulated;                     /* For tests; only ever chosen by name. */
} tw_isa;

typedef struct tw_isa_choice {
    const tw_isa *isa;
    char reason[384];
    char available[96];
} tw_isa_choice;

/* `name` is tw_context_options.isa. */
tw_status tw_choose_isa(const char *name, tw_isa_choice *choice);
