/* The vector decoder of the grid types (common/formats/grids.h). It has two stages:
 *
 *     unpack_grid_blocks   extracts a block's bit fields to arrays, by the format's traits
 *     grid_bytes           looks up the integers q of 4 LANES weights, and applies their signs
 *
 * Only the first is compiled for each format. The second has one form for each grid_kind. */
#pragma once

#include "cpu/kernels/dequant/dequant.h"

typedef enum grid_kind {
    GRID_DELTAS,   /* IQ1: entries of 8, with TW_SIGNS_DELTA. */
    GRID_SIGNED_8, /* IQ2 */
    GRID_SIGNED_4, /* IQ3 */
} grid_kind;

TW_TRAIT grid_kind grid_kind_of(tw_format format) {
    const tw_grid_layout grid = tw_grid_of(format);
    return grid.signs.bits == TW_SIGNS_DELTA ? GRID_DELTAS
           : grid.width == 8                 ? GRID_SIGNED_8
                                             : GRID_SIGNED_4;
}

/* Calls function(kind, ...) with the kind as a constant. */
#define WITH_GRID_KIND(kind, function, ...)                                                        \
    ((kind) == GRID_DELTAS     ? function(GRID_DELTAS, __VA_ARGS__)                                \
     : (kind) == GRID_SIGNED_8 ? function(GRID_SIGNED_8, __VA_ARGS__)                              \
                               : function(GRID_SIGNED_4, __VA_ARGS__))

enum { GRID_STEP = 4 * LANES };

typedef struct grid_block {
    _Alignas(64) uint16_t indices[SUPER_BLOCK / 4];
    uint16_t scales[SUPER_BLOCK / 8]; /* For each 8 weights. */
    /* A bit for each weight. With GRID_DELTAS, a byte is 8 - delta instead, which is 7 or 9. */
    uint8_t signs[SUPER_BLOCK / 8];
    float d;
} grid_block;

/* Unpacks `count` consecutive blocks from each of `rows` rows. */
#define unpack_grid_blocks TW_PER_ISA(tw_unpack_grid_blocks)
void unpack_grid_blocks(grid_block *to, tw_format format, const char *blocks, int count, int rows,
                        int64_t stride);

TW_INLINE u8vec grid_entries(grid_kind kind, const char *grid, const grid_block *block,
                             size_t column) {
    const int width = kind == GRID_SIGNED_4 ? 4 : 8;
    return u8_gather(grid, &block->indices[column / width], width);
}

/* Each weight's byte of `signs`, from `column` on. */
TW_INLINE u8vec spread_signs(const grid_block *block, size_t column) {
    const uint8_t *own = &block->signs[column / 8];
#if TW_LANES >= 8
    return u8_shuffle(repeat_bytes(own, LANES / 2), (u8vec)(vec_lane_numbers() / 2 * 0x01010101));
#else
    return (u8vec)((uvec){own[0], own[0], own[1], own[1]} * 0x01010101);
#endif
}

/* The signed bytes q of the GRID_STEP weights from `column`. */
TW_INLINE u8vec grid_bytes(grid_kind kind, const char *grid, const grid_block *block,
                           size_t column) {
    const u8vec entries = grid_entries(kind, grid, block, column);
    if (kind != GRID_DELTAS)
        return u8_negate_by_bits(entries, &block->signs[column / 8]);
        /* 8 grid + delta = 8 (grid + 1) - (8 - delta). A shuffle turns the index -1 into zero. */
#if TW_LANES >= 8
    return u8_shuffle(u8_repeat((bytes16){8, 16}), entries) - spread_signs(block, column);
#else
    return (u8vec)((u16vec)(entries + 1) << 3) - spread_signs(block, column);
#endif
}

/* The products scale q of the even and of the odd columns of a step. They are at most 31 * 62 in
 * magnitude. */
TW_INLINE void grid_products(i16vec to[2], grid_kind kind, const char *grid,
                             const grid_block *block, size_t column) {
    const u8vec q = grid_bytes(kind, grid, block, column);
    const uint16_t *own = &block->scales[column / 8];
#if TW_LANES >= 8
    const u8vec scales = u8_shuffle(repeat_bytes(own, LANES),
                                    (u8vec)(vec_lane_numbers() / 2 * 0x02020202 + 0x01000100));
    to[0] = u8_madd(scales, q);
    to[1] = u8_madd((u8vec)((u16vec)scales << 8), q);
#else
    to[0] = ((i16vec)((u16vec)q << 8) >> 8) * (int16_t)*own;
    to[1] = ((i16vec)q >> 8) * (int16_t)*own;
#endif
}
