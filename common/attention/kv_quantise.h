/* Quantises keys and values to FP8, NVFP4 or q8_0. Also compiled as CUDA, so both backends store
 * the same bytes. */
#pragma once

#include "common/attention/kv_formats.h"
#include "common/formats/formats.h"

/* A branch-free select, since a branch would keep the compiler from vectorising the loop. */
TW_PORTABLE float tw_pick(bool which, float yes, float no) {
    const uint32_t mask = -(uint32_t)which;
    return (tw_float_bits){.bits = ((tw_float_bits){yes}.bits & mask) |
                                   ((tw_float_bits){no}.bits & ~mask)}
        .value;
}

/* Rounds to nearest even, and returns the code in a float format with `bits` of mantissa whose
 * least normal number is 2^least. `x` lies between 0 and the format's largest number. */
TW_PORTABLE uint32_t tw_round_to_small_float(float x, int bits, int least) {
    const uint32_t normal = (uint32_t)(127 + least) << 23, given = (tw_float_bits){x}.bits;
    const uint32_t power = (given > normal ? given : normal) & 0x7f800000;
    /* Adding this number rounds x to the small format's spacing. */
    const tw_float_bits rounder = {.bits = power + ((uint32_t)(23 - bits) << 23)};
    return ((power - normal) >> (23 - bits)) + (tw_float_bits){x + rounder.value}.bits -
           rounder.bits;
}

/* Finite numbers saturate at 448. e4m3 has no infinity, and one must not pass for a finite number,
 * so it becomes NaN, whose code follows that of 448. */
TW_PORTABLE uint8_t tw_to_e4m3(float x) {
    const float size = fabsf(x);
    const uint32_t code = tw_round_to_small_float(tw_pick(size < 448, size, 448), 3, -6);
    return (uint8_t)(code | ((tw_float_bits){x}.bits >> 24 & 0x80) | !(size < INFINITY));
}

TW_PORTABLE uint8_t tw_to_e2m1(float x) {
    const float size = fabsf(x);
    const uint32_t code = tw_round_to_small_float(tw_pick(size < 6, size, 6), 1, 0);
    return (uint8_t)(code | ((tw_float_bits){x}.bits >> 28 & 8));
}

/* The largest magnitude, or NaN if there is one: compared as integers, a NaN is the largest. */
TW_PORTABLE float tw_largest_of(const float *x, int count) {
    tw_float_bits largest = {0};
    for (int i = 0; i < count; i++) {
        const uint32_t size = (tw_float_bits){x[i]}.bits & 0x7fffffff;
        largest.bits = size > largest.bits ? size : largest.bits;
    }
    return largest.value;
}

/* Quantises blocks of 16 numbers to 8 bytes and an e4m3 scale each, and overwrites `x`. The scale
 * maps the block's largest magnitude to about 6, and is NaN if any number is not finite. */
TW_PORTABLE void tw_to_nvfp4(float *x, int blocks, uint8_t *codes, uint8_t *scales) {
    for (int i = 0; i < blocks; i++)
        scales[i] = tw_to_e4m3(tw_largest_of(&x[16 * i], 16) / 6);
    for (int i = 0; i < blocks; i++) {
        const float step = tw_from_e4m3(scales[i]);
        for (int j = 16 * i; j < 16 * i + 16; j++)
            x[j] = step > 0 ? x[j] / step : 0;
    }
    for (int i = 0; i < 8 * blocks; i++)
        codes[i] = (uint8_t)(tw_to_e2m1(x[2 * i]) | tw_to_e2m1(x[2 * i + 1]) << 4);
}

#define TW_LARGEST_F16 65504.f

/* Quantises `count` numbers of a q8_0 block whose largest magnitude is `largest`, and returns the
 * bits of its d. As in ggml's reference quantiser, the codes come from d before it is rounded to
 * float16, and their ties go away from zero. It differs only where ggml's overflows: d saturates,
 * is NaN if any number is not finite, and leaves codes of zero if it is nearly a float32 subnormal.
 */
TW_PORTABLE uint16_t tw_to_q8_0(const float *x, int count, float largest, uint8_t *codes) {
    const float wanted = largest / 127, d = wanted < 65520 ? wanted : TW_LARGEST_F16;
    const bool is_finite = largest < INFINITY;
    const float inverse = is_finite && d >= 0x1p-120f ? 1 / d : 0;
    for (int i = 0; i < count; i++) {
        const float size = tw_pick(is_finite, fabsf(x[i] * inverse), 0);
        /* Adding a whole half would round the float just below it up to 1. */
        const int code = (int)(tw_pick(size < 127, size, 127) + 0x1.fffffep-2f);
        codes[i] = (uint8_t)(x[i] < 0 ? -code : code);
    }
    return is_finite ? (uint16_t)tw_round_to_small_float(d, 10, -14) : 0x7e00;
}
