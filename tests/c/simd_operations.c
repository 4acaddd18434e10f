/* Wraps each operation of the SIMD headers for simd.c. It is compiled for each ISA, and again on
 * generic vectors with that ISA's lanes and capabilities. A wrapper's input and output have exactly
 * the size in its row of the table, so a load or store that goes further is caught. */
#include <setjmp.h>
#include <signal.h>

#include "common/integers.h"
#include "cpu/simd/simd.h"
#include "tests/c/simd.h"

#if TW_EMULATED && TW_MATRIX_UNIT
/* The library has this only if it was built with emulation. */
__attribute__((weak)) _Thread_local tile_registers tw_tile_model;
#endif

enum { V = sizeof(vec) };

/* Vector number i of the input. */
#define IN(i) vec_load(in + (i) * V)

#define WRAP(name, ...)                                                                            \
    static void run_##name(char *out, const char *in, int variant) {                               \
        (void)variant;                                                                             \
        __VA_ARGS__;                                                                               \
    }

/* For an operation that returns its output. */
#define WRAP_VALUE(name, ...)                                                                      \
    WRAP(name, const __auto_type value = name(__VA_ARGS__); memcpy(out, &value, sizeof value))

static bytes16 load_table(const char *in) {
    bytes16 table;
    memcpy(&table, in, sizeof table);
    return table;
}

WRAP_VALUE(vec_fma, IN(0), IN(1), IN(2))
WRAP(vec_stream, vec_stream(out, IN(0)); vec_finish_streaming())
WRAP_VALUE(vec_sqrt, IN(0))
WRAP_VALUE(vec_reciprocal, IN(0))
WRAP_VALUE(vec_max, IN(0), IN(1))
WRAP_VALUE(vec_largest, IN(0))
WRAP_VALUE(vec_sum, IN(0))
WRAP_VALUE(vec_sum_four, (vec[]){IN(0), IN(1), IN(2), IN(3)})
WRAP(vec_transpose, vec rows[LANES]; memcpy(rows, in, sizeof rows); vec_transpose(rows);
     memcpy(out, rows, sizeof rows))
WRAP_VALUE(vec_load_bf16, in)
WRAP(vec_store_bf16, vec_store_bf16(out, IN(0)))
WRAP_VALUE(vec_load_f16, in)
WRAP(vec_store_f16, vec_store_f16(out, IN(0)))
WRAP_VALUE(vec_high_halves, IN(0), IN(1))
WRAP(concatenate_bf16, vec_store(out, vec_concatenate(TW_BFLOAT16, IN(0), IN(1))))
WRAP(concatenate_f16, vec_store(out, vec_concatenate(TW_FLOAT16, IN(0), IN(1))))

/* Gives the fraction of x, a y from 1/2 to 2 that is made of the second vector's bits, and y times
 * the power of x. */
static void run_exponent_split(char *out, const char *in, int variant) {
    (void)variant;
    const vec y = (vec)(((uvec)IN(1) & 0xffffff) | 0x3f000000);
    const vec all[] = {vec_fraction(IN(0)), y, vec_times_power(y, IN(0))};
    memcpy(out, all, sizeof all);
}

WRAP_VALUE(vec_rough_reciprocal, IN(0))

/* The table has 8 entries of 8 bytes, or 16 of 4. Its own bytes choose among them. */
static void run_u8_gather(char *out, const char *in, int variant) {
    uint16_t indices[LANES];
    for (int i = 0; i < LANES; i++)
        indices[i] = (uint8_t)in[i] % (variant ? 8 : 16);
    vec_store(out, (vec)u8_gather(in, indices, variant ? 8 : 4));
}

WRAP_VALUE(i16_load_bytes, in, variant)
WRAP_VALUE(i16_look_up, load_table(in + (variant % 2 ? 0 : 16)), in + (variant % 2 ? 16 : 0),
           variant / 2 * 2 * LANES)
WRAP_VALUE(i16_round, IN(0), IN(1))
WRAP_VALUE(u8_negate_by_bits, (u8vec)IN(0), (const uint8_t *)in + sizeof(vec))
WRAP_VALUE(i16_madd, (i16vec)IN(0), (i16vec)IN(1))
WRAP_VALUE(i16_dot, (i16vec)IN(0), (i16vec)IN(1), (ivec)IN(2))
WRAP_VALUE(i16_to_floats, (i16vec)IN(0), variant)
WRAP_VALUE(i16_as_f16, (i16vec)IN(0), variant)
WRAP_VALUE(ivec_load_bytes, in)
WRAP_VALUE(vec_splat_f16, in)
WRAP_VALUE(vec_load_e2m1, in)

#if TW_LANES >= 8
/* The runs are 0, 32 or 37 bytes apart. Odd variants end where the input does. */
enum { RUN_BYTES = 32 + 37 * (LANES / 8 - 1) };

static void run_u8_load_runs(char *out, const char *in, int variant) {
    const int apart = (int[]){0, 32, 37}[variant / 2];
    const char *from = in + variant % 2 * (RUN_BYTES - 32 - apart * (LANES / 8 - 1));
    vec_store(out, (vec)(apart == 0    ? u8_load_runs(from, 0)
                         : apart == 32 ? u8_load_runs(from, 32)
                                       : u8_load_runs(from, apart)));
}

/* The rows are out of order and unaligned, and the runs of some variant touch each end of them. */
enum { ROW_BYTES = 133, ALL_ROWS = LANES / 4 * ROW_BYTES };

static void find_rows(const char *rows[], const char *in) {
    for (int r = 0; r < LANES / 4; r++)
        rows[r] = in + (r ^ 1) * ROW_BYTES;
}

static void run_u8_load_rows(char *out, const char *in, int variant) {
    const char *rows[LANES / 4];
    find_rows(rows, in);
    vec_store(out, (vec)u8_load_rows(rows, variant * (ROW_BYTES - 16)));
}

/* Constant offsets may take shortcuts, so each variant is a call of its own. */
static void run_u8_load_transposed(char *out, const char *in, int variant) {
    const char *rows[LANES / 4];
    find_rows(rows, in);
    uvec x[8] = {{0}};
#define VARIANT(number, bytes, ...)                                                                \
    if (variant == (number))                                                                       \
    u8_load_transposed(x, rows, (const int[]){__VA_ARGS__}, bytes)
    VARIANT(0, 32, 0, 32, 69, 101);
    VARIANT(1, 32, 101, 0, 34, 68);
    VARIANT(2, 32, 101, 101, 101, 101);
    VARIANT(3, 16, 69, 85, 101, 117);
    VARIANT(4, 16, 101, 117, 0, 16);
    VARIANT(5, 16, 0, 117, 36, 36);
    VARIANT(6, 16, 0, 0, 0, 0);
    VARIANT(7, 32, (uint8_t)*in % 102, 101, 0, 0);
    memcpy(out, x, sizeof x);
}

WRAP_VALUE(u8_repeat, load_table(in))
WRAP_VALUE(u8_shuffle, (u8vec)IN(0), (u8vec)IN(1))
WRAP_VALUE(u8_widen_f16, (u8vec)IN(0), variant)
WRAP_VALUE(u8_widen_halves, (u8vec)IN(0), variant)
WRAP_VALUE(u8_deinterleave, (u8vec)IN(0), (u8vec)IN(1), variant)
WRAP(u8_round_planes, u8vec planes[2]; u8_round_planes(planes, (vec[]){IN(0), IN(1), IN(2), IN(3)});
     memcpy(out, planes, sizeof planes))
WRAP_VALUE(u8_madd, (u8vec)IN(0), (u8vec)IN(1))
WRAP_VALUE(u8_round, (vec[]){IN(0), IN(1), IN(2), IN(3)})
#endif
#if TW_INT16_DOT
WRAP_VALUE(u8_dot, (u8vec)IN(0), (u8vec)IN(1), (ivec)IN(2))
#endif

#if TW_BF16_DOT
WRAP_VALUE(bf16x2_concatenate, IN(0), IN(1))
WRAP_VALUE(bf16x2_interleave, IN(0), IN(1))
WRAP_VALUE(bf16x2_take, variant, IN(0), IN(1))
WRAP_VALUE(bf16x2_pick, IN(0), (i16vec)IN(1) >> 7 & 15)
WRAP_VALUE(bf16x2_dot, IN(0), IN(1), IN(2))
#endif

#if TW_BYTE_LOOKUP
WRAP(bf16x2_make_table, bf16x2_make_table((uint8_t *)out, (vec[]){IN(0), IN(1), IN(2), IN(3)}))
WRAP_VALUE(bf16x2_look_up, (const uint8_t *)in + (variant / 4 ? 64 : 0),
           in + (variant / 4 ? 0 : 256), variant % 2, variant / 2 % 2)
WRAP_VALUE(bf16x2_look_up_runs, (const uint8_t *)in, in + 256, variant)
WRAP_VALUE(bf16x2_scale_int8, in, variant ? -0x1.234566p-30f : 0x1.fffffep-24f)
WRAP_VALUE(bf16x2_look_up_nibbles, in + (variant ? 48 : 0), in + (variant ? 16 : 32),
           in + (variant ? 0 : 64))
#endif

#if TW_MATRIX_UNIT
/* A spaced tile has gaps between its rows, which a store must leave alone. */
enum { TILE = 16 * 64, STRIDE = 83, SPACED_TILE = 15 * STRIDE + 64, LAST_ROW = 15 * STRIDE };

#define WRAP_TILES(name, ...) WRAP(name, tiles_acquire(); __VA_ARGS__; tiles_release())

WRAP_TILES(tile_zero, tile_load(3, in, 64); tile_load(4, in, 64); tile_zero(3);
           tile_store(3, out, 64); tile_store(4, out + TILE, 64))
WRAP_TILES(tile_load, tile_load(0, in + (variant ? LAST_ROW : 0), variant ? -STRIDE : STRIDE);
           tile_store(0, out, 64))
WRAP_TILES(tile_load_nt, tile_load_nt(7, in + (variant ? LAST_ROW : 0), variant ? -STRIDE : STRIDE);
           tile_store(7, out, 64))
WRAP_TILES(tile_store, tile_load(5, in, 64);
           tile_store(5, out + (variant ? LAST_ROW : 0), variant ? -STRIDE : STRIDE))
WRAP_TILES(tile_dot, tile_load(6, in, 64); tile_load(2, in + TILE, 64);
           tile_load(1, in + 2 * TILE, 64); tile_dot(1, 6, 2); tile_store(1, out, 64))
WRAP_TILES(tile_dot_int8, tile_load(6, in, 64); tile_load(2, in + TILE, 64);
           tile_load(1, in + 2 * TILE, 64); tile_dot_int8(1, 6, 2); tile_store(1, out, 64))

/* tiles_acquire calls it, which must clear the tiles. */
WRAP_TILES(tiles_configure, tile_load(2, in, 64); tiles_acquire(); tile_store(2, out, 64))

static sigjmp_buf after_trap;

static void leave_trap(int number) {
    siglongjmp(after_trap, number);
}

/* Gives whether a tile instruction traps after the release. */
static void run_tiles_release(char *out, const char *in, int variant) {
    (void)in, (void)variant;
    signal(SIGILL, leave_trap);
    signal(SIGTRAP, leave_trap);
    *(volatile char *)out = true;
    if (!sigsetjmp(after_trap, true)) {
        tiles_acquire();
        tiles_release();
        tile_zero(0);
        *(volatile char *)out = false;
    }
    signal(SIGILL, SIG_DFL);
    signal(SIGTRAP, SIG_DFL);
}
#endif

#define ROW(name, ...) {#name, run_##name, __VA_ARGS__}

static const simd_operation table[] = {
    ROW(vec_fma, FLOATS, 3 * V, V, is_fma),
    {"vec_stream vec_finish_streaming", run_vec_stream, FLOATS, V, V, same_bits,
     .out_alignment = V},
    ROW(vec_sqrt, FLOATS, V, V, same_floats),
    ROW(vec_reciprocal, FLOATS, V, V, is_reciprocal, .lowest = 1, .highest = 2),
    ROW(vec_max, FLOATS, 2 * V, V, same_floats),
    ROW(vec_largest, FLOATS, V, sizeof(float), is_largest),
    ROW(vec_sum, FLOATS, V, sizeof(float), are_sums),
    ROW(vec_sum_four, FLOATS, 4 * V, sizeof(vec4), are_sums),
    ROW(vec_transpose, FLOATS, V *LANES, V *LANES, same_bits),
    ROW(vec_load_bf16, BFLOAT16S, V / 2, V, same_bits),
    ROW(vec_store_bf16, FLOATS, V, V / 2, same_bits),
    ROW(vec_load_f16, HALVES, V / 2, V, same_floats),
    ROW(vec_store_f16, FLOATS, V, V / 2, same_float16s),
    ROW(vec_high_halves, FLOATS, 2 * V, V, same_bits),
    {"vec_concatenate", run_concatenate_bf16, FLOATS, 2 * V, V, same_bits},
    {"vec_concatenate", run_concatenate_f16, FLOATS, 2 * V, V, same_float16s},

    {"vec_fraction vec_times_power", run_exponent_split, FLOATS, 2 * V, 3 * V, is_exponent_split,
     .lowest = -132, .highest = 132},
    ROW(vec_rough_reciprocal, FLOATS, V, V, is_rough_reciprocal),

    ROW(i16_load_bytes, BYTES, V / 2, V, same_bits, .variants = 2),
    ROW(u8_gather, BYTES, 64, V, same_bits, .variants = 2),
    ROW(i16_look_up, BYTES, 32, V, same_bits, .variants = 32 / LANES),
    ROW(i16_round, FLOATS, 2 * V, V, same_rounded_int16s, .lowest = -32769, .highest = 32768),
    ROW(u8_negate_by_bits, BYTES, V + LANES / 2, V, same_bits),
    ROW(i16_madd, HALVES, 2 * V, V, same_bits),
    ROW(i16_dot, HALVES, 3 * V, V, same_bits),
    ROW(i16_to_floats, HALVES, V, V, same_bits, .variants = 2),
    ROW(i16_as_f16, HALVES, V, V, same_floats, .variants = 2),
    ROW(ivec_load_bytes, BYTES, LANES, V, same_bits),
    ROW(vec_splat_f16, HALVES, 2, V, same_floats),
    ROW(vec_load_e2m1, BYTES, LANES / 2, V, same_bits),
#if TW_LANES >= 8
    ROW(u8_load_runs, BYTES, RUN_BYTES, V, same_bits, .variants = 6),
    ROW(u8_load_rows, BYTES, ALL_ROWS, V, same_bits, .variants = 2),
    ROW(u8_load_transposed, BYTES, ALL_ROWS, 8 * V, same_bits, .variants = 8),
    ROW(u8_repeat, BYTES, 16, V, same_bits),
    ROW(u8_shuffle, BYTES, 2 * V, V, same_bits),
    ROW(u8_widen_f16, HALVES, V, V, same_floats, .variants = 4),
    ROW(u8_widen_halves, HALVES, V, V, same_floats, .variants = 2),
    ROW(u8_deinterleave, BYTES, 2 * V, V, same_bits, .variants = 2),
    ROW(u8_round_planes, FLOATS, 4 * V, 2 * V, same_rounded_planes, .lowest = -32769,
        .highest = 32768),
    ROW(u8_madd, BYTES, 2 * V, V, same_bits),
    ROW(u8_round, FLOATS, 4 * V, V, same_rounded_int8s, .lowest = -129, .highest = 128),
#endif
#if TW_INT16_DOT
    ROW(u8_dot, BYTES, 3 * V, V, same_bits),
#endif
#if TW_BF16_DOT
    ROW(bf16x2_concatenate, FLOATS, 2 * V, V, same_bits),
    ROW(bf16x2_interleave, FLOATS, 2 * V, V, same_bits),
    ROW(bf16x2_take, BFLOAT16S, 2 * V, V, same_bits, .variants = 2),
    ROW(bf16x2_pick, FLOATS, 2 * V, V, same_bits),
    ROW(bf16x2_dot, BFLOAT16S, 3 * V, V, is_bf16_dot),
#endif
#if TW_BYTE_LOOKUP
    ROW(bf16x2_make_table, BFLOAT16S, 4 * V, 256, same_bits),
    ROW(bf16x2_look_up, BYTES, 256 + 64, V, same_bits, .variants = 8),
    ROW(bf16x2_look_up_runs, BYTES, 256 + 64, V, same_bits, .variants = 2),
    ROW(bf16x2_scale_int8, BYTES, 32, V, same_bits, .variants = 2),
    ROW(bf16x2_look_up_nibbles, BYTES, 80, V, same_bits, .variants = 2),
#endif
#if TW_MATRIX_UNIT
    ROW(tile_zero, BYTES, TILE, 2 * TILE, same_bits),
    ROW(tile_load, BYTES, SPACED_TILE, TILE, same_bits, .variants = 2),
    ROW(tile_load_nt, BYTES, SPACED_TILE, TILE, same_bits, .variants = 2),
    ROW(tile_store, BYTES, TILE, SPACED_TILE, same_bits, .variants = 2),
    ROW(tile_dot, BFLOAT16S, 3 * TILE, TILE, is_tile_dot),
    ROW(tile_dot_int8, BYTES, 3 * TILE, TILE, same_bits),
    ROW(tiles_configure, BYTES, TILE, TILE, same_bits),
    ROW(tiles_release, BYTES, 0, 1, same_bits),
#endif
};

const simd_operations SIMD_OPERATIONS = {LANES,         TW_BF16_DOT, TW_MATRIX_UNIT, TW_INT16_DOT,
                                         TW_INT16_GEMM, table,       TW_COUNT(table)};
