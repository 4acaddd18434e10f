/* The log decays of KDA and Mamba-2 in float64, one at a time, for the heads whose factors may
 * overflow or underflow in float32 although their product does not. */
#pragma once

#include <math.h>
#include <stdbool.h>

/* Whether a head needs them. Within these limits, a product whose other factor is flushed to 0 is
 * under 1e-20, and one whose other factor overflows is over 1e20, so the decay is right. */
static inline bool tw_gate_is_wide(float a_log, float lower_bound) {
    return fabsf(a_log) > 40 || lower_bound < -1e17f;
}

/* -exp(a_log) clamp(softplus(x), least, most) */
float tw_wide_softplus_gate(double a_log, double x, double least, double most);

/* lower_bound sigmoid(exp(a_log) x) */
float tw_wide_bounded_gate(double a_log, double x, double lower_bound);
