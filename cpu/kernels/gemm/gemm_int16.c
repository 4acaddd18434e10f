/* The GEMM of gemm.h on int16 operands, for GGUF and int4 weights. Both sides have a scale for each
 * quantisation group (quantise.h), which is one K block. An ISA sets TW_INT16_GEMM if this is
 * faster than its own operands, as it is on AVX2, by up to two times. */
#if TW_INT16_GEMM
#define TW_INT_OPERANDS 16
#include "cpu/kernels/gemm/gemm.h"
#include "cpu/kernels/gemm/panel_dequant.h"

/* One quantisation group of a packed block of tokens. */
typedef struct packed_group {
    _Alignas(64) operand x[QUANT_GROUP * VEC_PAIR]; /* B [QUANT_GROUP][VEC_PAIR] */
    float scales[VEC_PAIR];
} packed_group;

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(packed_group);
}

static void gemm_pack_int16(char *packed, const tw_token_rows *x, int first) {
    packed_group *group = (packed_group *)packed + first / QUANT_GROUP;
    const int depth = padded_depth(first, x->view.columns, QUANT_GROUP);
    _Alignas(64) operand rows[VEC_PAIR][STAGED_LD];
    for (int t = 0; t < staged_tokens(x); t++) {
        const tw_matrix_view from = token_columns(x, t, first);
        group->scales[t] = quantise_row(rows[t], depth, &from);
    }
    pack_b_transposed(group->x, VEC_PAIR, rows[0], STAGED_LD, staged_tokens(x), depth);
}

TW_INLINE float requantise(operand *to, const float *weights, int depth) {
    return quantise_group(to, weights, depth);
}

/* The int32 results are multiplied by the rows' and tokens' scales, and accumulated in float32. */
TW_INLINE void multiply_k_block(k_block_args args, filled_rows filled, side_work side) {
    _Alignas(64) float integers[BLOCK * VEC_PAIR];
    const float *token_scales = ((const packed_group *)args.b)->scales;
    k_block_args exact = args;
    exact.c = integers;
    exact.add = false;
    microkernel_k_block(exact, side);
    for (int token = 0; token < (args.narrow ? LANES : VEC_PAIR); token += LANES)
        for (int r = 0; r < BLOCK; r++) {
            const int i = r * VEC_PAIR + token;
            const vec part =
                __builtin_convertvector((ivec)vec_load(&integers[i]), vec) * filled.scales[r];
            vec_store(&args.c[i], vec_fma(part, vec_load(&token_scales[token]),
                                          args.add ? vec_load(&args.c[i]) : (vec){0}));
        }
}

const tw_gemm_kernel TW_PER_ISA(tw_gemm_int16) = {GEMM_KERNEL(gemm_pack_int16)};
#endif
