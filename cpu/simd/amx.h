/* The vocabulary of tile_model.h on AMX-BF16 and AVX512-BF16.
 *
 * The tile instructions are inline assembly because gcc's intrinsics do not declare the memory
 * they read, so that the stores which fill it are deleted. Tile numbers must be literals. */
#pragma once

#include <immintrin.h>

TW_INLINE void tiles_configure(const tile_config *config) {
    __asm__ volatile("ldtilecfg %0" ::"m"(*config));
}

TW_INLINE void tiles_release(void) {
    __asm__ volatile("tilerelease");
}

#define tile_zero(tile) __asm__ volatile("tilezero %%tmm" #tile ::)

#define tile_load(tile, from, stride)                                                              \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride))        \
                     : "memory")

#define tile_stream(tile, from, stride)                                                            \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride))      \
                     : "memory")

#define tile_store(tile, to, stride)                                                               \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride))      \
                     : "memory")

#define tile_dot(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)

TW_INLINE vec pairs_concatenate(vec first, vec second) {
    return (vec)_mm512_cvtne2ps_pbh(second, first);
}

TW_INLINE vec pairs_interleave(vec low, vec high) {
#ifdef X_FASTROUND
    const __m512i pick = _mm512_set4_epi32(0x0f0e0f0e, 0x0b0a0b0a, 0x07060706, 0x03020302);
    return (vec)_mm512_mask_shuffle_epi8((__m512i)((uvec)high + 0x8000), 0x3333333333333333, (__m512i)((uvec)low + 0x8000), pick);
#endif
    const uvec i = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vec)_mm512_permutexvar_epi16((__m512i)(i | (i + 16) << 16),
                                         (__m512i)pairs_concatenate(low, high));
}

TW_INLINE vec pairs_take(int half, vec first, vec second) {
    const uvec i = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 4 + half;
    return (vec)_mm512_permutex2var_epi16((__m512i)first, (__m512i)(i | (i + 2) << 16),
                                          (__m512i)second);
}

TW_INLINE vec pairs_dot(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
