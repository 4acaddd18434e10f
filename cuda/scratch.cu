/* Ordinary calls take scratch from a stream-ordered pool, which keeps streams and threads apart and
 * reuses its memory.
 *
 * In a capture that would add allocation nodes, which slow a graph and forbid cloning it. So each
 * stream of each capture gets a plain buffer instead, and the graph owns it. Graphs captured on one
 * stream may then be replayed on several at once. */
#include "cuda/scratch.cuh"

#include <pthread.h>
#include <stdlib.h>

struct graph_buffer {
    graph_buffer *next;
    char *data;
    size_t bytes;
    int device;
    unsigned long long capture;
    cudaStream_t stream;
    bool owned; /* Atomic. When its graph is gone, the buffer waits for another. */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static graph_buffer *graph_buffers;

/* While any thread captures, CUDA refuses allocations unless this one says that it means them. */
struct allowing_allocation {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    allowing_allocation() { cudaThreadExchangeStreamCaptureMode(&mode); }
    ~allowing_allocation() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

static void disown(void *buffer) {
    __atomic_store_n(&((graph_buffer *)buffer)->owned, false, __ATOMIC_RELEASE);
}

static tw_status add_buffer(int device, size_t bytes, graph_buffer **added) {
    char *data;
    TW_TRY_CUDA(cudaMalloc(&data, bytes));
    *added = (graph_buffer *)malloc(sizeof(graph_buffer));
    if (!*added) {
        cudaFree(data);
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory");
    }
    **added = {graph_buffers, data, bytes, device};
    graph_buffers = *added;
    return TW_OK;
}

static tw_status take_for_graph(int device, cudaGraph_t graph, unsigned long long capture,
                                size_t bytes, tw_gpu_scratch *scratch) {
    graph_buffer *spare = nullptr;
    for (graph_buffer *b = graph_buffers; b; b = b->next) {
        if (b->device != device || b->bytes < bytes)
            continue;
        if (!__atomic_load_n(&b->owned, __ATOMIC_ACQUIRE)) {
            spare = spare && spare->bytes < b->bytes ? spare : b;
        } else if (b->capture == capture && b->stream == scratch->stream) {
            scratch->data = b->data;
            return TW_OK;
        }
    }
    if (!spare)
        TW_TRY(add_buffer(device, bytes, &spare));
    cudaUserObject_t ownership;
    TW_TRY_CUDA(cudaUserObjectCreate(&ownership, spare, disown, 1, cudaUserObjectNoDestructorSync));
    spare->owned = true;
    TW_TRY_CUDA(cudaGraphRetainUserObject(graph, ownership, 1, cudaGraphUserObjectMove));
    spare->capture = capture;
    spare->stream = scratch->stream;
    scratch->data = spare->data;
    return TW_OK;
}

static tw_status take_from_pool(tw_gpu *gpu, size_t bytes, tw_gpu_scratch *scratch) {
    if (!gpu->pool) {
        const cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                             .location = {cudaMemLocationTypeDevice, gpu->index}};
        uint64_t keep_all = UINT64_MAX;
        int streams_wait_for_memory = 0;
        TW_TRY_CUDA(cudaMemPoolCreate(&gpu->pool, &properties));
        TW_TRY_CUDA(cudaMemPoolSetAttribute(gpu->pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
        TW_TRY_CUDA(cudaMemPoolSetAttribute(gpu->pool, cudaMemPoolReuseAllowInternalDependencies,
                                            &streams_wait_for_memory));
    }
    TW_TRY_CUDA(cudaMallocFromPoolAsync(&scratch->data, bytes, gpu->pool, scratch->stream));
    return TW_OK;
}

tw_status tw_gpu_scratch_borrow(tw_gpu *gpu, cudaStream_t stream, size_t bytes,
                                tw_gpu_scratch *scratch) {
    cudaStreamCaptureStatus capturing;
    unsigned long long capture;
    cudaGraph_t graph;
    TW_TRY_CUDA(cudaStreamGetCaptureInfo(stream, &capturing, &capture, &graph));
    if (capturing == cudaStreamCaptureStatusInvalidated)
        return TW_FAIL(TW_DEVICE_ERROR, "stream: its capture has already failed");
    *scratch = {nullptr, stream, capturing == cudaStreamCaptureStatusNone};
    const allowing_allocation allowed;
    pthread_mutex_lock(&lock);
    const tw_status status = scratch->pooled
                                 ? take_from_pool(gpu, bytes, scratch)
                                 : take_for_graph(gpu->index, graph, capture, bytes, scratch);
    pthread_mutex_unlock(&lock);
    return status;
}

tw_status tw_gpu_scratch_return(const tw_gpu_scratch *scratch) {
    const allowing_allocation allowed;
    if (scratch->pooled)
        TW_TRY_CUDA(cudaFreeAsync(scratch->data, scratch->stream));
    return TW_OK;
}

int64_t tw_gpu_scratch_bytes(const tw_gpu *gpu) {
    uint64_t bytes = 0;
    pthread_mutex_lock(&lock);
    if (gpu->pool) {
        const allowing_allocation allowed;
        cudaMemPoolGetAttribute(gpu->pool, cudaMemPoolAttrReservedMemCurrent, &bytes);
    }
    pthread_mutex_unlock(&lock);
    return (int64_t)bytes;
}

/* The pool outlives this call for as long as queued work needs it. */
void tw_gpu_scratch_free(tw_gpu *gpu) {
    if (gpu->pool) {
        const allowing_allocation allowed;
        cudaMemPoolDestroy(gpu->pool);
    }
}
