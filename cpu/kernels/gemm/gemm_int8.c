/* The GEMM of gemm.h on int8 operands, for GGUF and int4 weights, with VNNI. Tokens have a scale s
 * r_b for each block b of 32 columns (pack_int8.h). Each row's 256 weights in a K block are
 * dequantised and rounded again, with one scale w:
 *
 *     C += w s sum_b r_b (int32 dot product of block b)
 *
 * So each 8 VPDPBUSD cost one conversion and one FMA. Keeping the weights' own scales and mins
 * would take two or three more multiplications, and a third longer. The rounding is small beside
 * that of a format of up to 6 bits, and only those take this kernel. The grid types keep 16 bits,
 * as they do in the GEMV.
 *
 * It is chosen in a context that allows TW_ROUND_TO_INT8. A matrix unit keeps bfloat16, since it
 * would have to store its sums after each block. */
#if TW_INT16_DOT && !TW_MATRIX_UNIT
#define TW_INT_OPERANDS 8
#include "cpu/kernels/gemm/pack_int8.h"
#include "cpu/kernels/gemm/panel_dequant.h"
#include "cpu/kernels/kernels.h"

bool TW_PER_ISA(tw_has_int8_gemm)(const tw_weight_view *view) {
    return tw_layout_of(view->format).bits <= 6 && !tw_has_grid(view->format);
}

typedef struct packed_group {
    int8_tokens tokens;
    int32_t offsets[INT8_BLOCKS][VEC_PAIR]; /* -A_BIAS times each block's sum */
} packed_group;

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(packed_group);
}

static void gemm_pack_int8(char *packed, const tw_token_rows *x, int first) {
    packed_group *group = (packed_group *)packed + first / QUANT_GROUP;
    pack_int8_tokens(&group->tokens, x, first);
    for (int b = 0; b < INT8_BLOCKS; b++)
        for (int t = 0; t < staged_tokens(x); t += LANES)
            vec_store(
                &group->offsets[b][t],
                (vec)-bias_products(&group->tokens.x[b * INT8_BLOCK * VEC_PAIR + t * LANE_DEPTH],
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
                              &group->tokens.x[(b * INT8_BLOCK + k) * VEC_PAIR]);
        TW_UNROLL
        for (int n = 0; n < rows * vectors; n++) {
            const int i = n / vectors, j = n % vectors;
            sums[i][j] = vec_fma(__builtin_convertvector(dots[i][j], vec),
                                 vec_load(&group->tokens.block_scales[b][j * LANES]), sums[i][j]);
        }
        if (VEC_REGISTERS == 16)
            __asm__("" : "+m"(sums));
    }
    TW_UNROLL
    for (int n = 0; n < rows * vectors; n++)
        add_to_c(args, first + n / vectors, n % vectors * LANES,
                 sums[n / vectors][n % vectors] * row_scales[first + n / vectors]);
}

TW_INLINE void multiply_k_block(k_block_args args, filled_rows filled, side_work side) {
    drain_side_work(side);
    if (args.narrow) {
#pragma GCC unroll 1
        for (int first = 0; first < BLOCK; first += 8)
            block_scaled_tile(first, 8, 1, &args, filled.scales);
        return;
    }
    block_scaled_tile(0, 6, 2, &args, filled.scales);
#pragma GCC unroll 1
    for (int first = 6; first < BLOCK; first += 5)
        block_scaled_tile(first, 5, 2, &args, filled.scales);
}

const tw_gemm_kernel TW_PER_ISA(tw_gemm_int8) = {GEMM_KERNEL(gemm_pack_int8)};
#endif
