/* Gated Delta Network ops. Per value head, with a state S of shape [V, K]:
 *
 *     S = exp(g_t) S;   u = beta_t (v_t - S k_t);   S = S + u k_t^T;   o_t = scale S q_t
 */
#ifndef TILEWRIGHT_GDN_H
#define TILEWRIGHT_GDN_H

#include "context.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_GDN_MAX_HEAD_DIM 256
#define TW_GDN_MAX_HEADS 4096
#define TW_MAX_SEQUENCES 65536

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
typedef struct tw_gdn_prefill_args {
    size_t size; /* sizeof(tw_gdn_prefill_args) */
    void *stream;

    tw_tensor q, k;  /* [T, Hk, K] */
    tw_tensor v;     /* [T, Hv, V], Hv a multiple of Hk */
    tw_tensor g;     /* [T, Hv], the log of the decay, -inf to 0; with a_log, the raw a */
    tw_tensor beta;  /* [T, Hv], 0 to 2 after beta_activation */
    tw_tensor state; /* [slots, Hv, V, K], updated in place; a KV buffer is a transposed view */
    tw_tensor out;   /* [T, Hv, V]; may be v itself, and overlaps nothing else */

    /* Optional: N packed sequences. One that is empty leaves its slot untouched. */
    tw_tensor cu_seqlens; /* [N + 1] int32 or int64, from 0 up to at most T; rows of out past the
                             last are zeroed. Default: one sequence of T tokens. */
    tw_tensor slots;      /* [N] int32 or int64. Default: sequence i has slot i. */
    tw_tensor has_state;  /* [N] bool or integer; 0 starts from a zero state. Default: all 1. */

    /* Optional: g = -exp(a_log) softplus(a + dt_bias), computed in float32. */
    tw_tensor a_log;   /* [Hv] */
    tw_tensor dt_bias; /* [Hv]; needs a_log */

    /* A sequence whose entry in `slots` is the padding slot has no state and gets zero rows.
     * That slot is -1 unless has_pad_slot is set. */
    int64_t pad_slot;
    float scale; /* 0: K^-1/2 */
    tw_head_pairing pairing;
    tw_beta_activation beta_activation;
    bool has_pad_slot;
    bool l2norm;  /* Replace each row x of q and k by x / sqrt(sum(x^2) + 1e-6). */
    bool precise; /* Never round the operands of products to bfloat16. */
} tw_gdn_prefill_args;

TW_API tw_status tw_gdn_prefill(tw_context *context, const tw_gdn_prefill_args *args);

#endif
