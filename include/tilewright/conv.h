/* Depthwise causal convolution. */
#ifndef TILEWRIGHT_CONV_H
#define TILEWRIGHT_CONV_H

#include "batch.h"
#include "context.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_CONV_MAX_WIDTH 16
#define TW_CONV_MAX_STATE 32
#define TW_CONV_MAX_CHANNELS (1 << 24)

typedef enum tw_conv_activation { TW_CONV_SILU = 0, TW_CONV_IDENTITY = 1 } tw_conv_activation;

/* out[t, c] = activation(bias[c] + sum over j of weight[c, j] x[t - (W - 1) + j, c]), where the
 * state holds what came before a sequence. Floats are float32, float16 or bfloat16, in any mix. */
typedef struct tw_causal_conv1d_args {
    size_t size; /* sizeof(tw_causal_conv1d_args) */
    void *stream;

    tw_tensor x;      /* [T, C] */
    tw_tensor weight; /* [C, W] */
    tw_tensor state;  /* [slots, C, L], the last L >= W - 1 inputs, newest last; updated in place */
    tw_tensor out;    /* [T, C]; written */
    tw_tensor bias;   /* Optional: [C] */
    tw_batch batch;

    tw_conv_activation activation;
} tw_causal_conv1d_args;

TW_API tw_status tw_causal_conv1d(tw_context *context, const tw_causal_conv1d_args *args);

#endif
