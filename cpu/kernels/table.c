#include "cpu/kernels/kernels.h"

const tw_kernels TW_PER_ISA(tw_kernels) = {
    .gdn_scratch_bytes = gdn_scratch_bytes_kernel,
    .gdn_prefill = gdn_prefill_kernel,
};
