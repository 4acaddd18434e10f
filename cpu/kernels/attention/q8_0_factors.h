/* A table from q8_0's float16 d to the scale that bf16x2_scale_int8 needs. Decode attention is
 * bound by vector instructions, and this takes none. Few of its cache lines are ever read. */
#pragma once

#include <stdint.h>

extern float tw_q8_0_factors[UINT16_MAX + 1] __attribute__((visibility("hidden")));

/* Fills the table at the first call, so that only a process with a q8_0 cache pays for it. */
void tw_prepare_q8_0_factors(void);
