/* Mamba-2's step sizes and log decays, for any a_log. */
#pragma once

#include "cpu/kernels/recurrent/gdn_span.h"
#include "cpu/kernels/recurrent/wide_gate.h"

/* load_gates, whose g is a float32 product. It is computed again if the head's rate is extreme. */
static inline void load_mamba2_gates(float *g, float *dt, int count, const gdn_span *span,
                                     const struct span_head *head, int first) {
    const tw_gdn_problem *p = span->job->problem;
    load_gates(g, dt, count, span, head, first);
    const float a_log = head_parameter(p->a_log, head->number);
    if (!tw_gate_is_wide(a_log, 0))
        return;
    const double bias = head_parameter(p->dt_bias, head->number);
    for (int t = 0; t < count && first + t < span->tokens; t++) {
        const float raw = tw_load_float(tw_view_at(&head->beta, first + t, 0), head->beta.dtype);
        g[t] = tw_wide_softplus_gate(a_log, raw + bias, p->mamba2.dt_min, p->mamba2.dt_max);
    }
}
