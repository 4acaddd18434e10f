/* The packed tokens of the int8 GEMMs on GGUF weights. They are rounded as in the int8 GEMV, with a
 * scale s r_b for each block b of 32 columns (quantise_int8.h). */
#pragma once

#include "cpu/kernels/gemm/gemm.h"
#include "cpu/kernels/gemm/quantise_int8.h"

/* One quantisation group of a block of tokens. */
typedef struct int8_tokens {
    _Alignas(64) operand x[QUANT_GROUP * VEC_PAIR];              /* B [QUANT_GROUP][VEC_PAIR] */
    float block_scales[INT8_BLOCKS][VEC_PAIR], scales[VEC_PAIR]; /* r_b and s */
} int8_tokens;

static void pack_int8_tokens(int8_tokens *to, const tw_token_rows *x, int first) {
    _Alignas(64) operand rows[VEC_PAIR][STAGED_LD];
    for (int t = 0; t < staged_tokens(x); t++) {
        const tw_matrix_view from = token_columns(x, t, first);
        _Alignas(64) float staged[QUANT_GROUP], scaled[QUANT_GROUP], scales[INT8_BLOCKS];
        const quantiser q =
            find_quantiser(stage_row(staged, QUANT_GROUP, &from), QUANT_GROUP, staged);
        scale_int8_blocks(scaled, scales, q.values, q.factor);
        round_to_int8(rows[t], scaled, QUANT_GROUP, 1, 0);
        to->scales[t] = q.scale;
        for (int b = 0; b < INT8_BLOCKS; b++)
            to->block_scales[b][t] = scales[b];
    }
    pack_b_transposed(to->x, VEC_PAIR, rows[0], STAGED_LD, staged_tokens(x), QUANT_GROUP);
}

/* Adds `sums`, which lack only the tokens' s, to LANES tokens of a row of C. */
TW_INLINE void add_to_c(const k_block_args *args, int row, int token, vec sums) {
    float *c = &args->c[row * VEC_PAIR + token];
    const vec scales = vec_load(&((const int8_tokens *)args->b)->scales[token]);
    vec_store(c, vec_fma(sums, scales, args->add ? vec_load(c) : (vec){0}));
}
