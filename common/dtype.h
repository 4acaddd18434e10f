/* Sizes of the dtypes, and one element of each at any alignment. Narrowing rounds to nearest even.
 * Also compiled as CUDA. */
#pragma once

#include <string.h>

#include <tilewright/tensor.h>

#include "common/portable.h"

TW_CONSTANT int64_t tw_dtype_bytes(tw_dtype dtype) {
    switch (dtype) {
    case TW_INT64:
        return 8;
    case TW_FLOAT32:
    case TW_INT32:
        return 4;
    case TW_FLOAT16:
    case TW_BFLOAT16:
        return 2;
    default:
        return dtype != TW_DTYPE_NONE;
    }
}

typedef union tw_float_bits {
    float value;
    uint32_t bits;
} tw_float_bits;

TW_PORTABLE float tw_from_bf16(uint16_t x) {
    return (tw_float_bits){.bits = (uint32_t)x << 16}.value;
}

static inline uint16_t tw_to_bf16(float x) {
    const uint32_t bits = (tw_float_bits){x}.bits;
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40); /* NaN, which rounding could carry into zero */
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

TW_PORTABLE float tw_from_f16(uint16_t x) {
    const uint32_t magnitude = x & 0x7fff;
    tw_float_bits y;
    if (magnitude < 0x400) /* subnormal */
        y.value = (float)magnitude * 0x1p-24f;
    else /* Move the exponent's bias from 15 to 127; infinity and NaN go to the top. */
        y.bits = (magnitude << 13) + ((magnitude < 0x7c00 ? 112u : 224u) << 23);
    y.bits |= (uint32_t)(x & 0x8000) << 16;
    return y.value;
}

static inline uint16_t tw_to_f16(float x) {
    const uint32_t bits = (tw_float_bits){x}.bits;
    const tw_float_bits magnitude = {.bits = bits & 0x7fffffff};
    uint32_t y;
    if (magnitude.bits >= 0x47800000) /* 65536 and up, or NaN */
        y = magnitude.bits > 0x7f800000 ? 0x7e00 : 0x7c00;
    else if (magnitude.value < 0x1p-14f) /* Next to 0.5 a float's last place is 2^-24. */
        y = (tw_float_bits){magnitude.value + 0.5f}.bits & 0x7ff;
    else
        y = (magnitude.bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    return (uint16_t)(y | (bits >> 16 & 0x8000));
}

TW_PORTABLE float tw_load_float(const void *from, tw_dtype dtype) {
    if (dtype == TW_FLOAT32) {
        float x;
        memcpy(&x, from, sizeof x);
        return x;
    }
    uint16_t x;
    memcpy(&x, from, sizeof x);
    return dtype == TW_BFLOAT16 ? tw_from_bf16(x) : tw_from_f16(x);
}

static inline void tw_store_float(void *to, tw_dtype dtype, float x) {
    if (dtype == TW_FLOAT32) {
        memcpy(to, &x, sizeof x);
    } else {
        const uint16_t narrow = dtype == TW_BFLOAT16 ? tw_to_bf16(x) : tw_to_f16(x);
        memcpy(to, &narrow, sizeof narrow);
    }
}

TW_PORTABLE int64_t tw_load_integer(const void *from, tw_dtype dtype) {
    if (dtype == TW_INT64) {
        int64_t x;
        memcpy(&x, from, sizeof x);
        return x;
    }
    if (dtype == TW_INT32) {
        int32_t x;
        memcpy(&x, from, sizeof x);
        return x;
    }
    return *(const uint8_t *)from;
}
