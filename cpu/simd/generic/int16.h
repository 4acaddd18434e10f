/* Defines, in plain C, the operations that dequantise and multiply weights. Most are on vectors of
 * 2 LANES int16. */
#pragma once

#include "common/formats/formats.h"

/* Widens 2 LANES bytes. */
static inline i16vec i16_load_bytes(const void *from, bool is_signed) {
    i16vec x = {0};
    for (int i = 0; i < 2 * LANES; i++)
        x[i] = (int16_t)(is_signed ? ((const int8_t *)from)[i] : ((const uint8_t *)from)[i]);
    return x;
}

/* Widens 2 LANES unsigned bytes, which are the entries of `table` at `indices`. An entry has
 * `width` bytes, which is 4 or 8. */
static inline i16vec i16_gather_bytes(const char *table, const uint16_t *indices, int width) {
    uint8_t bytes[2 * LANES];
    for (int i = 0; i < 2 * LANES / width; i++)
        memcpy(&bytes[i * width], table + (size_t)indices[i] * width, (size_t)width);
    return i16_load_bytes(bytes, false);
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

/* Negates x[i] if bit 8 + i % 8 of bits[i] is set. An even bits[i] gives any value. */
static inline i16vec i16_negate_by_bits(i16vec x, u16vec bits) {
    u16vec own = {0};
    for (int i = 0; i < 2 * LANES; i++)
        own[i] = (uint16_t)(0x100 << i % 8);
    const u16vec is_set = (u16vec)((bits & own) == own);
    return (i16vec)(((u16vec)x ^ is_set) - is_set);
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
