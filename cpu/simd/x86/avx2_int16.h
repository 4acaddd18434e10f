/* The operations of generic/int16.h on AVX2, with AVX-VNNI under TW_INT16_DOT. */
#pragma once

#include <immintrin.h>

#include "cpu/simd/x86/gather.h"

TW_INLINE i16vec i16_load_bytes(const void *from, bool is_signed) {
    const __m128i x = _mm_loadu_si128(from);
    return (i16vec)(is_signed ? _mm256_cvtepi8_epi16(x) : _mm256_cvtepu8_epi16(x));
}

TW_INLINE i16vec i16_gather_bytes(const char *table, const uint16_t *indices, int width) {
    const u16vec widening = (u16vec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} | 0x8000;
    return (i16vec)_mm256_shuffle_epi8(gather_16_bytes(table, indices, width), (__m256i)widening);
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

TW_INLINE i16vec i16_negate_by_bits(i16vec x, u16vec bits) {
    u16vec to_top = {128, 64, 32, 16, 8, 4, 2, 1, 128, 64, 32, 16, 8, 4, 2, 1};
    __asm__("" : "+x"(to_top)); /* A compiler may make it a shift, which AVX2 lacks. */
    return (i16vec)_mm256_sign_epi16((__m256i)x, (__m256i)(bits * to_top));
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
