/* The vector decoder of the grid types (common/formats/grids.h). It has two stages:
 *
 *     unpack_grid_blocks   extracts a block's bit fields to 16 bits each, by the format's traits
 *     grid_integers        looks up 2 LANES weights, and applies their signs and group scales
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

typedef struct grid_block {
    _Alignas(64) uint16_t indices[SUPER_BLOCK / 4];
    /* Two bytes for each 8 weights: their scale s and then their signs. With GRID_DELTAS, they are
     * 8 s and (8 - delta) s, since s (8 grid + delta) = 8 s (grid + 1) - (8 - delta) s. */
    uint16_t factors[SUPER_BLOCK / 8];
    float d;
} grid_block;

/* Unpacks `count` consecutive blocks. */
#define unpack_grid_blocks TW_PER_ISA(tw_unpack_grid_blocks)
void unpack_grid_blocks(grid_block *to, tw_format format, const char *blocks, int count);

/* The products scale q of the vector pair at `column`. They are at most 31 * 62 in magnitude. */
TW_INLINE i16vec grid_integers(grid_kind kind, const char *grid, const grid_block *block,
                               size_t column) {
    const int width = kind == GRID_SIGNED_4 ? 4 : 8;
    const i16vec entries = i16_gather_bytes(grid, &block->indices[column / width], width);
#if TW_LANES >= 8
    typedef uint64_t lane_pairs __attribute__((vector_size(sizeof(vec))));
    const uint16_t *own = &block->factors[column / 8];
    uint64_t four = 0;
    memcpy(&four, own, LANES / 2);
    const u8vec all = LANES == 8 ? (u8vec)vec_broadcast(own) : (u8vec)((lane_pairs){0} + four);
    const u8vec factors =
        u8_shuffle(all, (u8vec)(vec_lane_numbers() / 4 * 0x02020202 + 0x01000100));
    if (kind == GRID_DELTAS)
        return u8_madd(factors, (u8vec)entries + (u8vec)((u16vec){0} + 0xff01));
    return i16_negate_by_bits(u8_madd((u8vec)entries, factors), (u16vec)factors);
#else
    const uint16_t factors = block->factors[column / 8];
    const int16_t low = factors & 0xff, high = (int16_t)(factors >> 8);
    if (kind == GRID_DELTAS)
        return ((entries + 1) & 0xff) * low - high;
    return i16_negate_by_bits(entries * low, (u16vec){0} + factors);
#endif
}
