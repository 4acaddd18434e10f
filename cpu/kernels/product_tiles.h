/* The products of product.h on the matrix unit.
 *
 * Tiles 0 to 3 hold a 32 x 32 block of C, 4 and 5 the upper and lower 16 rows of A, and 6 and 7
 * the left and right 16 columns of B. A is streamed, so that it leaves B and C in L1.
 *
 * Tiles are zeroed together before they are loaded. That costs nothing, and while the core's other
 * hardware thread is busy, overwriting a tile that holds data takes up to twice as long. */
#pragma once

enum { BLOCK_PRODUCT_STORES_LAST = true };

TW_INLINE void product_begin(void) {
    tiles_acquire();
}

TW_INLINE void product_end(void) {
    tiles_release();
}

TW_INLINE void zero_sums(void) {
    tile_zero(0);
    tile_zero(1);
    tile_zero(2);
    tile_zero(3);
}

TW_INLINE void zero_operands(void) {
    tile_zero(4);
    tile_zero(5);
    tile_zero(6);
    tile_zero(7);
}

TW_INLINE void store_sums(float *c, int n) {
    tile_store(0, c, n * sizeof *c);
    tile_store(1, c + 16, n * sizeof *c);
    tile_store(2, c + 16 * n, n * sizeof *c);
    tile_store(3, c + 16 * n + 16, n * sizeof *c);
}

/* Adds a depth of 32 to the sums. */
TW_INLINE void tile_step(const operand *a, int lda, const operand *b, int n) {
    zero_operands();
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
            zero_sums();
            for (int p = 0; p < depth; p += BLOCK)
                tile_step(&a[row * lda + p], lda, &b[p * n + 2 * column], n);
            store_sums(&c[row * n + column], n);
        }
}

TW_INLINE void product_lower(float *c, const operand *a, const operand *b, int n) {
    product(c, a, BLOCK, b, BLOCK, n, BLOCK);
}

/* B stays in its tiles while C and A pass. */
TW_INLINE void product_add(float *c, float decay, const operand *a, const operand *b, int m,
                           int n) {
    if (decay != 1)
        for (int i = 0; i < m * n; i += LANES)
            vec_store(&c[i], vec_load(&c[i]) * decay);
    for (int column = 0; column < n; column += BLOCK) {
        zero_operands();
        tile_load(6, &b[2 * column], 2 * n * sizeof *b);
        tile_load(7, &b[2 * column + 32], 2 * n * sizeof *b);
        for (int row = 0; row < m; row += BLOCK) {
            float *sums = &c[row * n + column];
            zero_sums();
            tile_zero(4);
            tile_zero(5);
            tile_load(0, sums, n * sizeof *c);
            tile_stream(4, &a[row * BLOCK], BLOCK * sizeof *a);
            tile_dot(0, 4, 6);
            tile_load(1, sums + 16, n * sizeof *c);
            tile_dot(1, 4, 7);
            tile_load(2, sums + 16 * n, n * sizeof *c);
            tile_stream(5, &a[(row + 16) * BLOCK], BLOCK * sizeof *a);
            tile_dot(2, 5, 6);
            tile_load(3, sums + 16 * n + 16, n * sizeof *c);
            tile_dot(3, 5, 7);
            store_sums(sums, n);
        }
    }
}
