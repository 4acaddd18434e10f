/* Defines and emulates the operations on bf16x2 vectors, which have two bfloat16 in each lane.
 * The "low" one is at the lower address. */
#pragma once

static inline vec flush_denormals(vec x) {
    return vec_select(((ivec)x & 0x7f800000) == 0, (vec)((uvec)x & 0x80000000), x);
}

/* Rounds 32 floats to nearest even: first[0], first[1], ..., second[15]. Unlike vec_concatenate,
 * it turns a denormal into zero. */
static inline vec bf16x2_concatenate(vec first, vec second) {
    return vec_concatenate(TW_BFLOAT16, flush_denormals(first), flush_denormals(second));
}

/* Rounds 32 floats: low[0], high[0], low[1], high[1], ... It takes half the time of rounding to
 * even: ties go away from zero, and a NaN whose top 8 mantissa bits are all set becomes zero. */
static inline vec bf16x2_interleave(vec low, vec high) {
    return (vec)(((uvec)low + 0x8000) >> 16 | (((uvec)high + 0x8000) & 0xffff0000));
}

/* The low (0) or high (1) element of each pair of `first`, then those of `second`.
 * It only moves bits. */
static inline vec bf16x2_take(int half, vec first, vec second) {
    return vec_high_halves(bf16x2_widen(half, first), bf16x2_widen(half, second));
}

/* Rounds a table of 16 floats as bf16x2_concatenate does, and picks 32 entries. Each index is from
 * 0 to 15. */
static inline vec bf16x2_pick(vec table, i16vec indices) {
    const i16vec rounded = (i16vec)bf16x2_concatenate(table, table);
    i16vec picked = {0};
    for (int i = 0; i < 2 * LANES; i++)
        picked[i] = rounded[indices[i]];
    return (vec)picked;
}

/* c + a.low b.low + a.high b.high, added in float32 in any order. */
static inline vec bf16x2_dot(vec a, vec b, vec c) {
    return c + bf16x2_widen(0, a) * bf16x2_widen(0, b) + bf16x2_widen(1, a) * bf16x2_widen(1, b);
}
