/* Split experts. A pass is dealt into pinned memory and a bell is rung for the host. The near side
 * runs, one thread waits for the host, and the sums are added. Those are all kernels on one stream,
 * so a graph holds them. */
#include <initializer_list>

#include "cuda/elements.cuh"
#include "cuda/scratch.cuh"

constexpr int THREADS = 256;

tw_status tw_cuda_open_split(const tw_gpu *, tw_split_memory *memory) {
    return tw_despite_captures([&] {
        TW_TRY_CUDA(cudaMalloc(&memory->device, memory->device_bytes));
        TW_TRY_CUDA(cudaHostRegister(memory->pinned, memory->pinned_bytes, cudaHostRegisterMapped));
        memory->is_pinned = true;
        char *mapped;
        TW_TRY_CUDA(cudaHostGetDevicePointer(&mapped, memory->pinned, 0));
        return mapped == memory->pinned
                   ? TW_OK
                   : TW_FAIL(TW_UNSUPPORTED, "split: this GPU cannot use the host's addresses");
    });
}

/* Waiting for the whole device would end a capture, so that is left to cudaFree. It waits for the
 * kernels that use its memory, as every pass does. CUDA promises only that it may; a test holds it.
 */
tw_status tw_cuda_close_split(const tw_gpu *, tw_split_memory *memory) {
    return tw_despite_captures([&] {
        cudaFree(memory->device);
        if (memory->is_pinned)
            cudaHostUnregister(memory->pinned);
        cudaGetLastError(); /* Nobody can be told, and it must not surface in the next call. */
        return TW_OK;
    });
}

tw_status tw_cuda_check_pinned(const tw_gpu *, const char *address) {
    cudaPointerAttributes memory;
    TW_TRY_CUDA(cudaPointerGetAttributes(&memory, address));
    return memory.type == cudaMemoryTypeHost && memory.devicePointer == address
               ? TW_OK
               : TW_FAIL(TW_INVALID_ARGUMENT, "streamed: needs experts in pinned memory");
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
    __shared__ bool lacking[TW_MOE_MAX_EXPERTS];
    if (p.streamed_share > 0 && blockIdx.y == 0) {
        for (int e = threadIdx.x; e < p.experts; e += THREADS)
            lacking[e] = false;
        __syncthreads();
        for (int pick = threadIdx.x; pick < p.label.tokens * p.label.top_k; pick += THREADS)
            tw_mark_pick(&p, pick, lacking);
        __syncthreads();
    }
    if (column < p.label.top_k)
        tw_deal_pick(&p, token, column, lacking);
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
    store_float(tw_matrix_at(&p.whole.out, token, column), p.whole.out.dtype,
                tw_total_of_sides(&p, (int64_t)token * p.whole.hidden + column));
}

static __global__ void ring_kernel(volatile int32_t *rung) {
    __threadfence_system();
    *rung = 1;
}

static __global__ void wait_kernel(volatile int32_t *rung) {
    while (*rung) {
    }
    __threadfence_system();
}

tw_status tw_cuda_split_pass(const tw_gpu *gpu, const tw_split_pass *p) {
    const cudaStream_t stream = (cudaStream_t)p->whole.stream;
    const cudaLaunchConfig_t one_thread = {.gridDim = 1, .blockDim = 1, .stream = stream};
    const cudaLaunchConfig_t elements = {
        .gridDim = {(unsigned)p->label.tokens, (unsigned)tw_ceil_div(p->whole.hidden, THREADS)},
        .blockDim = THREADS,
        .stream = stream,
    };
    TW_TRY_CUDA(cudaLaunchKernelEx(&elements, deal_kernel, *p));
    TW_TRY_CUDA(cudaLaunchKernelEx(&one_thread, ring_kernel, p->buffers.rung));
    tw_status status = TW_OK;
    for (const tw_moe_problem *side : {&p->near, &p->streamed})
        if (status == TW_OK && side->banks[TW_ROUTED].experts)
            status = tw_cuda_moe(gpu, side);
    TW_TRY_CUDA(
        cudaLaunchKernelEx(&one_thread, wait_kernel, p->buffers.rung)); /* Even if that failed. */
    TW_TRY(status);
    TW_TRY_CUDA(cudaLaunchKernelEx(&elements, add_kernel, *p));
    return TW_OK;
}
