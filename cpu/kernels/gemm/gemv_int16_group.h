/* The packed tokens of the int16 GEMV, which its two loops share. */
#pragma once

#include "cpu/kernels/gemm/gemv_rows.h"
#include "cpu/kernels/gemm/quantise.h"

#define HAS_BYTE_LOOP (TW_LANES >= 8)
#define HAS_WIDENED_LOOP (!TW_INT16_DOT)

/* Without VNNI, signed bytes are widened faster than they are transposed. */
TW_TRAIT bool multiplies_bytes(tw_format format) {
    return HAS_BYTE_LOOP && (TW_INT16_DOT || tw_layout_of(format).codes != TW_CODES_INT8);
}

/* A quantisation group as 256 high + low in signed bytes, in one of lane_codes.h's orders. Each 16
 * bytes go with one vector of codes. */
typedef struct byte_planes {
    _Alignas(64) bytes16 bytes[2][16]; /* Low, then high. */
    vec4 sums[4];                      /* The sum of x over each lane's groups. */
} byte_planes;

enum { WORD_PLANES = 2 };

/* One quantisation group of a packed token. */
typedef struct int16_group {
#if HAS_WIDENED_LOOP
    int16_t x[QUANT_GROUP];
#endif
#if HAS_BYTE_LOOP
    /* For each lane_order, and then without VNNI as int16. A partial group is at their end. */
    byte_planes planes[WORD_PLANES + !TW_INT16_DOT];
#else
    /* For the mins, at min_index: the sum of each 16 of x, and of each 32. */
    _Alignas(64) float sums_of_16[16], sums_of_32[16];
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
