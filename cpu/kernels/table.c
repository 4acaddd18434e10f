/* Fills in the table of kernels for the ISA that this file is compiled for. */
#include "cpu/kernels/kernels.h"

#if TW_EMULATED && TW_MATRIX_UNIT
_Thread_local tile_registers tw_tile_model;
#endif

static void finish_streaming(void) {
    vec_finish_streaming();
}

#define KERNEL_ENTRY(name) .name = TW_PER_ISA(tw_##name),

const tw_kernels TW_PER_ISA(tw_kernels) = {
    .copy = copy_view,
    .rule_scratch_bytes = {&TW_PER_ISA(tw_gdn_scratch_bytes), &TW_PER_ISA(tw_kda_scratch_bytes),
                           &TW_PER_ISA(tw_mamba2_scratch_bytes)},
    .finish_streaming = finish_streaming,
#if TW_MATRIX_UNIT || !TW_BF16_DOT
    .attention_decode = TW_PER_ISA(tw_attention_decode),
#endif
    .gemv = &TW_PER_ISA(tw_gemv),
    .gemv_int16 = &TW_PER_ISA(tw_gemv_int16),
    .gemv_grid = &TW_PER_ISA(tw_gemv_grid),
#if TW_LANES >= 8
    .gemv_int4 = &TW_PER_ISA(tw_gemv_int4),
    .gemv_int8 = &TW_PER_ISA(tw_gemv_int8),
    .gains_from_int8 = TW_PER_ISA(tw_gains_from_int8),
#endif
    .gemm = &TW_PER_ISA(tw_gemm),
#if TW_INT16_GEMM
    .gemm_int16 = &TW_PER_ISA(tw_gemm_int16),
#endif
#if TW_LANES >= 8 && !TW_MATRIX_UNIT
    .has_int8_gemm = TW_PER_ISA(tw_has_int8_gemm),
    .gemm_int8 = &TW_PER_ISA(tw_gemm_int8),
#endif
#if TW_INT16_DOT
    .gemm_w8a8 = &TW_PER_ISA(tw_gemm_w8a8),
#endif
    TW_KERNEL_LIST(KERNEL_ENTRY) /* .convolve = TW_PER_ISA(tw_convolve), and so on */
};
