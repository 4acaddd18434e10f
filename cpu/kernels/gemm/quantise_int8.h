/* Dynamic symmetric quantisation to int8, with the largest |q| equal to 127.
 *
 * Tokens beside GGUF weights have a scale for each block b of 32 columns, as in ggml's Q8_0:
 *
 *     x ~ s r_b q
 *
 * s is the scale that quantise.h gives the whole group of 256 columns, and is applied last, so the
 * range and the treatment of NaNs are those of int16. */
#pragma once

#include "cpu/kernels/gemm/quantise.h"

enum { INT8_BLOCK = 32, INT8_BLOCKS = QUANT_GROUP / INT8_BLOCK, LARGEST_INT8 = 127 };

/* A floor on the largest magnitude, which keeps zeros from dividing by zero. */
#define LEAST_MAGNITUDE 0x1p-119f

TW_INLINE vec magnitudes_of(const float *x) {
    return (vec)((uvec)vec_load(x) & 0x7fffffff);
}

/* Writes a group's q, not yet rounded, and each r_b. `factor` is 1 / s. */
TW_INLINE void scale_int8_blocks(float *scaled, float scales[INT8_BLOCKS], const float *x,
                                 float factor) {
    TW_UNROLL
    for (int b = 0; b < INT8_BLOCKS; b++) {
        vec magnitudes = vec_splat(0x1p-100f); /* Far below any group's norm. */
        TW_UNROLL
        for (int i = b * INT8_BLOCK; i < (b + 1) * INT8_BLOCK; i += LANES)
            magnitudes = vec_max(magnitudes, magnitudes_of(&x[i]));
        const float largest = vec_largest(magnitudes);
        TW_UNROLL
        for (int i = b * INT8_BLOCK; i < (b + 1) * INT8_BLOCK; i += LANES)
            vec_store(&scaled[i], vec_load(&x[i]) * (LARGEST_INT8 / largest));
        scales[b] = largest * (factor * (1.f / LARGEST_INT8));
    }
}

/* A search for the largest magnitude. A maximum may drop a NaN, so 0 x is summed beside it. */
typedef struct magnitude_search {
    vec largest[2], zeros[2];
} magnitude_search;

/* `count` is a multiple of 2 LANES. */
TW_INLINE void search_magnitudes(magnitude_search *s, const float *x, int count) {
#pragma GCC unroll 8
    for (int i = 0; i < count; i += 2 * LANES)
        for (int j = 0; j < 2; j++) {
            s->largest[j] = vec_max(s->largest[j], magnitudes_of(&x[i + j * LANES]));
            s->zeros[j] = vec_fma(vec_load(&x[i + j * LANES]), (vec){0}, s->zeros[j]);
        }
}

/* It is NaN if any value was not finite, and so is each product that it scales. */
TW_INLINE float largest_found(const magnitude_search *s) {
    const vec largest = vec_max(vec_max(s->largest[0], s->largest[1]), vec_splat(LEAST_MAGNITUDE));
    const float found =
        vec_largest(vec_select(s->zeros[0] == s->zeros[1], largest, vec_splat(INFINITY)));
    return found + 0 * found;
}

/* Writes x times `factor`, rounded, plus `bias`. `count` is a multiple of 4 LANES. */
TW_INLINE void round_to_int8(int8_t *to, const float *x, int count, float factor, uint8_t bias) {
#pragma GCC unroll 4
    for (int i = 0; i < count; i += 4 * LANES) {
        vec scaled[4];
        for (int j = 0; j < 4; j++)
            scaled[j] = vec_load(&x[i + j * LANES]) * factor;
        vec_store(&to[i], (vec)(u8_round(scaled) + bias));
    }
}
