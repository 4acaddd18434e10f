/* Elementary functions on float32 vectors, accurate to a few roundings unless they say otherwise.
 * They all propagate NaN. */
#pragma once

#include <math.h>

#include "cpu/simd/simd.h"

/* exp(x) = 2^n exp(r), with n = round(x / ln 2) and |r| <= ln 2 / 2, where Taylor's series to r^7
 * is good to 6e-9. It gives 0 below -87 and infinity above 88. */
TW_INLINE vec vec_exp(vec x) {
    const float rounder = 0x1.8p23f; /* Adding it leaves an integer in the low bits. */
    const vec shifted = vec_fma(x, vec_splat(1.44269504f), vec_splat(rounder));
    const vec n = shifted - rounder;
    vec r = vec_fma(n, vec_splat(-0.693359375f), x); /* Cody-Waite: ln 2's exact high part */
    r = vec_fma(n, vec_splat(2.12194440e-4f), r);

    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = vec_splat(1.f / 5040);
    TW_UNROLL
    for (int i = 0; i < 7; i++)
        series = vec_fma(series, r, vec_splat(terms[i]));
    const vec power = (vec)(((uvec)shifted + 127) << 23);
    return vec_select(x < -87.f, (vec){0},
                      vec_select(x > 88.f, vec_splat(INFINITY), series * power));
}

/* 2^x for x <= 128, in half the instructions of vec_exp. The polynomial is the minimax one of
 * degree 5 on [-1/2, 1/2] that is 1 at 0, and is good to 9e-8. At -127 and below the power's
 * exponent field is 0, so the result is 0. */
TW_INLINE vec vec_exp2(vec x) {
    const float rounder = 0x1.8p23f + 127;
    x = vec_max(vec_splat(-127), x);
    const vec shifted = x + rounder, r = x - (shifted - rounder);
    static const float terms[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    vec series = vec_splat(0.00132647271f);
    TW_UNROLL
    for (int i = 0; i < 5; i++)
        series = vec_fma(series, r, vec_splat(terms[i]));
    return series * (vec)((uvec)shifted << 23);
}

/* 2^x for any x, for a result that will be stored as `dtype`. For bfloat16 it uses the minimax
 * cubic on [0, 1], which is good to 8e-5 and takes half the time of vec_exp2. */
TW_INLINE vec vec_exp2_for(tw_dtype dtype, vec x) {
    if (dtype != TW_BFLOAT16)
        return vec_exp2(-vec_max(vec_splat(-128), -x));
    const vec r = vec_fraction(x);
    vec series = vec_fma(vec_splat(0.0780245f), r, vec_splat(0.2260672f));
    series = vec_fma(vec_fma(series, r, vec_splat(0.6958335f)), r, vec_splat(0.9999252f));
    return vec_times_power(series, x);
}

TW_INLINE vec vec_sigmoid(vec x) {
    return 1.f / (1.f + vec_exp(-x));
}

/* The sigmoid in half the time of vec_sigmoid, with an added relative error of at most 1e-7 |x|. */
TW_INLINE vec vec_quick_sigmoid(vec x) {
    const vec e = vec_exp2((vec)((uvec)(x * 1.44269504f) | 0x80000000));
    const vec larger = vec_reciprocal(1.f + e);
    return vec_select(x < 0.f, e * larger, larger);
}

/* The sigmoid for a result that will be stored as `dtype`. For bfloat16 it is good to 1.4e-4, a
 * thirtieth of that format's rounding, and takes half the time of vec_quick_sigmoid. */
TW_INLINE vec vec_sigmoid_for(tw_dtype dtype, vec x) {
    if (dtype != TW_BFLOAT16)
        return vec_quick_sigmoid(x);
    return vec_rough_reciprocal(1.f + vec_exp2_for(dtype, x * -1.44269504f));
}

#define TANH_SERIES_LIMIT 0.4f

/* tanh x for |x| < TANH_SERIES_LIMIT, where Taylor's series to x^13 is good to 4e-9. */
TW_INLINE vec vec_tanh_series(vec x) {
    static const float terms[] = {-1382.f / 155925, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3};
    vec series = vec_splat(21844.f / 6081075);
    TW_UNROLL
    for (int i = 0; i < 5; i++)
        series = vec_fma(series, x * x, vec_splat(terms[i]));
    return vec_fma(series * x * x, x, x);
}

/* tanh x = (1 - e) / (1 + e) with e = exp(-2 |x|), or the series where that would cancel. */
TW_INLINE vec vec_tanh(vec x) {
    const vec size = (vec)((uvec)x & 0x7fffffff), e = vec_exp(-2.f * size);
    const vec far = (vec)((uvec)((1.f - e) / (1.f + e)) | ((uvec)x & 0x80000000));
    return vec_select(size < TANH_SERIES_LIMIT, vec_tanh_series(x), far);
}

/* exp(a) softplus(x), without the infinity times zero of a large a and a very negative x.
 * With e = exp(-|x|) and h = log1p(e) / e, softplus(x) is e h for x < 0 and x + e h otherwise, so
 * a negative x joins a in the exponent. log1p(e) = 2 atanh(s) with s = e / (2 + e) <= 1/3.
 * A very negative a gives e^-64 to the other factor, so that exp(a) is not flushed to 0 while a
 * huge x could make up for it. */
TW_INLINE vec vec_scaled_softplus(vec a, vec x) {
    const ivec negative = x < 0.f;
    const vec e = vec_exp(vec_select(negative, x, -x));
    const vec reciprocal = 1.f / (2.f + e), s = e * reciprocal;
    vec series = vec_splat(2.f / 15);
    TW_UNROLL
    for (int odd = 13; odd > 0; odd -= 2)
        series = vec_fma(series, s * s, vec_splat(2.f / (float)odd));
    const vec h = series * reciprocal;
    const ivec tiny = a < -64.f;
    const vec moved = vec_select(tiny, vec_splat(1.60381089e-28f), vec_splat(1));
    return vec_exp(vec_select(tiny, a + 64.f, a) + vec_select(negative, x, (vec){0})) *
           (moved * vec_select(negative, h, vec_fma(e, h, x)));
}

/* The normal CDF, for GELU. Phi(-|x|) = exp(-x^2 / 2) t P(t) with t = 1 / (1 + |x| / 3), where the
 * polynomial P is fitted to 5e-8. */
TW_INLINE vec vec_normal_cdf(vec x) {
    static const float terms[] = {0.129609602f, -0.271311475f, 0.218995562f, -0.053401147f,
                                  0.119929206f, 0.112414585f,  0.133575602f, 0.132954852f};
    const vec t = 3.f / (3.f + (vec)((uvec)x & 0x7fffffff));
    vec series = vec_splat(-0.0227667627f);
    TW_UNROLL
    for (int i = 0; i < 8; i++)
        series = vec_fma(series, t, vec_splat(terms[i]));
    const vec tail = vec_exp(-0.5f * x * x) * t * series;
    return vec_select(x < 0.f, tail, 1.f - tail);
}
