/* The operations of generic/uint8.h on AVX2, with AVX-VNNI under TW_INT16_DOT. */
#pragma once

#include <immintrin.h>

TW_INLINE u8vec u8_repeat(bytes16 x) {
    return (u8vec)_mm256_broadcastsi128_si256((__m128i)x);
}

TW_INLINE u8vec u8_load_runs(const void *from, int apart) {
    (void)apart;
    return (u8vec)vec_load(from);
}

TW_INLINE u8vec u8_load_rows(const char *const rows[], int at) {
    return (u8vec)_mm256_loadu2_m128i((const void *)(rows[1] + at), (const void *)(rows[0] + at));
}

TW_INLINE void u8_load_transposed(uvec to[], const char *const rows[], const int at[4], int bytes) {
    TW_UNROLL
    for (int j = 0; j < bytes / 4; j += 4) {
        __m256i x[4];
        TW_UNROLL
        for (int i = 0; i < 4; i++)
            x[i] = (__m256i)u8_load_rows(rows, at[i] + 4 * j);
        const __m256i low[] = {_mm256_unpacklo_epi32(x[0], x[1]),
                               _mm256_unpacklo_epi32(x[2], x[3])},
                      high[] = {_mm256_unpackhi_epi32(x[0], x[1]),
                                _mm256_unpackhi_epi32(x[2], x[3])};
        to[j] = (uvec)_mm256_unpacklo_epi64(low[0], low[1]);
        to[j + 1] = (uvec)_mm256_unpackhi_epi64(low[0], low[1]);
        to[j + 2] = (uvec)_mm256_unpacklo_epi64(high[0], high[1]);
        to[j + 3] = (uvec)_mm256_unpackhi_epi64(high[0], high[1]);
    }
}

TW_INLINE u8vec u8_shuffle(u8vec x, u8vec indices) {
    return (u8vec)_mm256_shuffle_epi8((__m256i)x, (__m256i)indices);
}

TW_INLINE vec u8_widen_f16(u8vec x, int lane) {
    const __m256i picks = (__m256i)(vec_lane_numbers() / 2 % 2 * 4 + lane);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32((__m256i)x, picks)));
}

TW_INLINE vec u8_widen_halves(u8vec x, int half) {
    const bytes16 halves_apart = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const __m256i rows = (__m256i)u8_shuffle(x, u8_repeat(halves_apart));
    return i16_as_f16((i16vec)_mm256_permute4x64_epi64(rows, 0xd8), half);
}

TW_INLINE u8vec u8_deinterleave(u8vec a, u8vec b, int odd) {
    return (u8vec)(odd ? _mm256_shuffle_ps((vec)a, (vec)b, 0xdd)
                       : _mm256_shuffle_ps((vec)a, (vec)b, 0x88));
}

TW_INLINE void u8_round_planes(u8vec to[2], const vec x[4]) {
    __m256i low[2], high[2];
    TW_UNROLL
    for (int i = 0; i < 2; i++) {
        const u16vec words = (u16vec)_mm256_packs_epi32(_mm256_cvtps_epi32(x[2 * i]),
                                                        _mm256_cvtps_epi32(x[2 * i + 1]));
        low[i] = (__m256i)(words & 0xff);
        high[i] = _mm256_mulhrs_epi16((__m256i)words, _mm256_set1_epi16(128));
    }
    to[0] = (u8vec)_mm256_packus_epi16(low[0], low[1]);
    to[1] = (u8vec)_mm256_packs_epi16(high[0], high[1]);
}

TW_INLINE i16vec u8_madd(u8vec a, u8vec b) {
    return (i16vec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}

TW_INLINE u8vec u8_round(const vec x[4]) {
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1])),
                           _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3])));
    const ivec order = vec_lane_numbers() % 2 * 4 + vec_lane_numbers() / 2;
    return (u8vec)_mm256_permutevar8x32_epi32(bytes, (__m256i)order);
}

#if TW_INT16_DOT
TW_INLINE ivec u8_dot(u8vec a, u8vec b, ivec sums) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}
#endif
