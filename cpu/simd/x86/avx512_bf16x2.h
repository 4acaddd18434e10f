/* The operations of generic/bf16x2.h on AVX512-BF16. */
#pragma once

#include <immintrin.h>

TW_INLINE vec bf16x2_concatenate(vec first, vec second) {
    return (vec)_mm512_cvtne2ps_pbh(second, first);
}

TW_INLINE vec bf16x2_interleave(vec low, vec high) {
    const __m512i high_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return (vec)_mm512_mask_shuffle_epi8((__m512i)((uvec)high + 0x8000), 0x3333333333333333,
                                         (__m512i)((uvec)low + 0x8000), high_halves);
}

TW_INLINE vec bf16x2_take(int half, vec first, vec second) {
    const uvec i = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 4 + half;
    return (vec)_mm512_permutex2var_epi16((__m512i)first, (__m512i)(i | (i + 2) << 16),
                                          (__m512i)second);
}

TW_INLINE vec bf16x2_pick(vec table, i16vec indices) {
    const __m512i rounded = _mm512_castsi256_si512((__m256i)_mm512_cvtneps_pbh(table));
    return (vec)_mm512_permutexvar_epi16((__m512i)indices, rounded);
}

TW_INLINE vec bf16x2_dot(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
