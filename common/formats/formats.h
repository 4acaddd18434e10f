/* Views of weight matrices, and tw_weight_at, the scalar definition of every format in traits.h.
 * Also compiled as CUDA. */
#pragma once

#include <math.h>

#include "common/formats/gguf.h"
#include "common/formats/traits.h"

/* The values, block scales or row scales of a stack of matrices. Strides are in bytes. */
typedef struct tw_weight_plane {
    const char *data;
    int64_t expert_stride, row_stride, column_stride;
} tw_weight_plane;

/* `rows` rows of each matrix in a stack, starting at `first_row`. */
typedef struct tw_weight_view {
    tw_weight_plane values, scales;
    tw_weight_plane row_scales; /* Optional. A matrix's one scale has a row stride of 0. */
    tw_format format;
    int first_row, rows, columns;
    /* No format has both. The zero points are optional, and all matrices share a grid. */
    union {
        tw_weight_plane zeros;
        tw_gguf_grid grid;
    };
    int group_columns; /* These two are for grouped formats. */
    tw_dtype scale_dtype;
    bool int8_activations; /* TW_FORMAT_W8A8 is INT8 with this set. */
} tw_weight_view;

typedef struct tw_weight_row {
    const char *values, *scales, *zeros;
} tw_weight_row;

/* `format` is the view's. A kernel that knows it at compile time passes the constant. */
TW_PORTABLE tw_weight_row tw_weight_row_at(const tw_weight_view *view, tw_format format, int expert,
                                           int row) {
    const tw_format_layout layout = tw_layout_of(format);
    const tw_weight_plane *values = &view->values, *scales = &view->scales;
    const unsigned stored = (unsigned)(view->first_row + row);
    tw_weight_row found = {
        values->data + expert * values->expert_stride + stored * values->row_stride, NULL};
    if (layout.scales != TW_DTYPE_NONE)
        found.scales = scales->data + expert * scales->expert_stride +
                       stored / (unsigned)layout.block_rows * scales->row_stride;
    if (layout.grouped && view->zeros.data)
        found.zeros =
            view->zeros.data + expert * view->zeros.expert_stride + stored * view->zeros.row_stride;
    return found;
}

TW_CONSTANT const char *tw_row_scale_at(const tw_weight_view *view, int expert, int row) {
    const tw_weight_plane *plane = &view->row_scales;
    return plane->data + expert * plane->expert_stride +
           (view->first_row + row) * plane->row_stride;
}

/* The row's or the matrix's float32 scale, or 1. Kernels apply it to the accumulators. */
TW_PORTABLE float tw_row_scale(const tw_weight_view *view, int expert, int row) {
    return view->row_scales.data ? tw_load_float(tw_row_scale_at(view, expert, row), TW_FLOAT32)
                                 : 1;
}

/* e4m3 and e2m1 are float16 with a shorter exponent. Their bits are placed in a float16, and a
 * power of two then corrects for the difference in exponent bias. */

TW_PORTABLE float tw_from_e4m3(uint8_t x) {
    if ((x & 0x7f) == 0x7f)
        return NAN;
    return tw_from_f16((uint16_t)((x & 0x80) << 8 | (x & 0x7f) << 7)) * 0x1p8f;
}

TW_PORTABLE float tw_from_e2m1(uint8_t x) {
    return tw_from_f16((uint16_t)((x & 8) << 12 | (x & 7) << 9)) * 0x1p14f;
}

/* 2^(x - 127) as a bfloat16, in which 0 is subnormal. 255 is NaN. */
TW_PORTABLE uint16_t tw_e8m0_to_bf16(uint8_t x) {
    return (uint16_t)(x << 7 | (x == 0 || x == 255) << 6);
}

/* Loads one value or scale. The parity of `column` chooses between the two e2m1 values in a byte.
 * A dtype that is not listed here gives NaN. */
TW_PORTABLE float tw_load_number(const char *from, tw_dtype dtype, int column) {
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a format with scales has them. */
    const uint8_t byte = (uint8_t)*from;
    return dtype == TW_FLOAT8_E4M3      ? tw_from_e4m3(byte)
           : dtype == TW_INT8           ? (float)(int8_t)byte
           : dtype == TW_FLOAT8_E8M0    ? tw_from_bf16(tw_e8m0_to_bf16(byte))
           : dtype == TW_FLOAT4_E2M1_X2 ? tw_from_e2m1((uint8_t)(byte >> column % 2 * 4))
           : dtype == TW_FLOAT32 || dtype == TW_FLOAT16 || dtype == TW_BFLOAT16
               ? tw_load_float(from, dtype)
               : NAN;
}

TW_DEFINITION float tw_gguf_weight_at(tw_format format, const tw_weight_view *view,
                                      tw_weight_row row, int column) {
    const int64_t stride = view->values.column_stride;
    const tw_gguf_block block = {row.values + tw_value_bytes(format, column) * stride, stride};
    return tw_gguf_weight(format, block, view->grid,
                          (int)((unsigned)column % tw_layout_of(format).block_columns));
}

TW_DEFINITION float tw_grouped_weight_at(tw_format format, const tw_weight_view *view,
                                         tw_weight_row row, int column) {
    const int group = (int)((unsigned)column / (unsigned)view->group_columns);
    const int q =
        (uint8_t)row.values[column / 2 * view->values.column_stride] >> column % 2 * 4 & 15;
    const int zero = row.zeros ? (uint8_t)row.zeros[group * view->zeros.column_stride]
                               : tw_layout_of(format).bias;
    return tw_load_float(row.scales + group * view->scales.column_stride, view->scale_dtype) *
           (float)(q - zero);
}

TW_DEFINITION float tw_plain_weight_at(tw_format format, const tw_weight_view *view,
                                       tw_weight_row row, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    const int element = layout.bits == 4 ? column / 2 : column;
    const float value =
        tw_load_number(row.values + element * view->values.column_stride, layout.values, column);
    if (layout.scales == TW_DTYPE_NONE)
        return value;
    const int block = column / layout.block_columns;
    return value *
           tw_load_number(row.scales + block * view->scales.column_stride, layout.scales, 0);
}

/* One weight, without tw_row_scale. This defines the formats, and the fast dequantisers match it.
 * `format` is the view's. It should be a constant, since its traits are divisors and shifts. */
TW_DEFINITION float tw_weight_at(tw_format format, const tw_weight_view *view, tw_weight_row row,
                                 int column) {
    return tw_is_gguf(format)             ? tw_gguf_weight_at(format, view, row, column)
           : tw_layout_of(format).grouped ? tw_grouped_weight_at(format, view, row, column)
                                          : tw_plain_weight_at(format, view, row, column);
}
