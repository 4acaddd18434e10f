/* Dequantises dense rows of queries or of a KV cache to operands. A head's row is stored like a row
 * of weights, so the GEMM's dequantisers read it. With TW_BYTE_LOOKUP, bfloat16 operands have
 * quicker paths of their own. q8_0 is the only format that they round. */
#pragma once

#include "cpu/kernels/attention/q8_0_factors.h"
#include "cpu/kernels/dequant/dequant.h"
#include "cpu/kernels/gemm/operands.h"

#if TW_BF16_DOT && TW_BYTE_LOOKUP
/* In NVFP4 the scale of each 16 columns chooses their table. */
TW_INLINE void look_up_block(tw_format format, uint16_t *to, tw_weight_row row,
                             int64_t scale_stride, unsigned first) {
    const char *values = row.values + tw_value_bytes(format, first);
    if (format == TW_FORMAT_NVFP4) {
        const char *scale = row.scales + first / 16 * scale_stride;
        vec_store(to,
                  bf16x2_look_up_nibbles(tw_nvfp4_tables[(uint8_t)scale[0]],
                                         tw_nvfp4_tables[(uint8_t)scale[scale_stride]], values));
        return;
    }
    if (format == TW_FORMAT_Q8_0) {
        uint16_t d;
        memcpy(&d, values, sizeof d);
        vec_store(to, bf16x2_scale_int8(values + sizeof d, tw_q8_0_factors[d]));
        return;
    }
    vec halves[2]; /* Neither is stored until both are read, so that they share one lookup. */
    TW_UNROLL
    for (int i = 0; i < 2; i++)
        halves[i] = format == TW_FORMAT_FP8 ? bf16x2_look_up(tw_fp8_table, values, i, false)
                                            : vec_load(values + i * sizeof(vec));
    vec_store(to, halves[0]);
    vec_store(to + VEC_PAIR, halves[1]);
}
#endif

/* Dequantises the block_columns(format) columns from `first` on. */
TW_INLINE void dequant_row_block(tw_format format, operand *to, tw_weight_row row,
                                 int64_t scale_stride, int first) {
#if TW_BF16_DOT && TW_BYTE_LOOKUP
    if (format != TW_FORMAT_FP32 && format != TW_FORMAT_FP16) {
        look_up_block(format, to, row, scale_stride, first);
        return;
    }
#endif
    static const group_factors no_groups;
    const tw_weight_view view = {.scales.column_stride = scale_stride};
    const weight_block block = open_block(format, &view, row, first);
    UNROLL_VEC_PAIRS
    for (int column = 0; column < block_columns(format); column += VEC_PAIR) {
        const vec_pair x = dequant_vec_pair(format, &block, &no_groups, column);
        vec_store_two_as(&to[column], OPERAND_DTYPE, x.half[0], x.half[1], false);
    }
}
