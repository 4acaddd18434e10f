/* Where the blocks of GGUF's IQ1, IQ2 and IQ3 families keep their fields. Also compiled as CUDA.
 *
 * These formats quantise vectors. An index picks an entry of 4 or 8 int8 from a grid, which is an
 * argument of the weights. Each 8 weights also have signs, and each group an odd scale 2 s + 1. */
#pragma once

#include "common/formats/traits.h"

/* Fields of `bits` bits each in a little-endian block. The first is at bit `at`, and the next ones
 * are `step` bits apart. Every four start `stride` bits after the four before. */
typedef struct tw_bit_fields {
    int at, bits, step, stride;
} tw_bit_fields;

/* The kinds differ in the bits that they store for 8 weights. */
typedef enum tw_sign_kind {
    TW_SIGNS_DELTA = 1,  /* q = 8 grid + 1, or 8 grid - 1 if the bit is set. */
    TW_SIGNS_PARITY = 7, /* Seven signs. The eighth makes the number of negative weights even. */
    TW_SIGNS_STORED = 8, /* q = grid, or -grid if the weight's bit is set. */
} tw_sign_kind;

/* The few numbers that a grid may hold. A number n has the code n >> shift, cut to `bits` bits, and
 * is numbers[code]. */
typedef struct tw_grid_levels {
    int shift, bits;
    int8_t numbers[8];
} tw_grid_levels;

typedef struct tw_grid_layout {
    int width;               /* The weights in an entry. */
    tw_grid_levels levels;   /* The numbers in the entries. */
    tw_bit_fields low, high; /* An entry's index is low | high << low.bits. */
    tw_bit_fields signs;     /* One field for each 8 weights. Its size is its tw_sign_kind. */
    tw_bit_fields scales;    /* One s for each group. */
} tw_grid_layout;

#define TW_EVEN_FIELDS(AT, BITS, STEP) {(AT), (BITS), (STEP), 4 * (STEP)}

/* clang-format off */
#define TW_IQ1_LEVELS {0, 2, {0, 1, 0, -1}}
#define TW_IQ2_LEVELS {4, 2, {8, 25, 43, 8}}
#define TW_IQ3_XXS_LEVELS {3, 3, {4, 12, 20, 28, 36, 44, 52, 62}}
#define TW_IQ3_S_LEVELS {1, 3, {1, 3, 5, 7, 9, 11, 13, 15}}

#define TW_GRIDS(X, A) \
    X(A, TW_FORMAT_IQ1_S, 8, TW_IQ1_LEVELS, \
      .low = TW_EVEN_FIELDS(2 * 8, 8, 8), .high = {34 * 8, 3, 3, 16}, \
      .signs = {34 * 8 + 15, 1, 0, 16}, .scales = TW_EVEN_FIELDS(34 * 8 + 12, 3, 16)) \
    X(A, TW_FORMAT_IQ1_M, 8, TW_IQ1_LEVELS, \
      .low = TW_EVEN_FIELDS(0, 8, 8), .high = TW_EVEN_FIELDS(32 * 8, 3, 4), \
      .signs = TW_EVEN_FIELDS(32 * 8 + 3, 1, 4), .scales = {48 * 8, 3, 3, 16}) \
    X(A, TW_FORMAT_IQ2_XXS, 8, TW_IQ2_LEVELS, .low = {2 * 8, 8, 8, 64}, \
      .signs = {6 * 8, 7, 7, 64}, .scales = TW_EVEN_FIELDS(6 * 8 + 28, 4, 64)) \
    X(A, TW_FORMAT_IQ2_XS, 8, TW_IQ2_LEVELS, .low = TW_EVEN_FIELDS(2 * 8, 9, 16), \
      .signs = TW_EVEN_FIELDS(2 * 8 + 9, 7, 16), .scales = TW_EVEN_FIELDS(66 * 8, 4, 4)) \
    X(A, TW_FORMAT_IQ2_S, 8, TW_IQ2_LEVELS, \
      .low = TW_EVEN_FIELDS(2 * 8, 8, 8), .high = TW_EVEN_FIELDS(66 * 8, 2, 2), \
      .signs = TW_EVEN_FIELDS(34 * 8, 8, 8), .scales = TW_EVEN_FIELDS(74 * 8, 4, 4)) \
    X(A, TW_FORMAT_IQ3_XXS, 4, TW_IQ3_XXS_LEVELS, .low = TW_EVEN_FIELDS(2 * 8, 8, 8), \
      .signs = {66 * 8, 7, 7, 32}, .scales = TW_EVEN_FIELDS(66 * 8 + 28, 4, 32)) \
    X(A, TW_FORMAT_IQ3_S, 4, TW_IQ3_S_LEVELS, \
      .low = TW_EVEN_FIELDS(2 * 8, 8, 8), .high = TW_EVEN_FIELDS(66 * 8, 1, 1), \
      .signs = TW_EVEN_FIELDS(74 * 8, 8, 8), .scales = TW_EVEN_FIELDS(106 * 8, 4, 4))
/* clang-format on */

/* All zeros for a format that has no grid. */
TW_TRAIT tw_grid_layout tw_grid_of(tw_format format) {
    switch (format) {
#define TW_GRID_CASE(A, FORMAT, WIDTH, ...)                                                        \
    case FORMAT:                                                                                   \
        return (tw_grid_layout){.width = (WIDTH), .levels = __VA_ARGS__};
        TW_GRIDS(TW_GRID_CASE, )
    default:
        return (tw_grid_layout){0};
    }
}

TW_TRAIT int tw_grid_entries(tw_format format) {
    const tw_grid_layout grid = tw_grid_of(format);
    return 1 << (grid.low.bits + grid.high.bits);
}

/* The first bit of field `number`. */
TW_TRAIT int tw_field_bit(tw_bit_fields fields, int number) {
    return fields.at + (int)((unsigned)number / 4) * fields.stride +
           (int)((unsigned)number % 4) * fields.step;
}
