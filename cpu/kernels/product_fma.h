/* product.h on FMA units. Operands are float32 and B is plain row-major.
 *
 * The microkernel holds a few rows of C, two vectors wide, in registers: 8 rows with 32 registers,
 * and 6 or 5 with 16. Each step loads one row of B and broadcasts one element of A per row. */
#pragma once

typedef float operand;
#define OPERAND_DTYPE TW_FLOAT32
enum { BLOCK = 16 };

TW_INLINE void product_begin(void) {}
TW_INLINE void product_end(void) {}

/* C = decay C + A B on `rows` x `vectors` registers; without `accumulate`, C is not read. */
TW_INLINE void fma_microkernel(int rows, int vectors, float *c, const float *a, int lda,
                               const float *b, int n, int depth, bool accumulate, float decay) {
    vec sums[16][2];
    TW_UNROLL
    for (int i = 0; i < rows; i++) {
        TW_UNROLL
        for (int j = 0; j < vectors; j++)
            sums[i][j] = accumulate ? vec_load(&c[i * n + j * LANES]) * decay : (vec){0};
    }
    _Pragma("GCC unroll 4")
    for (int p = 0; p < depth; p++) {
        TW_UNROLL
        for (int i = 0; i < rows; i++) {
            const vec left = vec_splat(a[i * lda + p]);
            TW_UNROLL
            for (int j = 0; j < vectors; j++)
                sums[i][j] = vec_fma(left, vec_load(&b[p * n + j * LANES]), sums[i][j]);
        }
    }
    TW_UNROLL
    for (int i = 0; i < rows; i++) {
        TW_UNROLL
        for (int j = 0; j < vectors; j++)
            vec_store(&c[i * n + j * LANES], sums[i][j]);
    }
}

/* BLOCK rows of C. A `lower` A is read only up to the diagonal of each microkernel's last row. */
TW_INLINE void fma_rows(float *c, const float *a, int lda, const float *b, int n, int depth,
                        bool lower, bool accumulate, float decay) {
    const int vectors = n % (2 * LANES) ? 1 : 2, parts = VEC_REGISTERS == 32 ? 2 : 3;
    TW_UNROLL
    for (int part = 0; part < parts; part++) {
        const int first = BLOCK * part / parts, end = BLOCK * (part + 1) / parts;
        _Pragma("GCC unroll 1")
        for (int column = 0; column < n; column += vectors * LANES)
            fma_microkernel(end - first, vectors, &c[first * n + column], &a[first * lda], lda,
                            &b[column], n, lower ? end : depth, accumulate, decay);
    }
}

TW_INLINE void product(float *c, const operand *a, int lda, const operand *b, int m, int n,
                       int depth) {
    _Pragma("GCC unroll 1")
    for (int row = 0; row < m; row += BLOCK)
        fma_rows(&c[row * n], &a[row * lda], lda, b, n, depth, false, false, 0);
}

TW_INLINE void product_lower(float *c, const operand *a, const operand *b, int n) {
    fma_rows(c, a, BLOCK, b, n, BLOCK, true, false, 0);
}

TW_INLINE void store_operands(void *to, vec first, vec second) {
    vec_store(to, first);
    vec_store((char *)to + sizeof first, second);
}

TW_INLINE void pack_rows(operand *b, int n, int row, int column, vec upper, vec lower) {
    vec_store(&b[row * n + column], upper);
    vec_store(&b[(row + 1) * n + column], lower);
}

TW_INLINE const operand *transpose_operand(operand *left, operand *buffer, const operand *a,
                                           int lda, int depth) {
    (void)buffer;
    for (int p = 0; p < depth; p += LANES)
        for (int row = 0; row < BLOCK; row += LANES) {
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load(&a[(row + i) * lda + p]);
            vec_transpose(square);
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                vec_store(&left[(p + i) * BLOCK + row], square[i]);
        }
    return left;
}

TW_INLINE float sum_squares(const operand *row, int depth) {
    vec sum = {0};
    for (int i = 0; i < depth; i += LANES)
        sum = vec_fma(vec_load(&row[i]), vec_load(&row[i]), sum);
    return vec_sum(sum);
}

TW_INLINE const operand *recurrence_read(operand *buffer, float *c, int m, int n, float decay) {
    (void)buffer, (void)m, (void)n, (void)decay;
    return c;
}

TW_INLINE void recurrence_write(float *c, const operand *a, const operand *b, int m, int n,
                                float decay) {
    for (int row = 0; row < m; row += BLOCK)
        fma_rows(&c[row * n], &a[row * BLOCK], BLOCK, b, n, BLOCK, false, true, decay);
}
