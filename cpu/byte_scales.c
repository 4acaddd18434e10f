#include "cpu/byte_scales.h"

float tw_byte_scales[TW_FORMAT_NVFP4 - TW_FORMAT_MXFP8 + 1][256];

/* Before a program's own constructors, which may already call ops. */
__attribute__((constructor(101))) static void fill(void) {
    for (tw_format format = TW_FORMAT_MXFP8; format <= TW_FORMAT_NVFP4; format++)
        for (int byte = 0; byte < 256; byte++)
            tw_byte_scales[format - TW_FORMAT_MXFP8][byte] =
                tw_load_number((char[sizeof(float)]){(char)byte}, tw_layout_of(format).scales, 0) *
                (format == TW_FORMAT_MXFP8 ? TW_E4M3_SHORTFALL : 1);
}
