/* One block checks the values in a batch's index tensors, and writes the batch's table of sequences
 * and list of segments. common/batch_rule.h says what the values mean. */
#pragma once

#include "cuda/fault.cuh"
#include "cuda/recurrent/batch.cuh"

constexpr int SLOTS_AT_ONCE = 4096;

/* Each thread keeps the first fault that it meets. */
struct batch_checker {
    const gpu_batch &batch;
    tw_batch_fault fault;

    __device__ void note(const tw_batch_fault &found) {
        if (!fault.kind)
            fault = found;
    }

    __device__ bool any_fault() const { return __syncthreads_or(fault.kind); }

    __device__ bool saves_every_state(const tw_placement &seq) const {
        int t = 0;
        while (t + 1 < seq.tokens && tw_checkpoint_of(&batch, seq.first_token + t) != -1)
            t++;
        return t + 1 >= seq.tokens;
    }

    __device__ void read_sequences() {
        for (int i = threadIdx.x; i <= batch.count; i += blockDim.x) {
            tw_placement seq = {};
            note(tw_read_sequence(&batch, i, &seq));
            batch.table[i] = {seq, seq.slot >= 0 && seq.tokens > batch.max_recurrent_tokens &&
                                       !saves_every_state(seq)};
        }
    }

    __device__ int sequence_of(int64_t token) const {
        int low = 0;
        for (int high = (int)batch.count; low < high;) {
            const int middle = (low + high + 1) / 2;
            if (batch.table[middle].first_token <= token)
                low = middle;
            else
                high = middle - 1;
        }
        return low;
    }

    /* Calls write(sequence, slot) for each state that the batch saves. */
    template <typename Write> __device__ void for_each_write(Write write) {
        for (int i = threadIdx.x; i < batch.count; i += blockDim.x)
            if (batch.table[i].slot >= 0 && batch.table[i].tokens > 0)
                write(i, batch.table[i].slot);
        const int64_t tokens = tw_has(&batch.checkpoints) ? batch.tokens : 0;
        for (int64_t t = threadIdx.x; t < tokens; t += blockDim.x) {
            if (tw_checkpoint_of(&batch, t) == -1)
                continue;
            const int i = sequence_of(t);
            const int64_t slot = tw_further_write(&batch, &batch.table[i], t);
            if (batch.table[i].slot < 0 || slot == -1)
                continue;
            note(tw_slot_fault(&batch, TW_BAD_CHECKPOINT, t, slot));
            if (!fault.kind)
                write(i, slot);
        }
    }

    /* Returns whether a slot is written twice, or is read by one sequence and written by another.
     * It records each slot's writer in shared memory, for SLOTS_AT_ONCE slots at a time, and skips
     * the ranges that nothing writes. */
    __device__ bool any_clash() {
        __shared__ int writers[SLOTS_AT_ONCE];
        __shared__ long long next_first;
        for (int64_t first = 0; first < batch.pool_slots;) {
            const int64_t end = tw_min(first + SLOTS_AT_ONCE, batch.pool_slots);
            for (int i = threadIdx.x; i < end - first; i += blockDim.x)
                writers[i] = -1;
            if (threadIdx.x == 0)
                next_first = batch.pool_slots;
            __syncthreads();
            for_each_write([&](int i, int64_t slot) {
                if (slot >= end)
                    atomicMin(&next_first, (long long)slot);
                else if (slot >= first)
                    if (const int other = atomicExch(&writers[slot - first], i); other >= 0)
                        note({TW_SLOT_WRITTEN_TWICE, i, slot, other});
            });
            if (any_fault())
                return true;
            for (int i = threadIdx.x; i < batch.count; i += blockDim.x) {
                const int64_t slot = batch.table[i].initial_slot;
                const int writer = slot >= first && slot < end ? writers[slot - first] : -1;
                if (writer >= 0 && writer != i)
                    note({TW_SLOT_READ_AND_WRITTEN, i, slot, writer});
            }
            first = next_first;
            if (any_fault())
                return true;
        }
        return false;
    }

    __device__ void list_segments() const {
        for (int i = threadIdx.x; i < batch.count; i += blockDim.x) {
            if (!batch.table[i].chunked)
                continue;
            const int count = (batch.table[i].tokens - 1) / batch.segment_tokens + 1;
            segment *items = batch.segments->items() + atomicAdd(&batch.segments->count, count);
            for (int j = 0; j < count; j++)
                items[j] = {i, j};
        }
    }

    __device__ void refuse(const fault_target &faults, const refused_output &out) const {
        record_lowest(faults, fault);
        fill_with_nan(faults.record, out);
        for (int i = threadIdx.x; i <= batch.count; i += blockDim.x)
            batch.table[i] = {};
    }
};

static __device__ __forceinline__ void
check_batch(const gpu_batch &batch, const fault_target &faults, const refused_output &out) {
    batch_checker checker = {batch};
    if (batch.segments && threadIdx.x == 0)
        batch.segments->count = 0;
    checker.read_sequences();
    const bool names_slots =
        tw_has(&batch.slots) || tw_has(&batch.initial_slots) || tw_has(&batch.checkpoints);
    if (checker.any_fault() || (names_slots && checker.any_clash()))
        checker.refuse(faults, out);
    else if (batch.segments)
        checker.list_segments();
}
