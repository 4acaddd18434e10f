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
    TW_ATTENTION_DECODE_ROWS = 16   /* The most rows that attention_decode takes. */
};

/* What the repair pass (repair.c) knows about each column of one KV head's values. */
typedef struct tw_value_repair {
    /* The first unmasked key whose value is +inf, and the first with -inf. NaN counts as both. */
    int32_t first_infinite[2][TW_ATTENTION_MAX_DIM];
    float scales[TW_ATTENTION_MAX_DIM]; /* Powers of two that keep the accumulators finite. */
} tw_value_repair;

/* Some query rows of some KV heads, against some keys of one sequence. The G query heads of a GQA
 * group are packed into the rows, so that the group reads each key once: row r of a KV head is
 * query head r % G of its group at token r / G. */
typedef struct tw_attention_job {
    const tw_attention_problem *problem;
    tw_kv_range range;
    int first_head, heads; /* KV heads. attention_prefill takes only one. */
    int first_row, rows;
    int first_key, end_key;
    tw_head_plane out, lse;        /* From the sequence's first token, or a KV split's partials. */
    const tw_value_repair *repair; /* NULL except in the repair pass. */
    /* The decode job that this thread runs next, if that is known. Its first keys are prefetched.
     */
    const struct tw_attention_job *next;
} tw_attention_job;

/* How many of the sequence's keys the causal mask lets a row see. The result may be negative. */
static inline int tw_visible_keys(const tw_attention_job *job, int row) {
    const tw_kv_range *range = &job->range;
    return job->problem->causal ? range->keys - range->tokens + row / job->problem->group + 1
                                : range->keys;
}

enum { TW_ATTENTION_FIXED_BYTES = 128 << 10 }; /* The scratch that does not grow with dim. */

/* The size of a thread's scratch, for either kernel on any ISA. */
static inline int64_t tw_attention_scratch_bytes(int dim) {
    return (2 * TW_ATTENTION_JOB_ROWS + TW_ATTENTION_STAGED_ROWS) *
               (tw_round_up(dim, 32) * 4 + 64) +
           TW_ATTENTION_FIXED_BYTES;
}
