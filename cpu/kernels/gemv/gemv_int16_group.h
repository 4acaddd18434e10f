/* The packed tokens of the int16 GEMV, which its two loops share. With TW_INT8_TOKENS they are
 * those of gemv_int8.c instead. */
#pragma once

#include "cpu/kernels/gemm/quantise.h"
#include "cpu/kernels/gemv/gemv_rows.h"

#ifndef TW_INT8_TOKENS
#define TW_INT8_TOKENS 0
#endif
#define HAS_BYTE_LOOP (TW_LANES >= 8)
#define HAS_WIDENED_LOOP (!TW_INT16_DOT && !TW_INT8_TOKENS)

enum { X_PLANES = TW_INT8_TOKENS ? 1 : 2, LARGEST_BIAS = 32 };

/* Without VNNI, signed bytes are widened faster than they are transposed. */
TW_TRAIT bool multiplies_bytes(tw_format format) {
    return HAS_BYTE_LOOP && (TW_INT16_DOT || tw_layout_of(format).codes != TW_CODES_INT8);
}

/* Without VNNI, codes of 8 bits are multiplied as int16 whatever x is. */
TW_TRAIT bool gains_from_int8(tw_format format) {
    return tw_layout_of(format).cpu == TW_CPU_INT16 && (TW_INT16_DOT || code_bits(format) < 8);
}

/* A quantisation group as 256 high + low in signed bytes, or for int8 as the low plane alone, in
 * one of lane_codes.h's orders. Each 16 bytes go with one vector of codes. */
typedef struct byte_planes {
    _Alignas(64) bytes16 bytes[X_PLANES][16]; /* Low, then high. */
    vec4 sums[4];                             /* The sum of x over each lane's groups. */
#if TW_INT8_TOKENS
    vec4 scales[4], scaled_sums[4]; /* Their scales within the quantisation group. */
#if !TW_INT16_DOT
    bytes16 offsets[4]; /* -LARGEST_BIAS times the sum of x that each int16 lane takes in a step. */
#endif
#endif
} byte_planes;

enum { WORD_PLANES = 2 };

/* One quantisation group of a packed token. */
typedef struct int16_group {
#if HAS_WIDENED_LOOP
    int16_t x[QUANT_GROUP];
#endif
#if HAS_BYTE_LOOP
    /* For each lane_order, and then without VNNI as int16. A partial group is at their end. */
    byte_planes planes[WORD_PLANES + HAS_WIDENED_LOOP];
#else
    /* For the mins, at min_index: the sum of each 16 of x, and of each 32. */
    _Alignas(64) float sums_of_16[16], sums_of_32[16];
#endif
#if HAS_BYTE_LOOP && HAS_WIDENED_LOOP
    bytes16 short_sums[2]; /* The sums of GROUPS_OF_16 as int16, if they all fit. */
    bool sums_fit;
#endif
    float scale;
} int16_group;

TW_INLINE const int16_group *packed_group(const gemv_args *args, int token, int number) {
    return (const int16_group *)args->x[token] + number;
}

/* Whether a quantisation group has several of the format's blocks, and not one super-block. */
TW_TRAIT bool has_short_blocks(tw_format format) {
    REQUIRE_TRAIT(QUANT_GROUP % block_columns(format) == 0);
    return block_columns(format) < QUANT_GROUP;
}
