/* Only on AVX2 do integers beat the ISA's own operands. */
#if TW_LANES == 8
#define TW_WORDS 1
#include "cpu/kernels/tiles.h"

const tw_multiplier TW_PER_ISA(tw_word_tiles) = TILES_MULTIPLIER;
#endif
