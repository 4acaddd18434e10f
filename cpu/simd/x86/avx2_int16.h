/* The operations of generic/int16.h on AVX2, with AVX-VNNI under TW_INT16_DOT. */
#pragma once

#include <immintrin.h>

#include "cpu/simd/x86/gather.h"

TW_INLINE i16vec i16_load_bytes(const void *from, bool is_signed) {
    const __m128i x = _mm_loadu_si128(from);
    return (i16vec)(is_signed ? _mm256_cvtepi8_epi16(x) : _mm256_cvtepu8_epi16(x));
}

TW_INLINE u8vec u8_gather(const char *table, const uint16_t *indices, int width) {
    return (u8vec)gather_32_bytes(table, indices, width);
}

TW_INLINE i16vec i16_look_up(bytes16 table, const void *from, int first) {
    const __m128i nibbles = _mm_srli_epi16(_mm_loadu_si128(from), first / 4) & _mm_set1_epi8(15);
    return (i16vec)_mm256_cvtepi8_epi16(_mm_shuffle_epi8((__m128i)table, nibbles));
}

TW_INLINE i16vec i16_round(vec first, vec second) {
    const __m256i quarters =
        _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
    return (i16vec)_mm256_permute4x64_epi64(quarters, 0xd8);
}

/* Adding 127 makes a byte negative if its own bit is set, and positive otherwise. */
TW_INLINE u8vec u8_negate_by_bits(u8vec x, const uint8_t *bits) {
    const __m256i spread = _mm256_shuffle_epi8((__m256i)vec_broadcast(bits),
                                               (__m256i)(vec_lane_numbers() / 2 * 0x01010101));
    const u8vec own = (u8vec)(spread & _mm256_set1_epi64x((int64_t)0x8040201008040201));
    return (u8vec)_mm256_sign_epi8((__m256i)x, (__m256i)(own + 127));
}

TW_INLINE ivec i16_madd(i16vec a, i16vec b) {
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

/* Left to itself, gcc regroups a chain of these sums and runs out of registers. */
TW_INLINE ivec i16_dot(i16vec a, i16vec b, ivec sums) {
#if TW_INT16_DOT
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(i16_madd(a, b)));
#endif
    return sums;
}

TW_INLINE __m128i i16_half(i16vec x, int half) {
    return half ? _mm256_extracti128_si256((__m256i)x, 1) : _mm256_castsi256_si128((__m256i)x);
}

TW_INLINE vec i16_to_floats(i16vec x, int half) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(i16_half(x, half)));
}

TW_INLINE vec i16_as_f16(i16vec x, int half) {
    return _mm256_cvtph_ps(i16_half(x, half));
}

TW_INLINE ivec ivec_load_bytes(const void *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

TW_INLINE vec vec_splat_f16(const void *from) {
    int16_t bits;
    memcpy(&bits, from, sizeof bits);
    return _mm256_cvtph_ps(_mm_set1_epi16(bits));
}

TW_INLINE vec vec_load_e2m1(const void *from) {
    const uvec codes = (uvec)vec_broadcast(from) >> (uvec){0, 4, 8, 12, 16, 20, 24, 28};
    const vec sizes = _mm256_permutevar8x32_ps((vec){0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, (__m256i)codes);
    return (vec)((uvec)sizes | (codes << 28 & 0x80000000));
}
