/* The sizes of a KV cache's rows in each format. Also compiled as CUDA. */
#pragma once

#include "common/formats/traits.h"

/* A q8_0 block is a float16 d and then an int8 code for each column, whose value is d code. */
enum { TW_Q8_0_COLUMNS = 32, TW_Q8_0_BYTES = 34 };

/* The elements of k or v that hold `columns` columns. */
TW_TRAIT int64_t tw_row_elements(tw_format format, int64_t columns) {
    return tw_layout_of(format).bits < 16 ? tw_value_bytes(format, columns) : columns;
}
