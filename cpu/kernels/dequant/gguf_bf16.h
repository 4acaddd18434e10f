/* Dequantises GGUF blocks straight to bfloat16, on ISAs with TW_BF16_DOT. It gives the bits of
 * dequant_vec_pair and a rounding, in about half the instructions. A weight is s q - m, where a
 * group's factors s = d scale and m = dmin min are exact in float32.
 *
 * With codes of up to 4 bits, the weights that a group can hold are computed and rounded once, and
 * its codes look them up. A table of 16 is [codes][groups], so narrow codes share one among 2 or 4
 * groups. Wider codes are assembled as bytes, 64 at a time, and then converted. */
#pragma once

#include "cpu/kernels/dequant/lane_scales.h"

/* A super-block's s for each group, and then its m for each, if it has mins. */
typedef struct float_factors {
    _Alignas(64) float at[32];
} float_factors;

TW_TRAIT bool looks_up_weights(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    return layout.block_bytes && layout.bits <= 4 && tw_d_columns(format) >= 32;
}

TW_TRAIT bool dequantises_to_bf16(tw_format format) {
    return looks_up_weights(format) || tw_has_group_scales(format) || format == TW_FORMAT_Q8_0;
}

enum { FACTOR_ROWS = LANES / 4 };

TW_INLINE void unpack_block_factors(tw_format format, const char *block, float_factors *to) {
    const tw_format_layout layout = tw_layout_of(format);
    const bytes16 integers = load_group_integers(format, block);
    const vec d = vec_splat_f16(block + layout.d_at);
    if (layout.mins == TW_MINS_NIBBLES)
        vec_store(&to->at[16], nibble_mins(format, block, 0));
    vec_store(to->at, __builtin_convertvector(ivec_load_bytes(&integers), vec) * d);
    __asm__("" : "+m"(*to));
}

/* Unpacks the factors of FACTOR_ROWS super-blocks. Q4_K's and Q5_K's take fewer instructions when
 * they share a vector. This has a long latency, so callers do it early. */
TW_INLINE void unpack_float_factors(tw_format format, const char *const blocks[],
                                    float_factors to[]) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.groups.kind != TW_GROUP_SCALES_PACKED6) {
        for (int i = 0; i < FACTOR_ROWS; i++)
            unpack_block_factors(format, blocks[i], &to[i]);
        return;
    }
    REQUIRE_TRAIT(layout.d_at == 0 && layout.dmin_at == 2);
    const ivec lanes = vec_lane_numbers();
    const u8vec headers = u8_load_rows(blocks, 0);
    const vec d = u8_widen_f16(headers, 0);
    _Alignas(64) int8_t integers[FACTOR_ROWS][16];
    vec_store(integers, (vec)pick_lanes(unpack_packed6(headers, layout.groups.at),
                                        lanes % 2 * 2 + lanes % 4 / 2));
    __asm__("" : "+m"(integers)); /* Widening from memory takes half the shuffles. */
    TW_UNROLL
    for (int i = 0; i < FACTOR_ROWS; i++) {
        vec_store(to[i].at, __builtin_convertvector(ivec_load_bytes(integers[i]), vec) *
                                vec_pair_pick((vec_pair){{d, d}}, 4 * i + lanes / 8));
        __asm__("" : "+m"(to[i]));
    }
}

/* s q - m, where the lanes take turns among `groups` groups, from the one that has `column`. */
TW_INLINE vec scale_codes(tw_format format, const char *block, const float_factors *factors,
                          int column, int groups, vec q) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.mins == TW_MINS_ADDED)
        return vec_fma(q, splat_d(format, block, column), vec_splat_f16(block + layout.dmin_at));
    if (!tw_has_group_scales(format))
        return q * splat_d(format, block, column);
    const float *s = &factors->at[column / layout.groups.columns];
    const size_t bytes = groups * sizeof *s;
    if (!tw_has_mins(format))
        return q * (vec)repeat_bytes(s, bytes);
    return vec_fma(q, (vec)repeat_bytes(s, bytes),
                   -(vec)repeat_bytes(s + SUPER_BLOCK / layout.groups.columns, bytes));
}

/* The codes of the vector pair at `column`, at bit position `to`. */
TW_INLINE i16vec load_codes(tw_format format, const char *block, int column, int to) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.low.width == 16) {
        const u16vec elements = (u16vec)(vec_lane_numbers() * 0x20002 + 0x10000);
        const u8vec bytes = repeat_bytes(block + tw_field_at(layout.low, column).byte, 16);
        return (i16vec)((u16vec)u8_shuffle(bytes, (u8vec)(elements % 16)) >> elements / 16 * 4 &
                        15);
    }
    const i16vec low = plane_int16(block, layout.low, column, to);
    return layout.high.bits ? low | plane_int16(block, layout.high, column, to + layout.low.bits)
                            : low;
}

TW_INLINE void look_up_weights(tw_format format, uint16_t *restrict to, const char *block,
                               const float_factors *factors) {
    const tw_format_layout layout = tw_layout_of(format);
    const int place = 4 - layout.bits, groups = 1 << place;
    REQUIRE_TRAIT((groups > 1) == (layout.groups.columns == 16));
    const bytes16 integers = nibble_codebook(format);
    vec q = {0};
    for (int i = 0; i < 16; i++)
        q[i] = integers[i >> place];
    UNROLL_VEC_PAIRS
    for (int column = 0; column < layout.block_columns; column += VEC_PAIR) {
        const ivec group = (column / 16 + vec_lane_numbers() / 8) % groups * 0x10001;
        const vec table = scale_codes(format, block, factors, column & -16 * groups, groups, q);
        vec_store(&to[column],
                  bf16x2_pick(table, load_codes(format, block, column, place) | (i16vec)group));
    }
}

TW_INLINE void convert_weights(tw_format format, uint16_t *to, const char *block,
                               const float_factors *factors) {
    const tw_format_layout layout = tw_layout_of(format);
    _Alignas(64) int8_t assembled[SUPER_BLOCK];
    const int8_t *q = (const int8_t *)block + layout.low.at;
    if (layout.codes != TW_CODES_INT8) {
        UNROLL_VEC_PAIRS
        for (int column = 0; column < SUPER_BLOCK; column += 4 * LANES)
            vec_store(&assembled[column],
                      (vec)(load_code_bytes(format, block, column) - (uint8_t)layout.bias));
        __asm__("" : "+m"(assembled)); /* Widening from memory takes half the shuffles. */
        q = assembled;
    }
    UNROLL_VEC_PAIRS
    for (int column = 0; column < layout.block_columns; column += VEC_PAIR) {
        vec w[2];
        TW_UNROLL
        for (int i = 0; i < 2; i++)
            w[i] =
                scale_codes(format, block, factors, column + i * LANES, 1,
                            __builtin_convertvector(ivec_load_bytes(&q[column + i * LANES]), vec));
        vec_store(&to[column], bf16x2_concatenate(w[0], w[1]));
    }
}

/* Dequantises one block of a format that dequantises_to_bf16. */
TW_INLINE void dequant_block_to_bf16(tw_format format, uint16_t *to, const char *block,
                                     const float_factors *factors) {
    if (looks_up_weights(format))
        look_up_weights(format, to, block, factors);
    else
        convert_weights(format, to, block, factors);
}
