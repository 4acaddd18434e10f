/* Dequantises rows of a bfloat16, FP8 or NVFP4 cache to bfloat16 without passing through float32,
 * on ISAs with TW_BYTE_LOOKUP. */
#pragma once

#include "cpu/kernels/dequant/dequant.h"

/* Dequantises the block_columns(format) columns from `first` on. In NVFP4 the scale of each 16
 * columns chooses their table. */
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
    vec halves[2]; /* Neither is stored until both are read, so that they share one lookup. */
    TW_UNROLL
    for (int i = 0; i < 2; i++)
        halves[i] = format == TW_FORMAT_FP8 ? bf16x2_look_up(tw_fp8_table, values, i, false)
                                            : vec_load(values + i * sizeof(vec));
    vec_store(to, halves[0]);
    vec_store(to + VEC_PAIR, halves[1]);
}
