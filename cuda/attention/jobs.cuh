/* The work units of the attention and append kernels.
 *
 * - A row is one query head of one token. The heads of a GQA group are packed into the rows, as
 *   token * gqa_group + head, so that one read of a key serves the whole group (PackGQA).
 * - A Q tile is up to `tile_rows` rows of one sequence.
 * - A job is one Q tile against one split of that sequence's keys (split-KV, as in FlashDecoding).
 *   Every job runs once for each KV head.
 *
 * The host never reads the index tensors. If there are any, schedule.cu checks them on the GPU and
 * writes a table of each sequence's jobs. Otherwise all sequences have the same shape, and a job's
 * sequence is found by division. */
#pragma once

#include "common/attention/attention.h"
#include "cuda/backend.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/fault.cuh"

#include "common/attention/kv_rule.h"

/* A Q tile with several splits needs one merge, and each of its jobs writes a partial result. */
struct job_counts {
    int jobs, merges, partials;

    __host__ __device__ job_counts operator*(int n) const {
        return {jobs * n, merges * n, partials * n};
    }
};

/* A sequence's KV range, and its place in a job list. */
struct scheduled_range : tw_kv_range {
    int splits;
    job_counts offsets; /* Exclusive prefix sums over the sequences */
};

/* The jobs of one kernel. */
struct job_list {
    int gqa_group;
    int min_rows, max_rows; /* The kernel takes the sequences in this range. */
    int tile_rows;
    int wave; /* The number of jobs that fills the GPU. Split-KV aims at this many, and no more. */
    int min_split_keys;
    int tile_keys; /* The keys of a KV tile */

    scheduled_range *table; /* [N + 2]: the sequences, the tokens past the last, and the totals */
    int *refusals;          /* [WARP]: a flag from each block of the schedule kernel */
    /* Used if there is no table. Its `offsets` holds the counts of one sequence. */
    scheduled_range uniform;

    __host__ __device__ int q_tiles_of(const tw_kv_range &range) const {
        const int rows = range.tokens * gqa_group;
        return rows >= min_rows && rows <= max_rows ? (rows + tile_rows - 1) / tile_rows : 0;
    }

    __host__ __device__ int64_t work_of(const tw_kv_range &range) const {
        return (int64_t)q_tiles_of(range) * range.keys;
    }

    /* Each sequence gets a share of the wave in proportion to its work. */
    __host__ __device__ int splits_of(const tw_kv_range &range, int64_t total_work) const {
        const int64_t share = (int64_t)range.keys * wave / tw_max(total_work, 1);
        return (int)tw_max(tw_min(share, range.keys / min_split_keys), 1);
    }

    __host__ __device__ job_counts counts_of(const tw_kv_range &range, int splits) const {
        return job_counts{splits, splits > 1, splits > 1 ? splits : 0} * q_tiles_of(range);
    }

    /* `totals` and `find` must be called by whole warps. A refused call has no jobs. */
    __device__ job_counts totals(const tw_kv_sequences &s) const {
        if (!table)
            return uniform.offsets * (int)s.count;
        const job_counts all = table[s.count + 1].offsets;
        return all * !__any_sync(~0u, refusals[threadIdx.x % WARP]);
    }

    /* Returns the sequence to which job or merge `number` belongs. */
    template <int job_counts::*KIND>
    __device__ scheduled_range find(const tw_kv_sequences &s, int number) const {
        if (table)
            return table[last_at_most((int)s.count + 1, number,
                                      [&](int i) { return table[i].offsets.*KIND; })];
        scheduled_range range = uniform;
        range.number = (unsigned)number / (unsigned)(uniform.offsets.*KIND);
        range.first_token = s.paged_tokens ? 0 : range.number * range.tokens;
        range.offsets = uniform.offsets * range.number;
        return range;
    }
};

/* The cache that schedule.cu is to check, and the job lists that it is to write. */
struct schedule_request {
    tw_cache cache;
    bool appends;
    int count;
    job_list *lists;
    refused_output out; /* Attention's output, for the NaN fill of a refused call */
    char *zeroed;       /* Scratch to clear for later kernels, in 8-byte words */
    int64_t zeroed_bytes;
};

/* Returns the bytes of scratch that the tables need, or 0 if the schedule kernel need not run.
 * Without index tensors it also sets each list's `uniform`. */
int64_t tw_size_job_lists(const schedule_request &request);

/* Points the lists into `tables` and launches the schedule kernel, unless `tables` is NULL. */
tw_status tw_write_job_lists(const tw_gpu *gpu, void *stream, const schedule_request &request,
                             char *tables);

/* An upper bound on the number of jobs, for sizing a grid. */
static inline int64_t max_jobs(const job_list &list, const tw_kv_sequences &s) {
    const int64_t rows = s.tokens * (s.paged_tokens ? s.count : 1) * list.gqa_group;
    return list.table ? tw_min(rows, (s.count + 1) * list.max_rows) / list.tile_rows + s.count + 1 +
                            list.wave
                      : list.uniform.offsets.jobs * s.count;
}

/* Refuses the head sizes that only the CPU has kernels for. The names are those of the tensors that
 * give D and Dv. */
inline tw_status check_head_sizes(const tw_cache &cache, const char *name, const char *v_name) {
    if (cache.dim > TW_ATTENTION_MAX_DIM)
        return TW_FAIL(TW_UNSUPPORTED, "%s: expected D up to %d on a GPU, got %d", name,
                       TW_ATTENTION_MAX_DIM, cache.dim);
    if (cache.value_dim != cache.dim)
        return TW_FAIL(TW_UNSUPPORTED, "%s: expected Dv = D = %d on a GPU, got %d", v_name,
                       cache.dim, cache.value_dim);
    return TW_OK;
}
