/* The operations of generic/int16.h on AVX-512, with VNNI under TW_INT16_DOT. */
#pragma once

#include <immintrin.h>

#include "cpu/simd/x86/gather.h"

TW_INLINE i16vec i16_load_bytes(const void *from, bool is_signed) {
    const __m256i x = _mm256_loadu_si256(from);
    return (i16vec)(is_signed ? _mm512_cvtepi8_epi16(x) : _mm512_cvtepu8_epi16(x));
}

/* The cores that have AMX also have quick gather instructions. */
TW_INLINE u8vec u8_gather(const char *table, const uint16_t *indices, int width) {
#if TW_MATRIX_UNIT
    const void *from = indices;
    const __m512i zero = _mm512_setzero_si512();
    __mmask16 all = 0xffff;
    __asm__(""
            : "+Yk"(all)); /* gcc would drop the zeroing, and the gather wait for its register. */
    if (width == 4)
        return (u8vec)_mm512_mask_i32gather_epi32(
            zero, all, _mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), table, 4);
    return (u8vec)_mm512_mask_i32gather_epi64(
        zero, (__mmask8)all, _mm256_cvtepu16_epi32(_mm_loadu_si128(from)), table, 8);
#else
    return (u8vec)_mm512_inserti64x4(_mm512_castsi256_si512(gather_32_bytes(table, indices, width)),
                                     gather_32_bytes(table, indices + 32 / width, width), 1);
#endif
}

TW_INLINE i16vec i16_look_up(bytes16 table, const void *from, int first) {
    (void)first;
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
    const __m256i nibbles =
        _mm256_srlv_epi64(twice, _mm256_set_epi64x(4, 4, 0, 0)) & _mm256_set1_epi8(15);
    return (i16vec)_mm512_cvtepi8_epi16(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), nibbles));
}

TW_INLINE i16vec i16_round(vec first, vec second) {
    const __m512i eighths =
        _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
    return (i16vec)_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), eighths);
}

TW_INLINE u8vec u8_negate_by_bits(u8vec x, const uint8_t *bits) {
    __mmask64 mask;
    memcpy(&mask, bits, sizeof mask);
    return (u8vec)_mm512_mask_sub_epi8((__m512i)x, mask, _mm512_setzero_si512(), (__m512i)x);
}

TW_INLINE ivec i16_madd(i16vec a, i16vec b) {
    return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

/* Left to itself, gcc regroups a chain of these sums and runs out of registers. */
TW_INLINE ivec i16_dot(i16vec a, i16vec b, ivec sums) {
#if TW_INT16_DOT
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(i16_madd(a, b)));
#endif
    return sums;
}

TW_INLINE __m256i i16_half(i16vec x, int half) {
    return half ? _mm512_extracti64x4_epi64((__m512i)x, 1) : _mm512_castsi512_si256((__m512i)x);
}

TW_INLINE vec i16_to_floats(i16vec x, int half) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(i16_half(x, half)));
}

TW_INLINE vec i16_as_f16(i16vec x, int half) {
    return _mm512_cvtph_ps(i16_half(x, half));
}

TW_INLINE ivec ivec_load_bytes(const void *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

TW_INLINE vec vec_splat_f16(const void *from) {
    int16_t bits;
    memcpy(&bits, from, sizeof bits);
    return _mm512_cvtph_ps(_mm256_set1_epi16(bits));
}

/* The product leaves each byte in one lane, and its high nibble in the next. */
TW_INLINE vec vec_load_e2m1(const void *from) {
    const vec values = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64(from));
    return _mm512_permutexvar_ps(_mm512_mul_epu32(bytes, _mm512_set1_epi32(1 + (1 << 28))), values);
}
