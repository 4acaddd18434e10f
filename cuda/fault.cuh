/* How kernels report a fault, such as a bad index. The record is in pinned memory, so the host can
 * check it at every call without synchronising.
 *
 * A process that calls tw_batch_status learns of faults there. For a process that has never called
 * it, the refused op's output is NaN and the next op fails with the cause. */
#pragma once

#include "common/dtype.h"
#include "cuda/backend.cuh"

/* A mailbox for one fault, which is empty while the three counts are equal. */
struct fault_record {
    unsigned claimed;         /* Only the GPU touches it, so its atomics need not cross the bus. */
    volatile unsigned posted; /* By the GPU, after the fault. */
    volatile unsigned taken;  /* By the host, after reading it. */
    volatile bool is_watched; /* The process has called tw_batch_status. */
    tw_device_fault found;
};

/* Where an op's kernels post a fault, and the op that they name in it. */
struct fault_target {
    fault_record *record;
    tw_fault_origin origin;
};

/* The op of a program that this thread is enqueuing, if any. */
extern thread_local tw_fault_origin tw_enqueued_op;

/* Finds the current device's record, at the address that kernels use. */
tw_status tw_find_fault_target(fault_target *target);

/* Fails once for each fault that was posted, unless the record is watched. */
tw_status tw_check_earlier_ops(const tw_gpu *gpu);

/* Posts a block's fault, unless the mailbox is full. Every thread must call it, each with its own
 * fault or none. The lowest index wins, since one wrong bound can spoil the next sequence. */
static __device__ inline void record_lowest(const fault_target &target,
                                            const tw_batch_fault &fault) {
    __shared__ unsigned long long lowest;
    const unsigned long long rank = fault.index * blockDim.x + threadIdx.x;
    if (threadIdx.x == 0)
        lowest = ~0ull;
    __syncthreads();
    if (fault.kind)
        atomicMin(&lowest, rank);
    __syncthreads();
    if (!fault.kind || rank != lowest)
        return;
    fault_record *record = target.record;
    const unsigned taken = record->taken;
    if (atomicCAS(&record->claimed, taken, taken + 1) != taken)
        return;
    __threadfence_system();
    record->found = {fault, target.origin};
    __threadfence_system();
    record->posted = taken + 1;
}

/* A float tensor with its axes slowest first and its strides in bytes. It is empty if zeroed. */
struct refused_output {
    static constexpr int AXES = 4;
    char *data;
    tw_dtype dtype;
    int64_t sizes[AXES], strides[AXES];
};

/* Fills a refused op's output with NaN, unless the record is watched. The whole block must call it.
 * All ones is a NaN in every float dtype. */
static __device__ inline void fill_with_nan(const fault_record *record, const refused_output &out) {
    if (!out.data || record->is_watched)
        return;
    const int64_t count = out.sizes[0] * out.sizes[1] * out.sizes[2] * out.sizes[3];
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
        char *element = out.data;
        int64_t rest = i;
#pragma unroll 1
        for (int axis = out.AXES - 1; axis >= 0; rest /= out.sizes[axis--])
            element += rest % out.sizes[axis] * out.strides[axis];
        for (int byte = 0; byte < tw_dtype_bytes(out.dtype); byte++)
            element[byte] = (char)0xff;
    }
}
