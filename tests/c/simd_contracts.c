/* What the generic SIMD headers allow of each operation's output. Where they allow more than one
 * result, the output is held to float64 arithmetic, which checks the generic form too. This runs
 * with denormals flushed, as the operations do, so a denormal float reads as zero. */
#include <float.h>
#include <math.h>

#include "common/dtype.h"
#include "tests/c/simd.h"

#define ROUNDING 0x1p-24 /* The relative error of one rounding to float32. */

static float float_at(const void *array, int i) {
    return ((const float *)array)[i];
}

static uint16_t half_at(const void *array, int i) {
    uint16_t half;
    memcpy(&half, (const char *)array + i * sizeof half, sizeof half);
    return half;
}

static bool same_float(float a, float b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

bool same_bits(const simd_call *c) {
    return memcmp(c->out, c->generic, (size_t)c->out_bytes) == 0;
}

bool same_floats(const simd_call *c) {
    for (int i = 0; i < c->out_bytes / 4; i++)
        if (!same_float(float_at(c->out, i), float_at(c->generic, i)))
            return false;
    return true;
}

bool same_float16s(const simd_call *c) {
    for (int i = 0; i < c->out_bytes / 2; i++)
        if (!same_float(tw_from_f16(half_at(c->out, i)), tw_from_f16(half_at(c->generic, i))))
            return false;
    return true;
}

bool same_rounded_int16s(const simd_call *c) {
    for (int i = 0; i < 2 * c->lanes; i++) {
        const float rounded = rintf(float_at(c->in, i));
        if (rounded >= INT16_MIN && rounded <= INT16_MAX &&
            half_at(c->out, i) != (uint16_t)(int16_t)rounded)
            return false;
    }
    return true;
}

bool same_rounded_planes(const simd_call *c) {
    const int8_t *low = (const int8_t *)c->out, *high = low + 4 * c->lanes;
    for (int i = 0; i < 4 * c->lanes; i++) {
        const float rounded = rintf(float_at(c->in, i / 4 % 4 * c->lanes + i / 16 * 4 + i % 4));
        if (fabsf(rounded) <= 32639 && 256 * high[i] + low[i] != (int)rounded)
            return false;
    }
    return true;
}

bool same_rounded_int8s(const simd_call *c) {
    for (int i = 0; i < 4 * c->lanes; i++) {
        const float rounded = rintf(float_at(c->in, i));
        if (rounded >= INT8_MIN && rounded <= INT8_MAX && ((int8_t *)c->out)[i] != (int)rounded)
            return false;
    }
    return true;
}

bool is_fma(const simd_call *c) {
    for (int i = 0; i < c->lanes; i++) {
        const float a = float_at(c->in, i), b = float_at(c->in, c->lanes + i),
                    sum = float_at(c->in, 2 * c->lanes + i), out = float_at(c->out, i);
        if (!same_float(out, fmaf(a, b, sum)) && !same_float(out, a * b + sum))
            return false;
    }
    return true;
}

bool is_reciprocal(const simd_call *c) {
    for (int i = 0; i < c->lanes; i++) {
        const double x = float_at(c->in, i), out = float_at(c->out, i);
        if (isnan(x) ? !isnan(out) : x >= 1 && x <= 2 && !(fabs(out * x - 1) <= 2 * ROUNDING))
            return false;
    }
    return true;
}

bool is_rough_reciprocal(const simd_call *c) {
    for (int i = 0; i < c->lanes; i++) {
        const double exact = 1 / (double)float_at(c->in, i);
        const float out = float_at(c->out, i);
        const bool underflows = out == 0 && fabs(exact) < FLT_MIN * (1 + 0x1p-14);
        if (isnormal(exact) ? !(fabs(out / exact - 1) <= 0x1p-14) && !underflows
                            : !same_float(out, (float)exact))
            return false;
    }
    return true;
}

static bool splits(double x, double fraction, double y, float product) {
    if (isnan(x))
        return isnan(fraction);
    if (!(fraction >= 0 && fraction <= 1 + 0x1p-18))
        return false;
    if (x <= -126)
        return product >= 0 && product <= y * 0x1p-126;
    if (x >= 128)
        return product >= y * 0x1p127;
    const double n = rint(x - fraction);
    return fabs(x - n - fraction) <= ROUNDING && same_float(product, (float)ldexp(y, (int)n));
}

bool is_exponent_split(const simd_call *c) {
    for (int i = 0; i < c->lanes; i++)
        if (!splits(float_at(c->in, i), float_at(c->out, i), float_at(c->out, c->lanes + i),
                    float_at(c->out, 2 * c->lanes + i)))
            return false;
    return true;
}

bool is_largest(const simd_call *c) {
    const float out = float_at(c->out, 0);
    bool has_nan = false, is_lane = false, is_exceeded = false;
    for (int i = 0; i < c->lanes; i++) {
        const float x = float_at(c->in, i);
        has_nan |= isnan(x);
        is_lane |= same_float(x, out);
        is_exceeded |= x > out;
    }
    return is_lane && (has_nan || !is_exceeded);
}

typedef struct exact_sum {
    double value, magnitude; /* The sum of the terms, and of the finite terms' magnitudes. */
    int terms;
} exact_sum;

static void add(exact_sum *sum, double term) {
    sum->value += term;
    sum->magnitude += isfinite(term) ? fabs(term) : 0;
    sum->terms++;
}

/* Whether adding the terms in float32, in some order, can give `out`. Each addition may round, and
 * it and its term may be flushed. If a partial sum can overflow, only non-finite terms tell. */
static bool is_sum(float out, exact_sum sum) {
    const double error = (sum.terms - 1) * (ROUNDING * sum.magnitude + 2. * FLT_MIN);
    if (!isfinite(out) && sum.magnitude + error > FLT_MAX)
        return isnan(out) || !isnan(sum.value);
    return isfinite(sum.value) ? fabs(out - sum.value) <= error : same_float(out, (float)sum.value);
}

bool are_sums(const simd_call *c) {
    for (int i = 0; i < c->out_bytes / 4; i++) {
        exact_sum sum = {0};
        for (int lane = 0; lane < c->lanes; lane++)
            add(&sum, float_at(c->in, i * c->lanes + lane));
        if (!is_sum(float_at(c->out, i), sum))
            return false;
    }
    return true;
}

/* Adds the two products of the bfloat16 in lanes a and b of the input. */
static void add_products(exact_sum *sum, const void *in, int a, int b) {
    for (int half = 0; half < 2; half++)
        add(sum, (double)tw_from_bf16(half_at(in, 2 * a + half)) *
                     tw_from_bf16(half_at(in, 2 * b + half)));
}

bool is_bf16_dot(const simd_call *c) {
    for (int i = 0; i < c->lanes; i++) {
        exact_sum sum = {0};
        add(&sum, float_at(c->in, 2 * c->lanes + i));
        add_products(&sum, c->in, i, c->lanes + i);
        if (!is_sum(float_at(c->out, i), sum))
            return false;
    }
    return true;
}

/* The input is the tiles A, B and C. */
bool is_tile_dot(const simd_call *c) {
    enum { SIDE = 16, TILE = SIDE * SIDE };
    for (int i = 0; i < TILE; i++) {
        exact_sum sum = {0};
        add(&sum, float_at(c->in, 2 * TILE + i));
        for (int k = 0; k < SIDE; k++)
            add_products(&sum, c->in, i / SIDE * SIDE + k, TILE + k * SIDE + i % SIDE);
        if (!is_sum(float_at(c->out, i), sum))
            return false;
    }
    return true;
}
