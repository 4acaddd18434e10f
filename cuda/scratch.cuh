/* Device memory for the kernels of one call. Nothing here waits for the GPU. */
#pragma once

#include "cuda/backend.cuh"

struct tw_gpu_scratch {
    char *data;
    cudaStream_t stream;
    bool pooled;
};

/* The memory is for work enqueued on `stream` until tw_gpu_scratch_return. If that work is being
 * captured, it lasts as long as the graph, even if the context does not. */
tw_status tw_gpu_scratch_borrow(const tw_gpu *gpu, cudaStream_t stream, size_t bytes,
                                tw_gpu_scratch *scratch);
tw_status tw_gpu_scratch_return(const tw_gpu_scratch *scratch);

/* What all contexts hold on this one's GPU. */
tw_status tw_gpu_scratch_bytes(const tw_gpu *gpu, int64_t *bytes);
