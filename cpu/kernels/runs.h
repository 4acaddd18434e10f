/* A run is two vectors of one row of a block: the unit of kernels that work along rows. `dense`
 * promises that all of it is there, side by side, and `dtype` is the block's. */
#pragma once

#include "common/integers.h"
#include "cpu/kernels/block.h"

enum { RUN = 2 * LANES };

typedef struct run {
    vec half[2];
} run;

/* Columns past the block's last are zeros. */
TW_INLINE run run_load(const tw_block *block, tw_dtype dtype, bool dense, int row, int column) {
    const char *from = tw_block_at(block, row, 0) + column * tw_dtype_bytes(dtype);
    float staged[RUN];
    if (!dense) {
        const tw_block part = tw_block_columns(tw_block_rows(*block, row, 1), column, RUN);
        const tw_block to = tw_dense_block(staged, TW_FLOAT32, RUN, 1, RUN);
        copy_block(&to, &part);
        return (run){{vec_load(staged), vec_load(&staged[LANES])}};
    }
    return (run){
        {vec_load_as(from, dtype), vec_load_as(from + LANES * tw_dtype_bytes(dtype), dtype)}};
}

TW_INLINE void run_store(const tw_block *block, tw_dtype dtype, bool dense, int row, int column,
                         run x) {
    if (dense) {
        vec_store_two_as(tw_block_at(block, row, 0) + column * tw_dtype_bytes(dtype), dtype,
                         x.half[0], x.half[1], false);
        return;
    }
    const tw_block part = tw_block_columns(tw_block_rows(*block, row, 1), column, RUN);
    const tw_block from = tw_dense_block(&x, TW_FLOAT32, RUN, 1, RUN);
    copy_block(&part, &from);
}

static inline bool is_in_runs(const tw_block *block) {
    return tw_block_has_dense_rows(block) && block->columns % RUN == 0;
}

/* It may lie outside the block. */
TW_INLINE const char *address_ahead(const tw_block *block, tw_dtype dtype, int row, int column) {
    return (const char *)((uintptr_t)block->data +
                          (uintptr_t)(row * block->row_stride + column * tw_dtype_bytes(dtype)));
}

/* Into L2, for a row that is some way ahead, since the hardware does not follow long strides. */
TW_INLINE void prefetch_run(const tw_block *block, tw_dtype dtype, int row, int column) {
    for (int64_t at = 0; at < RUN * tw_dtype_bytes(dtype); at += 64)
        __builtin_prefetch(address_ahead(block, dtype, row, column) + at, 0, 2);
}

/* From L2 into L1. That matters most before stores, whose misses wait for each other. */
TW_INLINE void fetch_run(const tw_block *block, tw_dtype dtype, int row, int column) {
    for (int64_t at = 0; at < RUN * tw_dtype_bytes(dtype); at += 64)
        __builtin_prefetch(address_ahead(block, dtype, row, column) + at, 0, 3);
}
