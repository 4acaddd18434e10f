/* Tensors: plain descriptions of memory that the caller owns. */
#ifndef TILEWRIGHT_TENSOR_H
#define TILEWRIGHT_TENSOR_H

#include <stdint.h>

#include "status.h"

#define TW_MAX_RANK 6

typedef enum tw_dtype {
    TW_DTYPE_NONE = 0, /* An optional tensor that is left out. */
    TW_FLOAT32 = 1,
    TW_FLOAT16 = 2,
    TW_BFLOAT16 = 3,
    TW_INT32 = 4,
    TW_INT64 = 5,
    TW_UINT8 = 6,
    TW_BOOL = 7,            /* One byte. */
    TW_FLOAT8_E4M3 = 8,     /* The kind with NaN and no infinity. */
    TW_FLOAT8_E8M0 = 9,     /* A power of two. */
    TW_FLOAT4_E2M1_X2 = 10, /* A byte of two values. */
    TW_INT8 = 11
} tw_dtype;

typedef enum tw_device_type { TW_DEVICE_CPU = 0, TW_DEVICE_CUDA = 1 } tw_device_type;

typedef struct tw_device {
    tw_device_type type;
    int32_t index; /* 0 for the CPU. */
} tw_device;

/* Element (i, j, ...) is `i * strides[0] + j * strides[1] + ...` elements from `data`.
 * Strides may be negative, and in an input zero; a last stride of 1 is fastest. `data` needs no
 * alignment. An all-zero tw_tensor means "not given". */
typedef struct tw_tensor {
    void *data;
    tw_dtype dtype;
    int32_t rank;
    tw_device device;
    int64_t shape[TW_MAX_RANK];
    int64_t strides[TW_MAX_RANK];
} tw_tensor;

/* A row-major tensor on the CPU. The op that receives it does the checking. */
TW_API tw_tensor tw_dense_tensor(const void *data, tw_dtype dtype, int32_t rank,
                                 const int64_t *shape);

#endif
