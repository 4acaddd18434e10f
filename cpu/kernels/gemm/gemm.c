/* The GEMM of gemm.h on the ISA's own operands, bfloat16 or float32. A packed block of tokens is
 * one contiguous B [K][VEC_PAIR]. */
#include "cpu/kernels/gemm/gemm.h"

#include "cpu/kernels/gemm/panel_dequant.h"

static int64_t packed_bytes(int columns) {
    return tw_round_up(columns, QUANT_GROUP) * (int64_t)sizeof(operand[VEC_PAIR]);
}

static void gemm_pack_floats(char *packed, const tw_token_rows *x, int first) {
    const int depth = padded_depth(first, x->view.columns, QUANT_GROUP);
    operand *b = (operand *)(packed + packed_offset(first));
    _Alignas(64) operand rows[VEC_PAIR][STAGED_LD];
    for (int t = 0; t < staged_tokens(x); t++) {
        const tw_matrix_view from = token_columns(x, t, first),
                             to = operand_view(rows[t], 0, 1, depth);
        prefetch_for_packing(x, t, from, b, depth);
        copy_operands(&to, &from);
    }
    pack_b_transposed(b, VEC_PAIR, rows[0], STAGED_LD, staged_tokens(x), depth);
}

TW_INLINE void multiply_k_block(k_block_args args, filled_rows filled, side_work side) {
    (void)filled;
    microkernel_k_block(args, side);
}

const tw_gemm_kernel TW_PER_ISA(tw_gemm) = {GEMM_KERNEL(gemm_pack_floats)};
