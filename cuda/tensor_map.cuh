/* Describing a stack of matrices to the TMA. */
#pragma once

#include <cuda.h>

#include "cuda/backend.cuh"

struct tw_mapped_stack {
    const char *data;
    int64_t row_bytes, rows, matrices;
    int64_t row_stride, matrix_stride;
};

/* Whether the strides are aligned, positive and in order. */
bool tw_can_map(const tw_mapped_stack &stack);

/* Boxes are named by {byte, row, matrix}, with zeros for what is outside. Swizzled ones are 64 or
 * 128 bytes wide. */
tw_status tw_map_boxes(CUtensorMap *map, const tw_mapped_stack &stack, unsigned box_bytes,
                       unsigned box_rows, bool swizzled);
