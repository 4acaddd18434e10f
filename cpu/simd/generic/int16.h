/* Defines, in plain C, the operations that dequantise and multiply weights. Most are on vectors of
 * 2 LANES int16. */
#pragma once

#include "common/formats/formats.h"

/* Widens 2 LANES bytes. */
static inline i16vec i16_load_bytes(const void *from, bool is_signed) {
    uint8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, from, sizeof bytes);
    const u16vec x = __builtin_convertvector(bytes, u16vec);
    return is_signed ? (i16vec)(x << 8) >> 8 : (i16vec)x;
}

/* Loads the entries of `table` at `indices`. An entry has `width` bytes, which is 4 or 8. */
static inline u8vec u8_gather(const char *table, const uint16_t *indices, int width) {
    uvec x = {0};
    TW_UNROLL
    for (int i = 0; i < LANES; i++) {
        uint32_t four;
        memcpy(&four, table + (size_t)indices[4 * i / width] * width + 4 * i % width, sizeof four);
        x[i] = four;
    }
    return (u8vec)x;
}

/* Looks up 2 LANES nibbles in `table`. The 16 bytes at `from` hold 32 nibbles: the low ones, then
 * the high ones. It starts at number `first`, which is a multiple of 2 LANES. */
static inline i16vec i16_look_up(bytes16 table, const void *from, int first) {
    i16vec x = {0};
    for (int i = 0, n = first; i < 2 * LANES; i++, n++)
        x[i] = (int16_t)table[((const uint8_t *)from)[n % 16] >> n / 16 * 4 & 15];
    return x;
}

/* Rounds to nearest even: first[0], ..., second[LANES - 1]. A float beyond int16 gives any value.
 */
static inline i16vec i16_round(vec first, vec second) {
    i16vec x = {0};
    for (int i = 0; i < 2 * LANES; i++) {
        const float rounded = (i < LANES ? first : second)[i % LANES] + 0x1.8p23f;
        x[i] = (int16_t)(tw_float_bits){rounded}.bits;
    }
    return x;
}

/* Negates x[i] if bit i of the LANES / 2 bytes at `bits` is set. */
static inline u8vec u8_negate_by_bits(u8vec x, const uint8_t *bits) {
    typedef uint64_t eights __attribute__((vector_size(sizeof x)));
    eights own = {0};
    for (int i = 0; i < LANES / 2; i++)
        own[i] = bits[i] * 0x0101010101010101u & 0x8040201008040201;
    const u8vec is_set = (u8vec)((u8vec)own != 0);
    return (x ^ is_set) - is_set;
}

/* a[2 i] b[2 i] + a[2 i + 1] b[2 i + 1] */
static inline ivec i16_madd(i16vec a, i16vec b) {
    uvec products = {0};
    for (int i = 0; i < 2 * LANES; i++)
        products[i / 2] += (uint32_t)(a[i] * b[i]);
    return (ivec)products;
}

/* sums + i16_madd(a, b). Both operations wrap around. */
static inline ivec i16_dot(i16vec a, i16vec b, ivec sums) {
    return (ivec)((uvec)sums + (uvec)i16_madd(a, b));
}

/* These two convert the first (0) or last (1) LANES elements, as integers or as float16 bits. */
static inline vec i16_to_floats(i16vec x, int half) {
    vec y = {0};
    for (int i = 0; i < LANES; i++)
        y[i] = x[half * LANES + i];
    return y;
}

static inline vec i16_as_f16(i16vec x, int half) {
    return vec_load_f16((const char *)&x + half * sizeof x / 2);
}

/* Widens LANES signed bytes. */
static inline ivec ivec_load_bytes(const void *from) {
    ivec y = {0};
    for (int i = 0; i < LANES; i++)
        y[i] = (int32_t)((const int8_t *)from)[i];
    return y;
}

static inline vec vec_splat_f16(const void *from) {
    return vec_splat(tw_load_float(from, TW_FLOAT16));
}

/* Widens LANES FP4 (E2M1) numbers from LANES / 2 bytes, the low nibble of each first. */
static inline vec vec_load_e2m1(const void *from) {
    vec x = {0};
    for (int i = 0; i < LANES; i++)
        x[i] = tw_load_number((const char *)from + i / 2, TW_FLOAT4_E2M1_X2, i);
    return x;
}
