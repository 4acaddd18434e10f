#include "cpu/kernels/kernels.h"

const tw_kernels TW_PER_ISA(tw_kernels) = {
    .gdn_prefill_step = TW_PER_ISA(tw_gdn_prefill_step),
    .gdn_scratch_bytes = &TW_PER_ISA(tw_gdn_scratch_bytes),
};
