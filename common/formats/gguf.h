/* The scalar definition of GGUF's blocks, driven by the traits. Also compiled as CUDA.
 *
 * Every weight is d (scale q) - dmin min. The factors d and dmin belong to the block, the
 * integers scale and min to a group of 16 or 32 weights within it, and the integer q to the weight.
 * Both products are exact in float32. */
#pragma once

#include "common/formats/grids.h"

/* `stride` is the distance between the block's bytes, which is 1 unless the tensor is strided. */
typedef struct tw_gguf_block {
    const char *data;
    int64_t stride;
} tw_gguf_block;

/* The int8 entries of a grid. Strides are in bytes. */
typedef struct tw_gguf_grid {
    const char *data;
    int64_t entry_stride, stride;
} tw_gguf_grid;

/* The position of one weight's bits within a block: (block[byte] >> shift) & mask. */
typedef struct tw_gguf_field {
    int byte, shift;
} tw_gguf_field;

TW_TRAIT tw_gguf_field tw_field_at(tw_bit_plane plane, int column) {
    const int per_byte = 8 / plane.bits;
    return (tw_gguf_field){plane.at + column / (plane.width * per_byte) * plane.width +
                               column % plane.width,
                           column / plane.width % per_byte * plane.bits};
}

enum { TW_SPLIT6_BIAS = 32 };

/* The non-linear 4-bit codebook of IQ4_XS and IQ4_NL. */
#define TW_IQ4_CODEBOOK {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}

/* Twice the values of e2m1. */
#define TW_E2M1_CODEBOOK {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}

/* Reads up to 4 bytes as a little-endian integer. */
TW_PORTABLE uint32_t tw_gguf_bytes(tw_gguf_block block, int first, int count) {
    uint32_t bits = 0;
    if (block.stride == 1)
        memcpy(&bits, block.data + first, (size_t)count);
    else
        for (int i = 0; i < count; i++)
            bits |= (uint32_t)(uint8_t)block.data[(first + i) * block.stride] << 8 * i;
    return bits;
}

/* Unpacks the 8 scales (`which` is 0) or 8 mins (1) of the 12 bytes at `at` to a byte each. Bytes 0
 * to 3 hold the first four scales and bytes 4 to 7 the first four mins. The last four of each have
 * a nibble in bytes 8 to 11, and their top two bits in the spare bits of the first four. */
TW_PORTABLE uint64_t tw_unpack_packed6(tw_gguf_block block, int at, int which) {
    const uint32_t own = tw_gguf_bytes(block, at + 4 * which, 4);
    const uint32_t nibbles = tw_gguf_bytes(block, at + 8, 4) >> 4 * which;
    return (own & 0x3f3f3f3f) | (uint64_t)((nibbles & 0x0f0f0f0f) | (own >> 2 & 0x30303030)) << 32;
}

/* Unpacks the 8 scales of the 6 bytes at `at` to a byte each, still biased by TW_SPLIT6_BIAS. Two
 * bytes hold their top bit pairs, and the next four their low nibbles. */
TW_PORTABLE uint64_t tw_unpack_split6(tw_gguf_block block, int at) {
    uint64_t low = tw_gguf_bytes(block, at + 2, 4), high = tw_gguf_bytes(block, at, 2);
    low = (low | low << 16) & 0x0000ffff0000ffff;
    low = (low | low << 8) & 0x00ff00ff00ff00ff;
    low = (low | low << 4) & 0x0f0f0f0f0f0f0f0f;
    high = (high | high << 24) & 0x000000ff000000ff;
    high = (high | high << 12) & 0x000f000f000f000f;
    return low | ((high | high << 6) & 0x0303030303030303) << 4;
}

/* Unpacks scales 8 `half` to 8 `half` + 7 of the 12 bytes at `at` to a byte each, still biased by
 * TW_SPLIT6_BIAS. Eight bytes hold the low nibbles of all 16, and the next four their top bit
 * pairs. */
TW_PORTABLE uint64_t tw_unpack_planes6(tw_gguf_block block, int at, int half) {
    const uint64_t low = tw_gguf_bytes(block, at, 4) | (uint64_t)tw_gguf_bytes(block, at + 4, 4)
                                                           << 32;
    const uint64_t high = tw_gguf_bytes(block, at + 8, 4) >> 4 * half;
    return (low >> 4 * half & 0x0f0f0f0f0f0f0f0f) |
           ((high & 0x03030303) << 4 | (high & 0x0c0c0c0c) << 34);
}

/* Half of 2^(x - 127), which is subnormal for 0 and 1. */
TW_PORTABLE float tw_half_of_e8m0(uint32_t x) {
    return (tw_float_bits){.bits = x < 2 ? 0x200000u << x : (x - 1) << 23}.value;
}

TW_PORTABLE float tw_from_ue4m3(uint32_t x) {
    return x == 0x7f ? 0 : tw_from_f16((uint16_t)((x & 0x7f) << 7)) * 0x1p8f;
}

/* Part of the scalar definition. It is always inlined, so that a constant format folds away. The
 * switches below have no default, so -Wswitch finds a kind that has no definition. */
#define TW_DEFINITION TW_PORTABLE __attribute__((always_inline))

TW_DEFINITION int tw_gguf_bits(tw_gguf_block block, tw_bit_plane plane, int column) {
    if (!plane.bits)
        return 0;
    const tw_gguf_field field = tw_field_at(plane, column);
    return (int)tw_gguf_bytes(block, field.byte, 1) >> field.shift & ((1 << plane.bits) - 1);
}

/* Field `number`. It lies in one byte or in two. */
TW_DEFINITION int tw_gguf_field_of(tw_gguf_block block, tw_bit_fields fields, int number) {
    if (!fields.bits)
        return 0;
    const unsigned first = (unsigned)tw_field_bit(fields, number), last = first + fields.bits - 1;
    const uint32_t bits =
        tw_gguf_bytes(block, (int)(first / 8), 1) | tw_gguf_bytes(block, (int)(last / 8), 1) << 8;
    return (int)(bits >> first % 8) & ((1 << fields.bits) - 1);
}

TW_DEFINITION int tw_grid_q(tw_grid_layout layout, tw_gguf_block block, tw_gguf_grid grid,
                            int column) {
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a format with a grid has a width. */
    const int entry = column / layout.width;
    const int index = tw_gguf_field_of(block, layout.low, entry) |
                      tw_gguf_field_of(block, layout.high, entry) << layout.low.bits;
    const int8_t q =
        (int8_t)grid.data[index * grid.entry_stride + column % layout.width * grid.stride];
    int signs = tw_gguf_field_of(block, layout.signs, column / 8);
    if (layout.signs.bits == TW_SIGNS_DELTA)
        return 8 * q + 1 - 2 * signs;
    if (layout.signs.bits == TW_SIGNS_PARITY)
        signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7;
    return signs >> column % 8 & 1 ? -q : q;
}

TW_DEFINITION int tw_gguf_q(tw_format format, tw_gguf_block block, tw_gguf_grid grid, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    const int code = tw_gguf_bits(block, layout.low, column) |
                     tw_gguf_bits(block, layout.high, column) << layout.low.bits;
    switch (layout.codes) {
    case TW_CODES_UNSIGNED:
        return code - layout.bias;
    case TW_CODES_INT8:
        return (int8_t)code;
    case TW_CODES_IQ4: {
        const int8_t codebook[] = TW_IQ4_CODEBOOK;
        return codebook[code];
    }
    case TW_CODES_E2M1: /* The magnitudes of TW_E2M1_CODEBOOK are the nibbles of this constant. */
        return (int)(0xc8643210 >> (code & 7) * 4 & 15) * (code & 8 ? -1 : 1);
    case TW_CODES_GRID:
        return tw_grid_q(tw_grid_of(format), block, grid, column);
    }
    __builtin_unreachable();
}

TW_DEFINITION int tw_gguf_group_scale(tw_format format, tw_gguf_block block, int column) {
    const tw_group_scales groups = tw_layout_of(format).groups;
    switch (groups.kind) {
    case TW_GROUP_SCALES_NONE:
        return 1;
    case TW_GROUP_SCALES_INT8:
        return (int8_t)tw_gguf_bytes(block, groups.at + column / groups.columns, 1);
    case TW_GROUP_SCALES_PACKED6:
        return (uint8_t)(tw_unpack_packed6(block, groups.at, 0) >> column / groups.columns * 8);
    case TW_GROUP_SCALES_SPLIT6:
        return (uint8_t)(tw_unpack_split6(block, groups.at) >> column / groups.columns * 8) -
               TW_SPLIT6_BIAS;
    case TW_GROUP_SCALES_PLANES6: {
        const int group = column / groups.columns;
        return (uint8_t)(tw_unpack_planes6(block, groups.at, group / 8) >> group % 8 * 8) -
               TW_SPLIT6_BIAS;
    }
    case TW_GROUP_SCALES_NIBBLES:
        return (int)tw_gguf_bytes(block, groups.at + column / groups.columns, 1) & 15;
    case TW_GROUP_SCALES_ODD:
        return 2 * tw_gguf_field_of(block, tw_grid_of(format).scales, column / groups.columns) + 1;
    }
    __builtin_unreachable();
}

TW_DEFINITION float tw_gguf_d(tw_format format, tw_gguf_block block, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    const float unit = 1.0f / (float)(1 << layout.d_shift);
    switch (layout.d_kind) {
    case TW_D_FLOAT16:
        return tw_from_f16((uint16_t)tw_gguf_bytes(block, layout.d_at, 2)) * unit;
    case TW_D_E8M0:
        return tw_half_of_e8m0(tw_gguf_bytes(block, layout.d_at, 1)) * (2 * unit);
    case TW_D_UE4M3:
        return tw_from_ue4m3(tw_gguf_bytes(block, layout.d_at + column / tw_d_columns(format), 1)) *
               unit;
    case TW_D_TOP_NIBBLES: {
        uint32_t bits = 0;
        for (int i = 0; i < 4; i++)
            bits |= tw_gguf_bytes(block, layout.d_at + 2 * i + 1, 1) >> 4 << 4 * i;
        return tw_from_f16((uint16_t)bits) * unit;
    }
    }
    __builtin_unreachable();
}

TW_DEFINITION int tw_gguf_min(tw_format format, tw_gguf_block block, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    switch (layout.mins) {
    case TW_MINS_NONE:
        return 0;
    case TW_MINS_PACKED6:
        return (uint8_t)(tw_unpack_packed6(block, layout.groups.at, 1) >>
                         column / layout.groups.columns * 8);
    case TW_MINS_NIBBLES:
        return (int)tw_gguf_bytes(block, layout.groups.at + column / layout.groups.columns, 1) >> 4;
    case TW_MINS_ADDED:
        return -1;
    }
    __builtin_unreachable();
}

/* Weight number `column` of a block. */
TW_DEFINITION float tw_gguf_weight(tw_format format, tw_gguf_block block, tw_gguf_grid grid,
                                   int column) {
    const int integer =
        tw_gguf_group_scale(format, block, column) * tw_gguf_q(format, block, grid, column);
    const float weight = tw_gguf_d(format, block, column) * (float)integer;
    if (!tw_has_mins(format))
        return weight;
    const float dmin = tw_from_f16((uint16_t)tw_gguf_bytes(block, tw_layout_of(format).dmin_at, 2));
    return weight - dmin * (float)tw_gguf_min(format, block, column);
}
