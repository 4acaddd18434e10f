/* The dequantisers of the TW_CPU_STAGED formats: the grid types (grid.h) and grouped int4. They
 * need more of a view than its values, so they are not inlined into each kernel. They write part
 * of a few rows to L1 instead, and match tw_weight_at as those of dequant.h do. */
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

enum { STAGED_WEIGHTS = 2048 };

/* The same columns of consecutive rows, with at most STAGED_WEIGHTS in all. Short rows are taken
 * together, since a call has a long latency. `first` and `columns` are multiples of 32. With a grid
 * they are whole blocks, or else half a block of one row that is written as float32. */
typedef struct staged_rows {
    const tw_weight_view *view;
    tw_weight_row row; /* The first. */
    int rows, first, columns;
    void *to;
    int ld; /* The elements from one row of `to` to the next. */
} staged_rows;

/* `dtype` is float32, or bfloat16 with TW_BF16_DOT. */
#define dequant_staged TW_PER_ISA(tw_dequant_staged)
void dequant_staged(const staged_rows *part, tw_dtype dtype);

/* Writes the 256 integers of one block of each row of a grid type, and their factors to `scales`.
 * Their norm is under QUANT_NORM, so they are an int16 operand as they are. */
#define dequant_grid_int16 TW_PER_ISA(tw_dequant_grid_int16)
void dequant_grid_int16(const staged_rows *part, float *scales);
#endif
