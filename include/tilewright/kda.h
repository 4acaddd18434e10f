/* Kimi Delta Attention: the gated delta rule of gdn.h with a decay for each key channel. Per value
 * head, with a state S of shape [V, K]:
 *
 *     S = S diag(exp(g_t));   u = beta_t (v_t - S k_t);   S = S + u k_t^T;   o_t = scale S q_t
 *
 * The limits of gdn.h apply. Value head h reads key head h / (Hv / Hk). Floats are float32, float16
 * or bfloat16, in any mix. A GPU's context returns TW_UNSUPPORTED. */
#ifndef TILEWRIGHT_KDA_H
#define TILEWRIGHT_KDA_H

#include "gdn.h"

typedef struct tw_kda_args {
    size_t size; /* sizeof(tw_kda_args) */
    void *stream;

    tw_tensor q, k;  /* [T, Hk, K] */
    tw_tensor v;     /* [T, Hv, V], Hv a multiple of Hk */
    tw_tensor g;     /* [T, Hv, K], the log of the decay, -inf to 0; with a_log, the raw f */
    tw_tensor beta;  /* [T, Hv], 0 to 2 after beta_activation */
    tw_tensor state; /* [slots, Hv, V, K], updated in place; a KV buffer is a transposed view */
    tw_tensor out;   /* [T, Hv, V]; may be v itself, and overlaps nothing else */

    /* Optional: g = -exp(a_log) softplus(f + dt_bias), computed in float32. */
    tw_tensor a_log;   /* [Hv] */
    tw_tensor dt_bias; /* [Hv K]; needs a_log */

    tw_batch batch;

    float scale;       /* 0: K^-1/2 */
    float lower_bound; /* 0, or negative for g = lower_bound sigmoid(exp(a_log) (f + dt_bias)). */
    tw_beta_activation beta_activation;
    bool l2norm;  /* Replace each row x of q and k by x / sqrt(sum(x^2) + 1e-6). */
    bool precise; /* Never round the operands of GEMMs to bfloat16. */
} tw_kda_args;

/* In chunks, as matrix multiplications. By default all the tokens are one sequence. */
TW_API tw_status tw_kda_prefill(tw_context *context, const tw_kda_args *args);

/* Token by token in float32, for sequences of one or a few. By default each token is a sequence. */
TW_API tw_status tw_kda_decode(tw_context *context, const tw_kda_args *args);

/* All that lies between a KDA layer's input and output projections, for any mix of sequences:
 *
 *     q, k, v = silu(conv(qkv));   o = the rule with l2norm, g from f, and beta = sigmoid(b);
 *     out = rmsnorm(o) sigmoid(z) for each head
 *
 * The convolution's C = 2 Hk K + Hv V channels are all of q, then of k, then of v. The sizes come
 * from `state` and `conv_weight`. */
typedef struct tw_kda_layer_args {
    size_t size; /* sizeof(tw_kda_layer_args) */
    void *stream;

    tw_tensor qkv; /* [T, C] */
    tw_tensor z;   /* [T, Hv V] */
    tw_tensor b;   /* [T, Hv] */
    tw_tensor f;   /* [T, Hv K] */

    tw_tensor conv_state; /* [slots, C, L], as for tw_causal_conv1d; updated in place */
    tw_tensor state;      /* [slots, Hv, V, K]; updated in place */
    tw_tensor out;        /* [T, Hv V], or by key head [T, Hk, Hv / Hk, V]; written */

    tw_tensor conv_weight; /* [C, W] */
    tw_tensor conv_bias;   /* Optional: [C] */
    tw_tensor a_log;       /* [Hv] */
    tw_tensor dt_bias;     /* Optional: [Hv K] */
    tw_tensor norm_weight; /* [V] */

    tw_batch batch; /* For both pools. By default all the tokens are one sequence. */

    float scale;               /* 0: K^-1/2 */
    float eps;                 /* The norm's. 0: 1e-6 */
    float lower_bound;         /* As in tw_kda_args. */
    bool negative_eigenvalues; /* beta = 2 sigmoid(b) */
    bool precise;              /* Round neither q, k and v nor operands to bfloat16. */
} tw_kda_layer_args;

TW_API tw_status tw_kda_layer(tw_context *context, const tw_kda_layer_args *args);

#endif
