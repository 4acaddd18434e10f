/* Softmax over the last axis: out = softmax(scale x + mask). */
#ifndef TILEWRIGHT_SOFTMAX_H
#define TILEWRIGHT_SOFTMAX_H

#include "context.h"

/* Past this a call returns TW_UNSUPPORTED. */
#define TW_SOFTMAX_MAX_COLUMNS (1 << 30)

/* Arithmetic is float32. A row in which everything is masked or -inf gives zeros, or with `log`
 * -inf. One with a NaN or +inf that is not masked out gives NaN. */
typedef struct tw_softmax_args {
    size_t size; /* sizeof(tw_softmax_args) */
    void *stream;

    tw_tensor x;   /* [..., N], float32, float16 or bfloat16 */
    tw_tensor out; /* The same shape and dtype; may be x itself. */
    /* Optional, broadcast against x from the last axis. Floats are added; a bool or uint8 mask
     * keeps the elements where it is not 0. */
    tw_tensor mask;

    float scale; /* 0: 1 */
    /* For x [..., M, N], row i keeps only the columns j <= i + N - M. */
    bool causal;
    bool log; /* Give the logarithm of the softmax. */
} tw_softmax_args;

TW_API tw_status tw_softmax(tw_context *context, const tw_softmax_args *args);

#endif
