/* The dequantisers of staged.h. */
#include "cpu/kernels/dequant/staged.h"

#include "common/integers.h"
#include "cpu/kernels/dequant/grid.h"

enum { STAGED_BLOCKS = STAGED_WEIGHTS / SUPER_BLOCK };

/* Returns the blocks in each row. */
TW_INLINE int unpack_part(grid_block to[STAGED_BLOCKS], const staged_rows *part) {
    const tw_weight_view *view = part->view;
    const int64_t block_bytes = tw_layout_of(view->format).block_bytes;
    const int count = (int)tw_ceil_div(part->columns, SUPER_BLOCK);
    unpack_grid_blocks(to, view->format, part->row.values + part->first / SUPER_BLOCK * block_bytes,
                       count, part->rows, view->values.row_stride);
    return count;
}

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

void dequant_grid_int16(const staged_rows *part, float *scales) {
    const grid_kind kind = grid_kind_of(part->view->format);
    grid_block blocks[STAGED_BLOCKS];
    unpack_part(blocks, part);
    for (int r = 0; r < part->rows; r++) {
        WITH_GRID_KIND(kind, store_grid_integers, (int16_t *)part->to + r * part->ld,
                       part->view->grid.data, &blocks[r]);
        scales[r] = blocks[r].d;
    }
}

/* d times the scale of each 16 weights. */
TW_INLINE void store_grid_factors(float to[SUPER_BLOCK / 16], const grid_block *block) {
    for (int i = 0; i < SUPER_BLOCK / 16; i += LANES)
        vec_store(&to[i],
                  __builtin_convertvector((ivec)vec_load(&block->scales[2 * i]) >> 16, vec) *
                      block->d);
}

TW_INLINE void convert_grid_block(grid_kind kind, float *to, const char *grid,
                                  const grid_block *block, const float *factors, size_t first,
                                  size_t count) {
    for (size_t at = first; at < first + count; at += GRID_STEP, to += GRID_STEP) {
        const u8vec q = grid_bytes(kind, grid, block, at);
        TW_UNROLL
        for (int i = 0; i < GRID_STEP; i += LANES) {
            const i16vec pair = i16_load_bytes((char *)&q + i / VEC_PAIR * VEC_PAIR, true);
            vec_store(&to[i],
                      i16_to_floats(pair, i / LANES % 2) * vec_broadcast(&factors[(at + i) / 16]));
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
        const int level = (int)levels.numbers[i % 8 >> place], sign = i < 8 ? 1 : -1;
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

TW_INLINE void look_up_grid(tw_format format, const staged_rows *given, const grid_block *block,
                            const float *factors) {
    const staged_rows part = *given;
    const char *grid = part.view->grid.data;
    for (int r = 0; r < part.rows; r++)
        for (int at = 0; at < part.columns; at += SUPER_BLOCK, factors += SUPER_BLOCK / 16)
            look_up_grid_block(format, (uint16_t *)part.to + r * part.ld + at, grid, block++,
                               factors);
}
#endif

static void dequant_grid(const staged_rows *part, bool is_bf16) {
    const tw_weight_view *view = part->view;
    grid_block blocks[STAGED_BLOCKS];
    _Alignas(64) float factors[STAGED_BLOCKS * SUPER_BLOCK / 16];
    const int count = unpack_part(blocks, part);
    for (int i = 0; i < part->rows * count; i++)
        store_grid_factors(&factors[i * SUPER_BLOCK / 16], &blocks[i]);
#if TW_BF16_DOT
    if (is_bf16)
        WITH_FORMAT(GRID_CASES, view->format, look_up_grid, part, blocks, factors)
#endif
    const grid_kind kind = grid_kind_of(view->format);
    for (int r = 0, i = 0; !is_bf16 && r < part->rows; r++)
        for (int at = 0; at < part->columns; at += SUPER_BLOCK, i++)
            WITH_GRID_KIND(kind, convert_grid_block, (float *)part->to + r * part->ld + at,
                           view->grid.data, &blocks[i], &factors[i * SUPER_BLOCK / 16],
                           (size_t)part->first % SUPER_BLOCK,
                           (size_t)tw_min(part->columns, SUPER_BLOCK));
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

/* Writes `count` weights of a group. */
TW_INLINE void dequant_int4_group(char *to, bool is_bf16, const char *values, size_t count,
                                  vec scale, int zero) {
#if TW_BF16_DOT
    /* The group's 16 weights are rounded once, and its codes look them up. */
    const vec weights = __builtin_convertvector(vec_lane_numbers() - zero, vec) * scale;
    for (size_t at = 0; is_bf16 && at < count; at += VEC_PAIR)
        vec_store(to + 2 * at, bf16x2_pick(weights, load_nibbles(values + at / 2)));
#endif
    for (size_t at = 0; !is_bf16 && at < count; at += VEC_PAIR) {
        const i16vec q = load_nibbles(values + at / 2) - (int16_t)zero;
        vec_store_two_as(to + at * sizeof(float), TW_FLOAT32, i16_to_floats(q, 0) * scale,
                         i16_to_floats(q, 1) * scale, false);
    }
}

/* Without zero points, `zeros` repeats the format's bias. */
TW_INLINE void dequant_int4(const staged_rows *given, bool is_bf16, int size) {
    const staged_rows part = *given;
    const char bias = (char)tw_layout_of(TW_FORMAT_INT4).bias;
    const tw_weight_plane values = part.view->values, scales = part.view->scales,
                          zeros = part.row.zeros ? part.view->zeros : (tw_weight_plane){0};
    const tw_dtype scale_dtype = part.view->scale_dtype;
    const int64_t bytes = is_bf16 ? 2 : 4, skipped = size == 32 ? 0 : part.first % size;
    for (int r = 0; r < part.rows; r++) {
        char *to = (char *)part.to + r * part.ld * bytes;
        const char *from = part.row.values + r * values.row_stride + part.first / 2;
        const char *scale = part.row.scales + r * scales.row_stride,
                   *zero = (part.row.zeros ? part.row.zeros : &bias) + r * zeros.row_stride;
        for (int64_t at = 0, group = part.first / size; at < part.columns; group++) {
            const int64_t count =
                size == 32 ? 32 : tw_min(at ? size : size - skipped, part.columns - at);
            dequant_int4_group(to + at * bytes, is_bf16, from + (size_t)at / 2, (size_t)count,
                               splat_scale(scale + group * scales.column_stride, scale_dtype),
                               (uint8_t)zero[group * zeros.column_stride]);
            at += count;
        }
    }
}

/* Groups of 32 need no inner loop. */
TW_INLINE void dequant_int4_as(const staged_rows *part, bool is_bf16) {
    if (part->view->group_columns == 32)
        dequant_int4(part, is_bf16, 32);
    else
        dequant_int4(part, is_bf16, part->view->group_columns);
}

void dequant_staged(const staged_rows *part, tw_dtype dtype) {
    const bool is_bf16 = TW_BF16_DOT && dtype == TW_BFLOAT16;
    if (part->view->format != TW_FORMAT_INT4)
        dequant_grid(part, is_bf16);
    else if (is_bf16)
        dequant_int4_as(part, true);
    else
        dequant_int4_as(part, false);
}
