/* The GPU's record of the first wrong index, which tw_batch_status takes. */
#pragma once

#include "cuda/backend.cuh"

struct fault_record {
    int claimed, complete;
    tw_batch_fault fault;
};

/* The current device's. */
tw_status tw_find_fault_record(fault_record **record);

/* By a whole block, whose threads may each have a fault. The one with the lowest index counts,
 * since one wrong bound can spoil the next sequence. */
static __device__ void record_lowest(fault_record *record, const tw_batch_fault &fault) {
    __shared__ unsigned long long lowest;
    const unsigned long long rank = fault.index * blockDim.x + threadIdx.x;
    if (threadIdx.x == 0)
        lowest = ~0ull;
    __syncthreads();
    if (fault.kind)
        atomicMin(&lowest, rank);
    __syncthreads();
    if (!fault.kind || rank != lowest || atomicExch(&record->claimed, 1))
        return;
    record->fault = fault;
    __threadfence();
    atomicExch(&record->complete, 1);
}
