/* The dequantisers of the TW_CPU_STAGED formats: the grid types (grid.h) and grouped int4. They
 * need more of a view than its values, so they are not inlined into each kernel. They write a run
 * of a row to L1 instead, and match tw_weight_at as those of dequant.h do. */
#pragma once

#include "common/formats/formats.h"

/* Whether these dequantisers take the view. Strided bytes and grids are left to tw_weight_at. */
static inline bool tw_is_staged(const tw_weight_view *view) {
    const tw_format format = view->format;
    return tw_layout_of(format).cpu == TW_CPU_STAGED && view->values.column_stride == 1 &&
           (!tw_has_grid(format) ||
            (view->grid.stride == 1 && view->grid.entry_stride == tw_grid_of(format).width));
}

#ifdef TW_ISA
#include "cpu/simd/simd.h"

/* Writes `count` weights from column `first`, both multiples of 32, or with a grid of 64. `dtype`
 * is float32, or bfloat16 with TW_BF16_DOT, which takes a grid type in whole blocks. */
#define dequant_staged TW_PER_ISA(tw_dequant_staged)
void dequant_staged(void *to, tw_dtype dtype, const tw_weight_view *view, tw_weight_row row,
                    int first, int count);

/* Writes the 256 integers of the block at column `first` of a grid type, and returns their factor.
 * Their norm is under QUANT_NORM, so they are an int16 operand as they are. */
#define dequant_grid_int16 TW_PER_ISA(tw_dequant_grid_int16)
float dequant_grid_int16(int16_t *to, const tw_weight_view *view, tw_weight_row row, int first);
#endif
