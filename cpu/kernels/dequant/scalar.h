#pragma once

#include "common/formats/formats.h"

/* Writes `count` weights of a row, from column `first`, by their scalar definition. The format
 * may not be TW_CPU_FLOAT, since tail.h gathers those. */
void tw_dequant_scalar(float *to, const tw_weight_view *view, tw_weight_row row, int first,
                       int count);
