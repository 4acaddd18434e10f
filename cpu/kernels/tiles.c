#include "cpu/kernels/tiles.h"

const tw_multiplier TW_PER_ISA(tw_tiles) = TILES_MULTIPLIER;
