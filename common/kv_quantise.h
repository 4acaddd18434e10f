/* How keys and values become FP8 or NVFP4. Also compiled as CUDA, for the same bytes there. */
#pragma once

#include "common/formats.h"

/* The code of the nearest magnitude, ties to even, in a float with `bits` of mantissa whose least
 * normal number is 2^least. `x` is not negative, and at most the largest of them. */
TW_PORTABLE uint32_t tw_round_to_small_float(float x, int bits, int least) {
    const uint32_t normal = (uint32_t)(127 + least) << 23, given = (tw_float_bits){x}.bits;
    const uint32_t power = (given > normal ? given : normal) & 0x7f800000;
    /* Next to this number, a float32's last place is the small float's. */
    const tw_float_bits rounder = {.bits = power + ((uint32_t)(23 - bits) << 23)};
    return ((power - normal) >> (23 - bits)) + (tw_float_bits){x + rounder.value}.bits -
           rounder.bits;
}

TW_PORTABLE uint8_t tw_to_e4m3(float x) {
    const float size = fabsf(x);
    const uint32_t code = tw_round_to_small_float(size < 448 ? size : 448, 3, -6);
    return (uint8_t)(x != x ? 0x7f : code | ((tw_float_bits){x}.bits >> 24 & 0x80));
}

TW_PORTABLE uint8_t tw_to_e2m1(float x) {
    const float size = fabsf(x);
    const uint32_t code = tw_round_to_small_float(size < 6 ? size : 6, 1, 0);
    return (uint8_t)(code | ((tw_float_bits){x}.bits >> 28 & 8));
}

/* 16 numbers into 8 bytes. Returns their scale, which takes the largest to about 6, and is NaN if
 * any is. */
TW_PORTABLE uint8_t tw_to_nvfp4(const float x[16], uint8_t codes[8]) {
    tw_float_bits largest = {0}; /* As integers, NaN is the largest of all. */
    for (int i = 0; i < 16; i++) {
        const uint32_t size = (tw_float_bits){x[i]}.bits & 0x7fffffff;
        largest.bits = size > largest.bits ? size : largest.bits;
    }
    const uint8_t scale = tw_to_e4m3(largest.value / 6);
    const float step = tw_from_e4m3(scale);
    for (int i = 0; i < 8; i++)
        codes[i] =
            step > 0 ? (uint8_t)(tw_to_e2m1(x[2 * i] / step) | tw_to_e2m1(x[2 * i + 1] / step) << 4)
                     : 0;
    return scale;
}
