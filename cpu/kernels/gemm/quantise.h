/* Dynamic symmetric quantisation of a group of up to QUANT_GROUP floats to int16: x ~ scale q.
 *
 * The scale gives q a Euclidean norm of QUANT_NORM. By the Cauchy-Schwarz inequality, the dot
 * product of two such groups then fits 32 bits, whatever outliers they hold. Each value is off by
 * at most 1 / 64000 of the group's norm. A NaN or an infinity makes the scale NaN. */
#pragma once

#include <math.h>

#include "cpu/kernels/matrix_view.h"

enum { QUANT_GROUP = 256, QUANT_NORM = 32000 };

/* In this file, `count` is a multiple of 2 LANES. */
TW_INLINE float sum_squares(const float *x, int count) {
    vec squares[4] = {{0}};
    for (int i = 0; i < count; i += 4 * LANES)
        for (int j = 0; j < 4; j++) {
            const vec y = i + j * LANES < count ? vec_load(&x[i + j * LANES]) : (vec){0};
            squares[j] = vec_fma(y, y, squares[j]);
        }
    return vec_sum((squares[0] + squares[1]) + (squares[2] + squares[3]));
}

/* Copies x times a power of two that puts the largest magnitude near 1. Returns that power. */
static __attribute__((noinline, unused)) float normalise(float *to, const float *x, int count) {
    vec magnitudes = {0};
    for (int i = 0; i < count; i += LANES)
        magnitudes = vec_max(magnitudes, (vec)((uvec)vec_load(&x[i]) & 0x7fffffff));
    const tw_float_bits largest = {vec_largest(magnitudes) + 0x1p-120f};
    const float power = 2 / (tw_float_bits){.bits = largest.bits & 0x7f800000}.value;
    for (int i = 0; i < count; i += LANES)
        vec_store(&to[i], vec_load(&x[i]) * power);
    return power;
}

/* q is `values` times `factor`, rounded. */
typedef struct quantiser {
    const float *values;
    float factor, scale;
} quantiser;

/* The values are x, unless its squares would leave float32's range. They are then a normalised copy
 * in `spare`, which may be x itself. */
TW_INLINE quantiser find_quantiser(const float *x, int count, float *spare) {
    float squares = sum_squares(x, count), inverse_power = 1;
    if (!(squares > 0x1p-80f && squares < 0x1p120f)) {
        inverse_power = 1 / normalise(spare, x, count);
        squares = sum_squares(x = spare, count);
        if (squares == 0)
            return (quantiser){x, 0, 0};
    }
    /* The division need not wait for the root. */
    const float norm = sqrtf(squares);
    return (quantiser){x, QUANT_NORM / squares * norm, norm * (1.f / QUANT_NORM) * inverse_power};
}

TW_INLINE void round_group(int16_t *to, quantiser q, int count) {
    for (int i = 0; i < count; i += 2 * LANES)
        vec_store(&to[i], (vec)i16_round(vec_load(&q.values[i]) * q.factor,
                                         vec_load(&q.values[i + LANES]) * q.factor));
}

/* Returns the scale. */
static inline float quantise_group(int16_t *to, const float *x, int count) {
    _Alignas(64) float spare[QUANT_GROUP];
    const quantiser q = find_quantiser(x, count, spare);
    round_group(to, q, count);
    return q.scale;
}

/* Returns a row of any dtype and layout as floats, padded with zeros to `count`. Unless it is
 * stored so, they are in `staged`. */
TW_INLINE const float *stage_row(float *staged, int count, const tw_matrix_view *from) {
    const bool is_whole = tw_view_has_dense_rows(from) && from->rows > 0 && from->columns >= count;
    if (is_whole && from->dtype == TW_FLOAT32 && (uintptr_t)from->data % sizeof(float) == 0)
        return (const float *)from->data;
    if (is_whole && from->dtype == TW_BFLOAT16) {
        for (int i = 0; i < count; i += LANES)
            vec_store(&staged[i], vec_load_bf16(from->data + i * sizeof(uint16_t)));
    } else {
        const tw_matrix_view to = tw_dense_view(staged, TW_FLOAT32, 0, 1, count);
        copy_view(&to, from);
    }
    return staged;
}

/* Quantises what stage_row gives, and returns the scale. */
static inline float quantise_row(int16_t *to, int count, const tw_matrix_view *from) {
    _Alignas(64) float staged[QUANT_GROUP];
    return quantise_group(to, stage_row(staged, count, from), count);
}
