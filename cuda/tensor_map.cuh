/* Describing a stack of matrices to the TMA. */
#pragma once

#include <cuda.h>

#include "cuda/backend.cuh"

/* Strides are in bytes, and in any order. */
struct tw_mapped_stack {
    const char *data;
    int64_t row_bytes, rows, matrices;
    int64_t row_stride, matrix_stride;
    int64_t stacks, stack_stride; /* A fourth axis, unless `stacks` is 0. */
};

/* Whether the rows are aligned and apart, and no stride is negative. */
bool tw_can_map(const tw_mapped_stack &stack);

/* Boxes are named by {byte, row, matrix} and perhaps a stack, with zeros for what is outside.
 * Swizzled ones are 64 or 128 bytes wide. */
tw_status tw_map_boxes(CUtensorMap *map, const tw_mapped_stack &stack, unsigned box_bytes,
                       unsigned box_rows, bool swizzled);
