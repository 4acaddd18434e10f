/* Split experts. One kernel deals a pass into pinned memory, a host function on a second stream
 * runs the far side while the near side runs here, and one kernel adds the sums. All of that can be
 * captured. Neither kernel starts early, since a host function gives no such signal. */
#include <stdlib.h>

#include "cuda/elements.cuh"
#include "cuda/scratch.cuh"

constexpr int THREADS = 256;

struct far_lane {
    cudaStream_t stream;
    cudaEvent_t dealt, done;
};

tw_status tw_cuda_open_split(const tw_gpu *, tw_split_memory *memory) {
    far_lane *lane = (far_lane *)(memory->lane = calloc(1, sizeof *lane));
    if (!lane)
        return TW_FAIL(TW_OUT_OF_MEMORY, "split: out of memory");
    return tw_despite_captures([&] {
        TW_TRY_CUDA(cudaMalloc(&memory->device, memory->device_bytes));
        TW_TRY_CUDA(cudaMallocHost(&memory->pinned, memory->pinned_bytes));
        TW_TRY_CUDA(cudaStreamCreateWithFlags(&lane->stream, cudaStreamNonBlocking));
        TW_TRY_CUDA(cudaEventCreateWithFlags(&lane->dealt, cudaEventDisableTiming));
        TW_TRY_CUDA(cudaEventCreateWithFlags(&lane->done, cudaEventDisableTiming));
        return TW_OK;
    });
}

/* Takes whatever part was opened. Waiting for the whole device would end a capture, so it waits
 * for the host's passes, and leaves the kernels to cudaFree. */
tw_status tw_cuda_close_split(const tw_gpu *, tw_split_memory *memory) {
    far_lane *lane = (far_lane *)memory->lane;
    if (!lane)
        return TW_OK;
    const tw_status status = tw_despite_captures([&] {
        if (lane->stream) {
            cudaStreamSynchronize(lane->stream);
            cudaStreamDestroy(lane->stream);
        }
        cudaFree(memory->device);
        cudaFreeHost(memory->pinned);
        for (const cudaEvent_t event : {lane->dealt, lane->done})
            if (event)
                cudaEventDestroy(event);
        cudaGetLastError(); /* Nobody can be told, and it must not surface in the next call. */
        return TW_OK;
    });
    free(lane);
    return status;
}

tw_status tw_cuda_upload(const tw_gpu *, const tw_upload *upload) {
    const cudaStream_t stream = (cudaStream_t)upload->stream;
    if (upload->bytes)
        TW_TRY_CUDA(cudaMemcpyAsync(upload->to, upload->from, upload->bytes, cudaMemcpyHostToDevice,
                                    stream));
    TW_TRY_CUDA(cudaStreamSynchronize(stream));
    return TW_OK;
}

/* In both kernels a thread takes one element, and blockIdx.x is the token. */
static __global__ void __launch_bounds__(THREADS)
    deal_kernel(const __grid_constant__ tw_split_pass p) {
    const int token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (token == 0 && column == 0)
        *p.buffers.label = p.label;
    if (column < p.label.top_k)
        tw_deal_pick(&p, token, column);
    if (column >= p.whole.hidden)
        return;
    const char *from = tw_matrix_at(&p.whole.x, token, column);
    const int64_t at = (int64_t)token * p.whole.hidden + column;
    if (p.label.dtype == TW_FLOAT32)
        ((uint32_t *)p.buffers.x)[at] = load_element<uint32_t>(from);
    else
        ((uint16_t *)p.buffers.x)[at] = load_element<uint16_t>(from);
}

static __global__ void __launch_bounds__(THREADS)
    add_kernel(const __grid_constant__ tw_split_pass p) {
    const int token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= p.whole.hidden)
        return;
    const int64_t at = (int64_t)token * p.whole.hidden + column;
    const float near = p.near.banks[TW_ROUTED].experts ? p.buffers.near_sums[at] : 0;
    store_float(tw_matrix_at(&p.whole.out, token, column), p.whole.out.dtype,
                p.buffers.far_sums[at] + near);
}

static tw_status launch(void (*kernel)(tw_split_pass), const tw_split_pass *p) {
    const cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)p->label.tokens, (unsigned)tw_ceil_div(p->whole.hidden, THREADS)},
        .blockDim = THREADS,
        .stream = (cudaStream_t)p->whole.stream,
    };
    TW_TRY_CUDA(cudaLaunchKernelEx(&config, kernel, *p));
    return TW_OK;
}

tw_status tw_cuda_split_pass(const tw_gpu *gpu, const tw_split_pass *p) {
    const far_lane *lane = (const far_lane *)p->split->memory.lane;
    const cudaStream_t stream = (cudaStream_t)p->whole.stream;
    TW_TRY(launch(deal_kernel, p));
    TW_TRY_CUDA(cudaEventRecord(lane->dealt, stream));
    TW_TRY_CUDA(cudaStreamWaitEvent(lane->stream, lane->dealt));
    TW_TRY_CUDA(cudaLaunchHostFunc(lane->stream, p->run_far, p->split));
    TW_TRY_CUDA(cudaEventRecord(lane->done, lane->stream));
    const tw_status near = p->near.banks[TW_ROUTED].experts ? tw_cuda_moe(gpu, &p->near) : TW_OK;
    TW_TRY_CUDA(cudaStreamWaitEvent(stream, lane->done)); /* Even so: a capture must be joined. */
    TW_TRY(near);
    return launch(add_kernel, p);
}
