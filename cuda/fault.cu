#include "cuda/fault.cuh"

#include "cuda/scratch.cuh"

/* It belongs to the process, since a graph can outlive its context. */
static __device__ fault_record record;

/* The first call may have to load it. */
tw_status tw_find_fault_record(fault_record **found) {
    return tw_despite_captures([&] {
        TW_TRY_CUDA(cudaGetSymbolAddress((void **)found, record));
        return TW_OK;
    });
}

tw_status tw_cuda_take_fault(const tw_gpu *, const tw_fault_query *query) {
    const auto stream = (cudaStream_t)query->stream;
    cudaStreamCaptureStatus capturing;
    TW_TRY_CUDA(cudaStreamIsCapturing(stream, &capturing));
    if (capturing != cudaStreamCaptureStatusNone)
        return TW_FAIL(TW_INVALID_ARGUMENT, "stream: cannot be waited for while it is captured");
    fault_record *kept, copy;
    TW_TRY(tw_find_fault_record(&kept));
    TW_TRY_CUDA(cudaMemcpyAsync(&copy, kept, sizeof copy, cudaMemcpyDeviceToHost, stream));
    TW_TRY_CUDA(cudaStreamSynchronize(stream));
    if (!copy.complete)
        return TW_OK;
    *query->fault = copy.fault;
    TW_TRY_CUDA(cudaMemsetAsync(kept, 0, offsetof(fault_record, fault), stream));
    TW_TRY_CUDA(cudaStreamSynchronize(stream));
    return TW_OK;
}
