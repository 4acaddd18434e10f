/* The row operations that both attention kernels share: finding keys in the paged cache,
 * prefetching and dequantising rows of Q, K and V, and storing rows of the output. */
#pragma once

#include <float.h>

#include "common/formats/formats.h"
#include "cpu/kernels/attention/job.h"
#include "cpu/kernels/gemm/microkernel.h"

/* Online softmax with conditional rescaling. Scores are in base 2, and a row's unnormalised
 * probabilities are 2^(score - row_max). row_max is raised to the largest score only when that
 * exceeds it by more than RESCALE_THRESHOLD, because each rise rescales the row's accumulator. */
#define INITIAL_ROW_MAX (-FLT_MAX)
#define RESCALE_THRESHOLD 8.f

enum { MASKED_KEY = INT32_MAX };

/* Only the formats of queries and KV caches are instantiated, not every weight format. */
#define FLOAT_CACHE_CASES(...)                                                                     \
    FORMAT_CASE(TW_FORMAT_FP32, __VA_ARGS__)                                                       \
    FORMAT_CASE(TW_FORMAT_FP16, __VA_ARGS__)                                                       \
    FORMAT_CASE(TW_FORMAT_BF16, __VA_ARGS__)                                                       \
    FORMAT_CASE(TW_FORMAT_FP8, __VA_ARGS__)                                                        \
    FORMAT_CASE(TW_FORMAT_NVFP4, __VA_ARGS__)
#define CACHE_CASES(...) FLOAT_CACHE_CASES(__VA_ARGS__) FORMAT_CASE(TW_FORMAT_Q8_0, __VA_ARGS__)

#define LOG2_E 1.44269504f

/* The head dimension to which rows in scratch are padded with zeros. */
static inline int padded_dim(int dim) {
    return (int)tw_round_up(dim, 32);
}

/* How q k^T of the stored numbers becomes a score in base 2. Either factor may hold the
 * quantisation scales of q and k. */
typedef struct score_scales {
    bool capped;
    float before_tanh; /* For cap_scores, which comes first if `capped`. */
    float log2;
} score_scales;

static inline score_scales score_scales_of(const tw_attention_job *job, int head) {
    const tw_attention_problem *p = job->problem;
    const float q = tw_head_scale(&p->q, head), k = tw_head_scale(&p->cache.k, head);
    if (p->softcap != 0)
        return (score_scales){true, p->scale * q * k / p->softcap, p->softcap * LOG2_E};
    return (score_scales){.log2 = p->scale * LOG2_E * q * k};
}

/* Soft-capping: replaces each of `count` scores s by tanh(factor s). `count` is a multiple of 2
 * LANES. */
#define cap_scores TW_PER_ISA(tw_attention_cap_scores)
void cap_scores(float *scores, int count, float factor);

/* Takes `bytes` from the front of a thread's scratch. */
static inline void *take_scratch(char **scratch, int64_t bytes) {
    void *taken = *scratch;
    *scratch += tw_round_up(bytes, CACHE_LINE);
    return taken;
}

enum { MAX_LISTED_KEYS = TW_ATTENTION_KV_TILE };

/* Consecutive keys of a job, with their places in the cache. A row sees the keys whose position is
 * from its tw_first_visible_key up to its tw_visible_keys. A run is some keys in consecutive rows:
 * its places have one page, and a run that follows another page starts at row 0.
 *
 * Keys before the sequence's sliding windows may be gone from the cache. Each of those is a run of
 * its own, at the place of the first key that is in a window. */
typedef struct key_list {
    int count;
    int unmasked, first_masked; /* By the key mask. If it masks none, both equal `count`. */
    tw_key_place places[MAX_LISTED_KEYS];
    int32_t positions[MAX_LISTED_KEYS]; /* MASKED_KEY if masked, or past `count`. */
    int16_t run_ends[MAX_LISTED_KEYS];  /* The last is `count`. */
} key_list;

/* Lists up to `length` of the job's keys from key `first`. All `length` positions are written. */
#define list_keys TW_PER_ISA(tw_attention_list_keys)
void list_keys(key_list *list, const tw_attention_job *job, int first, int length);

/* Dequantises one head's rows at `count` places into operands, `ld` apart, and pads them with rows
 * of zeros to `length`. The head's own scale (tw_head_scale) is not applied. */
#define dequant_head_rows TW_PER_ISA(tw_attention_dequant_rows)
void dequant_head_rows(operand *to, int ld, int length, const tw_head_rows *from, int dim, int head,
                       const tw_key_place *places, int count);

/* Loads `length` query rows of a KV head in the same way, starting at row `first` of the job. */
#define load_q_rows TW_PER_ISA(tw_attention_load_q_rows)
void load_q_rows(operand *to, int ld, int length, const tw_attention_job *job, int head, int first);

/* Normalises the accumulator of the job's row `row` in place, and stores the output and its
 * log-sum-exp. A head's rows must be stored in order. Returns a NaN check: zeros, or a NaN in some
 * lane if the job needs the repair pass. */
#define store_output_row TW_PER_ISA(tw_attention_store_output_row)
vec store_output_row(const tw_attention_job *job, int head, int row, float *acc, float row_max,
                     float row_sum);

/* What the repair pass (repair.c) knows about each column of one KV head's values. */
struct tw_value_repair {
    /* The last unmasked key before `next_key` whose value is +inf, and the last with -inf, or else
     * -1. NaN counts as both. */
    int32_t last_infinite[2][TW_ATTENTION_MAX_CPU_DIM];
    float scales[TW_ATTENTION_MAX_CPU_DIM]; /* Powers of two that keep the accumulators finite. */
    int next_key, end_key; /* No other key with such a value is still to be seen. */
    key_list list;
    operand row[TW_ATTENTION_MAX_CPU_DIM];
};

/* One pass of a kernel over a job. It returns the sum of store_output_row's NaN checks. */
typedef vec attention_pass(const tw_attention_job *job, char *scratch);

/* Runs the pass, and runs it again as the repair pass if an output was not finite (repair.c). */
#define attend_and_repair TW_PER_ISA(tw_attend_and_repair)
void attend_and_repair(attention_pass *pass, const tw_attention_job *job, char *scratch);

/* In the repair pass: multiplies `count` dequantised rows of V by the repair's scales of their
 * columns, and zeroes the numbers that are not finite. */
#define clean_values TW_PER_ISA(tw_attention_clean_values)
void clean_values(const float *scales, operand *rows, int count, int dim);

/* Undoes clean_values in the output of the sequence's row `row`. */
#define restore_output_row TW_PER_ISA(tw_attention_restore_output_row)
void restore_output_row(const tw_attention_job *job, int row, float *result);

/* Prefetches the next keys or values of the job's KV heads into L2, a few rows at a call. A long
 * burst would fill the core's miss buffers and stall it. */
typedef struct kv_prefetcher {
    const tw_head_rows *from;
    const tw_key_place *next, *end;
    int head, bytes, scale_bytes;
    int keys, calls, credit; /* Each call prefetches keys / calls rows on average. */
} kv_prefetcher;

/* Spreads `count` rows of `dim` columns evenly over `calls` calls of prefetch_some_rows. */
TW_INLINE kv_prefetcher plan_prefetch(const tw_head_rows *from, int dim,
                                      const tw_attention_job *job, const tw_key_place *places,
                                      int count, int calls) {
    return (kv_prefetcher){
        from,
        places,
        places + count,
        job->first_head,
        (int)((job->heads - 1) * from->values.head_stride + tw_value_bytes(from->format, dim)),
        from->block_scales.data ? job->heads * dim / 16 : 0,
        count,
        calls};
}

TW_INLINE void prefetch_head_row(const tw_head_plane *plane, tw_key_place at, int head, int bytes) {
    const uintptr_t row = (uintptr_t)tw_head_at(plane, at.page, at.row, head);
    for (uintptr_t line = row & -(uintptr_t)CACHE_LINE; line < row + (unsigned)bytes;
         line += CACHE_LINE)
        __builtin_prefetch((const char *)line, 0, 2);
}

TW_INLINE void prefetch_some_rows(kv_prefetcher *f) {
    for (f->credit += f->keys; f->credit > 0 && f->next < f->end;
         f->credit -= f->calls, f->next++) {
        prefetch_head_row(&f->from->values, *f->next, f->head, f->bytes);
        if (f->scale_bytes)
            prefetch_head_row(&f->from->block_scales, *f->next, f->head, f->scale_bytes);
    }
}
