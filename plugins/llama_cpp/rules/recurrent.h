/* The parts that the GDN, KDA and Mamba-2 layers share. A batch is S sequences of T tokens, and
 * `heads` is any tensor of [D, H, T, S]. */
#pragma once

#include <math.h>

#include "rules.h"

static inline bool is_near(float a, float b) {
    return fabsf(a - b) <= 1e-6f * fabsf(b);
}

/* The batch's cu_seqlens. */
static inline tw_tensor sequences_of(group *g, const tensor *heads) {
    return counting(g, heads->ne[3] + 1, 1, heads->ne[2]);
}

/* Whether the sequences are short enough for a decode op. */
static inline bool is_stepwise(const tensor *heads) {
    enum { FEW_TOKENS = 8 };
    return heads->ne[2] <= FEW_TOKENS;
}

/* Takes a CONT node if `t` is one, and returns its input. Otherwise returns `t`. */
const tensor *skip_copy(group *g, const tensor *t);

/* SILU(SSM_CONV(CONCAT(states, x)) + bias) */
typedef struct convolution {
    const tensor *x; /* [T, C, S] */
    const tensor *joined;
    tw_tensor weight, bias, state;
} convolution;

/* Takes the convolutions whose results are `results`, with their states, which share a pool. */
void take_convolutions(group *g, const tensor *const *results, int count, convolution *all);

/* Takes one convolution whose channels are those of three tensors of heads, in order. */
convolution take_sliced_convolution(group *g, const tensor *const slices[3]);

/* x as [S T, C]. Its projection must have been taken by now. */
tw_tensor convolution_input(group *g, const convolution *conv, const tensor *heads);

/* x / sqrt(sum(x^2) + eps), or with `is_floored` x / max(sqrt(sum(x^2)), eps). */
typedef struct l2_norm {
    const tensor *x;
    float eps;
    bool is_floored;
} l2_norm;

l2_norm take_l2_norm(group *g, const tensor *t);

/* a_log, from a weight that holds -exp(a_log) for each head. */
tw_tensor log_rates(group *g, const tensor *rates, int64_t heads);

/* -exp(a_log) softplus(x + dt_bias) */
typedef struct decay {
    const tensor *x;
    tw_tensor a_log, dt_bias;
} decay;

/* `t` is [1, H, T, S], or [K, H, T, S] with a decay for each key channel. */
decay take_decay(group *g, const tensor *t);

/* The result of GATED_DELTA_NET or SSM_SCAN is the outputs, which are like `heads`, and then the
 * states. Takes the two views: `outputs`, and the one that `store` copies. */
void take_results(group *g, const tensor *node, const tensor *heads, const tensor *outputs,
                  const tensor *store);

/* Takes a GATED_DELTA_NET node's pool and results. Returns the states, to be updated in place. */
tw_tensor take_delta_states(group *g, const tensor *rule, const tensor *outputs);

/* Adds the call for a GATED_DELTA_NET node with a decay for each key channel. */
void add_kda(group *g, const tensor *rule, const tw_kda_args *kda);
