/* Gathers by broadcasts and blends, which beat inserts and, on most cores, the gather instructions.
 * AVX2 and AVX-512 share this. */
#pragma once

#include <immintrin.h>

/* Repeats the entry of `table` at `index`, which has 4 or 8 bytes. */
TW_INLINE __m256i splat_entry(const char *table, size_t index, int width) {
    return width == 8 ? _mm256_broadcastq_epi64(_mm_loadu_si64(table + 8 * index))
                      : _mm256_broadcastd_epi32(_mm_loadu_si32(table + 4 * index));
}

/* The 16 bytes of the entries at `indices`, twice. */
TW_INLINE __m256i gather_16_bytes(const char *table, const uint16_t *indices, int width) {
    const __m256i a = splat_entry(table, indices[0], width),
                  b = splat_entry(table, indices[1], width);
    if (width == 8)
        return _mm256_blend_epi32(a, b, 0xcc);
    const __m256i c = splat_entry(table, indices[2], width),
                  d = splat_entry(table, indices[3], width);
    return _mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x22), _mm256_blend_epi32(c, d, 0x88), 0xcc);
}

TW_INLINE __m256i gather_32_bytes(const char *table, const uint16_t *indices, int width) {
    return _mm256_blend_epi32(gather_16_bytes(table, indices, width),
                              gather_16_bytes(table, indices + 16 / width, width), 0xf0);
}
