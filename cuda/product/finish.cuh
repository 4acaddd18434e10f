/* From sums to outputs. */
#pragma once

#include "cuda/product/stream.cuh"

/* Minima and maxima that keep a NaN. */
static __device__ __forceinline__ float clamp_above(float x, float limit) {
    return x > limit ? limit : x;
}

/* SiLU and the approximate GELU are both g sigmoid(z). */
template <bool EXACT_GELU>
static __device__ __forceinline__ float gated(const tw_gating &gating, float gate, float up) {
    constexpr float LOG2_E = 1.44269504f, ROOT_8_BY_PI = 1.59576912f;
    const float g = clamp_above(gate, gating.limit);
    const float factor =
        -clamp_above(-clamp_above(up, gating.limit), gating.limit) + gating.up_offset;
    if constexpr (EXACT_GELU)
        return g * 0.5f * (1 + erff(g * 0.70710678f)) * factor;
    const bool silu = gating.activation == TW_GLU_SILU;
    const float linear = -LOG2_E * (silu ? gating.alpha : ROOT_8_BY_PI);
    const float cubic = silu ? 0 : -LOG2_E * ROOT_8_BY_PI * 0.044715f;
    return __fdividef(g, 1 + fast_exp2(g * fmaf(cubic * g, g, linear))) * factor;
}

static __device__ __forceinline__ float bias_at(const product &p, int row) {
    return p.bias.data && row < p.views[0].rows
               ? load_float(tw_matrix_at(&p.bias, 0, row), p.bias.dtype)
               : 0;
}

template <bool EXACT_GELU, int BLOCKS>
static __device__ __forceinline__ void activate(const tw_gating &gating, float4 (&c)[BLOCKS]) {
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        c[i].x = gated<EXACT_GELU>(gating, c[i].x, c[i].z);
        c[i].y = gated<EXACT_GELU>(gating, c[i].y, c[i].w);
    }
}

/* The top or the BOTTOM row's results for the lane's tokens, of which it may have `left` more. */
template <typename T, bool BOTTOM, int BLOCKS>
static __device__ __forceinline__ void store_row(char *to, int64_t stride, int left,
                                                 const float4 (&c)[BLOCKS]) {
#pragma unroll
    for (int i = 0; i < BLOCKS; i++, to += 8 * stride) {
        if (8 * i < left)
            *(T *)to = (T)(BOTTOM ? c[i].z : c[i].x);
        if (8 * i + 1 < left)
            *(T *)(to + stride) = (T)(BOTTOM ? c[i].w : c[i].y);
    }
}

/* A warp's sums for BLOCKS times 8 tokens, laid out as by `mma`. */
template <int BLOCKS>
static __device__ __forceinline__ void finish_rows(const product &p, token_tile tokens,
                                                   lane_rows own, int split, float4 (&c)[BLOCKS]) {
    const float top_scale = tw_tensor_scale(&p.views[0], tokens.expert),
                top_bias = bias_at(p, own.top);
    const float bottom_scale = tw_tensor_scale(&p.views[1], tokens.expert),
                bottom_bias = bias_at(p, own.bottom);
#pragma unroll
    for (int i = 0; i < BLOCKS; i++)
        c[i] = {fmaf(c[i].x, top_scale, top_bias), fmaf(c[i].y, top_scale, top_bias),
                fmaf(c[i].z, bottom_scale, bottom_bias), fmaf(c[i].w, bottom_scale, bottom_bias)};
    if (p.activates && p.gating.activation == TW_GLU_GELU)
        activate<true>(p.gating, c);
    else if (p.activates)
        activate<false>(p.gating, c);

    const int rows = p.views[0].rows, token = threadIdx.x % 4 * 2, left = tokens.count - token;
    char *to = tw_matrix_at(&p.out, tokens.first + token, 0) + split * p.split_stride;
    const auto store = [&]<typename T>() {
        const int64_t step = p.out.column_stride;
        if (own.top < rows)
            store_row<T, false>(to + own.top * step, p.out.row_stride, left, c);
        if (own.bottom < rows && !p.activates)
            store_row<T, true>(to + (own.bottom + p.paired * rows) * step, p.out.row_stride, left,
                               c);
    };
    if (p.out.dtype == TW_BFLOAT16)
        store.template operator()<nv_bfloat16>();
    else if (p.out.dtype == TW_FLOAT16)
        store.template operator()<half>();
    else
        store.template operator()<float>();
}
