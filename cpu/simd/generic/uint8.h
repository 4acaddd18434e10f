/* Defines, in plain C, the operations that rearrange and multiply vectors of 4 LANES bytes. They
 * treat each 16 bytes, or 4 lanes, as one of LANES / 4 rows, and as on x86 shuffles stay within a
 * row. Only ISAs of 8 lanes or more have these. */
#pragma once

/* Loads runs of 32 bytes: one from `from`, and any other from `apart` bytes
 * further. */
static inline u8vec u8_load_runs(const void *from, int apart) {
    u8vec x = {0};
    for (int i = 0; i < LANES / 8; i++)
        memcpy((char *)&x + 32 * i, (const char *)from + i * apart, 32);
    return x;
}

/* Loads 16 bytes from byte `at` of each row. */
static inline u8vec u8_load_rows(const char *const rows[], int at) {
    u8vec x = {0};
    for (int r = 0; r < LANES / 4; r++)
        memcpy((char *)&x + 16 * r, rows[r] + at, 16);
    return x;
}

/* Loads four runs of `bytes` bytes, which is 16 or 32, from each row, and transposes them into
 * bytes / 4 vectors. A row's lane i of to[j] is the j-th 4 bytes of its run that starts at at[i].
 */
static inline void u8_load_transposed(uvec to[], const char *const rows[], const int at[4],
                                      int bytes) {
    for (int j = 0; j < bytes / 4; j++)
        for (int i = 0; i < LANES; i++)
            memcpy((char *)&to[j] + 4 * i, rows[i / 4] + at[i % 4] + 4 * j, 4);
}

/* Gives every row the same 16 bytes. */
static inline u8vec u8_repeat(bytes16 x) {
    u8vec y = {0};
    for (int i = 0; i < 4 * LANES; i++)
        y[i] = (uint8_t)x[i % 16];
    return y;
}

/* Each byte is the one of its own 16 in `x` that the low nibble of its index names, or zero if the
 * index is 128 or more. */
static inline u8vec u8_shuffle(u8vec x, u8vec indices) {
    u8vec y = {0};
    for (int i = 0; i < 4 * LANES; i++)
        y[i] = indices[i] < 128 ? x[i / 16 * 16 + indices[i] % 16] : 0;
    return y;
}

/* Widens the two float16 in lane `lane` of each row, and gives the row both of them twice. */
static inline vec u8_widen_f16(u8vec x, int lane) {
    vec y = {0};
    for (int i = 0; i < LANES; i++)
        y[i] = tw_load_float((const char *)&x + i / 4 * 16 + 4 * lane + i % 2 * 2, TW_FLOAT16);
    return y;
}

/* Widens the low (0) or high (1) float16 of each lane. */
static inline vec u8_widen_halves(u8vec x, int half) {
    vec y = {0};
    for (int i = 0; i < LANES; i++)
        y[i] = tw_load_float((const char *)&x + 4 * i + 2 * half, TW_FLOAT16);
    return y;
}

/* Gives each row its even (0) or odd (1) lanes of `a`, and then those of `b`. */
static inline u8vec u8_deinterleave(u8vec a, u8vec b, int odd) {
    uvec y = {0};
    for (int i = 0; i < LANES; i++)
        y[i] = ((uvec)(i % 4 < 2 ? a : b))[i / 4 * 4 + i % 2 * 2 + odd];
    return (u8vec)y;
}

/* Rounds to integers as i16_round does, and splits each into signed bytes as 256 to[1] + to[0]. A
 * row's lane i has the bytes of that row of x[i]. A float beyond 32639 gives any value. */
static inline void u8_round_planes(u8vec to[2], const vec x[4]) {
    for (int i = 0; i < 4; i++) {
        const i16vec rounded = i16_round(x[i], x[i]);
        for (int k = 0; k < LANES; k++) {
            to[0][k / 4 * 16 + 4 * i + k % 4] = (uint8_t)rounded[k];
            to[1][k / 4 * 16 + 4 * i + k % 4] = (uint8_t)((rounded[k] + 128) >> 8);
        }
    }
}

/* a[2 i] b[2 i] + a[2 i + 1] b[2 i + 1], where b's bytes are signed. It saturates. */
static inline i16vec u8_madd(u8vec a, u8vec b) {
    i16vec y = {0};
    for (int i = 0; i < 2 * LANES; i++) {
        const int sum = a[2 * i] * (int8_t)b[2 * i] + a[2 * i + 1] * (int8_t)b[2 * i + 1];
        y[i] = (int16_t)(sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum);
    }
    return y;
}

/* Rounds x[0] to x[3], as i16_round does, to signed bytes in order. A float beyond int8 gives any
 * value. */
static inline u8vec u8_round(const vec x[4]) {
    u8vec y = {0};
    for (int i = 0; i < 4; i++) {
        const i16vec rounded = i16_round(x[i], x[i]);
        for (int k = 0; k < LANES; k++)
            y[i * LANES + k] = (uint8_t)rounded[k];
    }
    return y;
}

#if TW_INT16_DOT
/* Adds the four products in each lane to `sums`, where b's bytes are signed. It wraps around. */
static inline ivec u8_dot(u8vec a, u8vec b, ivec sums) {
    uvec y = (uvec)sums;
    for (int i = 0; i < 4 * LANES; i++)
        y[i / 4] += (uint32_t)(a[i] * (int8_t)b[i]);
    return (ivec)y;
}
#endif
