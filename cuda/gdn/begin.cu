/* The first launch of an op that takes a batch, and the GPU's record of a refused one. */
#include "cuda/gdn/check.cuh"
#include "cuda/gdn/conv.cuh"
#include "cuda/launch.cuh"

/* It belongs to the process, since a graph can outlive its context. */
static __device__ struct fault_record {
    int claimed, complete;
    tw_batch_fault fault;
} record;

static __device__ void keep_if_first(const tw_batch_fault &fault) {
    if (!fault.kind || atomicExch(&record.claimed, 1))
        return;
    record.fault = fault;
    __threadfence();
    atomicExch(&record.complete, 1);
}

/* The first column of blocks is the checker's. The others cannot wait for its table. */
template <tw_dtype DENSE>
static __global__ void __launch_bounds__(CONV_THREADS, 2)
    begin_kernel(const __grid_constant__ gpu_batch batch,
                 const __grid_constant__ convolution conv) {
    take_turn();
    if (blockIdx.x > 0) {
        tw_placement own;
        if (!tw_read_sequence(&batch, blockIdx.x - 1, &own).kind && own.slot >= 0)
            channel_quad<DENSE>(conv, own, blockIdx.y).convolve(0, own.tokens);
    } else if (blockIdx.y == 0 && batch.table) {
        keep_if_first(check_batch(batch));
    }
}

tw_status tw_begin_batch(const tw_gpu *gpu, void *stream, const gpu_batch &batch,
                         const convolution *conv) {
    if (!batch.table && !conv)
        return TW_OK;
    const dim3 grid = conv ? dim3(1 + batch.count, channel_blocks(*conv)) : dim3(1);
    const auto kernel =
        conv && !is_dense(*conv) ? begin_kernel<ANY_LAYOUT> : begin_kernel<TW_BFLOAT16>;
    return launch_early(gpu, stream, kernel, {grid, CONV_WARPS}, batch,
                        conv ? *conv : convolution{});
}

tw_status tw_cuda_take_fault(const tw_gpu *, const tw_fault_query *query) {
    const auto stream = (cudaStream_t)query->stream;
    cudaStreamCaptureStatus capturing;
    TW_TRY_CUDA(cudaStreamIsCapturing(stream, &capturing));
    if (capturing != cudaStreamCaptureStatusNone)
        return TW_FAIL(TW_INVALID_ARGUMENT, "stream: cannot be waited for while it is captured");
    void *kept;
    fault_record copy;
    TW_TRY_CUDA(cudaGetSymbolAddress(&kept, record));
    TW_TRY_CUDA(cudaMemcpyAsync(&copy, kept, sizeof copy, cudaMemcpyDeviceToHost, stream));
    TW_TRY_CUDA(cudaStreamSynchronize(stream));
    if (!copy.complete)
        return TW_OK;
    *query->fault = copy.fault;
    TW_TRY_CUDA(cudaMemsetAsync(kept, 0, offsetof(fault_record, fault), stream));
    TW_TRY_CUDA(cudaStreamSynchronize(stream));
    return TW_OK;
}
