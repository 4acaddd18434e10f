/* product.h on the matrix unit. Operands are bfloat16 and B is in VNNI2 order, [depth / 2][n][2].
 *
 * Tiles 0 to 3 hold a 32 x 32 block of C, 4 and 5 the upper and lower 16 rows of A, and 6 and 7
 * the left and right 16 columns of B. */
#pragma once

typedef uint16_t operand;
#define OPERAND_DTYPE TW_BFLOAT16
enum { BLOCK = 32 };

TW_INLINE void product_begin(void) {
    tiles_acquire();
}

TW_INLINE void product_end(void) {
    tiles_release();
}

TW_INLINE void tiles_store_sums(float *c, int n) {
    tile_store(0, c, n * sizeof *c);
    tile_store(1, c + 16, n * sizeof *c);
    tile_store(2, c + 16 * n, n * sizeof *c);
    tile_store(3, c + 16 * n + 16, n * sizeof *c);
}

/* Adds a depth of 32 to the sums. */
TW_INLINE void tiles_step(const operand *a, int lda, const operand *b, int n) {
    tile_stream(4, a, lda * sizeof *a);
    tile_load(6, b, 2 * n * sizeof *b);
    tile_dot(0, 4, 6);
    tile_load(7, b + 32, 2 * n * sizeof *b);
    tile_dot(1, 4, 7);
    tile_stream(5, a + 16 * lda, lda * sizeof *a);
    tile_dot(2, 5, 6);
    tile_dot(3, 5, 7);
}

TW_INLINE void product(float *c, const operand *a, int lda, const operand *b, int m, int n,
                       int depth) {
    for (int row = 0; row < m; row += BLOCK)
        for (int column = 0; column < n; column += BLOCK) {
            tile_zero(0);
            tile_zero(1);
            tile_zero(2);
            tile_zero(3);
            for (int p = 0; p < depth; p += BLOCK)
                tiles_step(&a[row * lda + p], lda, &b[p * n + 2 * column], n);
            tiles_store_sums(&c[row * n + column], n);
        }
}

TW_INLINE void product_lower(float *c, const operand *a, const operand *b, int n) {
    product(c, a, BLOCK, b, BLOCK, n, BLOCK);
}

TW_INLINE void store_operands(void *to, vec first, vec second) {
    vec_store(to, pairs_concatenate(first, second));
}

TW_INLINE void pack_rows(operand *b, int n, int row, int column, vec upper, vec lower) {
    vec_store(&b[row * n + 2 * column], pairs_interleave(upper, lower));
}

/* Pairs along a row of A are the pairs of VNNI2, so the right operand is a transpose of 32-bit
 * elements. Taking its pairs apart gives the left one. */
TW_INLINE const operand *transpose_operand(operand *left, operand *buffer, const operand *a,
                                           int lda, int depth) {
    for (int p = 0; p < depth; p += 2 * LANES) {
        TW_UNROLL
        for (int row = 0; row < BLOCK; row += LANES) {
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load(&a[(row + i) * lda + p]);
            vec_transpose(square);
            TW_UNROLL
            for (int i = 0; i < LANES; i++) {
                const int at = (p + 2 * i) * BLOCK;
                vec_store(&buffer[at + 2 * row], square[i]);
                if (row > 0) {
                    const vec first = vec_load(&buffer[at]);
                    vec_store(&left[at], pairs_take(0, first, square[i]));
                    vec_store(&left[at + BLOCK], pairs_take(1, first, square[i]));
                }
            }
        }
    }
    return buffer;
}

TW_INLINE float sum_squares(const operand *row, int depth) {
    vec sum = {0};
    for (int i = 0; i < depth; i += 2 * LANES)
        sum = pairs_dot(vec_load(&row[i]), vec_load(&row[i]), sum);
    return vec_sum(sum);
}

TW_INLINE const operand *recurrence_read(operand *buffer, float *c, int m, int n, float decay) {
    for (int row = 0; row < m; row += 2)
        for (int column = 0; column < n; column += LANES) {
            float *upper = &c[row * n + column], *lower = upper + n;
            const vec x = vec_load(upper), y = vec_load(lower);
            pack_rows(buffer, n, row, column, x, y);
            if (decay != 1) {
                vec_store(upper, x * decay);
                vec_store(lower, y * decay);
            }
        }
    return buffer;
}

TW_INLINE void recurrence_write(float *c, const operand *a, const operand *b, int m, int n,
                                float decay) {
    (void)decay;
    const int64_t stride = n * (int64_t)sizeof *c;
    for (int column = 0; column < n; column += BLOCK) {
        tile_load(6, &b[2 * column], stride);
        tile_load(7, &b[2 * column + 32], stride);
        for (int row = 0; row < m; row += BLOCK) {
            float *sums = &c[row * n + column];
            tile_load(0, sums, stride);
            tile_stream(4, &a[row * BLOCK], BLOCK * sizeof *a);
            tile_dot(0, 4, 6);
            tile_load(1, sums + 16, stride);
            tile_dot(1, 4, 7);
            tile_load(2, sums + 16 * n, stride);
            tile_stream(5, &a[(row + 16) * BLOCK], BLOCK * sizeof *a);
            tile_dot(2, 5, 6);
            tile_load(3, sums + 16 * n + 16, stride);
            tile_dot(3, 5, 7);
            tiles_store_sums(sums, n);
        }
    }
}
