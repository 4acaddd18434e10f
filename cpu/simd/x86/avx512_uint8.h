/* The operations of generic/uint8.h on AVX-512, with VNNI under TW_INT16_DOT. */
#pragma once

#include <immintrin.h>

TW_INLINE u8vec u8_repeat(bytes16 x) {
    return (u8vec)_mm512_broadcast_i32x4((__m128i)x);
}

TW_INLINE __m512i load_quarters(const void *a, const void *b, const void *c, const void *d) {
    __m512i x = _mm512_broadcast_i32x4(_mm_loadu_si128(a));
    x = _mm512_mask_broadcast_i32x4(x, 0x00f0, _mm_loadu_si128(b));
    x = _mm512_mask_broadcast_i32x4(x, 0x0f00, _mm_loadu_si128(c));
    return _mm512_mask_broadcast_i32x4(x, 0xf000, _mm_loadu_si128(d));
}

/* A test of offsets that picks a faster way to load. It is not worth making at run time. */
#define IS_KNOWN(condition) (__builtin_constant_p(condition) && (condition))

TW_INLINE u8vec u8_load_runs(const void *from, int apart) {
    if (IS_KNOWN(apart == 32))
        return (u8vec)vec_load(from);
    const void *second = (const char *)from + apart;
    const __m512i first = _mm512_broadcast_i64x4(_mm256_loadu_si256(from));
    return (u8vec)(IS_KNOWN(apart == 0) ? first
                                        : _mm512_inserti64x4(first, _mm256_loadu_si256(second), 1));
}

TW_INLINE u8vec u8_load_rows(const char *const rows[], int at) {
    return (u8vec)load_quarters(rows[0] + at, rows[1] + at, rows[2] + at, rows[3] + at);
}

/* The first (0) or second (1) 16 bytes of each of a row's runs. */
TW_INLINE __m512i load_half_runs(const char *row, const int at[4], int bytes, int half) {
    if (bytes == 32) {
        __m512i a = (__m512i)u8_load_runs(row + at[0], at[1] - at[0]),
                b = (__m512i)u8_load_runs(row + at[2], at[3] - at[2]);
        __asm__("" : "+v"(a)); /* gcc would load them again for the other half. */
        __asm__("" : "+v"(b));
        return half ? _mm512_shuffle_i32x4(a, b, 0xdd) : _mm512_shuffle_i32x4(a, b, 0x88);
    }
    if (IS_KNOWN(at[1] == at[0] + 16) && IS_KNOWN(at[3] == at[2] + 16))
        return (__m512i)u8_load_runs(row + at[0], at[2] - at[0]);
    return load_quarters(row + at[0], row + at[1], row + at[2], row + at[3]);
}

/* An unpack pairs the rows, and a permute of two pairs puts each lane in its place. */
TW_INLINE void u8_load_transposed(uvec to[], const char *const rows[], const int at[4], int bytes) {
    const bool is_one_run =
        IS_KNOWN(at[1] == at[0]) && IS_KNOWN(at[2] == at[0]) && IS_KNOWN(at[3] == at[0]);
    const ivec lanes = vec_lane_numbers(), places = lanes % 4 * 4 + lanes / 4 % 2 + lanes / 8 * 16;
    TW_UNROLL
    for (int half = 0; half < bytes / 16; half++) {
        __m512i x[4];
        TW_UNROLL
        for (int r = 0; r < 4; r++)
            x[r] = load_half_runs(rows[r], at, bytes, half);
        TW_UNROLL
        for (int j = 0; j < 4; j++) {
            const __m512i a = j < 2 ? _mm512_unpacklo_epi32(x[0], x[1])
                                    : _mm512_unpackhi_epi32(x[0], x[1]),
                          b = j < 2 ? _mm512_unpacklo_epi32(x[2], x[3])
                                    : _mm512_unpackhi_epi32(x[2], x[3]);
            to[4 * half + j] =
                (uvec)(is_one_run ? _mm512_permutexvar_epi32(
                                        (__m512i)(lanes / 4 * 4 + j),
                                        (__m512i)u8_load_rows(rows, at[0] + 16 * half))
                                  : _mm512_permutex2var_epi32(a, (__m512i)(places + j % 2 * 2), b));
        }
    }
}

TW_INLINE u8vec u8_shuffle(u8vec x, u8vec indices) {
    return (u8vec)_mm512_shuffle_epi8((__m512i)x, (__m512i)indices);
}

TW_INLINE vec u8_widen_f16(u8vec x, int lane) {
    const __m512i picks = (__m512i)(vec_lane_numbers() / 2 % 4 * 4 + lane);
    return _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_permutexvar_epi32(picks, (__m512i)x)));
}

TW_INLINE vec u8_widen_halves(u8vec x, int half) {
    const ivec lanes = vec_lane_numbers(), first = lanes % 8 * 4 + lanes / 8;
    return i16_as_f16(
        (i16vec)_mm512_permutexvar_epi16((__m512i)(first | (first + 2) << 16), (__m512i)x), half);
}

TW_INLINE u8vec u8_deinterleave(u8vec a, u8vec b, int odd) {
    return (u8vec)(odd ? _mm512_shuffle_ps((vec)a, (vec)b, 0xdd)
                       : _mm512_shuffle_ps((vec)a, (vec)b, 0x88));
}

TW_INLINE void u8_round_planes(u8vec to[2], const vec x[4]) {
    __m512i low[2], high[2];
    TW_UNROLL
    for (int i = 0; i < 2; i++) {
        const u16vec words = (u16vec)_mm512_packs_epi32(_mm512_cvtps_epi32(x[2 * i]),
                                                        _mm512_cvtps_epi32(x[2 * i + 1]));
        low[i] = (__m512i)(words & 0xff);
        high[i] = _mm512_mulhrs_epi16((__m512i)words, _mm512_set1_epi16(128));
    }
    to[0] = (u8vec)_mm512_packus_epi16(low[0], low[1]);
    to[1] = (u8vec)_mm512_packs_epi16(high[0], high[1]);
}

TW_INLINE i16vec u8_madd(u8vec a, u8vec b) {
    return (i16vec)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

TW_INLINE u8vec u8_round(const vec x[4]) {
    const __m512i bytes =
        _mm512_packs_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1])),
                           _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3])));
    const ivec order = vec_lane_numbers() % 4 * 4 + vec_lane_numbers() / 4;
    return (u8vec)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

#if TW_INT16_DOT
TW_INLINE ivec u8_dot(u8vec a, u8vec b, ivec sums) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#endif
