/* Gated Delta Network ops. Per value head, with a state S of shape [V, K]:
 *
 *     S = exp(g_t) S;   u = beta_t (v_t - S k_t);   S = S + u k_t^T;   o_t = scale S q_t
 */
#ifndef TILEWRIGHT_GDN_H
#define TILEWRIGHT_GDN_H

#include "batch.h"
#include "context.h"
#include "norm.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_GDN_MAX_HEAD_DIM 256
#define TW_GDN_MAX_HEADS 4096

/* The key head that value head h reads. */
typedef enum tw_head_pairing {
    TW_PAIRING_GROUPED = 0, /* h / (Hv / Hk) */
    TW_PAIRING_TILED = 1    /* h % Hk, as in GGUF files of Qwen3.5 */
} tw_head_pairing;

typedef enum tw_beta_activation {
    TW_BETA_IDENTITY = 0,
    TW_BETA_SIGMOID = 1,
    TW_BETA_DOUBLE_SIGMOID = 2 /* 2 sigmoid(b), which lets eigenvalues go negative */
} tw_beta_activation;

/* q, k, v, g, beta, state, out, a_log and dt_bias are each float32, float16 or bfloat16. */
typedef struct tw_gdn_args {
    size_t size; /* sizeof(tw_gdn_args) */
    void *stream;

    tw_tensor q, k;  /* [T, Hk, K] */
    tw_tensor v;     /* [T, Hv, V], Hv a multiple of Hk */
    tw_tensor g;     /* [T, Hv], the log of the decay, -inf to 0; with a_log, the raw a */
    tw_tensor beta;  /* [T, Hv], 0 to 2 after beta_activation */
    tw_tensor state; /* [slots, Hv, V, K], updated in place; a KV buffer is a transposed view */
    tw_tensor out;   /* [T, Hv, V]; may be v itself, and overlaps nothing else */

    /* Optional: g = -exp(a_log) softplus(a + dt_bias), computed in float32. */
    tw_tensor a_log;   /* [Hv] */
    tw_tensor dt_bias; /* [Hv]; needs a_log */

    tw_batch batch;

    float scale; /* 0: K^-1/2 */
    tw_head_pairing pairing;
    tw_beta_activation beta_activation;
    bool l2norm;  /* Replace each row x of q and k by x / sqrt(sum(x^2) + 1e-6). */
    bool precise; /* Never round the operands of GEMMs to bfloat16. */
} tw_gdn_args;

/* In chunks, as matrix multiplications. By default all the tokens are one sequence. */
TW_API tw_status tw_gdn_prefill(tw_context *context, const tw_gdn_args *args);

/* Token by token in float32, for sequences of one or a few. By default each token is a sequence. */
TW_API tw_status tw_gdn_decode(tw_context *context, const tw_gdn_args *args);

/* All that lies between a GDN layer's input and output projections, for any mix of sequences:
 *
 *     q, k, v = silu(conv(qkv));   o = the rule with l2norm, g from a, and beta = sigmoid(b);
 *     out = gated_rmsnorm(o, z) for each head
 *
 * The convolution's C = 2 Hk K + Hv V channels are all of q, then of k, then of v. The sizes come
 * from `state` and `conv_weight`. Floats are float32, float16 or bfloat16, in any mix. */
typedef struct tw_gdn_layer_args {
    size_t size; /* sizeof(tw_gdn_layer_args) */
    void *stream;

    /* Without z, qkv is Qwen3-Next's [T, C + Hv V]: q, k, v and z of one key head after another.
     * Without a, b is its [T, 2 Hv]: b and a likewise. */
    tw_tensor qkv;  /* [T, C] */
    tw_tensor z;    /* [T, Hv V] */
    tw_tensor b, a; /* [T, Hv] */

    tw_tensor conv_state; /* [slots, C, L], as for tw_causal_conv1d; updated in place */
    tw_tensor state;      /* [slots, Hv, V, K]; updated in place */
    tw_tensor out;        /* [T, Hv V], or by key head [T, Hk, Hv / Hk, V]; written */

    tw_tensor conv_weight; /* [C, W] */
    tw_tensor conv_bias;   /* Optional: [C] */
    tw_tensor a_log;       /* [Hv] */
    tw_tensor dt_bias;     /* Optional: [Hv] */
    tw_tensor norm_weight; /* [V] */

    tw_batch batch; /* For both pools. By default all the tokens are one sequence. */

    float scale; /* 0: K^-1/2 */
    float eps;   /* The norm's. 0: 1e-6 */
    tw_head_pairing pairing;
    tw_gate_activation activation; /* The norm's. */
    bool negative_eigenvalues;     /* beta = 2 sigmoid(b) */
    bool precise;                  /* Round neither q, k and v nor operands to bfloat16. */
} tw_gdn_layer_args;

TW_API tw_status tw_gdn_layer(tw_context *context, const tw_gdn_layer_args *args);

#endif
