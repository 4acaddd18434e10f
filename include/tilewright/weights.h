/* Weights: a matrix [N, K], or a stack [E, N, K] of them, described once and used in many calls. */
#ifndef TILEWRIGHT_WEIGHTS_H
#define TILEWRIGHT_WEIGHTS_H

#include "context.h"

#define TW_MAX_FEATURES (1 << 20) /* N and K */

/* A weight is its value times its scales. Every 8-bit or 4-bit tensor may also be TW_UINT8. */
typedef enum tw_format {
    TW_FORMAT_FROM_DTYPES = 0, /* The one format that the dtypes of data and scales allow. */
    TW_FORMAT_FP32 = 1,
    TW_FORMAT_FP16 = 2,
    TW_FORMAT_BF16 = 3,
    TW_FORMAT_FP8 = 4,       /* e4m3; a float32 for each row, or for the matrix */
    TW_FORMAT_INT8 = 5,      /* int8; likewise */
    TW_FORMAT_BLOCK_FP8 = 6, /* e4m3; a float32 for each 128 x 128 block, partial at the edges */
    TW_FORMAT_MXFP8 = 7,     /* e4m3; an e8m0 for each 32 of a row */
    TW_FORMAT_MXFP4 = 8,     /* e2m1, the first of two in a byte's low half; an e8m0 for each 32 */
    TW_FORMAT_NVFP4 = 9,     /* e2m1 likewise; an e4m3 for each 16, and a float32 for the matrix */
    /* GGUF's. A row is TW_UINT8 blocks that hold their own scales. */
    TW_FORMAT_Q8_0 = 10,       /* 34 bytes for 32 weights */
    TW_FORMAT_Q4_K = 11,       /* 144 for 256 */
    TW_FORMAT_Q5_K = 12,       /* 176 for 256 */
    TW_FORMAT_Q6_K = 13,       /* 210 for 256 */
    TW_FORMAT_IQ4_XS = 14,     /* 136 for 256 */
    TW_FORMAT_Q4_0 = 15,       /* 18 for 32 */
    TW_FORMAT_Q4_1 = 16,       /* 20 for 32 */
    TW_FORMAT_Q5_0 = 17,       /* 22 for 32 */
    TW_FORMAT_Q5_1 = 18,       /* 24 for 32 */
    TW_FORMAT_Q2_K = 19,       /* 84 for 256 */
    TW_FORMAT_Q3_K = 20,       /* 110 for 256 */
    TW_FORMAT_IQ4_NL = 21,     /* 18 for 32 */
    TW_FORMAT_GGUF_MXFP4 = 22, /* 17 for 32 */
    TW_FORMAT_GGUF_NVFP4 = 23, /* 36 for 64 */
    /* GGUF's that need a grid: the bytes for 256 weights, the grid's shape, and ggml's name for it.
     */
    TW_FORMAT_IQ1_S = 24,   /* 50; [2048, 8]; iq1s_grid */
    TW_FORMAT_IQ1_M = 25,   /* 56; [2048, 8]; iq1s_grid */
    TW_FORMAT_IQ2_XXS = 26, /* 66; [256, 8]; iq2xxs_grid */
    TW_FORMAT_IQ2_XS = 27,  /* 74; [512, 8]; iq2xs_grid */
    TW_FORMAT_IQ2_S = 28,   /* 82; [1024, 8]; iq2s_grid */
    TW_FORMAT_IQ3_XXS = 29, /* 98; [256, 4]; iq3xxs_grid */
    TW_FORMAT_IQ3_S = 30,   /* 110; [512, 4]; iq3s_grid */
    /* scale (q - zero), with q unsigned and the first of two in a byte's low half. Each G weights
     * of a row have a float16, bfloat16 or float32 scale. G is a multiple of 32 that divides K. */
    TW_FORMAT_INT4 = 31,
    /* INT8's tensors, from a checkpoint whose activations are meant to be quantised too. A product
     * may round each token of its input to int8, with one scale. */
    TW_FORMAT_W8A8 = 256 + TW_FORMAT_INT8
} tw_format;

typedef struct tw_weights tw_weights;

typedef struct tw_weights_options {
    size_t size;    /* sizeof(tw_weights_options) */
    tw_tensor data; /* [N, K] or [E, N, K]; in bytes where weights are packed */
    /* The same axes, counting blocks. Row-major, not swizzled. With a scale for each row, the last
     * axis may be left out. */
    tw_tensor scales;
    /* One float32, or [E]. It multiplies. Optional with NVFP4; with FP8 and INT8, in place of
     * `scales`. */
    tw_tensor tensor_scale;
    tw_format format;
    /* On the CPU: keep a copy with dense rows on huge pages, of at most 1.1 times the size
     * and 256 bytes, instead of borrowing. */
    bool repack;
    tw_tensor zeros; /* INT4's zero points: TW_UINT8 in the shape of `scales`. 8 if absent. */
    /* The TW_INT8 grid of IQ1, IQ2 or IQ3, on the data's device. ggml's tables have these bytes.
     * On the CPU its numbers are checked. */
    tw_tensor grid;
} tw_weights_options;

/* Unless it repacks, the handle borrows the tensors: they must outlive it, and calls see what they
 * hold then. It serves every context of the same device. Sets *weights to NULL on failure. */
TW_API tw_status tw_weights_create(tw_context *context, const tw_weights_options *options,
                                   tw_weights **weights);

/* No call may be running with the handle, but work that is queued on a GPU needs only the tensors.
 * NULL is ignored. */
TW_API void tw_weights_destroy(tw_weights *weights);

typedef struct tw_weights_info {
    size_t size;     /* Set it to sizeof(tw_weights_info) before the call. */
    int64_t experts; /* E, or 0 for a single matrix */
    int64_t rows, columns;
    tw_format format;
    int64_t owned_bytes; /* Of the repacked copy, or 0. */
} tw_weights_info;

TW_API tw_status tw_weights_get_info(const tw_weights *weights, tw_weights_info *info);

#endif
