/* A checked tensor of up to two axes, as kernels address it. Also compiled as CUDA. */
#pragma once

#include <tilewright/tensor.h>

#include "common/portable.h"

typedef struct tw_matrix {
    char *data;                        /* NULL if the tensor was not given. */
    int64_t row_stride, column_stride; /* In bytes. A vector is one row. */
    tw_dtype dtype;
} tw_matrix;

TW_PORTABLE char *tw_matrix_at(const tw_matrix *matrix, int64_t row, int64_t column) {
    return matrix->data + row * matrix->row_stride + column * matrix->column_stride;
}
