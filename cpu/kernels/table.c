#include "cpu/kernels/kernels.h"

static void finish_streaming(void) {
    vec_finish_streaming();
}

const tw_kernels TW_PER_ISA(tw_kernels) = {
    .copy = copy_block,
    .convolve = TW_PER_ISA(tw_convolve),
    .save_windows = TW_PER_ISA(tw_save_windows),
    .rmsnorm = TW_PER_ISA(tw_rmsnorm),
    .gdn_step = TW_PER_ISA(tw_gdn_step),
    .gdn_scratch_bytes = &TW_PER_ISA(tw_gdn_scratch_bytes),
    .softmax_gather = TW_PER_ISA(tw_softmax_gather),
    .softmax_emit = TW_PER_ISA(tw_softmax_emit),
    .softmax_plain_rows = TW_PER_ISA(tw_softmax_plain_rows),
    .finish_streaming = finish_streaming,
    .attend_many = TW_PER_ISA(tw_attend_many),
#if TW_TILES || !TW_PAIRS
    .attend_few = TW_PER_ISA(tw_attend_few),
#endif
    .gemv = &TW_PER_ISA(tw_gemv),
    .word_gemv = &TW_PER_ISA(tw_word_gemv),
    .tiles = &TW_PER_ISA(tw_tiles),
#if TW_LANES == 8
    .word_tiles = &TW_PER_ISA(tw_word_tiles),
#endif
};
