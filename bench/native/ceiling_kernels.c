/* Loops that reach one ISA's peak FLOP/s, read bandwidth and exp2 rate. Compiled for each ISA. */
#include "bench/native/ceilings.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/gemm/microkernel.h"

TW_API ceiling_loop TW_PER_ISA(ceiling_compute), TW_PER_ISA(ceiling_read),
    TW_PER_ISA(ceiling_exp2_float32), TW_PER_ISA(ceiling_exp2_bfloat16);

enum { STEPS = 4096 };

static void keep(vec x) {
    volatile float sink = vec_sum(x);
    (void)sink;
}

/* Multiply-adds from registers alone, on enough accumulators to hide the latency. */
double TW_PER_ISA(ceiling_compute)(char *data, int64_t bytes) {
    (void)bytes;
#if TW_MATRIX_UNIT
    tiles_acquire();
    tile_load(4, data, 64);
    tile_load(5, data + 1024, 64);
    tile_load(6, data + 2048, 64);
    tile_load(7, data + 3072, 64);
    for (int step = 0; step < STEPS; step++) {
        tile_dot(0, 4, 6);
        tile_dot(1, 4, 7);
        tile_dot(2, 5, 6);
        tile_dot(3, 5, 7);
    }
    tiles_release();
    return 2.0 * STEPS * 32 * 32 * 32;
#else
    enum { SUMS = 12 };
    const vec left = vec_load(data), right = vec_load(data + sizeof left);
    vec sums[SUMS], total = {0};
    for (int i = 0; i < SUMS; i++)
        sums[i] = vec_load(data + i * sizeof(vec));
    for (int step = 0; step < STEPS; step++) {
        TW_UNROLL
        for (int i = 0; i < SUMS; i++)
            sums[i] = lanes_dot(left, right, sums[i]);
    }
    for (int i = 0; i < SUMS; i++)
        total += sums[i];
    keep(total);
    return 2.0 * STEPS * SUMS * LANES * LANE_DEPTH;
#endif
}

#if TW_MATRIX_UNIT
TW_API ceiling_loop TW_PER_ISA(ceiling_l2_bfloat16), TW_PER_ISA(ceiling_l2_int8);

#define dot_of(is_int8, c, a, b)                                                                   \
    do {                                                                                           \
        if (is_int8)                                                                               \
            tile_dot_int8(c, a, b);                                                                \
        else                                                                                       \
            tile_dot(c, a, b);                                                                     \
    } while (0)

/* The L2 loop: a 32 x 32 microkernel that loads one tile for each product, and loads and stores its
 * accumulators once in 16 K tiles. Its 256 KiB of operands fit L2, and are too many for L1. It
 * loads and zeroes tiles as microkernel_amx.h explains, without which it could be the slower one.
 */
TW_INLINE double l2_loop(bool is_int8, const char *data) {
    enum { BYTES = TILE * 64, K_TILES = 16, BLOCKS = 4, PASSES = 128 };
    _Alignas(64) char accumulators[BLOCKS][4][BYTES] = {0};
    tiles_acquire();
    for (int i = 0; i < PASSES * BLOCKS; i++) {
        char(*c)[BYTES] = accumulators[i % BLOCKS];
        const char *from = data + i % BLOCKS * K_TILES * 4 * BYTES;
        tile_load_nt(0, c[0], 64);
        tile_load_nt(1, c[1], 64);
        tile_load_nt(2, c[2], 64);
        tile_load_nt(3, c[3], 64);
        for (int k = 0; k < K_TILES; k++, from += 4 * BYTES) {
            tile_load_nt(4, from, 64);
            tile_load_nt(6, from + BYTES, 64);
            dot_of(is_int8, 0, 4, 6);
            tile_load_nt(5, from + 2 * BYTES, 64);
            dot_of(is_int8, 2, 5, 6);
            tile_zero(6);
            tile_load_nt(6, from + 3 * BYTES, 64);
            dot_of(is_int8, 1, 4, 6);
            dot_of(is_int8, 3, 5, 6);
            tile_zero(6);
            tile_zero(4);
            tile_zero(5);
        }
        STORE_AND_ZERO(0, c[0], 64);
        STORE_AND_ZERO(1, c[1], 64);
        STORE_AND_ZERO(2, c[2], 64);
        STORE_AND_ZERO(3, c[3], 64);
    }
    tiles_release();
    return 2.0 * PASSES * BLOCKS * K_TILES * 32 * 32 * (is_int8 ? 64 : 32);
}

double TW_PER_ISA(ceiling_l2_bfloat16)(char *data, int64_t bytes) {
    (void)bytes;
    return l2_loop(false, data);
}

double TW_PER_ISA(ceiling_l2_int8)(char *data, int64_t bytes) {
    (void)bytes;
    return l2_loop(true, data);
}
#endif

/* Several streams keep more requests in flight than one. */
double TW_PER_ISA(ceiling_read)(char *data, int64_t bytes) {
    enum { STREAMS = 4 };
    const int64_t length = bytes / STREAMS;
    uvec bits = {0};
    for (int64_t at = 0; at < length; at += sizeof bits) {
        TW_UNROLL
        for (int stream = 0; stream < STREAMS; stream++)
            bits ^= (uvec)vec_load(data + stream * length + at);
    }
    keep((vec)bits);
    return (double)bytes;
}

/* exp2 of numbers in L1, at the precision that attention uses for probabilities of `dtype`. */
TW_INLINE double exp2_for(tw_dtype dtype, char *data) {
    enum { VECTORS = 128, PASSES = 64 };
    vec x[VECTORS];
    memcpy(x, data, sizeof x);
    for (int pass = 0; pass < PASSES; pass++)
        for (int i = 0; i < VECTORS; i++)
            x[i] = vec_exp2_for(dtype, -x[i]);
    memcpy(data, x, sizeof x);
    return (double)PASSES * VECTORS * LANES;
}

double TW_PER_ISA(ceiling_exp2_float32)(char *data, int64_t bytes) {
    (void)bytes;
    return exp2_for(TW_FLOAT32, data);
}

double TW_PER_ISA(ceiling_exp2_bfloat16)(char *data, int64_t bytes) {
    (void)bytes;
    return exp2_for(TW_BFLOAT16, data);
}
