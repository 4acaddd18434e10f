/* The dequantisers of staged.h. */
#include "cpu/kernels/dequant/staged.h"

#include "common/integers.h"
#include "cpu/kernels/dequant/grid.h"

TW_INLINE void store_grid_integers(grid_kind kind, int16_t *to, const char *grid,
                                   const grid_block *block) {
#pragma GCC unroll 2
    for (size_t column = 0; column < SUPER_BLOCK; column += GRID_STEP) {
        const u8vec q = grid_bytes(kind, grid, block, column);
        TW_UNROLL
        for (size_t i = 0; i < GRID_STEP; i += VEC_PAIR) {
            const uint16_t *scales = &block->scales[(column + i) / 16 * 2];
            const vec own = select_by_16(vec_broadcast(scales),
                                         vec_broadcast(LANES == 16 ? scales + 2 : scales), 0);
            vec_store(&to[column + i], (vec)(i16_load_bytes((char *)&q + i, true) * (i16vec)own));
        }
    }
}

/* The block that has `column`. tw_value_bytes would divide at run time. */
TW_INLINE const char *block_at(const tw_weight_view *view, tw_weight_row row, unsigned column) {
    return row.values + (size_t)(column / SUPER_BLOCK) * tw_layout_of(view->format).block_bytes;
}

float dequant_grid_int16(int16_t *to, const tw_weight_view *view, tw_weight_row row, int first) {
    grid_block block;
    unpack_grid_blocks(&block, view->format, block_at(view, row, first), 1);
    WITH_GRID_KIND(grid_kind_of(view->format), store_grid_integers, to, view->grid.data, &block);
    return block.d;
}

/* d times the scale of each 16 weights. */
TW_INLINE void store_grid_factors(float to[SUPER_BLOCK / 16], const grid_block *block) {
    for (int i = 0; i < SUPER_BLOCK / 16; i += LANES)
        vec_store(&to[i],
                  __builtin_convertvector((ivec)vec_load(&block->scales[2 * i]) >> 16, vec) *
                      block->d);
}

TW_INLINE void dequant_grid(grid_kind kind, float *to, const tw_weight_view *view,
                            tw_weight_row row, int first, int count) {
    const char *grid = view->grid.data;
    for (int done = 0; done < count;) {
        grid_block block;
        _Alignas(64) float factors[SUPER_BLOCK / 16];
        unpack_grid_blocks(&block, view->format, block_at(view, row, first + done), 1);
        store_grid_factors(factors, &block);
        for (unsigned at = (unsigned)(first + done) % SUPER_BLOCK; at < SUPER_BLOCK && done < count;
             at += GRID_STEP, done += GRID_STEP) {
            const u8vec q = grid_bytes(kind, grid, &block, at);
            TW_UNROLL
            for (int i = 0; i < GRID_STEP; i += LANES) {
                const i16vec pair = i16_load_bytes((char *)&q + i / VEC_PAIR * VEC_PAIR, true);
                vec_store(&to[done + i], i16_to_floats(pair, i / LANES % 2) *
                                             vec_broadcast(&factors[(at + i) / 16]));
            }
        }
    }
}

#if TW_BF16_DOT
/* As in gguf_bf16.h, the weights that a group can hold are rounded once, and then looked up. A
 * table of 16 is [signs][levels][groups], so it holds two groups if the grid has up to 4 levels. */
TW_INLINE void look_up_grid_block(tw_format format, uint16_t *to, const char *grid,
                                  const grid_block *block, const float *factors) {
    const grid_kind kind = grid_kind_of(format);
    const tw_grid_levels levels = tw_grid_of(format).levels;
    const int place = 3 - levels.bits, columns = tw_layout_of(format).groups.columns;
    vec q = {0};
    uvec groups = {0};
    TW_UNROLL
    for (int i = 0; i < 16; i++) {
        const int level = levels.numbers[i % 8 >> place], sign = i < 8 ? 1 : -1;
        q[i] = (float)(kind == GRID_DELTAS ? 8 * level + sign : level * sign);
        groups[i] = (4 * i / columns & place) * 0x01010101;
    }
    TW_UNROLL
    for (int column = 0; column < SUPER_BLOCK; column += GRID_STEP) {
        const uvec entries = (uvec)grid_entries(kind, grid, block, column);
        const uvec codes = levels.shift > place ? entries >> (levels.shift - place)
                                                : entries << (place - levels.shift);
        const u8vec signs = kind == GRID_DELTAS
                                ? spread_signs(block, column)
                                : u8_negate_by_bits((u8vec){0} + 1, &block->signs[column / 8]);
        const uvec indices =
            (codes & (7 - place) * 0x01010101) | groups | ((uvec)signs & 0x08080808);
        TW_UNROLL
        for (int i = 0; i < GRID_STEP; i += VEC_PAIR) {
            /* Groups of 32 have each factor twice, so those of two groups meet in the middle. */
            const int first = place && columns == 32 ? column / 16 + 1 : (column + i) / 16;
            const vec table = q * (vec)repeat_bytes(&factors[first], sizeof(float) << place);
            vec_store(&to[column + i],
                      bf16x2_pick(table, i16_load_bytes((const char *)&indices + i, false)));
        }
    }
}

TW_INLINE void look_up_grid(tw_format format, uint16_t *to, const char *grid, const char *from,
                            int count) {
    enum { RUN_BLOCKS = 8 };
    for (int first = 0; first < count; first += RUN_BLOCKS * SUPER_BLOCK) {
        const int blocks = (int)tw_min(RUN_BLOCKS, (count - first) / SUPER_BLOCK);
        grid_block unpacked[RUN_BLOCKS];
        _Alignas(64) float factors[RUN_BLOCKS][SUPER_BLOCK / 16];
        unpack_grid_blocks(unpacked, format, from + tw_value_bytes(format, first), blocks);
        for (int i = 0; i < blocks; i++)
            store_grid_factors(factors[i], &unpacked[i]);
        for (int i = 0; i < blocks; i++)
            look_up_grid_block(format, &to[first + i * SUPER_BLOCK], grid, &unpacked[i],
                               factors[i]);
    }
}
#endif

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
        for (; at < end; at += VEC_PAIR) {
            const i16vec q = load_nibbles(values + (unsigned)at / 2) - (int16_t)zero;
            vec_store_two_as(to + at * sizeof(float), TW_FLOAT32, i16_to_floats(q, 0) * scale,
                             i16_to_floats(q, 1) * scale, false);
        }
    }
    (void)is_bf16;
}

void dequant_staged(void *to, tw_dtype dtype, const tw_weight_view *view, tw_weight_row row,
                    int first, int count) {
    const bool is_bf16 = TW_BF16_DOT && dtype == TW_BFLOAT16;
    if (view->format == TW_FORMAT_INT4)
        dequant_int4(to, is_bf16, view, row, first, count);
    else if (!is_bf16)
        WITH_GRID_KIND(grid_kind_of(view->format), dequant_grid, to, view, row, first, count);
#if TW_BF16_DOT
    else
        WITH_FORMAT(GRID_CASES, view->format, look_up_grid, to, view->grid.data,
                    block_at(view, row, first), count)
#endif
}
