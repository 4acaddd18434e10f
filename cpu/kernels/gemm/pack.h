/* Packing and transposing the operands of the microkernels (microkernel.h).
 *
 * A is row-major. B [depth][n] is stored as [depth / LANE_DEPTH][n][LANE_DEPTH], so that a 32-bit
 * lane holds neighbours along K, as it does in a row of A. For float32 that is plain row-major, for
 * bfloat16 and int16 it is the VNNI2 layout, and for int8 VNNI4. */
#pragma once

#include <math.h>

#include "cpu/kernels/gemm/operands.h"
#include "cpu/kernels/matrix_view.h"

TW_INLINE tw_matrix_view operand_view(operand *data, int ld, int rows, int columns) {
    return tw_dense_view(data, OPERAND_DTYPE, ld, rows, columns);
}

/* Packs the transpose of A [rows][depth] into B. For every operand type, that is a transpose of
 * 32-bit lanes. */
TW_INLINE void pack_b_transposed(operand *b, int n, operand *a, int lda, int rows, int depth) {
    const int lanes = depth / LANE_DEPTH;
    const tw_matrix_view from =
        tw_view_transposed(tw_dense_view(a, TW_FLOAT32, lda / LANE_DEPTH, rows, lanes));
    const tw_matrix_view to = tw_dense_view(b, TW_FLOAT32, n, lanes, rows);
    copy_view(&to, &from);
}

#if TW_INT_OPERANDS == 8 && TW_INT16_DOT
/* What A_BIAS adds to the products with LANES columns of B. */
TW_INLINE ivec bias_products(const operand *b, int n, int depth) {
    ivec sums = {0};
    for (int k = 0; A_BIAS && k < depth; k += LANE_DEPTH)
        sums = u8_dot((u8vec){0} + A_BIAS, (u8vec)vec_load(&b[k * n]), sums);
    return sums;
}
#endif

/* The rest is only for float operands, since integer ones need scales (quantise.h). */
#if !TW_INT_OPERANDS

/* copy_view into an operand_view. Dense float32 rows are rounded by the ISA's own conversion, which
 * flushes denormals as the dot products do. */
TW_INLINE void copy_operands(const tw_matrix_view *to, const tw_matrix_view *from) {
    if (!TW_BF16_DOT || from->dtype != TW_FLOAT32 || !tw_view_has_dense_rows(from) ||
        from->rows != to->rows || from->columns != to->columns || to->columns % (2 * LANES)) {
        copy_view(to, from);
        return;
    }
    const int rows = to->rows, columns = to->columns;
    for (int row = 0; row < rows; row++) {
        operand *rounded = (operand *)tw_view_at(to, row, 0);
        const char *x = tw_view_at(from, row, 0);
        for (int i = 0; i < columns; i += 2 * LANES, x += 2 * sizeof(vec))
            vec_store_two_as(&rounded[i], OPERAND_DTYPE, vec_load(x), vec_load(x + sizeof(vec)),
                             false);
    }
}

/* Rounds LANES columns of rows `row` (which is even) and `row` + 1, and stores them in B. */
TW_INLINE void pack_b_rows(operand *b, int n, int row, int column, vec upper, vec lower) {
#if TW_BF16_DOT
    vec_store(&b[row * n + 2 * column], bf16x2_interleave(upper, lower));
#else
    vec_store(&b[row * n + column], upper);
    vec_store(&b[(row + 1) * n + column], lower);
#endif
}

/* Returns C [m][n] as a B: packed into `buffer`, or C itself if the operands are float32. */
TW_INLINE const operand *pack_b(operand *buffer, const float *c, int m, int n) {
    if (LANE_DEPTH == 1)
        return (const operand *)c;
    for (int row = 0; row < m; row += 2)
        for (int column = 0; column < n; column += LANES)
            pack_b_rows(buffer, n, row, column, vec_load(&c[row * n + column]),
                        vec_load(&c[(row + 1) * n + column]));
    return buffer;
}

/* Writes the transpose of A [BLOCK][depth] to `to`, as an A with rows `ld` apart. If `ld` is BLOCK,
 * it also returns that transpose as a B: `to` itself for float32, and otherwise `buffer`.
 *
 * Transposing 32-bit lanes turns the pairs along a row of bfloat16 into VNNI2 pairs, which gives
 * the B. Separating those pairs again gives the A. */
TW_INLINE const operand *transpose_operand(operand *to, int ld, operand *buffer, const operand *a,
                                           int lda, int depth) {
    for (int k = 0; k < depth; k += LANE_DEPTH * LANES) {
#if TW_BF16_DOT
        TW_UNROLL
#endif
        for (int row = 0; row < BLOCK; row += LANES) {
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load(&a[(row + i) * lda + k]);
            vec_transpose(square);
            TW_UNROLL
            for (int i = 0; i < LANES; i++) {
#if TW_BF16_DOT
                const int at = (k + 2 * i) * BLOCK;
                vec_store(&buffer[at + 2 * row], square[i]);
                if (row > 0) {
                    const vec first = vec_load(&buffer[at]);
                    vec_store(&to[(k + 2 * i) * ld], bf16x2_take(0, first, square[i]));
                    vec_store(&to[(k + 2 * i + 1) * ld], bf16x2_take(1, first, square[i]));
                }
#else
                vec_store(&to[(k + i) * ld + row], square[i]);
#endif
            }
        }
    }
    return TW_BF16_DOT ? buffer : to;
}

/* Replaces every NaN by the canonical one. GPUs make NaNs with a full payload, and pack_b_rows
 * would round those to zero. So call this on any input that may reach pack_b_rows and did not
 * arrive as bfloat16. */
TW_INLINE void make_nans_packable(float *x, int count) {
    if (!TW_BF16_DOT)
        return;
    vec sums[2] = {{0}}; /* A NaN shows in the sum, which is quicker than rewriting x. */
    for (int i = 0; i < count; i += 2 * LANES) {
        sums[0] += vec_load(&x[i]);
        sums[1] += vec_load(&x[i + LANES]);
    }
    if (isnan(vec_sum(sums[0] + sums[1])))
        for (int i = 0; i < count; i++)
            x[i] = isnan(x[i]) ? NAN : x[i];
}

#endif
