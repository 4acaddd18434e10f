#include "cuda/fault.cuh"

#include <stdlib.h>
#include <string.h>

#include "cuda/scratch.cuh"

/* One mailbox for each GPU. They belong to the process, since a graph can outlive its context, and
 * tw_gpu_lock guards them. */
static struct mailbox {
    fault_record *on_host; /* Also read atomically without the lock. */
    fault_record *on_device;
    tw_device_fault first; /* The first fault taken since the last tw_batch_status. */
} mailboxes[MOST_GPUS];

thread_local tw_fault_origin tw_enqueued_op;

/* The record is registered heap memory, so it can still be read while CUDA shuts down. */
static tw_status open_mailbox(mailbox *own) {
    constexpr size_t LARGEST_PAGE = 64 << 10;
    if (own->on_host)
        return TW_OK;
    void *page = aligned_alloc(LARGEST_PAGE, LARGEST_PAGE);
    if (!page)
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory");
    memset(page, 0, sizeof(fault_record));
    const cudaError_t error =
        cudaHostRegister(page, LARGEST_PAGE, cudaHostRegisterMapped | cudaHostRegisterPortable);
    if (error != cudaSuccess)
        free(page);
    TW_TRY(tw_check_cuda(error, "cudaHostRegister"));
    TW_TRY_CUDA(cudaHostGetDevicePointer(&own->on_device, page, 0));
    __atomic_store_n(&own->on_host, (fault_record *)page, __ATOMIC_RELEASE);
    return TW_OK;
}

static bool has_fault(const fault_record *record) {
    return __atomic_load_n(&record->posted, __ATOMIC_ACQUIRE) !=
           __atomic_load_n(&record->taken, __ATOMIC_RELAXED);
}

/* Empties the mailbox for the next fault. */
static tw_device_fault take_posted(mailbox *own) {
    fault_record *record = own->on_host;
    if (!has_fault(record))
        return {};
    const tw_device_fault found = record->found;
    __atomic_store_n(&record->taken, record->taken + 1, __ATOMIC_RELEASE);
    if (!own->first.fault.kind)
        own->first = found;
    return found;
}

tw_status tw_find_fault_target(fault_target *target) {
    int device;
    TW_TRY_CUDA(cudaGetDevice(&device));
    mailbox *own = &mailboxes[device];
    if (!__atomic_load_n(&own->on_host, __ATOMIC_ACQUIRE))
        TW_TRY(tw_despite_captures([=] { return open_mailbox(own); }));
    *target = {own->on_device, tw_enqueued_op};
    return TW_OK;
}

tw_status tw_check_earlier_ops(const tw_gpu *gpu) {
    mailbox *own = &mailboxes[gpu->index];
    const fault_record *record = __atomic_load_n(&own->on_host, __ATOMIC_ACQUIRE);
    if (!record || !has_fault(record))
        return TW_OK;
    return tw_despite_captures(
        [=] { return record->is_watched ? TW_OK : tw_module_report_fault(take_posted(own)); });
}

tw_status tw_cuda_take_fault(const tw_gpu *gpu, const tw_fault_query *query) {
    const auto stream = (cudaStream_t)query->stream;
    cudaStreamCaptureStatus capturing;
    TW_TRY_CUDA(cudaStreamIsCapturing(stream, &capturing));
    if (capturing != cudaStreamCaptureStatusNone)
        return TW_FAIL(TW_INVALID_ARGUMENT, "stream: cannot be waited for while it is captured");
    TW_TRY_CUDA(cudaStreamSynchronize(stream));
    return tw_despite_captures([=] {
        mailbox *own = &mailboxes[gpu->index];
        TW_TRY(open_mailbox(own));
        own->on_host->is_watched = true;
        take_posted(own);
        *query->found = own->first;
        own->first = {};
        return TW_OK;
    });
}
