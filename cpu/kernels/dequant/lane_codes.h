/* Unpacks the codes of LANES / 4 GGUF rows to unsigned bytes, transposed so that each 32-bit lane
 * holds only weights that share a scale. It needs 8 lanes or more.
 *
 * Each row has 4 lanes of a vector. Its 256 columns are taken in 4 steps, and a step makes four
 * vectors: lane i of all four belongs to the 16 columns from LANE_COLUMN(order, step, i), and
 * vector j has the j-th four of those. There are two orders, so that in every K-quant a step takes
 * the same bits of each lane's bytes, and the steps that take the other bits share its transpose.
 */
#pragma once

#include "cpu/kernels/dequant/dequant.h"

enum { LANE_ROWS = LANES / 4, STEPS = 4 };

typedef enum lane_order {
    GROUPS_OF_32, /* A lane has 64 consecutive columns, so two steps cover a group. */
    GROUPS_OF_16, /* Two lanes have 32 consecutive columns, and each step is a group. */
} lane_order;

/* `lane` may be a vector. */
#define LANE_COLUMN_32(step, lane) (16 * (step) + 64 * (lane))
#define LANE_COLUMN_16(step, lane)                                                                 \
    ((step) / 2 * 32 + (step) % 2 * 64 + (lane) / 2 * 128 + (lane) % 2 * 16)
#define LANE_COLUMN(order, step, lane)                                                             \
    ((order) == GROUPS_OF_32 ? LANE_COLUMN_32(step, lane) : LANE_COLUMN_16(step, lane))

TW_TRAIT lane_order order_of(tw_format format) {
    return tw_layout_of(format).groups.columns == 16 || tw_d_columns(format) == 16 ? GROUPS_OF_16
                                                                                   : GROUPS_OF_32;
}

TW_TRAIT int steps_in_group(lane_order order) {
    return order == GROUPS_OF_32 ? 2 : 1;
}

TW_INLINE ivec lane_columns(tw_format format, int step) {
    return LANE_COLUMN(order_of(format), step, vec_lane_numbers() % 4);
}

/* tw_field_at's shift for a step's first lane. */
TW_TRAIT int first_shift(tw_format format, tw_bit_plane plane, int step) {
    return tw_field_at(plane, LANE_COLUMN(order_of(format), step, 0)).shift;
}

/* With VNNI, the nibbles of a group are masked but not shifted down, if they are all that its codes
 * have. So are a nibble's two codes of 2 bits, on any ISA. They are then this many bits too far
 * left. */
TW_TRAIT int code_shift(tw_format format, int step) {
    const tw_format_layout layout = tw_layout_of(format);
    if (code_bits(format) == 2)
        return first_shift(format, layout.low, step) % 4;
    const bool stays = layout.codes == TW_CODES_UNSIGNED && !layout.high.bits &&
                       layout.low.bits == 4 && layout.low.width == 32;
    return stays && TW_INT16_DOT ? first_shift(format, layout.low, step) : 0;
}

/* q = code - code_bias */
TW_TRAIT int code_bias(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    return layout.codes == TW_CODES_UNSIGNED ? layout.bias
           : layout.codes == TW_CODES_E2M1   ? 12
                                             : 128;
}

/* The bytes of a plane that hold a step, with every lane's bits at first_shift. Where it can, this
 * loads runs of 32 bytes and takes half of each, which lets the compiler share the loads with
 * another step. */
TW_INLINE void load_plane(tw_format format, tw_bit_plane plane, const char *const rows[], int step,
                          uvec to[4]) {
    REQUIRE_TRAIT(plane.width % 16 == 0);
    const int block = block_columns(format);
    const bool takes_half = order_of(format) == GROUPS_OF_32 && block * plane.bits % 256 == 0;
    const int half =
        takes_half ? (tw_field_at(plane, 16 * step % block).byte - plane.at) / 16 % 2 : 0;
    int at[4];
    TW_UNROLL
    for (int i = 0; i < 4; i++) {
        const int column = LANE_COLUMN(order_of(format), step, i);
        const int byte = tw_field_at(plane, column % block).byte - 16 * half;
        REQUIRE_TRAIT(!takes_half || (byte - plane.at) % 32 == 0);
        REQUIRE_TRAIT(tw_field_at(plane, column).shift >= first_shift(format, plane, step));
        at[i] = (int)tw_value_bytes(format, column) + byte;
    }
    uvec runs[8];
    u8_load_transposed(runs, rows, at, takes_half ? 32 : 16);
    const ivec shifts = lane_columns(format, step) / plane.width * plane.bits % 8;
    TW_UNROLL
    for (int j = 0; j < 4; j++)
        to[j] = runs[4 * half + j] >> (uvec)(shifts - first_shift(format, plane, step));
}

/* The first 16 bytes of four short blocks, `apart` columns from each other, as one block to a lane.
 */
TW_INLINE void load_headers(tw_format format, const char *const rows[], int column, int apart,
                            uvec to[4]) {
    int at[4];
    TW_UNROLL
    for (int i = 0; i < 4; i++)
        at[i] = (int)tw_value_bytes(format, column + i * apart);
    u8_load_transposed(to, rows, at, 16);
}

/* load_plane for nibbles in runs of 8 bytes, of which two neighbouring lanes share 16. */
TW_INLINE void load_nibble_runs(tw_format format, const char *const rows[], int step, uvec to[4]) {
    const tw_format_layout layout = tw_layout_of(format);
    u8vec pairs[2];
    TW_UNROLL
    for (int i = 0; i < 2; i++) {
        const int column = LANE_COLUMN_16(step, 2 * i);
        pairs[i] =
            u8_load_rows(rows, (int)tw_value_bytes(format, column) +
                                   tw_field_at(layout.low, column % layout.block_columns).byte);
    }
    TW_UNROLL
    for (int j = 0; j < 4; j++)
        to[j] = (uvec)u8_deinterleave(pairs[0], pairs[1], j % 2) >> j / 2 * 4;
}

/* load_plane for a fifth bit of each code, which a block of 32 has in one word. Each byte gets a
 * copy of the byte that has its bit. */
TW_INLINE void load_fifth_bits(tw_format format, const char *const rows[], int step, uvec to[4]) {
    const int at = tw_layout_of(format).high.at;
    uvec headers[4];
    load_headers(format, rows, step / 2 * 32, 64, headers);
    TW_UNROLL
    for (int j = 0; j < 4; j++) {
        const int byte = at + step % 2 * 2 + j / 2;
        to[j] = (uvec)u8_shuffle((u8vec)headers[byte / 4],
                                 (u8vec)((vec_lane_numbers() % 4 * 4 + byte % 4) * 0x01010101));
    }
}

/* Moves the bits of each byte at position `from` to position `to`, and leaves others about them. */
TW_INLINE uvec move_bits(uvec x, int from, int to) {
    return from > to ? x >> (from - to) : x << (to - from);
}

TW_INLINE uint32_t low_bits_of_bytes(int bits) {
    return ((1u << bits) - 1) * 0x01010101;
}

/* Joins the low bits of codes, which are in place, to their high bits at position `from`. */
TW_INLINE uvec join_planes(tw_format_layout layout, uvec low, uvec high, int from) {
    const uint32_t low_mask = low_bits_of_bytes(layout.low.bits),
                   high_mask = low_bits_of_bytes(layout.high.bits);
    if (LANES < 16 || layout.low.bits != 4)
        return (low & low_mask) |
               (move_bits(high, from, layout.low.bits) & high_mask << layout.low.bits);
    /* One mask serves the fields in both nibbles, and a ternary select then drops the other one. */
    const uvec moved = move_bits(high & high_mask * 0x11 << from % 4, from, 4);
    return ((low ^ moved) & low_mask) ^ moved;
}

typedef struct step_planes {
    uvec low[4], high[4];
} step_planes;

/* Loads a step of the 256 columns at `rows`. */
TW_INLINE void load_step(tw_format format, const char *const rows[], int step, step_planes *to) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.low.width == 8)
        load_nibble_runs(format, rows, step, to->low);
    else
        load_plane(format, layout.low, rows, step, to->low);
    if (layout.high.width == 1)
        load_fifth_bits(format, rows, step, to->high);
    else if (layout.high.bits)
        load_plane(format, layout.high, rows, step, to->high);
}

/* Vector j of a step's codes. */
TW_INLINE u8vec lane_codes(tw_format format, const step_planes *planes, int step, int j) {
    const tw_format_layout layout = tw_layout_of(format);
    const int kept = code_shift(format, step);
    const uvec low = move_bits(planes->low[j], first_shift(format, layout.low, step), kept);
    if (layout.high.width == 1) {
        const u8vec bits = (u8vec)((uvec){0} + (0x08040201u << j % 2 * 4));
        return (u8vec)(low & low_bits_of_bytes(4)) |
               ((u8vec)(((u8vec)planes->high[j] & bits) == bits) & 16);
    }
    const u8vec codes =
        (u8vec)(layout.high.bits ? join_planes(layout, low, planes->high[j],
                                               first_shift(format, layout.high, step))
                                 : low & low_bits_of_bytes(layout.low.bits) << kept);
    if (layout.codes == TW_CODES_INT8)
        return codes ^ 0x80;
    if (layout.codes == TW_CODES_IQ4 || layout.codes == TW_CODES_E2M1)
        return u8_shuffle(u8_repeat(nibble_codebook(format)) + (uint8_t)code_bias(format), codes);
    REQUIRE_TRAIT(layout.codes == TW_CODES_UNSIGNED);
    return codes;
}
