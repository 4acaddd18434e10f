/* The microkernels of microkernel.h in vector registers, for every ISA without a matrix unit: C
 * (+)= A B, with any of the operands of operands.h and a row-major A.
 *
 * This is the usual outer-product kernel, as in BLIS. The register tile (MR x NR) is 8 rows by two
 * vectors with 32 registers, and 5 or 6 rows with 16. Each iteration of the K loop loads two
 * vectors of B, and for each row broadcasts 32 bits of A and calls lanes_dot. Side work competes
 * for the same units here, so it runs before or after the loop. */
#pragma once

enum { MICROKERNEL_STORES_LAST = false };

TW_INLINE void microkernel_begin(void) {}
TW_INLINE void microkernel_end(void) {}
TW_INLINE void microkernel_keep_awake(void) {}

/* One iteration of the K loop, on `rows` x `vectors` registers. */
TW_INLINE void add_outer_product(int rows, int vectors, acc_vec acc[][2], const operand *a, int lda,
                                 const operand *b) {
    TW_UNROLL
    for (int i = 0; i < rows; i++) {
        const vec a_lane = vec_broadcast(&a[i * lda]);
        TW_UNROLL
        for (int j = 0; j < vectors; j++)
            acc[i][j] = lanes_dot(a_lane, vec_load(&b[j * LANES * LANE_DEPTH]), acc[i][j]);
    }
}

/* C = decay C + A B on `rows` x `vectors` registers. Without `accumulate`, C is not read.
 * Integers take no decay. */
TW_INLINE void register_tile(int rows, int vectors, float *c, const operand *a, int lda,
                             const operand *b, int n, int depth, bool accumulate, float decay) {
    acc_vec acc[8][2];
    TW_UNROLL
    for (int i = 0; i < rows; i++) {
        TW_UNROLL
        for (int j = 0; j < vectors; j++) {
            const vec old = accumulate ? vec_load(&c[i * n + j * LANES]) : (vec){0};
            acc[i][j] = (acc_vec)(accumulate && !TW_INT_OPERANDS ? old * decay : old);
        }
    }
#pragma GCC unroll 4
    for (int k = 0; k < depth; k += LANE_DEPTH)
        add_outer_product(rows, vectors, acc, &a[k], lda, &b[k * n]);
    TW_UNROLL
    for (int i = 0; i < rows; i++) {
        TW_UNROLL
        for (int j = 0; j < vectors; j++)
            vec_store(&c[i * n + j * LANES], (vec)acc[i][j]);
    }
}

/* Covers BLOCK rows of C with register tiles. If A is `lower` triangular, each tile's K loop stops
 * at the diagonal of its last row. */
TW_INLINE void microkernel_rows(float *c, const operand *a, int lda, const operand *b, int n,
                                int depth, bool lower, bool accumulate, float decay) {
    const int vectors = n % (2 * LANES) ? 1 : 2, parts = VEC_REGISTERS == 32 ? BLOCK / 8 : 3;
    TW_UNROLL
    for (int part = 0; part < parts; part++) {
        const int first = BLOCK * part / parts, end = BLOCK * (part + 1) / parts;
#pragma GCC unroll 1
        for (int column = 0; column < n; column += vectors * LANES)
            register_tile(end - first, vectors, &c[first * n + column], &a[first * lda], lda,
                          &b[column * LANE_DEPTH], n, lower ? end : depth, accumulate, decay);
    }
}

TW_INLINE void microkernel(float *c, const operand *a, int lda, const operand *b, int m, int n,
                           int depth, side_work side) {
#pragma GCC unroll 1
    for (int row = 0; row < m; row += BLOCK)
        microkernel_rows(&c[row * n], &a[row * lda], lda, b, n, depth, false, false, 0);
    drain_side_work(side);
}

TW_INLINE void microkernel_k_block(k_block_args args, side_work side) {
    const int lda = (int)args.lda, n = 2 * LANES;
    drain_side_work(side);
    if (!args.narrow) {
        microkernel_rows(args.c, args.a, lda, args.b, n, args.depth, false, args.add, 1);
        return;
    }
#pragma GCC unroll 1
    for (int row = 0; row < BLOCK; row += 8)
        register_tile(8, 1, &args.c[row * n], (const operand *)args.a + row * lda, lda, args.b, n,
                      args.depth, args.add, 1);
}

TW_INLINE void microkernel_lower(float *c, const operand *a, const operand *b, int n) {
    microkernel_rows(c, a, BLOCK, b, n, BLOCK, true, false, 0);
}

TW_INLINE void microkernel_add(float *c, float decay, const operand *a, const operand *b, int m,
                               int n, side_work side) {
    for (int row = 0; row < m; row += BLOCK)
        microkernel_rows(&c[row * n], &a[row * BLOCK], BLOCK, b, n, BLOCK, false, true, decay);
    drain_side_work(side);
}
