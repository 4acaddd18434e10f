/* Dense products through oneDNN 3, which is loaded on first use. */
#pragma once

#include "cpu/backend.h"

/* Whether the automatic choice should try oneDNN. */
bool tw_onednn_is_faster(const tw_linear_problem *problem);

/* TW_UNSUPPORTED if oneDNN cannot take the call. That has written nothing, and has set the
 * thread's message only if the call named TW_KERNEL_LIBRARY. */
tw_status tw_onednn_linear(tw_cpu *cpu, const tw_linear_problem *problem);

void tw_onednn_free(tw_cpu *cpu);
