/* Dot products of unpacked sub-blocks with tokens that are rounded to int16, on dp2a:
 *
 *     w . x = scale (codes . x - zero sum(x)) - min sum(x)
 *
 * The part in brackets is an exact integer, so no weight is rounded. */
#pragma once

#include "cuda/dequant/sub_block.cuh"
#include "cuda/device/warp.cuh"

/* 32 columns of a token, in shared memory. Its size is an odd multiple of 16 bytes, so lanes that
 * read consecutive ones have no bank conflicts. */
struct token_sub_block {
    uint4 integers[SUB_BLOCK / VEC8];
    struct alignas(16) {
        int sums[2]; /* Of each 16 integers. */
        float scale;
    } factors;
};

/* Reads 8 columns from an address that is a multiple of 16. */
static __device__ __forceinline__ void load_vec8(float (&x)[VEC8], const char *row, int vec8,
                                                 tw_dtype dtype) {
    if (dtype == TW_FLOAT32) {
        const float4 first = ((const float4 *)row)[2 * vec8],
                     second = ((const float4 *)row)[2 * vec8 + 1];
        memcpy(x, &first, sizeof first);
        memcpy(x + 4, &second, sizeof second);
        return;
    }
    const uint4 bits = ((const uint4 *)row)[vec8];
#pragma unroll
    for (int i = 0; i < VEC8 / 2; i++) {
        const float2 two =
            dtype == TW_FLOAT16 ? widen<half>((&bits.x)[i]) : widen<nv_bfloat16>((&bits.x)[i]);
        x[2 * i] = two.x, x[2 * i + 1] = two.y;
    }
}

/* The whole block rounds `count` sub-blocks of a dense, aligned row, one in each quad, so that the
 * largest magnitude of each becomes 32000. The scale of sub-block i is multiplied by factor_of(i).
 * An infinity or a NaN gives a scale that is not finite. */
template <typename Factor>
static __device__ __forceinline__ void quantise_row(token_sub_block *to, const char *row,
                                                    tw_dtype dtype, int count, Factor factor_of) {
    constexpr float LARGEST = 32000, SMALLEST_TOP = 0x1p-110f, ROUNDER = 0x1.8p23f;
    const unsigned q = threadIdx.x % 4;
#pragma unroll 1
    for (int first = warp_index() * (WARP / 4); first < count; first += blockDim.x / 4) {
        /* Quads that are past the end repeat the last sub-block. */
        const int number = min(first + (int)threadIdx.x % WARP / 4, count - 1);
        float x[VEC8], own = SMALLEST_TOP;
        load_vec8(x, row, 4 * number + q, dtype);
        const float factor = factor_of(number);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            own = max_or_nan(own, fabsf(x[i]));
        const float top = __uint_as_float(lanes_max(__float_as_uint(own), 4));
        const float inverse = LARGEST * fast_reciprocal(top * 0.25f) * 0.25f;
        uint4 integers;
        int sum = 0;
#pragma unroll
        for (int i = 0; i < VEC8 / 2; i++) {
            (&integers.x)[i] = prmt(__float_as_uint(fmaf(x[2 * i], inverse, ROUNDER)),
                                    __float_as_uint(fmaf(x[2 * i + 1], inverse, ROUNDER)), 0x5410);
            sum = dp2a<false>((&integers.x)[i], EACH_BYTE, sum);
        }
        to[number].integers[q] = integers;
        to[number].factors.sums[q / 2] = sum + __shfl_xor_sync(~0u, sum, 1);
        to[number].factors.scale = top * (1 / LARGEST) * factor;
    }
}

static __device__ __forceinline__ void quantise_row(token_sub_block *to, const char *row,
                                                    tw_dtype dtype, int count) {
    quantise_row(to, row, dtype, count, [](int) { return 1.0f; });
}

/* Returns `total` plus w . x. */
template <tw_format FORMAT>
static __device__ __forceinline__ float add_dot(float total, const sub_block &w,
                                                const token_sub_block &x) {
    constexpr int GROUPS = 1 + has_two_scales(FORMAT), WORDS = SUB_BLOCK_WORDS / GROUPS;
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        const int sum = GROUPS == 2 ? x.factors.sums[g] : x.factors.sums[0] + x.factors.sums[1];
        int dot = -w.zero * sum;
#pragma unroll
        for (int i = g * WORDS; i < (g + 1) * WORDS; i++) {
            const uint32_t *pairs = &x.integers[i / 2].x + i % 2 * 2;
            dot = dp2a<true>(pairs[1], w.codes[i], dp2a<false>(pairs[0], w.codes[i], dot));
        }
        total = fmaf(w.scales[g], (float)dot * x.factors.scale, total);
        if constexpr (tw_has_mins(FORMAT))
            total = fmaf(-w.mins[g], (float)sum * x.factors.scale, total);
    }
    return total;
}

/* Sums both over the warp. Lanes 0 to 15 get the sum of `top`, and the others that of `bottom`. */
static __device__ __forceinline__ float warp_sums(float top, float bottom) {
    const bool upper = threadIdx.x % WARP >= WARP / 2;
    return lanes_sum((upper ? bottom : top) + __shfl_xor_sync(~0u, upper ? top : bottom, WARP / 2),
                     WARP / 2);
}
