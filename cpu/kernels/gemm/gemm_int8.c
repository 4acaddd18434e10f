/* The GEMM of gemm.h on int8 operands, for GGUF and int4 weights, with VNNI. Tokens are rounded as
 * in the int8 GEMV, with a scale s r_b for each block b of 32 columns (quantise_int8.h). Each row's
 * 256 weights in a K block are dequantised and rounded again, with one scale w:
 *
 *     C += w s sum_b r_b (int32 dot product of block b)
 *
 * So each 8 VPDPBUSD cost one conversion and one FMA. Keeping the weights' own scales and mins
 * would take two or three more multiplications, and a third longer. The rounding is small beside
 * that of a format of up to 6 bits, and only those take this kernel.
 *
 * It is chosen in a context that allows TW_ROUND_TO_INT8. A matrix unit keeps bfloat16, since it
 * would have to store its sums after each block. */
#if TW_INT16_DOT && !TW_MATRIX_UNIT
#define TW_INT_OPERANDS 8
#include "cpu/kernels/gemm/gemm.h"
#include "cpu/kernels/gemm/panel_dequant.h"
#include "cpu/kernels/gemm/quantise_int8.h"

/* One quantisation group of a packed block of tokens. */
typedef struct packed_group {
    _Alignas(64) operand x[QUANT_GROUP * VEC_PAIR]; /* B [QUANT_GROUP][VEC_PAIR] */
    int32_t offsets[INT8_BLOCKS][VEC_PAIR];         /* -A_BIAS times each block's sum */
    float block_scales[INT8_BLOCKS][VEC_PAIR], scales[VEC_PAIR];
} packed_group;

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(packed_group);
}

static void gemm_pack_int8(char *packed, const tw_token_rows *x, int first) {
    packed_group *group = (packed_group *)packed + first / QUANT_GROUP;
    _Alignas(64) operand rows[VEC_PAIR][STAGED_LD];
    for (int t = 0; t < staged_tokens(x); t++) {
        const tw_matrix_view from = token_columns(x, t, first);
        _Alignas(64) float staged[QUANT_GROUP], scaled[QUANT_GROUP], scales[INT8_BLOCKS];
        const quantiser q =
            find_quantiser(stage_row(staged, QUANT_GROUP, &from), QUANT_GROUP, staged);
        scale_int8_blocks(scaled, scales, q.values, q.factor);
        round_to_int8(rows[t], scaled, QUANT_GROUP, 1, 0);
        group->scales[t] = q.scale;
        for (int b = 0; b < INT8_BLOCKS; b++)
            group->block_scales[b][t] = scales[b];
    }
    pack_b_transposed(group->x, VEC_PAIR, rows[0], STAGED_LD, staged_tokens(x), QUANT_GROUP);
    for (int b = 0; b < INT8_BLOCKS; b++)
        for (int t = 0; t < staged_tokens(x); t += LANES)
            vec_store(&group->offsets[b][t],
                      (vec)-bias_products(&group->x[b * INT8_BLOCK * VEC_PAIR + t * LANE_DEPTH],
                                          VEC_PAIR, INT8_BLOCK));
}

TW_INLINE float requantise_whole(operand *to, const float *weights) {
    magnitude_search search = {0};
    search_magnitudes(&search, weights, QUANT_GROUP);
    const float largest = largest_found(&search);
    round_to_int8(to, weights, QUANT_GROUP, LARGEST_INT8 / largest, A_BIAS);
    return largest * (1.f / LARGEST_INT8);
}

static __attribute__((noinline)) float requantise_padded(operand *to, const float *weights,
                                                         int depth) {
    _Alignas(64) float padded[QUANT_GROUP] = {0};
    memcpy(padded, weights, depth * sizeof *weights);
    return requantise_whole(to, padded);
}

TW_INLINE float requantise(operand *to, const float *weights, int depth) {
    return depth == QUANT_GROUP ? requantise_whole(to, weights)
                                : requantise_padded(to, weights, depth);
}

/* The register tile, of `rows` rows from `first` by `vectors` vectors of tokens. With 32 registers
 * it holds both the int32 sums of a block and the float32 sums over the blocks. */
TW_INLINE void block_scaled_tile(int first, int rows, int vectors, const k_block_args *args,
                                 const float *row_scales) {
    enum { LDA = QUANT_GROUP + K_BLOCK_PADDING };
    const packed_group *group = args->b;
    const operand *a = (const operand *)args->a + first * LDA;
    vec sums[8][2];
    TW_UNROLL
    for (int n = 0; n < rows * vectors; n++)
        sums[n / vectors][n % vectors] = (vec){0};
#pragma GCC unroll 1
    for (int b = 0; b < args->depth / INT8_BLOCK; b++) {
        ivec dots[8][2];
        TW_UNROLL
        for (int n = 0; n < rows * vectors; n++)
            dots[n / vectors][n % vectors] =
                (ivec)vec_load(&group->offsets[b][n % vectors * LANES]);
        TW_UNROLL
        for (int k = 0; k < INT8_BLOCK; k += LANE_DEPTH)
            add_outer_product(rows, vectors, dots, &a[b * INT8_BLOCK + k], LDA,
                              &group->x[(b * INT8_BLOCK + k) * VEC_PAIR]);
        TW_UNROLL
        for (int n = 0; n < rows * vectors; n++) {
            const int i = n / vectors, j = n % vectors;
            sums[i][j] = vec_fma(__builtin_convertvector(dots[i][j], vec),
                                 vec_load(&group->block_scales[b][j * LANES]), sums[i][j]);
        }
        if (VEC_REGISTERS == 16)
            __asm__("" : "+m"(sums));
    }
    TW_UNROLL
    for (int n = 0; n < rows * vectors; n++) {
        const int i = n / vectors, j = n % vectors;
        float *c = &args->c[(first + i) * VEC_PAIR + j * LANES];
        vec_store(c,
                  vec_fma(sums[i][j] * row_scales[first + i], vec_load(&group->scales[j * LANES]),
                          args->add ? vec_load(c) : (vec){0}));
    }
}

TW_INLINE void multiply_k_block(k_block_args args, const float *row_scales, side_work side) {
    drain_side_work(side);
    if (args.narrow) {
#pragma GCC unroll 1
        for (int first = 0; first < BLOCK; first += 8)
            block_scaled_tile(first, 8, 1, &args, row_scales);
        return;
    }
    block_scaled_tile(0, 6, 2, &args, row_scales);
#pragma GCC unroll 1
    for (int first = 6; first < BLOCK; first += 5)
        block_scaled_tile(first, 5, 2, &args, row_scales);
}

const tw_gemm_kernel TW_PER_ISA(tw_gemm_int8) = {GEMM_KERNEL(gemm_pack_int8)};
#endif
