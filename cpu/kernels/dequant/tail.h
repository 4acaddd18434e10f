/* Dequantises the tail of a row, which is what lies past vector_columns: the end of a ragged row,
 * or all of a strided one. Plain and block-scaled values are gathered into whole, dense blocks for
 * the vector dequantisers. staged.h takes the views that it can, and the rest go through
 * tw_weight_at. */
#pragma once

#include "cpu/kernels/dequant/dequant.h"
#include "cpu/kernels/dequant/scalar.h"
#include "cpu/kernels/dequant/staged.h"

enum { TAIL_COLUMNS = 128 };

TW_INLINE void gather(char *to, const char *from, int64_t stride, tw_dtype dtype, int count) {
    const size_t size = (size_t)tw_dtype_bytes(dtype);
    /* NOLINTBEGIN(clang-analyzer-core.NonNullParamChecker): a format with scales has them. */
    if (stride == (int64_t)size)
        memcpy(to, from, count * size);
    else
        for (int i = 0; i < count; i++)
            memcpy(to + i * size, from + i * stride, size);
    /* NOLINTEND(clang-analyzer-core.NonNullParamChecker) */
}

TW_INLINE void dequant_tail_as(tw_format format, float *to, const tw_weight_view *view,
                               tw_weight_row row, int first, int count) {
    const tw_format_layout layout = tw_layout_of(format);
    REQUIRE_TRAIT(!layout.block_bytes && block_columns(format) <= TAIL_COLUMNS);
    const int per_element = layout.bits == 4 ? 2 : 1;
    static const group_factors no_groups;
    const tw_weight_view dense = {.scales.column_stride = tw_dtype_bytes(layout.scales)};
    _Alignas(64) char values[TAIL_COLUMNS * sizeof(float)], scales[TAIL_COLUMNS / 16] = {0};
    memset(values, 0, (size_t)tw_value_bytes(format, TAIL_COLUMNS));
    gather(values, row.values + first / per_element * view->values.column_stride,
           view->values.column_stride, layout.values, count / per_element);
    if (layout.scales != TW_DTYPE_NONE)
        gather(scales, row.scales + first / layout.block_columns * view->scales.column_stride,
               view->scales.column_stride, layout.scales,
               (int)tw_ceil_div(count, layout.block_columns));
    for (int at = 0; at < TAIL_COLUMNS; at += block_columns(format)) {
        const weight_block block = open_block(format, &dense, (tw_weight_row){values, scales}, at);
        UNROLL_VEC_PAIRS
        for (int column = 0; column < block_columns(format); column += VEC_PAIR) {
            const vec_pair w = dequant_vec_pair(format, &block, &no_groups, column);
            memcpy(&to[at + column], &w, sizeof w);
        }
    }
}

/* Dequantises TAIL_COLUMNS weights from `first`, which must start a block. Columns past the end of
 * the row are zero. */
static __attribute__((noinline, unused)) void
dequant_tail(float to[TAIL_COLUMNS], const tw_weight_view *view, tw_weight_row row, int first) {
    const int count = (int)tw_min(TAIL_COLUMNS, view->columns - first);
    if (tw_layout_of(view->format).cpu != TW_CPU_FLOAT) {
        if (tw_is_staged(view))
            dequant_staged(&(staged_rows){view, row, 1, first, count, to}, TW_FLOAT32);
        else
            tw_dequant_scalar(to, view, row, first, count);
        memset(to + count, 0, (size_t)(TAIL_COLUMNS - count) * sizeof *to);
    } else {
        WITH_FORMAT(FLOAT_CASES, view->format, dequant_tail_as, to, view, row, first, count)
    }
}
