/* The GEMM microkernels on Intel AMX: C (+)= A B, with bfloat16 A and B and float32 C. The `amx`
 * ISA uses them for linear and MoE (gemm.h), attention prefill and the chunked delta rule, where
 * operands may be bfloat16; other calls take avx512's kernels. Linear takes the GEMV instead for up
 * to 4 tokens, or 6 with K-quants (cpu/ops/gemm/gemm.c).
 *
 * AMX has eight tile registers of 16 rows by 64 bytes. tile_dot(c, a, b) is TDPBF16PS, which
 * computes C[16][16] += A[16][32] B[32][16]. A and C are row-major. B is in the VNNI2 layout, which
 * interleaves rows 2i and 2i + 1 so that each 32-bit element holds two neighbours along K:
 *
 *     b[depth / 2][n][2], with B[k][j] at b[k / 2][j][k % 2]
 *
 * A tile of B is thus 16 pairs of rows by 16 columns, and column j starts 2 j elements into a pair.
 *
 * microkernel_k_block also takes int8 operands, with TDPBSSD and an int32 C. A K tile is then 64
 * deep, and B interleaves four rows (VNNI4).
 *
 * The register blocking is 2 x 2 tiles: a 32 x 32 (BLOCK x BLOCK) block of C stays in tiles 0 to 3
 * through the K loop, and each K tile of 32 costs four TDPBF16PS.
 *
 *                                 B columns 0-15   B columns 16-31
 *                                 tile 6           tile 7 or 6
 *     A rows 0-15    tile 4       C tile 0         C tile 1
 *     A rows 16-31   tile 5       C tile 2         C tile 3
 *
 * An operand that comes from L2 is loaded by tile_load_nt (TILELOADDT1). Its non-temporal hint
 * keeps it from evicting the other operand from L1. It is also quicker than a plain load that
 * misses L1.
 *
 * Each tile is zeroed as soon as it is dead, so accumulators start at zero. Zeroing is free, and
 * the fewer tiles hold data, the more instructions overlap while the core's other hardware thread
 * is busy: with all eight live, these loops then run at half the speed. So where B is in L1 and
 * loading it twice is cheap, microkernel_k_block takes 1 x 2 tiles at a time, and only four are
 * live.
 *
 * The vector units would idle while TDPBF16PS runs, so the caller passes independent `side` work,
 * and side_work_step inlines a few dozen instructions of it between the tile instructions. The GEMM
 * prefetches weights and tokens there, attention computes its softmax's exponentials, and the delta
 * rule packs its next operand or stores its outputs. A tile instruction that waits holds up those
 * behind it, so side work overlaps best in small pieces, one after each product. */
#pragma once

enum {
    TILE = 16,                      /* The rows of any tile, and the columns of a tile of B or C. */
    MICROKERNEL_STORES_LAST = true, /* A block of C is stored after its last load of B. */
};

/* Configures the tiles (LDTILECFG), which also zeroes them. */
TW_INLINE void microkernel_begin(void) {
    tiles_acquire();
}

TW_INLINE void microkernel_end(void) {
    tiles_release();
}

/* The matrix unit is power-gated after about 1000 idle cycles, and takes 600 to wake, or 6000 after
 * a long sleep. A product into a dead tile prevents that. */
TW_INLINE void microkernel_keep_awake(void) {
    if (!TW_EMULATED) {
        tile_dot(7, 4, 6);
        tile_zero(7);
    }
}

/* These are macros because tile numbers must be literals. */

#if TW_INT_OPERANDS
#define OPERAND_TILE_DOT tile_dot_int8
#else
#define OPERAND_TILE_DOT tile_dot
#endif

#define STORE_AND_ZERO(tile, to, stride)                                                           \
    do {                                                                                           \
        tile_store(tile, to, stride);                                                              \
        tile_zero(tile);                                                                           \
    } while (0)

/* The stride of a row of C, which is also that of a pair of rows of B. */
TW_INLINE int64_t row_bytes(int n) {
    return n * (int64_t)sizeof(float);
}

TW_INLINE void load_block(const float *c, bool narrow) {
    tile_load_nt(0, c, row_bytes(BLOCK));
    tile_load_nt(2, c + TILE * BLOCK, row_bytes(BLOCK));
    if (!narrow) {
        tile_load_nt(1, c + TILE, row_bytes(BLOCK));
        tile_load_nt(3, c + TILE * BLOCK + TILE, row_bytes(BLOCK));
    }
}

TW_INLINE void store_block(float *c, int n, bool narrow) {
    STORE_AND_ZERO(0, c, row_bytes(n));
    STORE_AND_ZERO(2, c + TILE * n, row_bytes(n));
    if (!narrow) {
        STORE_AND_ZERO(1, c + TILE, row_bytes(n));
        STORE_AND_ZERO(3, c + TILE * n + TILE, row_bytes(n));
    }
}

/* C [m][n] = A [m][depth] B [depth][n], for a B that fits L1, with a step of side work after each
 * TDPBF16PS. */
TW_INLINE void microkernel(float *c, const operand *a, int lda, const operand *b, int m, int n,
                           int depth, side_work side) {
    const int64_t a_stride = lda * (int64_t)sizeof(operand);
    for (int row = 0; row < m; row += BLOCK)
        for (int column = 0; column < n; column += BLOCK) {
            for (int k = 0; k < depth; k += BLOCK) {
                tile_load_nt(4, &a[row * lda + k], a_stride);
                tile_load(6, &b[k * n + 2 * column], row_bytes(n));
                tile_dot(0, 4, 6);
                side_work_step(side);
                tile_load_nt(5, &a[(row + TILE) * lda + k], a_stride);
                tile_dot(2, 5, 6);
                tile_zero(6);
                side_work_step(side);
                tile_load(7, &b[k * n + 2 * (column + TILE)], row_bytes(n));
                tile_dot(1, 4, 7);
                tile_zero(4);
                side_work_step(side);
                tile_dot(3, 5, 7);
                tile_zero(5);
                tile_zero(7);
                side_work_step(side);
            }
            store_block(&c[row * n + column], n, false);
        }
    drain_side_work(side);
}

#define LOAD_OPERAND(in_l1, tile, from, stride)                                                    \
    do {                                                                                           \
        if (in_l1)                                                                                 \
            tile_load(tile, from, stride);                                                         \
        else                                                                                       \
            tile_load_nt(tile, from, stride);                                                      \
    } while (0)

/* Product `which`, a constant from 0 to 3, of one K tile of the 2 x 2 blocking. */
TW_INLINE void microkernel_product(int which, const operand *a, const operand *a_bottom,
                                   int64_t a_stride, const operand *b, operand_reuse reuse,
                                   bool narrow) {
    if (which == 0) {
        LOAD_OPERAND(reuse == A_IN_L1, 4, a, a_stride);
        LOAD_OPERAND(reuse == B_IN_L1, 6, b, row_bytes(BLOCK));
        OPERAND_TILE_DOT(0, 4, 6);
    } else if (which == 1) {
        LOAD_OPERAND(reuse == A_IN_L1, 5, a_bottom, a_stride);
        OPERAND_TILE_DOT(2, 5, 6);
        tile_zero(6);
    } else if (which == 2) {
        if (!narrow) {
            LOAD_OPERAND(reuse == B_IN_L1, 6, b + LANE_DEPTH * TILE, row_bytes(BLOCK));
            OPERAND_TILE_DOT(1, 4, 6);
        }
        tile_zero(4);
    } else {
        if (!narrow) {
            OPERAND_TILE_DOT(3, 5, 6);
            tile_zero(6);
        }
        tile_zero(5);
    }
}

TW_INLINE void accumulate_k_block(k_block_args args, operand_reuse reuse, side_work side) {
    const int64_t a_stride = args.lda * (int64_t)sizeof(operand);
    const operand *a = args.a, *a_bottom = args.a_bottom, *b = args.b;
    for (int k = 0; k < args.depth; k += K_TILE) {
        TW_UNROLL
        for (int which = 0; which < 4; which++) {
            microkernel_product(which, &a[k], &a_bottom[k], a_stride, &b[k * BLOCK], reuse,
                                args.narrow);
            side_work_quarter(side, which);
        }
    }
}

/* The top or the bottom 16 rows of microkernel_k_block in 1 x 2 blocking, for a B in L1. */
TW_INLINE void multiply_half_block(k_block_args args, int half, side_work side) {
    const int64_t a_stride = args.lda * (int64_t)sizeof(operand), stride = row_bytes(BLOCK);
    const operand *a = half ? args.a_bottom : args.a, *b = args.b;
    float *c = args.c + half * TILE * BLOCK;
    if (args.add) {
        tile_load_nt(0, c, stride);
        tile_load_nt(1, c + TILE, stride);
    }
    for (int k = 0; k < args.depth; k += K_TILE) {
        tile_load_nt(4, &a[k], a_stride);
        tile_load(6, &b[k * BLOCK], stride);
        OPERAND_TILE_DOT(0, 4, 6);
        tile_zero(6);
        side_work_quarter(side, 2 * half);
        tile_load(6, &b[k * BLOCK + LANE_DEPTH * TILE], stride);
        OPERAND_TILE_DOT(1, 4, 6);
        tile_zero(6);
        tile_zero(4);
        side_work_quarter(side, 2 * half + 1);
    }
    STORE_AND_ZERO(0, c, stride);
    STORE_AND_ZERO(1, c + TILE, stride);
}

/* C [32][32] (+)= A [32][depth] B [depth][32]: the inner loop of gemm.h and of attention prefill.
 * A K tile has one step of side work. With `narrow` (at most 16 tokens), tiles 1 and 3 are skipped.
 * Without `add`, the products join whatever sums are in the tiles, which are usually zero.
 */
TW_INLINE void microkernel_k_block(k_block_args args, side_work side) {
    if (args.reuse == B_IN_L1 && !args.narrow) {
        multiply_half_block(args, 0, side);
        multiply_half_block(args, 1, side);
        return;
    }
    if (args.add)
        load_block(args.c, args.narrow);
    if (args.reuse == B_IN_L1)
        accumulate_k_block(args, B_IN_L1, side);
    else if (args.reuse == A_IN_L1)
        accumulate_k_block(args, A_IN_L1, side);
    else
        accumulate_k_block(args, NEITHER_IN_L1, side);
    store_block(args.c, BLOCK, args.narrow);
}

/* The triangle fits one block, so its zeros are multiplied too. */
TW_INLINE void microkernel_lower(float *c, const operand *a, const operand *b, int n) {
    microkernel(c, a, BLOCK, b, BLOCK, n, BLOCK, NO_SIDE_WORK);
}

/* C [m][n] = decay C + A [m][32] B [32][n]: the delta rule's state update. There is only one K
 * tile, so B stays in tiles 6 and 7 while C passes through tiles 0 and 1. Each tile of C is stored
 * during the next one's TDPBF16PS. */
TW_INLINE void microkernel_add(float *c, float decay, const operand *a, const operand *b, int m,
                               int n, side_work side) {
    if (decay != 1)
        for (int i = 0; i < m * n; i += LANES)
            vec_store(&c[i], vec_load(&c[i]) * decay);
    for (int column = 0; column < n; column += BLOCK) {
        tile_load(6, &b[2 * column], row_bytes(n));
        tile_load(7, &b[2 * (column + TILE)], row_bytes(n));
        for (int row = 0; row < m; row += TILE) {
            float *left = &c[row * n + column], *right = left + TILE;
            tile_load_nt(4, &a[row * BLOCK], BLOCK * sizeof *a);
            tile_load(0, left, row_bytes(n));
            tile_dot(0, 4, 6);
            if (row > 0)
                STORE_AND_ZERO(1, right - TILE * n, row_bytes(n));
            side_work_step(side);
            tile_load(1, right, row_bytes(n));
            tile_dot(1, 4, 7);
            tile_zero(4);
            STORE_AND_ZERO(0, left, row_bytes(n));
            side_work_step(side);
        }
        STORE_AND_ZERO(1, &c[(m - TILE) * n + column + TILE], row_bytes(n));
        tile_zero(6);
        tile_zero(7);
    }
    drain_side_work(side);
}
