/* What the attention kernels share: a job's rows and keys, and where its results go. */
#pragma once

#include <float.h>

#include "cuda/attention/jobs.cuh"
#include "cuda/device/vec4.cuh"

/* Online softmax in base 2, with conditional rescaling as in FlashAttention 4. A row's unnormalised
 * probabilities are P = 2^(score - row_max), and row_max is raised only when a score exceeds it by
 * more than RESCALE_THRESHOLD, so the accumulators are seldom rescaled. */
constexpr float RESCALE_THRESHOLD = 7, NO_MAX = -FLT_MAX;

/* Where P is rounded to float16 it is scaled up by 2^7, so that small entries do not underflow. */
template <typename T> constexpr float P_EXPONENT_BIAS = std::is_same_v<T, half> ? 7 : 0;

struct softmax_stats {
    float row_max, row_sum;
};

struct attention_job {
    tw_kv_range range;
    int kv_head;
    int first_row, rows;
    /* The job's KV tiles start at kv_begin, kv_begin + kv_stride, ... and stop at kv_end. */
    int kv_begin, kv_end, kv_stride;
    int partial; /* The index of its partial result, or -1 if the keys are not split */
};

/* Where a row of O is stored. `lse` takes its log-sum-exp, or a partial result's softmax_stats. */
struct result_row : float_row {
    char *lse;
};

struct attention_call : tw_attention_problem {
    job_list list;
    /* [partials][Hkv][tile_rows] rows: softmax_stats padded to a vec4, then unnormalised O. */
    float *partials;

    __host__ __device__ int partial_floats() const { return (cache.dim + 2 * VEC4 - 1) & -VEC4; }

    __device__ float *partial_at(int partial, int kv_head, int row) const {
        return partials + (((int64_t)partial * cache.heads + kv_head) * list.tile_rows + row) *
                              partial_floats();
    }

    /* The last key that `row` attends to, or a negative number if there is none. The causal mask is
     * aligned to the bottom right. */
    __device__ int last_key(const tw_kv_range &range, int row) const {
        return range.keys - 1 -
               (causal ? max(range.tokens - 1 - (int)((unsigned)row / group), 0) : 0);
    }

    /* Q tiles are numbered from the last, so that under a causal mask the longest jobs start
     * first. */
    __device__ attention_job q_tile_of(const scheduled_range &range, int number,
                                       int kv_head) const {
        const int rows = range.tokens * group,
                  first = ((rows - 1u) / list.tile_rows - number) * list.tile_rows;
        return {range, kv_head, first, min(rows - first, list.tile_rows), 0, 0, list.tile_keys, -1};
    }

    __device__ int job_count() const { return list.totals(cache.sequences).jobs * cache.heads; }

    /* Splits take KV tiles round-robin, so that together they read the cache in address order. */
    __device__ attention_job job_at(unsigned number) const {
        const scheduled_range range =
            list.find<&job_counts::jobs>(cache.sequences, number / cache.heads);
        const unsigned index = number / cache.heads - range.offsets.jobs,
                       split = index % range.splits;
        attention_job job = q_tile_of(range, index / range.splits, number % cache.heads);
        job.kv_end = max(last_key(range, job.first_row + job.rows - 1) + 1, 0);
        job.kv_begin = split * list.tile_keys;
        job.kv_stride *= range.splits;
        job.partial = range.splits > 1 ? range.offsets.partials + (int)index : -1;
        return job;
    }

    /* The address of one of the job's rows in q, out or lse. */
    __device__ char *row_in(const tw_head_plane &plane, const attention_job &job, int row) const {
        const unsigned packed_row = job.first_row + row;
        return tw_head_at(&plane, job.range.number, job.range.first_token + packed_row / group,
                          job.kv_head * group + packed_row % group);
    }

    /* Whether `key` is within the job and passes the key mask. */
    __device__ bool key_is_visible(const attention_job &job, int key) const {
        return key < job.kv_end &&
               (!tw_has(&key_mask) || tw_load_integer(tw_matrix_at(&key_mask, job.range.number,
                                                                   job.range.first_key + key),
                                                      key_mask.dtype));
    }

    /* The factor that turns q . k into an exponent of 2. */
    __device__ float score_scale(int kv_head) const {
        return scale * 1.44269504f * tw_head_scale(&q, kv_head) * tw_head_scale(&cache.k, kv_head);
    }

    /* Past the job's rows this returns a row of length 0, which takes no writes. */
    __device__ result_row find_result(const attention_job &job, int row) const {
        if (row >= job.rows)
            return {};
        if (job.partial >= 0) {
            float *partial = partial_at(job.partial, job.kv_head, row);
            return {{(char *)(partial + VEC4), sizeof(float), TW_FLOAT32, partial_floats() - VEC4},
                    (char *)partial};
        }
        return {{row_in(out, job, row), out.column_stride, out.dtype, cache.dim},
                lse.data ? row_in(lse, job, row) : nullptr};
    }

    /* Returns the factor that normalises the row's accumulators, or 1 for a partial result. The
     * `leader` thread stores the log-sum-exp or the stats. It writes the stats' padding too, since
     * L2 would have to fill a gap from memory. */
    __device__ float finalise_row(const attention_job &job, const result_row &to,
                                  softmax_stats stats, bool leader) const {
        if (job.partial >= 0) {
            if (leader && to.lse)
                *(float4 *)to.lse = {stats.row_max, stats.row_sum};
            return 1;
        }
        if (leader && to.lse)
            store_element(to.lse, (stats.row_max + log2f(stats.row_sum)) * 0.69314718f);
        return stats.row_sum == 0 ? 0 : tw_head_scale(&cache.v, job.kv_head) / stats.row_sum;
    }
};

/* Each kernel's tile shape and limits on splitting. Here `wave` counts all KV heads together. */
job_list tw_decode_job_list(const tw_gpu *gpu, const tw_attention_problem &p, bool general);
job_list tw_prefill_job_list(const tw_gpu *gpu, const tw_attention_problem &p);

tw_status tw_launch_attention_decode(const tw_gpu *gpu, const attention_call &call, bool general);
tw_status tw_launch_attention_prefill(const tw_gpu *gpu, const attention_call &call);
tw_status tw_launch_attention_merge(const tw_gpu *gpu, const attention_call &call);

/* The alignment in bytes that the tensor-core kernels need of a row and of its length. In q8_0,
 * `dim` must be one that they are compiled for. */
TW_CONSTANT int kv_row_alignment(tw_format format, int dim) {
    return format == TW_FORMAT_Q8_0 ? dim / 16 : 16;
}

/* The tensor-core kernels are compiled for these head dimensions, and pad others with zeros. */
template <typename Use> static auto with_padded_dim(int dim, Use use) {
    return dim <= 64    ? use.template operator()<64>()
           : dim <= 128 ? use.template operator()<128>()
                        : use.template operator()<256>();
}
