/* Loads, stores and prefetches of a vector pair: 2 LANES consecutive columns of one row of a matrix
 * view, as float32. It is the unit of kernels that work along rows. `dtype` must be the view's, and
 * is passed so that it can be a constant. `dense` promises that the whole pair is contiguous and
 * inside the view. */
#pragma once

#include "common/integers.h"
#include "cpu/kernels/matrix_view.h"

enum { VEC_PAIR = 2 * LANES };

typedef struct vec_pair {
    vec half[2];
} vec_pair;

/* Columns past the view's last read as zeros. */
TW_INLINE vec_pair vec_pair_load(const tw_matrix_view *view, tw_dtype dtype, bool dense, int row,
                                 int column) {
    const char *from = tw_view_at(view, row, 0) + column * tw_dtype_bytes(dtype);
    float staged[VEC_PAIR];
    if (!dense) {
        const tw_matrix_view part = tw_view_columns(tw_view_rows(*view, row, 1), column, VEC_PAIR);
        const tw_matrix_view to = tw_dense_view(staged, TW_FLOAT32, VEC_PAIR, 1, VEC_PAIR);
        copy_view(&to, &part);
        return (vec_pair){{vec_load(staged), vec_load(&staged[LANES])}};
    }
    return (vec_pair){
        {vec_load_as(from, dtype), vec_load_as(from + LANES * tw_dtype_bytes(dtype), dtype)}};
}

TW_INLINE void vec_pair_store(const tw_matrix_view *view, tw_dtype dtype, bool dense, int row,
                              int column, vec_pair x) {
    if (dense) {
        vec_store_two_as(tw_view_at(view, row, 0) + column * tw_dtype_bytes(dtype), dtype,
                         x.half[0], x.half[1], false);
        return;
    }
    const tw_matrix_view part = tw_view_columns(tw_view_rows(*view, row, 1), column, VEC_PAIR);
    const tw_matrix_view from = tw_dense_view(&x, TW_FLOAT32, VEC_PAIR, 1, VEC_PAIR);
    copy_view(&part, &from);
}

/* The pair's column `columns[i]` in each lane i. */
TW_INLINE vec vec_pair_pick(vec_pair x, ivec columns) {
#ifdef __clang__
    vec picked = {0};
    for (int i = 0; i < LANES; i++)
        picked[i] = x.half[columns[i] / LANES][columns[i] % LANES];
    return picked;
#else
    return __builtin_shuffle(x.half[0], x.half[1], columns);
#endif
}

/* The pair's even columns, and then its odd ones. bf16x2_widen gives bfloat16 in this order. */
TW_INLINE vec_pair vec_pair_unzip(vec_pair x) {
    const ivec evens = 2 * vec_lane_numbers();
    return (vec_pair){{vec_pair_pick(x, evens), vec_pair_pick(x, evens + 1)}};
}

/* The inverse of vec_pair_unzip. */
TW_INLINE vec_pair vec_pair_zip(vec_pair x) {
    const ivec first = (vec_lane_numbers() & 1) * LANES + (vec_lane_numbers() >> 1);
    return (vec_pair){{vec_pair_pick(x, first), vec_pair_pick(x, first + LANES / 2)}};
}

static inline bool is_in_vec_pairs(const tw_matrix_view *view) {
    return tw_view_has_dense_rows(view) && view->columns % VEC_PAIR == 0;
}

/* For a kernel that is specialised by dtype. `known` is the view's dtype if the caller has checked
 * is_in_vec_pairs. If it is TW_DTYPE_NONE, the dtype and the layout are read at run time. */
TW_INLINE tw_dtype dtype_of(const tw_matrix_view *view, tw_dtype known) {
    return known ? known : view->dtype;
}

TW_INLINE bool is_dense_pair(const tw_matrix_view *view, tw_dtype known, int column) {
    return known || (tw_view_has_dense_rows(view) && column + VEC_PAIR <= view->columns);
}

TW_INLINE vec_pair vec_pair_read(const tw_matrix_view *view, tw_dtype known, int row, int column) {
    return vec_pair_load(view, dtype_of(view, known), is_dense_pair(view, known, column), row,
                         column);
}

TW_INLINE void vec_pair_write(const tw_matrix_view *view, tw_dtype known, int row, int column,
                              vec_pair x) {
    vec_pair_store(view, dtype_of(view, known), is_dense_pair(view, known, column), row, column, x);
}

/* An address to prefetch, which may lie outside the view. */
TW_INLINE const char *address_ahead(const tw_matrix_view *view, tw_dtype dtype, int row,
                                    int column) {
    return (const char *)((uintptr_t)view->data +
                          (uintptr_t)(row * view->row_stride + column * tw_dtype_bytes(dtype)));
}

/* Prefetches a pair some rows ahead, since the hardware prefetcher does not follow long strides. */
TW_INLINE void prefetch_to_l2(const tw_matrix_view *view, tw_dtype dtype, int row, int column) {
    for (int64_t at = 0; at < VEC_PAIR * tw_dtype_bytes(dtype); at += CACHE_LINE)
        __builtin_prefetch(address_ahead(view, dtype, row, column) + at, 0, 2);
}

/* Prefetches a pair from L2. This matters most before stores, whose misses are served in series. */
TW_INLINE void prefetch_to_l1(const tw_matrix_view *view, tw_dtype dtype, int row, int column) {
    for (int64_t at = 0; at < VEC_PAIR * tw_dtype_bytes(dtype); at += CACHE_LINE)
        __builtin_prefetch(address_ahead(view, dtype, row, column) + at, 0, 3);
}
