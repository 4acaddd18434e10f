/* The scalar dequantiser, for strided GGUF blocks and for the formats that have no vector one. */
#include "cpu/kernels/dequant/scalar.h"

void tw_dequant_scalar(float *to, const tw_weight_view *view, tw_weight_row row, int first,
                       int count) {
    switch (view->format) {
#define CASE(A, FORMAT, ...)                                                                       \
    case FORMAT:                                                                                   \
        for (int i = 0; i < count && tw_layout_of(FORMAT).cpu != TW_CPU_FLOAT; i++)                \
            to[i] = tw_weight_at(FORMAT, view, row, first + i);                                    \
        break;
        TW_FORMATS(CASE, )
    default:
        __builtin_unreachable();
    }
}
