/* The CPU's part of a context, and its ops. */
#pragma once

#include "common/backend.h"
#include "cpu/isa.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

typedef struct tw_cpu {
    tw_isa_choice choice;
    tw_team team;
    tw_scratch_pool scratch;
} tw_cpu;

tw_status tw_cpu_gdn_prefill(void *self, const tw_gdn_problem *problem);
