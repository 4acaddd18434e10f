/* The GEMM microkernels, C = A B, which linear, MoE, attention and the delta rule share.
 *
 *     C   [m][n]       float32 or int32 accumulators, row-major
 *     A   [m][depth]   of `operand`, row-major with rows `lda` elements apart
 *     B   [depth][n]   of `operand`, packed by the functions of pack.h
 *
 * operands.h chooses the `operand` type and BLOCK, of which m, n and depth are multiples.
 * microkernel_amx.h and microkernel_vector.h each implement this interface:
 *
 *     microkernel_begin(), microkernel_end()          bracket a thread's calls of the others
 *     microkernel_keep_awake()                        called often in long vector work between them
 *     microkernel(c, a, lda, b, m, n, depth, side)    C = A B, for a B that fits L1
 *     microkernel_k_block(args, side)                 C = A B or C += A B, for operands in L2
 *     microkernel_lower(c, a, b, n)                   C = A B, A lower triangular [BLOCK][BLOCK]
 *     microkernel_add(c, decay, a, b, m, n, side)     C = decay C + A B, with depth BLOCK
 *     MICROKERNEL_STORES_LAST                         whether C may alias B when m = n = BLOCK
 */
#pragma once

#include "cpu/kernels/gemm/pack.h"

/* Independent vector work that a microkernel interleaves with its own instructions, so that it
 * overlaps with the matrix unit (software pipelining). `step` is an inline function that does a few
 * dozen instructions of the work, or returns false if none is left. All the work is done when a
 * microkernel returns, except that microkernel_k_block promises only one step for each K_TILE
 * of depth. */
typedef struct side_work {
    bool (*step)(void *context);
    void *context;
    /* Optional: the step in four parts, which the matrix unit's microkernel_k_block calls in its
     * place, one after each product. `which` is a constant. Parts 0 and 1 come as a pair, as do 2
     * and 3, but a call may take all its first pairs before its second ones. */
    void (*quarter)(void *context, int which);
} side_work;

#define NO_SIDE_WORK ((side_work){0})

TW_INLINE bool side_work_step(side_work side) {
    return side.step && side.step(side.context);
}

TW_INLINE void side_work_quarter(side_work side, int which) {
    if (side.quarter)
        side.quarter(side.context, which);
    else if (which == 3)
        side_work_step(side);
}

TW_INLINE void drain_side_work(side_work side) {
    while (side_work_step(side))
        continue;
}

/* The operand that successive products share and that fits L1. Only the matrix unit heeds it. */
typedef enum operand_reuse { B_IN_L1, A_IN_L1, NEITHER_IN_L1 } operand_reuse;

/* The arguments of microkernel_k_block, whose C is [BLOCK][2 LANES]. */
typedef struct k_block_args {
    float *c;
    /* `a_bottom` is row BLOCK / 2 of A. Only on the matrix unit may it point elsewhere, which lets
     * A's two halves come from different matrices. */
    const void *a, *a_bottom, *b;
    int64_t lda;
    int depth;
    /* `add` accumulates into C. With `narrow`, only the first LANES columns of C are needed. */
    bool add, narrow;
    operand_reuse reuse;
} k_block_args;

#if TW_MATRIX_UNIT
#include "cpu/kernels/gemm/microkernel_amx.h"
#else
#include "cpu/kernels/gemm/microkernel_vector.h"
#endif
