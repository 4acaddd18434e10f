/* A block is a matrix in any float dtype and layout: how kernels see the caller's tensors. */
#pragma once

#include "common/tensor.h"

enum { CACHE_LINE = 64 };

typedef struct tw_block {
    char *data;
    tw_dtype dtype;
    int64_t row_stride, column_stride; /* In bytes. */
    int rows, columns;
} tw_block;

/* Copying this clears the destination. */
static const tw_block tw_empty_block = {.dtype = TW_FLOAT32};

static inline char *tw_block_at(const tw_block *block, int64_t row, int64_t column) {
    return block->data + row * block->row_stride + column * block->column_stride;
}

/* A row-major block of scratch, with rows `ld` elements apart. */
static inline tw_block tw_dense_block(void *data, tw_dtype dtype, int ld, int rows, int columns) {
    const int64_t bytes = tw_dtype_bytes(dtype);
    return (tw_block){data, dtype, ld * bytes, bytes, rows, columns};
}

static inline tw_block tw_matrix_block(const tw_matrix *m, int rows, int columns) {
    return (tw_block){m->data, m->dtype, m->row_stride, m->column_stride, rows, columns};
}

static inline bool tw_block_has_dense_rows(const tw_block *block) {
    return block->column_stride == tw_dtype_bytes(block->dtype);
}

/* At most `count` rows, from `first`. */
static inline tw_block tw_block_rows(tw_block block, int first, int count) {
    block.data = tw_block_at(&block, first, 0);
    block.rows = count < block.rows - first ? count : block.rows - first;
    return block;
}

static inline tw_block tw_block_transposed(tw_block b) {
    return (tw_block){b.data, b.dtype, b.column_stride, b.row_stride, b.columns, b.rows};
}

static inline tw_block tw_block_columns(tw_block block, int first, int count) {
    return tw_block_transposed(tw_block_rows(tw_block_transposed(block), first, count));
}

#ifdef TW_ISA
#include "cpu/simd/simd.h"

/* Converts as it copies. A larger destination is padded with zeros; with a smaller one, the rest
 * of the source is not read. */
#define copy_block TW_PER_ISA(tw_copy_block)
void copy_block(const tw_block *destination, const tw_block *source);
#endif
