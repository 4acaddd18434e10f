/* The operations of generic/byte_lookup.h on AVX512-VBMI. */
#pragma once

#include <immintrin.h>

TW_INLINE void bf16x2_make_table(uint8_t table[256], const vec entries[4]) {
    const uvec evens =
        (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x08080808 + 0x06040200;
    TW_UNROLL
    for (int i = 0; i < 4; i++)
        _mm512_storeu_si512(&table[64 * i],
                            _mm512_permutex2var_epi8((__m512i)entries[i % 2 * 2],
                                                     (__m512i)(evens + i / 2 * 0x01010101),
                                                     (__m512i)entries[i % 2 * 2 + 1]));
}

/* The unpack instructions take 8 bytes from each 16. */
TW_INLINE vec bf16x2_look_up_runs(const uint8_t *table, const void *from, int odd) {
    const __m512i codes = _mm512_loadu_si512(from);
    const __m512i low =
        _mm512_permutex2var_epi8(_mm512_loadu_si512(table), codes, _mm512_loadu_si512(table + 64));
    const __m512i high = _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 128), codes,
                                                  _mm512_loadu_si512(table + 192)) ^
                         (codes & _mm512_set1_epi8(-128));
    return (vec)(odd ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}

/* The codes are first permuted to match those runs. */
TW_INLINE vec bf16x2_look_up(const uint8_t *table, const void *from, int half, bool interleaved) {
    const uvec i = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
               place = i / 4 * 2 + i % 2;
    const uvec order = (i / 2 % 2 * 32 + place * (interleaved ? 2 : 4)) * 0x01010101 +
                       (interleaved ? 0x11011000 : 0x03020100);
    const __m512i codes = _mm512_permutexvar_epi8((__m512i)order, _mm512_loadu_si512(from));
    return bf16x2_look_up_runs(table, &codes, half);
}

/* Both bytes of an entry are looked up separately, since vpermb is quicker than vpermw. A byte's
 * index has the nibble in bits 1 to 4, and the table in bit 5. */
TW_INLINE vec bf16x2_look_up_nibbles(const void *first, const void *second, const void *from) {
    const __m512i tables = _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(first)),
                                              _mm256_loadu_si256(second), 1);
    const __m512i fours = _mm512_cvtepu16_epi64(_mm_loadu_si128(from));
    const __m512i nibbles =
        _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x0b0b070703033f3f), fours);
    const uvec other_bits = (uvec)(vec_lane_numbers() >> 3) * 0x20202020 + 0x01000100;
    enum { A_AND_B_OR_C = 0xea }; /* With operators, gcc would copy `other_bits` each time. */
    const __m512i index = _mm512_ternarylogic_epi32(nibbles, _mm512_set1_epi8(0x1e),
                                                    (__m512i)other_bits, A_AND_B_OR_C);
    return (vec)_mm512_permutexvar_epi8(index, tables);
}

/* A byte permute puts the even or the odd codes at the top of the lanes, which keeps their signs.
 */
TW_INLINE vec bf16x2_scale_int8(const void *from, float scale) {
    const __m512i codes = _mm512_castsi256_si512(_mm256_loadu_si256(from));
    __m512i products[2];
    TW_UNROLL
    for (int odd = 0; odd < 2; odd++) {
        const ivec index = (2 * vec_lane_numbers() + odd) << 24;
        const __m512i raised =
            _mm512_maskz_permutexvar_epi8(0x8888888888888888, (__m512i)index, codes);
        products[odd] = (__m512i)(_mm512_cvtepi32_ps(raised) * scale);
    }
    const __m512i high_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return (vec)_mm512_mask_shuffle_epi8(products[1], 0x3333333333333333, products[0], high_halves);
}
