/* The dequantisers of staged.h. */
#include "cpu/kernels/dequant/staged.h"

#include "common/integers.h"
#include "cpu/kernels/dequant/grid.h"

TW_INLINE void store_products(char *to, bool is_bf16, int column, i16vec integers, vec factor) {
    const tw_dtype dtype = is_bf16 ? TW_BFLOAT16 : TW_FLOAT32;
    vec_store_two_as(to + column * tw_dtype_bytes(dtype), dtype,
                     i16_to_floats(integers, 0) * factor, i16_to_floats(integers, 1) * factor,
                     false);
}

TW_INLINE void store_grid_integers(grid_kind kind, int16_t *to, const char *grid,
                                   const grid_block *block) {
#pragma GCC unroll 2
    for (size_t column = 0; column < SUPER_BLOCK; column += VEC_PAIR)
        vec_store(&to[column], (vec)grid_integers(kind, grid, block, column));
}

float dequant_grid_int16(int16_t *to, const tw_weight_view *view, tw_weight_row row, int first) {
    grid_block block;
    unpack_grid_blocks(&block, view->format, row.values + tw_value_bytes(view->format, first), 1);
    WITH_GRID_KIND(grid_kind_of(view->format), store_grid_integers, to, view->grid.data, &block);
    return block.d;
}

TW_INLINE void dequant_grid(grid_kind kind, char *to, bool is_bf16, const tw_weight_view *view,
                            tw_weight_row row, int first, int count) {
    enum { BLOCKS = 8 };
    const char *grid = view->grid.data;
    for (int done = 0; done < count;) {
        const int skipped = (first + done) % SUPER_BLOCK;
        const int end = (int)tw_min(skipped + count - done, BLOCKS * SUPER_BLOCK);
        grid_block blocks[BLOCKS];
        unpack_grid_blocks(blocks, view->format,
                           row.values + tw_value_bytes(view->format, first + done),
                           (int)tw_ceil_div(end, SUPER_BLOCK));
        for (unsigned at = skipped; at < (unsigned)end; at += VEC_PAIR, done += VEC_PAIR) {
            const grid_block *block = &blocks[at / SUPER_BLOCK];
            store_products(to, is_bf16, done, grid_integers(kind, grid, block, at % SUPER_BLOCK),
                           vec_splat(block->d));
        }
    }
}

/* The vector pair of nibbles at `from`, the low one of each byte first. */
TW_INLINE i16vec load_nibbles(const char *from) {
    const uvec bytes = (uvec)ivec_load_bytes(from);
    return (i16vec)((bytes & 15) | (bytes << 12 & 0xf0000));
}

TW_INLINE vec splat_scale(const char *from, tw_dtype dtype) {
    return dtype == TW_FLOAT16    ? vec_splat_f16(from)
           : dtype == TW_BFLOAT16 ? vec_splat(tw_load_float(from, TW_BFLOAT16))
                                  : vec_broadcast(from);
}

TW_INLINE void dequant_int4(char *to, bool is_bf16, const tw_weight_view *given, tw_weight_row row,
                            int first, int count) {
    const tw_weight_view view = *given;
    const char *values = row.values + first / 2;
    for (int group = first / view.group_columns, at = 0; at < count; group++) {
        const int end = (int)tw_min((group + 1) * view.group_columns - first, count);
        const vec scale =
            splat_scale(row.scales + group * view.scales.column_stride, view.scale_dtype);
        const int zero = row.zeros ? (uint8_t)row.zeros[group * view.zeros.column_stride]
                                   : tw_layout_of(TW_FORMAT_INT4).bias;
#if TW_BF16_DOT
        /* The group's 16 weights are rounded once, and its codes look them up. */
        const vec weights = __builtin_convertvector(vec_lane_numbers() - zero, vec) * scale;
        for (; is_bf16 && at < end; at += VEC_PAIR)
            vec_store(to + 2 * at, bf16x2_pick(weights, load_nibbles(values + (unsigned)at / 2)));
#endif
        for (; at < end; at += VEC_PAIR)
            store_products(to, false, at, load_nibbles(values + (unsigned)at / 2) - (int16_t)zero,
                           scale);
    }
    (void)is_bf16;
}

void dequant_staged(void *to, tw_dtype dtype, const tw_weight_view *view, tw_weight_row row,
                    int first, int count) {
    const bool is_bf16 = TW_BF16_DOT && dtype == TW_BFLOAT16;
    if (view->format == TW_FORMAT_INT4)
        dequant_int4(to, is_bf16, view, row, first, count);
    else
        WITH_GRID_KIND(grid_kind_of(view->format), dequant_grid, to, is_bf16, view, row, first,
                       count);
}
