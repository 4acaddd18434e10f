/* The block product C = A B that every op shares, and the packing of its operands.
 *
 * An `operand` is bfloat16 on tiles and float32 on FMA units; sums are float32 on both.
 *     C, float:      row-major [m][n]
 *     A, the left:   row-major [m][depth]
 *     B, the right:  [depth][n] in a layout that only the packers know
 * m, n and depth are multiples of BLOCK. Scratch is aligned to 64 bytes, for speed only.
 *
 * product_fma.h and product_tiles.h each define:
 *
 * product_begin(), product_end()     bracket a thread's products
 * product(c, a, lda, b, m, n, depth)         C = A B
 * product_lower(c, a, b, n)                  the same for a lower triangular A, BLOCK x BLOCK
 * store_operands(to, first, second)          rounds two vectors into a row of operands
 * pack_rows(b, n, row, column, upper, lower) rounds a vector of an even row, and of the next, into B
 * pack_transposed(b, a, lda, depth)          B [depth][BLOCK] = the transpose of A [BLOCK][depth]
 * as_left(buffer, b, depth)                  that B as a left operand [depth][BLOCK]
 * sum_squares(row, depth)                    of a row of operands
 *
 * and two halves of the step of a recurrence, C = decay C + A B, where B depends on the old C:
 *
 * recurrence_read(buffer, c, m, n, decay)    the old C as a right operand
 * recurrence_write(c, a, b, m, n, decay)     finishes the step, with depth BLOCK
 *
 * Whichever half has C in vector registers anyway applies the decay. as_left and recurrence_read
 * return their source, and leave `buffer` alone, if it already has the layout.
 */
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/simd/simd.h"

#if TW_TILES
#include "cpu/kernels/product_tiles.h"
#else
#include "cpu/kernels/product_fma.h"
#endif

TW_INLINE tw_block operand_block(operand *data, int ld, int rows, int columns) {
    return tw_dense_block(data, OPERAND_DTYPE, ld, rows, columns);
}

/* Whether a block of the caller's can be used in place as `rows` x `columns` operands. */
TW_INLINE bool holds_operands(const tw_block *block, int rows, int columns) {
    return block->dtype == OPERAND_DTYPE && block->column_stride == sizeof(operand) &&
           block->rows == rows && block->columns == columns;
}
