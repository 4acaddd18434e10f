/* An attention job, as the scheduler (cpu/ops/attention/attention.c) hands it to the prefill or the
 * decode kernel. */
#pragma once

#include "common/attention/attention.h"
#include "common/attention/kv_rule.h"
#include "common/integers.h"

enum {
    TW_ATTENTION_PANEL = 32,        /* A job's first row and first key are multiples of this. */
    TW_ATTENTION_JOB_ROWS = 512,    /* The most rows times heads, so that O stays in L2. */
    TW_ATTENTION_JOB_HEADS = 16,    /* The most KV heads in a decode job. */
    TW_ATTENTION_STAGED_ROWS = 320, /* Room for dequantised K and V, in rows of float32. */
    TW_ATTENTION_KV_TILE = 256,     /* Every KV tile's length divides this. */
    TW_ATTENTION_DECODE_ROWS = 16,  /* The most rows that attention_decode multiplies at once. */
    TW_ATTENTION_LATENT_ROWS = 64   /* The most that it takes in turns, if it has one KV head. */
};

typedef struct tw_value_repair tw_value_repair; /* rows.h */

/* Some query rows of some KV heads, against some keys of one sequence. The G query heads of a GQA
 * group are packed into the rows, so that the group reads each key once: row r of a KV head is
 * query head r % G of its group at token r / G. */
typedef struct tw_attention_job {
    const tw_attention_problem *problem;
    tw_kv_range range;
    int first_head, heads; /* KV heads. attention_prefill takes only one. */
    int first_row, rows;
    /* KV tiles start at first_key, which may be before the rows' sliding windows. Prefill's tiles
     * are thus the same however the rows are cut into jobs. */
    int first_key, end_key;
    bool has_sinks;          /* Only a sequence's first KV split counts them. */
    tw_head_plane out, lse;  /* From the sequence's first token, or a KV split's partials. */
    tw_value_repair *repair; /* NULL except in the repair pass. */
    /* Optional: the job that this thread runs next on the same kernel, to prefetch for. */
    const struct tw_attention_job *next;
} tw_attention_job;

/* How many of the sequence's keys the causal mask lets a row see. The result may be negative. */
static inline int tw_visible_keys(const tw_attention_job *job, int row) {
    const tw_kv_range *range = &job->range;
    return job->problem->causal ? range->keys - range->tokens + row / job->problem->group + 1
                                : range->keys;
}

/* The first of those that is in the row's sliding window. */
static inline int tw_first_visible_key(const tw_attention_job *job, int row) {
    const tw_attention_problem *p = job->problem;
    return p->window ? tw_window_start(&job->range, row / p->group, p->window) : 0;
}

/* Such heads take shorter tiles, to stay in L2. */
static inline bool tw_has_wide_heads(const tw_cache *cache) {
    return tw_max(cache->dim, cache->value_dim) > TW_ATTENTION_MAX_DIM;
}

enum { TW_ATTENTION_FIXED_BYTES = 160 << 10 }; /* The scratch that does not grow with dim. */

/* The size of a thread's scratch, for either kernel on any ISA. */
static inline int64_t tw_attention_scratch_bytes(const tw_cache *cache) {
    return (2 * TW_ATTENTION_JOB_ROWS + TW_ATTENTION_STAGED_ROWS) *
               (tw_round_up(tw_max(cache->dim, cache->value_dim), 32) * 4 + 64) +
           TW_ATTENTION_FIXED_BYTES;
}
