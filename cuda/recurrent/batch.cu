/* The first launch of the convolution and of the gated delta rule. One block checks the batch's
 * index tensors (batch_check.cuh). In the layer's decode, further blocks run the convolution into
 * scratch, which saves a launch. */
#include "cuda/launch.cuh"
#include "cuda/recurrent/batch_check.cuh"
#include "cuda/recurrent/conv.cuh"

/* Block (0, 0) checks. The blocks with x > 0 convolve sequence x - 1. They cannot wait for the
 * table, so they read the index tensors themselves. */
template <tw_dtype DENSE>
static __global__ void __launch_bounds__(CONV_THREADS, 2)
    batch_check_conv1d_kernel(const __grid_constant__ gpu_batch batch,
                              const __grid_constant__ convolution conv,
                              const __grid_constant__ fault_target faults,
                              const __grid_constant__ refused_output out) {
    pdl_wait_and_trigger();
    if (blockIdx.x > 0) {
        tw_placement seq;
        if (!tw_read_sequence(&batch, blockIdx.x - 1, &seq).kind && seq.slot >= 0)
            conv_thread<DENSE>(conv, seq, blockIdx.y).convolve(0, seq.tokens);
    } else if (blockIdx.y == 0 && batch.table) {
        check_batch(batch, faults, out);
    }
}

tw_status tw_begin_batch(const tw_gpu *gpu, void *stream, const gpu_batch &batch,
                         const convolution *conv, const refused_output &out) {
    if (!batch.table && !conv)
        return TW_OK;
    const dim3 grid = conv ? dim3(1 + batch.count, channel_blocks(*conv)) : dim3(1);
    const auto kernel = conv && !is_dense(*conv) ? batch_check_conv1d_kernel<ANY_LAYOUT>
                                                 : batch_check_conv1d_kernel<TW_BFLOAT16>;
    fault_target faults;
    TW_TRY(tw_find_fault_target(&faults));
    return launch_pdl(gpu, stream, kernel, {grid, CONV_WARPS}, batch, conv ? *conv : convolution{},
                      faults, out);
}
