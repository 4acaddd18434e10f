/* Device memory for the kernels of one call. Only releasing it waits for the GPU. */
#pragma once

#include <initializer_list>
#include <pthread.h>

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

constexpr int SCRATCH_ALIGNMENT = 256;

/* A request for `bytes` of scratch. *data receives the address, or NULL for 0 bytes. */
struct tw_scratch_part {
    char **data;
    int64_t bytes;
};

/* Borrows the parts while `work` runs. `work` must not borrow again, since during graph capture it
 * would get the same memory. */
template <typename Work>
static tw_status tw_with_scratch(const tw_gpu *gpu, void *stream,
                                 std::initializer_list<tw_scratch_part> parts, Work work) {
    int64_t bytes = 0;
    for (const tw_scratch_part &part : parts)
        bytes += tw_round_up(part.bytes, SCRATCH_ALIGNMENT);
    tw_gpu_scratch scratch = {};
    if (bytes)
        TW_TRY(tw_gpu_scratch_borrow(gpu, (cudaStream_t)stream, bytes, &scratch));
    char *next = scratch.data;
    for (const tw_scratch_part &part : parts) {
        *part.data = part.bytes ? next : nullptr;
        next += tw_round_up(part.bytes, SCRATCH_ALIGNMENT);
    }
    const tw_status status = work(), returned = bytes ? tw_gpu_scratch_return(&scratch) : TW_OK;
    return status == TW_OK ? returned : status;
}

extern pthread_mutex_t tw_gpu_lock;

/* Runs `work` in relaxed capture mode. Otherwise CUDA refuses allocations while any thread is
 * capturing a graph. */
template <typename Work> static tw_status tw_in_relaxed_mode(Work work) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    TW_TRY_CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
    const tw_status status = work();
    TW_TRY_CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
    return status;
}

/* Runs `work` in relaxed capture mode, with tw_gpu_lock held. */
template <typename Work> static tw_status tw_despite_captures(Work work) {
    pthread_mutex_lock(&tw_gpu_lock);
    const tw_status status = tw_in_relaxed_mode(work);
    pthread_mutex_unlock(&tw_gpu_lock);
    return status;
}

/* The scratch that all contexts together hold on this GPU. */
tw_status tw_gpu_scratch_bytes(const tw_gpu *gpu, int64_t *bytes);

/* Waits for the stream, and frees this GPU's scratch that no queued work and no graph uses. */
tw_status tw_cuda_release_scratch(const tw_gpu *gpu, void *stream);
