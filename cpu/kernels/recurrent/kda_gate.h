/* KDA's decays exp(g), one for each token and key channel. There are as many as elements of k, so
 * these use the cheaper base-2 exponential. */
#pragma once

#include "cpu/kernels/recurrent/gdn_span.h"

#define LOG2_E 1.44269504f

/* A value head's parameters, with which g is raw. */
typedef struct channel_gate {
    _Alignas(64) float bias[TW_GDN_MAX_HEAD_DIM];
    float a_log, rate; /* rate = exp(a_log) */
} channel_gate;

static inline void load_channel_gate(channel_gate *gate, const tw_gdn_problem *p, int head,
                                     int depth) {
    const tw_matrix bias = tw_matrix_of(p->dt_bias);
    const tw_matrix_view to = tw_dense_view(gate->bias, TW_FLOAT32, depth, 1, depth);
    const tw_matrix_view from =
        !bias.data ? tw_empty_view
                   : tw_view_columns(tw_view_of(&bias, 1, p->value_heads * p->key_dim),
                                     head * p->key_dim, p->key_dim);
    copy_view(&to, &from);
    gate->a_log = head_parameter(p->a_log, head);
    gate->rate = vec_exp(vec_splat(gate->a_log))[0];
}

/* softplus(x) = max(x, 0) + e h(e), with e = exp(-|x|). h is log1p(e) / e, interpolated at
 * Chebyshev nodes to 9e-8. It is 0 below -88. */
TW_INLINE vec quick_softplus(vec x) {
    static const float terms[] = {-0.0290740654f, 0.0775160864f, -0.136022478f, 0.190768808f,
                                  -0.248353988f,  0.333181202f,  -0.499994457f, 0.99999994f};
    const vec e = vec_exp2((vec)((uvec)(x * LOG2_E) | 0x80000000));
    vec h = vec_splat(0.0051261019f);
    TW_UNROLL
    for (int i = 0; i < 8; i++)
        h = vec_fma(h, e, vec_splat(terms[i]));
    return vec_fma(e, h, vec_max((vec){0}, x));
}

typedef enum gate_kind { GATE_GIVEN, GATE_BOUNDED, GATE_SOFTPLUS } gate_kind;

TW_INLINE void decays_as(gate_kind kind, float *x, int ld, int tokens, int depth,
                         const channel_gate *gate, float lower_bound, float *total) {
    const float rate = gate->rate;
    for (int c = 0; c < depth; c += LANES) {
        const vec bias = vec_load(&gate->bias[c]);
        vec sum = {0};
        for (int t = 0; t < tokens; t++) {
            const vec f = vec_load(&x[t * ld + c]);
            const vec g = kind == GATE_GIVEN ? f
                          : kind == GATE_BOUNDED
                              ? lower_bound * vec_quick_sigmoid(rate * (f + bias))
                              : -rate * quick_softplus(f + bias);
            sum += g;
            vec_store(&x[t * ld + c], vec_exp2_for(TW_FLOAT32, g * LOG2_E));
        }
        if (total)
            vec_store(&total[c], vec_exp(sum));
    }
}

/* Turns raw gates into log decays, in place. */
static inline void apply_wide_gate(float *x, int ld, int tokens, int depth,
                                   const channel_gate *gate, float lower_bound) {
    for (int t = 0; t < tokens; t++)
        for (int c = 0; c < depth; c++) {
            const double raw = (double)x[t * ld + c] + gate->bias[c];
            x[t * ld + c] = lower_bound != 0 ? tw_wide_bounded_gate(gate->a_log, raw, lower_bound)
                                             : tw_wide_softplus_gate(gate->a_log, raw, 0, INFINITY);
        }
}

/* Writes the decays of the rows of `g` to x [tokens][depth], whose rows are `ld` apart. If `total`
 * is not NULL it receives their product, with fewer roundings than multiplying them would take. */
static inline void load_decays(float *x, int ld, int depth, const tw_matrix_view *g,
                               const tw_gdn_problem *p, const channel_gate *gate, float *total) {
    const tw_matrix_view staged = tw_dense_view(x, TW_FLOAT32, ld, g->rows, depth);
    copy_view(&staged, g);
    const bool wide = tw_gate_is_wide(gate->a_log, p->lower_bound);
    if (wide)
        apply_wide_gate(x, ld, g->rows, depth, gate, p->lower_bound);
    if (wide || !tw_given(p->a_log))
        decays_as(GATE_GIVEN, x, ld, g->rows, depth, gate, 0, total);
    else if (p->lower_bound != 0)
        decays_as(GATE_BOUNDED, x, ld, g->rows, depth, gate, p->lower_bound, total);
    else
        decays_as(GATE_SOFTPLUS, x, ld, g->rows, depth, gate, 0, total);
}
