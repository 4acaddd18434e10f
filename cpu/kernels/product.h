/* The block product that every op shares, and the packing of its operands.
 *
 * An `operand` is bfloat16 or float32, as the ISA prefers; sums are always float32.
 *     C, float:      row-major [m][n]
 *     A, the left:   row-major [m][depth], rows `lda` apart
 *     B, the right:  [depth][n] in a layout that only these headers know
 * m, n and depth are multiples of BLOCK.
 *
 * operands_*.h, by precision:
 *     pack_rows(b, n, row, column, upper, lower)   rounds a vector each of rows `row` (even) and
 *                                                  `row` + 1 into B
 *     as_right(buffer, c, m, n)                    returns C as a B
 *     transpose_operand(left, buffer, a, lda, depth)   writes the transpose of A [BLOCK][depth]
 *                                                  to `left` as an A, and returns it as a B
 * The last two use `buffer` only if the layouts differ.
 *
 * product_*.h, by execution unit:
 *     product_begin(), product_end()               bracket a thread's products
 *     product(c, a, lda, b, m, n, depth)           C = A B
 *     product_lower(c, a, b, n)                    the same, A lower triangular and BLOCK x BLOCK
 *     product_add(c, decay, a, b, m, n)            C = decay C + A B, with depth BLOCK
 *     BLOCK_PRODUCT_STORES_LAST                    whether C may overlay B when m = n = BLOCK
 */
#pragma once

#include <math.h>

#include "cpu/kernels/block.h"
#include "cpu/simd/simd.h"

#if TW_PAIRS
#include "cpu/kernels/operands_bf16.h"
#else
#include "cpu/kernels/operands_float32.h"
#endif

#if TW_TILES
#include "cpu/kernels/product_tiles.h"
#else
#include "cpu/kernels/product_vectors.h"
#endif

TW_INLINE tw_block operand_block(operand *data, int ld, int rows, int columns) {
    return tw_dense_block(data, OPERAND_DTYPE, ld, rows, columns);
}

TW_INLINE float sum_squares(const operand *row, int depth) {
    vec sum = {0};
    for (int i = 0; i < depth; i += LANES * LANE_DEPTH)
        sum = lanes_dot(vec_load(&row[i]), vec_load(&row[i]), sum);
    return vec_sum(sum);
}

/* pack_rows can lose a NaN with a full payload, which is the kind that GPUs make. Pass through
 * here whatever did not come as bfloat16 and may reach it. */
TW_INLINE void make_nans_packable(float *x, int count) {
    for (int i = 0; TW_PAIRS && i < count; i += LANES) {
        const vec y = vec_load(&x[i]);
        vec_store(&x[i], vec_select(y <= INFINITY, y, vec_splat(NAN)));
    }
}
