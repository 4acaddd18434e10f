/* Mamba-2 (state space duality). Per head, with a state S of shape [P, N]:
 *
 *     delta = clamp(softplus(dt_t + dt_bias), dt_min, dt_max)
 *     S = exp(-exp(a_log) delta) S + delta x_t b_t^T;   y_t = S c_t + d x_t
 *
 * Head h reads group h / (H / G) of b and c. Floats are float32, float16 or bfloat16, in any mix.
 * A GPU's context returns TW_UNSUPPORTED. */
#ifndef TILEWRIGHT_MAMBA2_H
#define TILEWRIGHT_MAMBA2_H

#include "batch.h"
#include "context.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_MAMBA2_MAX_HEAD_DIM 256 /* P and N */
#define TW_MAMBA2_MAX_HEADS 4096

typedef struct tw_mamba2_args {
    size_t size; /* sizeof(tw_mamba2_args) */
    void *stream;

    tw_tensor x;     /* [T, H, P] */
    tw_tensor dt;    /* [T, H], before the softplus */
    tw_tensor b, c;  /* [T, G, N], H a multiple of G */
    tw_tensor state; /* [slots, H, P, N], updated in place */
    tw_tensor out;   /* [T, H, P]; may be x itself, and overlaps nothing else */

    tw_tensor a_log;      /* [H] */
    tw_tensor dt_bias, d; /* Optional: [H] */

    tw_batch batch;

    float dt_min, dt_max; /* 0: no limit */
    bool precise;         /* Never round the operands of GEMMs to bfloat16. */
} tw_mamba2_args;

/* In chunks, as matrix multiplications. By default all the tokens are one sequence. */
TW_API tw_status tw_mamba2_prefill(tw_context *context, const tw_mamba2_args *args);

/* Token by token in float32, for sequences of one or a few. By default each token is a sequence. */
TW_API tw_status tw_mamba2_decode(tw_context *context, const tw_mamba2_args *args);

/* All that lies between a Mamba-2 layer's input and output projections, for any mix of sequences:
 *
 *     x, b, c = silu(conv(xbc));   y = the scan above;   out = rmsnorm(y silu(z))
 *
 * The convolution's C = H P + 2 G N channels are all of x, then of b, then of c. The sizes come
 * from `state` and `conv_weight`. */
typedef struct tw_mamba2_layer_args {
    size_t size; /* sizeof(tw_mamba2_layer_args) */
    void *stream;

    tw_tensor xbc; /* [T, C] */
    tw_tensor z;   /* [T, H P] */
    tw_tensor dt;  /* [T, H] */

    tw_tensor conv_state; /* [slots, C, L], as for tw_causal_conv1d; updated in place */
    tw_tensor state;      /* [slots, H, P, N]; updated in place */
    tw_tensor out;        /* [T, H P]; written */

    tw_tensor conv_weight; /* [C, W] */
    tw_tensor conv_bias;   /* Optional: [C] */
    tw_tensor a_log;       /* [H] */
    tw_tensor dt_bias, d;  /* Optional: [H] */
    tw_tensor norm_weight; /* Optional: [H P]. Without it, out = y silu(z). */

    tw_batch batch; /* For both pools. By default all the tokens are one sequence. */

    float dt_min, dt_max;  /* 0: no limit */
    float eps;             /* The norm's. 0: 1e-6 */
    int32_t norm_groups;   /* The equal parts of a row that are normalised apart. 0: G */
    bool norm_before_gate; /* out = rmsnorm(y) silu(z) */
    bool precise;          /* Round neither x, b and c nor operands to bfloat16. */
} tw_mamba2_layer_args;

TW_API tw_status tw_mamba2_layer(tw_context *context, const tw_mamba2_layer_args *args);

#endif
