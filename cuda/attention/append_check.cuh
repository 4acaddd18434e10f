/* The kernel that can refuse an append whose indices are valid. It looks for cache rows that would
 * be written twice (common/attention/kv_writes.h), and for numbers outside a quantised cache's
 * range (kv_limits.h). A job is some tokens of one sequence, and has one block for each check. */
#pragma once

#include "cuda/attention/append.cuh"
#include "cuda/device/vec4.cuh"
#include "cuda/fault.cuh"

#include "common/attention/kv_limits.h"
#include "common/attention/kv_writes.h"

constexpr int APPEND_COLUMNS = TW_MEASURED_COLUMNS;
constexpr int CHECK_WARPS = 4, CHECK_BLOCKS_PER_SM = 6;

struct append_check_call : tw_append_problem {
    job_list list;
    int lanes; /* Lanes per head: a power of two, with APPEND_COLUMNS columns each */
    int64_t slots;
    fault_target faults;
    bool is_captured;
    tw_quant_stats *parts; /* [jobs][2 Hkv], if the cache is quantised */
    /* These three start as zeros. */
    check_state *state;
    float *largest; /* [2 Hkv] */
    tw_page_write *writes;
};

static __device__ __forceinline__ float_row head_row(const tw_head_plane &plane, tw_key_place at,
                                                     int head, int dim) {
    return {tw_head_at(&plane, at.page, at.row, head), plane.column_stride, plane.dtype, dim};
}

/* Enters the written pages in the hash table. A page is entered by the job that has the first of
 * its new rows. Pages that this job starts are also compared with the sequence's earlier pages. */
static __device__ tw_batch_fault check_writes(const append_check_call &c, const tw_kv_range &range,
                                              int first, int end) {
    const tw_kv_sequences &s = c.cache.sequences;
    const int size = (int)s.page_keys, cached = range.keys - range.tokens;
    const int earlier = tw_first_written_column(&s, &range),
              started = (cached + first + size - 1) / size, last = (cached + end - 1) / size;
#pragma unroll 1
    for (int column = (first ? started : earlier) + threadIdx.x; column <= last;
         column += blockDim.x) {
        const tw_page_write write = tw_page_write_of(&s, &range, column);
        for (int64_t slot = tw_first_slot(write.page, c.slots);;
             slot = (slot + 1) & (c.slots - 1)) {
            const tw_page_write other = {atomicCAS(&c.writes[slot].bits, 0, write.bits)};
            if (!other.bits)
                break;
            if (const tw_batch_fault fault = tw_collision_fault(&s, write, other); fault.kind)
                return fault;
        }
    }
    int64_t twice = -1;
#pragma unroll 1
    for (int column = started; column <= last; column++) {
        const int64_t page = tw_page_of(&s, range.number, column);
#pragma unroll 4
        for (int i = threadIdx.x; i < earlier; i += blockDim.x)
            twice = tw_page_of(&s, range.number, i) == page ? page : twice;
    }
    return {twice < 0 ? TW_NO_FAULT : TW_PAGE_NAMED_TWICE, range.number, twice};
}

/* Writes the job's range sums. Returns whether one of the thread's heads is out of range on these
 * tokens alone. */
static __device__ bool measure_tokens(const append_check_call &c, const tw_kv_range &range,
                                      int first, int end) {
    const int heads = c.cache.heads;
    bool fails = false;
#pragma unroll 1
    for (int i = threadIdx.x; i < tw_round_up(2 * heads * c.lanes, WARP); i += blockDim.x) {
        const int number = i / c.lanes, head = number % heads,
                  column = i % c.lanes * APPEND_COLUMNS;
        const bool is_value = number >= heads;
        const float scale = tw_head_scale(is_value ? &c.cache.v : &c.cache.k, head);
        tw_quant_stats sums = {};
#pragma unroll 1
        for (int token = first; token < end && number < 2 * heads; token++) {
            const float_row row =
                head_row(is_value ? c.new_v : c.new_k, {range.number, range.first_token + token},
                         head, c.cache.dim);
            fetched_vec4 fetched[APPEND_COLUMNS / VEC4];
            float x[APPEND_COLUMNS];
#pragma unroll
            for (int j = 0; j < APPEND_COLUMNS / VEC4; j++)
                fetched[j] = fetch_vec4(row, column + j * VEC4);
#pragma unroll
            for (int j = 0; j < APPEND_COLUMNS; j++) {
                const float4 vec4 = widen(fetched[j / VEC4]);
                x[j] = (&vec4.x)[j % VEC4];
            }
            sums = tw_merge_quant_stats(
                sums, tw_measure_quant_stats(x, APPEND_COLUMNS, scale, c.cache.k.format));
        }
        sums = {lanes_sum(sums.energy, c.lanes), lanes_sum(sums.error, c.lanes),
                lanes_max(sums.largest, c.lanes)};
        if (column == 0 && number < 2 * heads)
            c.parts[(int64_t)blockIdx.x * 2 * heads + number] = sums;
        fails |= tw_missing_energy(sums, c.cache.k.format) > 0;
    }
    return fails;
}

/* Checks each sequence and head. One block runs this, once all jobs have written their sums. */
static __device__ tw_batch_fault check_ranges(const append_check_call &c, int jobs) {
    const int numbers = 2 * c.cache.heads;
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < (int64_t)jobs * numbers; i += blockDim.x)
        atomicMax((int *)&c.largest[i % numbers], __float_as_int(c.parts[i].largest));
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < c.cache.sequences.count * numbers; i += blockDim.x) {
        const scheduled_range *range = &c.list.table[i / numbers];
        const int first = range->offsets.jobs;
        const tw_batch_fault fault =
            tw_scale_fit_fault(&c.cache, range, i % numbers, &c.parts[(int64_t)first * numbers],
                               range[1].offsets.jobs - first, c.largest);
        if (fault.kind)
            return fault;
    }
    return {};
}

/* Returns whether this is the last job to finish and some job failed by itself. If none did, no sum
 * of jobs can fail. */
static __device__ bool must_check_ranges(const append_check_call &c, int jobs, bool fails) {
    const unsigned long long increment =
        1 + ((unsigned long long)(__syncthreads_or(fails) != 0) << 32);
    bool must = false;
    if (threadIdx.x == 0) {
        __threadfence();
        const unsigned long long all = atomicAdd(&c.state->finished, increment) + increment;
        must = (int)all == jobs && all >> 32;
        if (must)
            __threadfence();
    }
    return __syncthreads_or(must);
}

static __global__ void __launch_bounds__(CHECK_WARPS *WARP, CHECK_BLOCKS_PER_SM)
    kv_append_check_kernel(const __grid_constant__ append_check_call c) {
    pdl_wait_and_trigger();
    const tw_kv_sequences &s = c.cache.sequences;
    const int jobs = c.list.totals(s).jobs;
    if ((int)blockIdx.x >= jobs)
        return;
    const scheduled_range range = c.list.find<&job_counts::jobs>(s, blockIdx.x);
    const int first = (blockIdx.x - range.offsets.jobs) * c.list.tile_rows,
              end = range.keys ? min(range.tokens, first + c.list.tile_rows) : first;
    tw_batch_fault fault = {};
    const bool measures = c.parts && blockIdx.y == 0;
    if (measures) {
        if (must_check_ranges(c, jobs, measure_tokens(c, range, first, end)))
            fault = check_ranges(c, jobs);
    } else if (first < end) {
        fault = check_writes(c, range, first, end);
    }
    if (!__syncthreads_or(fault.kind))
        return;
    if (threadIdx.x == 0)
        atomicOr(&c.state->refusals, (measures || c.is_captured) && !c.faults.record->is_watched
                                         ? WRITES_NAN
                                         : WRITES_NOTHING);
    record_lowest(c.faults, fault);
}
