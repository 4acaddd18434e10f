/* The kernel that runs before attention or an append. It checks the values in the cache's index
 * tensors, and writes the tables of jobs.cuh. Each of its first blocks writes one job list, and the
 * others check the page table and the scales. */
#include "cuda/attention/jobs.cuh"
#include "cuda/device/block_scan.cuh"
#include "cuda/device/ptx.cuh"
#include "cuda/fault.cuh"
#include "cuda/launch.cuh"

#include "common/attention/kv_limits.h"

constexpr int WARPS = 16, THREADS = WARPS * WARP, BLOCKS = WARP, MAX_LISTS = 2;

struct schedule_params {
    tw_cache cache;
    bool appends;
    job_list lists[MAX_LISTS];
    int count;
    uint64_t *zeroed;
    int64_t zeroed_words;
    fault_target faults;
    refused_output out;
};

static __device__ tw_batch_fault read_range(const schedule_params &params, int i,
                                            tw_kv_range *range) {
    const tw_batch_fault fault = tw_read_kv_range(&params.cache.sequences, i, range);
    return fault.kind || !params.appends ? fault : tw_append_fault(range);
}

/* One pass sums the work of all sequences. A second picks their splits and numbers their jobs. */
static __device__ tw_batch_fault write_list(const schedule_params &params, const job_list &list) {
    const int ranges = (int)params.cache.sequences.count + 1;
    tw_batch_fault fault = {};
    int64_t thread_work = 0, total_work = 0;
    for (int i = threadIdx.x; i < ranges && !fault.kind; i += THREADS) {
        scheduled_range range = {};
        fault = read_range(params, i, &range);
        thread_work += list.work_of(range);
        list.table[i] = range;
    }
    if (__syncthreads_or(fault.kind))
        return fault;
    block_exclusive_scan<WARPS>(thread_work, total_work);
    job_counts list_totals = {};
    for (int first = 0; first < ranges; first += THREADS) {
        const int i = first + threadIdx.x;
        scheduled_range range = i < ranges ? list.table[i] : scheduled_range{};
        range.splits = list.splits_of(range, total_work);
        const job_counts counts = list.counts_of(range, range.splits);
        range.offsets = {block_exclusive_scan<WARPS>(counts.jobs, list_totals.jobs),
                         block_exclusive_scan<WARPS>(counts.merges, list_totals.merges),
                         block_exclusive_scan<WARPS>(counts.partials, list_totals.partials)};
        if (i < ranges)
            list.table[i] = range;
    }
    if (threadIdx.x == 0)
        list.table[ranges].offsets = list_totals;
    return fault;
}

/* Checks the page numbers that the call will use. The threads are divided evenly among
 * sequences. */
static __device__ tw_batch_fault check_pages(const schedule_params &params, int thread,
                                             int threads) {
    const tw_kv_sequences &s = params.cache.sequences;
    const int count = (int)s.count, team = max(threads / max(count, 1), 1), teams = threads / team;
    const unsigned size = s.page_keys;
    for (int i = thread / team; i < count && thread < team * teams; i += teams) {
        tw_kv_range range;
        if (read_range(params, i, &range).kind || !range.tokens || !range.keys)
            continue;
        const unsigned first = params.appends ? (range.keys - range.tokens) / size : 0;
        for (unsigned column = first + thread % team; column <= (range.keys - 1) / size;
             column += team)
            if (const tw_batch_fault fault = tw_page_fault(&s, i, column); fault.kind)
                return fault;
    }
    return {};
}

static __global__ void __launch_bounds__(THREADS)
    attention_schedule_kernel(const __grid_constant__ schedule_params params) {
    pdl_wait_and_trigger();
    const int thread = ((int)blockIdx.x - params.count) * THREADS + threadIdx.x;
    for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < params.zeroed_words;
         i += BLOCKS * THREADS)
        params.zeroed[i] = 0;
    tw_batch_fault fault = {};
    if (thread < 0)
        fault = write_list(params, params.lists[blockIdx.x]);
    else if (params.appends && thread < params.cache.heads)
        fault = tw_scale_fault(&params.cache, thread);
    if (thread >= 0 && !fault.kind && tw_has(&params.cache.sequences.page_table))
        fault = check_pages(params, thread, (BLOCKS - params.count) * THREADS);
    const bool refuses = __syncthreads_or(fault.kind);
    if (threadIdx.x == 0)
        params.lists->refusals[blockIdx.x] = refuses;
    if (refuses) {
        record_lowest(params.faults, fault);
        fill_with_nan(params.faults.record, params.out);
    }
}

int64_t tw_size_job_lists(const schedule_request &l) {
    const tw_kv_sequences &s = l.cache.sequences;
    const int64_t bytes = BLOCKS * sizeof(int) + l.count * (s.count + 2) * sizeof(scheduled_range);
    if (tw_has(&s.cu_seqlens) || tw_has(&s.cu_seqlens_k) || tw_has(&s.page_table) ||
        tw_has(&s.lengths))
        return bytes;
    const int tokens = (int)(s.paged_tokens ? s.tokens : s.tokens / s.count);
    for (job_list *list = l.lists; list < l.lists + l.count; list++) {
        scheduled_range &range = list->uniform = {{.tokens = tokens, .keys = (int)s.room}};
        range.splits = list->splits_of(range, s.count * list->work_of(range));
        range.offsets = list->counts_of(range, range.splits);
    }
    const bool may_be_wrong = s.room < tokens || tw_is_quantised(&l.cache);
    return l.appends && may_be_wrong ? bytes : 0;
}

tw_status tw_write_job_lists(const tw_gpu *gpu, void *stream, const schedule_request &l,
                             char *tables) {
    if (!tables)
        return TW_OK;
    schedule_params params = {l.cache,           l.appends, {}, l.count, (uint64_t *)l.zeroed,
                              l.zeroed_bytes / 8};
    for (int i = 0; i < l.count; i++) {
        l.lists[i].refusals = (int *)tables;
        l.lists[i].table =
            (scheduled_range *)(tables + BLOCKS * sizeof(int)) + i * (l.cache.sequences.count + 2);
        params.lists[i] = l.lists[i];
    }
    params.out = l.out;
    TW_TRY(tw_find_fault_target(&params.faults));
    return launch_pdl(gpu, stream, attention_schedule_kernel, {BLOCKS, WARPS}, params);
}
