/* The int16 GEMV's loop on widened weights. A GGUF block's integers are widened to int16, scaled by
 * their group, and multiplied by x with VPMADDWD. For each block, with g running over its groups:
 *
 *     dot += s (d sum_k (scale_g q_k) x_k - sum_g (dmin min_g) sum_{k in g} x_k)
 *
 * The sum over k is exact in int32, and the rest is float32. It is chosen where gemv_bytes.h is
 * not: for Q8_0 without VNNI, and on 4 lanes. */
#pragma once

#include "cpu/kernels/gemv/gemv_int16_group.h"

/* A row's scales for one quantisation group. They are unpacked one group ahead, to hide the
 * latency. */
typedef struct row_factors {
    group_factors groups;
    _Alignas(64) float d[16]; /* The first 8 are the d of each short block. */
} row_factors;

/* The float16 at byte `at` of 8 short blocks. Those past `columns` repeat the last. */
TW_INLINE bytes16 load_short_scales(tw_format format, const char *blocks, int at, int columns) {
    typedef uint16_t eight __attribute__((vector_size(16)));
    eight all = {0};
    TW_UNROLL
    for (int i = 0; i < 8; i++) {
        const char *block = blocks + tw_value_bytes(format, tw_min(32 * i, columns - 1));
        uint16_t d;
        memcpy(&d, block + at, sizeof d);
        all[i] = d;
#if TW_X86
        __asm__("" : "+x"(all)); /* Forces one insert, where gcc would shift and combine. */
#endif
    }
    return (bytes16)all;
}

/* Short blocks have so many scales that it pays to convert a group's eight together. */
TW_INLINE void load_row_factors(tw_format format, tw_weight_row row, int first, int columns,
                                row_factors *to) {
    unpack_group_scales(format, row, first, &to->groups);
    if (!has_short_blocks(format) || tw_has_byte_d(format))
        return;
    const tw_format_layout layout = tw_layout_of(format);
    const char *blocks = row.values + tw_value_bytes(format, first);
    const bytes16 halves[2] = {
        columns - first >= QUANT_GROUP
            ? load_short_scales(format, blocks, layout.d_at, QUANT_GROUP)
            : load_short_scales(format, blocks, layout.d_at, columns - first)};
    TW_UNROLL
    for (int i = 0; i < 8; i += LANES)
        vec_store(&to->d[i], vec_load_f16((const char *)halves + 2 * i));
    __asm__("" : "+m"(to->d));
    if (layout.mins == TW_MINS_ADDED) {
        const bytes16 added[2] = {
            load_short_scales(format, blocks, layout.dmin_at, columns - first)};
        for (int i = 0; i < 8; i += LANES)
            vec_store(&to->groups.mins[8 + i], -vec_load_f16((const char *)added + 2 * i));
    }
}

/* Adds the dot products of one block of each row to `partial`, without the scale of x. The block
 * starts at column `offset` of quantisation group `number`. */
TW_INLINE void dot_widened_block(tw_format format, gemv_tile tile, const gemv_args *args,
                                 const tw_weight_row rows[], const row_factors factors[],
                                 int number, int offset, vec partial[MAX_TOKENS][MAX_ROWS]) {
    weight_block blocks[MAX_ROWS];
    TW_UNROLL
    for (int r = 0; r < tile.rows; r++) {
        const tw_weight_row group = {rows[r].values + number * tw_value_bytes(format, QUANT_GROUP)};
        blocks[r] = open_block(format, args->view, group, offset);
        if (has_short_blocks(format) && !tw_has_byte_d(format))
            blocks[r].scales[0] = vec_broadcast(&factors[r].d[offset / 32]);
    }
    const int span = tw_d_columns(format);
    REQUIRE_TRAIT(span >= VEC_PAIR);
    UNROLL_VEC_PAIRS
    for (int first = 0; first < block_columns(format); first += span) {
        ivec integers[MAX_TOKENS][MAX_ROWS] = {{{0}}};
        UNROLL_VEC_PAIRS
        for (int column = first; column < first + span; column += VEC_PAIR) {
            i16vec w[MAX_ROWS];
            TW_UNROLL
            for (int r = 0; r < tile.rows; r++)
                w[r] = dequant_int16(format, &blocks[r], &factors[r].groups, column);
            TW_UNROLL
            for (int t = 0; t < tile.tokens; t++) {
                const i16vec x =
                    (i16vec)vec_load(packed_group(args, t, number)->x + offset + column);
                TW_UNROLL
                for (int r = 0; r < tile.rows; r++)
                    integers[t][r] =
                        column > first ? i16_dot(w[r], x, integers[t][r]) : i16_madd(w[r], x);
            }
        }
        TW_UNROLL
        for (int i = 0; i < tile.tokens * tile.rows; i++) {
            const int t = i / tile.rows, r = i % tile.rows;
            const vec d = first ? splat_d(format, blocks[r].values, first) : blocks[r].scales[0];
            partial[t][r] = vec_fma(__builtin_convertvector(integers[t][r], vec), d, partial[t][r]);
        }
    }
}

/* Subtracts a quantisation group's mins from `partial`. Where there is a loop on bytes, it takes
 * every format that has them. */
TW_INLINE void subtract_mins(tw_format format, gemv_tile tile, const gemv_args *args,
                             const row_factors factors[], int number,
                             vec partial[MAX_TOKENS][MAX_ROWS]) {
#if HAS_BYTE_LOOP
    (void)tile, (void)args, (void)factors, (void)number, (void)partial;
    REQUIRE_TRAIT(!tw_has_mins(format));
#else
    TW_UNROLL
    for (int i = 0; i < tw_has_mins(format) * tile.tokens * tile.rows; i++) {
        const int t = i / tile.rows, r = i % tile.rows, first = min_index(format, 0);
        const int16_group *x = packed_group(args, t, number);
        for (int g = first; g < 16; g += LANES)
            partial[t][r] =
                vec_fma(-vec_load(&factors[r].groups.mins[g]),
                        vec_load(first ? &x->sums_of_32[g] : &x->sums_of_16[g]), partial[t][r]);
    }
#endif
}

/* The dot products of whole rows, [tokens][rows]. Iteration -1 only unpacks the first scales. */
TW_INLINE void dot_widened_rows(tw_format format, gemv_tile tile, const gemv_args *args,
                                const tw_weight_row rows[], int columns,
                                float results[MAX_TOKENS][MAX_ROWS]) {
    row_factors factors[2][MAX_ROWS];
    vec acc[MAX_TOKENS][MAX_ROWS] = {{{0}}};
    for (int number = -1; number * QUANT_GROUP < columns; number++) {
        TW_UNROLL
        for (int r = 0; r < tile.rows; r++)
            if ((number + 1) * QUANT_GROUP < columns)
                load_row_factors(format, rows[r], (number + 1) * QUANT_GROUP, columns,
                                 &factors[(number + 1) & 1][r]);
        if (number < 0)
            continue;
        TW_UNROLL
        for (int r = 0; r < tile.rows; r++)
            prefetch_columns(format, tile,
                             rows[r].values + number * tw_value_bytes(format, QUANT_GROUP),
                             QUANT_GROUP);
        vec partial[MAX_TOKENS][MAX_ROWS] = {{{0}}};
        const int left = columns - number * QUANT_GROUP;
        UNROLL_VEC_PAIRS
        for (int offset = 0; offset < QUANT_GROUP; offset += block_columns(format)) {
            if (offset > 0 && offset >= left)
                break;
            dot_widened_block(format, tile, args, rows, factors[number & 1], number, offset,
                              partial);
        }
        subtract_mins(format, tile, args, factors[number & 1], number, partial);
        TW_UNROLL
        for (int i = 0; i < tile.tokens * tile.rows; i++) {
            const int t = i / tile.rows, r = i % tile.rows;
            acc[t][r] =
                vec_fma(partial[t][r], vec_splat(packed_group(args, t, number)->scale), acc[t][r]);
        }
    }
    sum_tile(tile, acc, results);
}
