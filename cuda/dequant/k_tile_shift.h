/* The width of a K tile. It is plain C, since the planner in cuda/gemm/plan.c needs it too. */
#pragma once

#include "common/formats/formats.h"

/* A K tile has 1 << this many columns, which is 50 to 210 bytes. K is split only between K tiles.
 */
TW_CONSTANT int tw_k_tile_shift(tw_format format) {
    return tw_layout_of(format).bits == 16 ? 6 : tw_layout_of(format).bits == 8 ? 7 : 8;
}
