/* The GEMV on int16 tokens, for GGUF weights. Each quantisation group of 256 columns of x is
 * rounded to int16 with a scale s (quantise.h), and is multiplied exactly by the weights' own
 * integers. This file chooses between the two loops that do so: gemv_bytes.h, which is the faster,
 * and gemv_widened.h. The packed tokens are the same for every format. */
#pragma once

#include "cpu/kernels/gemv/gemv_int16_group.h"
#if HAS_BYTE_LOOP
#include "cpu/kernels/gemv/gemv_bytes.h"
#endif
#if HAS_WIDENED_LOOP
#include "cpu/kernels/gemv/gemv_widened.h"
#endif

/* Multiplies a job's rows of one matrix, which is of a TW_CPU_INT16 format. */
#define gemv_int16_rows TW_PER_ISA(tw_gemv_int16_rows)
void gemv_int16_rows(const gemv_args *args);

/* The dot products of whole rows, [tokens][rows]. */
TW_INLINE void dot_int16_rows(tw_format format, gemv_tile tile, const gemv_args *args,
                              const tw_weight_row rows[], int columns,
                              float results[MAX_TOKENS][MAX_ROWS]) {
#if HAS_BYTE_LOOP
    if (multiplies_bytes(format))
        dot_byte_rows(format, tile, args, rows, columns, results);
#endif
#if HAS_WIDENED_LOOP
    if (!multiplies_bytes(format))
        dot_widened_rows(format, tile, args, rows, columns, results);
#endif
}
