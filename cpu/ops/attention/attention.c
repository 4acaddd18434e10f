/* Schedules attention on the CPU. A job is some query rows of one sequence, for some KV heads,
 * against one split of the sequence's keys. A sequence of up to TW_ATTENTION_DECODE_ROWS rows goes
 * to the decode kernel, and any other to the prefill kernel (cpu/kernels/attention/).
 *
 * Few rows against many keys would leave threads idle, so such keys are split (split-KV, as in
 * FlashDecoding). Each split writes a normalised partial output O_s and its log-sum-exp L_s, and a
 * second pass merges them: O = sum(exp(L_s) O_s) / sum(exp(L_s)). Only the choice of splits affects
 * the result's bits, and it does not depend on the thread count.
 *
 * With a sliding window, only the keys from the first token's window on are split. A sink is one
 * more score in the first split.
 *
 * MLA decode has one wide KV head, the latent, for all its query heads. So only KV splits give it
 * jobs that do not read the same keys, and it gets more of them. */
#include <float.h>
#include <math.h>

#include "common/error.h"
#include "common/formats/formats.h"
#include "cpu/backend.h"
#include "cpu/kernels/attention/q8_0_factors.h"
#include "cpu/ops/attention/kv_ranges.h"

enum {
    MAX_KV_SPLITS = 128,      /* In a call, besides one for each sequence. */
    SPLIT_ROWS = 2048,        /* A sequence's rows times its splits stay within this. */
    LATENT_SPLIT_ROWS = 8192, /* Or within its share of this, with a latent cache. */
    JOB_HEAD_BYTES = 2048, /* The most that a decode job reads of each key, over all its heads. */
    MERGE_HEADROOM = 2 * MAX_KV_SPLITS, /* Divides the merge's weights, so no sum overflows. */
    MERGE_JOB_PARTIALS = 16,            /* About how many partial rows a job of the merge reads. */
    EVEN_JOBS = 16                      /* From this many decode jobs, splits are a power of two. */
};

typedef struct attention_plan {
    const tw_attention_problem *problem;
    const tw_kernels *prefill, *decode;
    int job_rows, job_heads; /* The most rows in a prefill job, and KV heads in a decode job. */
    int decode_rows;         /* The most rows of a sequence that goes to the decode kernel. */
    int64_t all_keys;
    struct sequence_plan *sequences; /* [N + 2]: the sequences, the padding and the totals. */
    char *buffers;                   /* [threads][tw_attention_scratch_bytes] */
    float *partials;
} attention_plan;

typedef struct sequence_plan {
    tw_kv_range range;
    int splits, split_keys;
    int64_t first_job, first_merge;
    int64_t first_partial; /* Of [splits][tokens][H][Dv + 1]; a row ends in its log-sum-exp. */
} sequence_plan;

static int rows_of(const attention_plan *plan, const tw_kv_range *range) {
    return range->tokens * plan->problem->group;
}

static int heads_per_job(const attention_plan *plan, int rows) {
    return rows <= plan->decode_rows ? plan->job_heads : 1;
}

static int64_t head_jobs(const attention_plan *plan, int rows) {
    return tw_ceil_div(plan->problem->cache.heads, heads_per_job(plan, rows));
}

static bool is_latent(const tw_cache *cache) {
    return cache->heads == 1 && tw_has_wide_heads(cache);
}

/* Where a sequence's first KV split starts. Rounding keeps the tiles aligned with the pages. */
static int first_key_of(const attention_plan *plan, const tw_kv_range *range) {
    return tw_window_start(range, 0, plan->problem->window) & -TW_ATTENTION_PANEL;
}

/* Chooses sequence i's KV splits. Each must have enough keys to pay for writing and merging its
 * partial result. Decode has few jobs for each thread, and a power of two of them divides evenly
 * among the usual thread counts. */
static sequence_plan plan_kv_splits(const attention_plan *plan, int64_t i) {
    sequence_plan seq = {tw_kv_range_of(&plan->problem->cache.sequences, i)};
    const int64_t rows = rows_of(plan, &seq.range), all_keys = tw_max(plan->all_keys, 1);
    const int64_t keys = tw_max(seq.range.keys - first_key_of(plan, &seq.range), 1);
    const bool latent = is_latent(&plan->problem->cache);
    const int64_t split_rows = tw_max(SPLIT_ROWS, latent * LATENT_SPLIT_ROWS * keys / all_keys);
    int64_t wanted =
        tw_min(tw_min(keys / (128 + (latent ? 8 : 4) * rows), split_rows / tw_max(rows, 1)),
               MAX_KV_SPLITS * keys / all_keys);
    if (latent || (rows <= plan->decode_rows && wanted * plan->problem->cache.heads >= EVEN_JOBS))
        while (wanted & (wanted - 1))
            wanted &= wanted - 1;
    seq.split_keys = (int)tw_round_up(tw_ceil_div(keys, tw_max(wanted, 1)), TW_ATTENTION_PANEL);
    seq.splits = rows ? (int)tw_ceil_div(keys, seq.split_keys) : 0;
    return seq;
}

static tw_head_plane from_first_token(tw_head_plane plane, const tw_kv_range *range) {
    if (plane.data)
        plane.data = tw_head_at(&plane, range->number, range->first_token, 0);
    return plane;
}

/* A sequence's partial results, with the split as the page index. */
static tw_head_plane partials_of(const attention_plan *plan, const sequence_plan *seq) {
    const tw_attention_problem *p = plan->problem;
    const int64_t head = (p->cache.value_dim + 1) * (int64_t)sizeof(float);
    const int64_t token = head * p->cache.heads * p->group;
    return (tw_head_plane){(char *)&plan->partials[seq->first_partial],
                           token * seq->range.tokens,
                           token,
                           head,
                           sizeof(float),
                           TW_FLOAT32};
}

/* Job `number` of a sequence. Under a causal mask later rows see more keys, so they come first. */
static tw_attention_job job_of(const attention_plan *plan, const sequence_plan *seq,
                               int64_t number) {
    const tw_attention_problem *p = plan->problem;
    const int rows = rows_of(plan, &seq->range), heads = heads_per_job(plan, rows);
    const int64_t across = head_jobs(plan, rows), split = number / across % seq->splits;
    tw_attention_job job = {p, seq->range, .out = from_first_token(p->out, &seq->range),
                            .lse = from_first_token(p->lse, &seq->range)};
    job.first_head = (int)(number % across) * heads;
    job.heads = (int)tw_min(heads, p->cache.heads - job.first_head);
    job.first_row =
        (int)((rows - 1) / plan->job_rows - number / across / seq->splits) * plan->job_rows;
    job.rows = (int)tw_min(plan->job_rows, rows - job.first_row);
    job.first_key = first_key_of(plan, &seq->range) + (int)split * seq->split_keys;
    job.end_key =
        (int)tw_min((int64_t)job.first_key + seq->split_keys,
                    tw_max(tw_visible_keys(&job, job.first_row + job.rows - 1), job.first_key));
    const int64_t unseen =
        tw_min(tw_first_visible_key(&job, job.first_row), job.end_key) - job.first_key;
    job.first_key += (int)tw_max(unseen, 0) & -TW_ATTENTION_KV_TILE;
    job.has_sinks = tw_has(&p->sinks) && split == 0;
    if (seq->splits > 1) {
        job.out = partials_of(plan, seq);
        job.out.data = tw_head_at(&job.out, split, 0, 0);
        job.lse = job.out;
        job.lse.data += p->cache.value_dim * sizeof(float);
    }
    return job;
}

static bool is_decode(const attention_plan *plan, const tw_attention_job *job) {
    return rows_of(plan, &job->range) <= plan->decode_rows;
}

/* Job `number` of the call. `seq` advances to its sequence. */
static tw_attention_job find_job(const attention_plan *plan, const sequence_plan **seq,
                                 int64_t number) {
    while (number >= (*seq)[1].first_job)
        ++*seq;
    return job_of(plan, *seq, number - (*seq)->first_job);
}

/* A thread claims its next job early, so that the kernel can prefetch its first keys or its
 * queries. The last jobs are claimed only by idle threads, which balances the load. */
static void attention_task(void *shared, tw_worker *worker) {
    const attention_plan *plan = shared;
    const tw_cache *cache = &plan->problem->cache;
    const sequence_plan *seq = plan->sequences;
    const int64_t jobs = seq[cache->sequences.count + 1].first_job;
    char *scratch = plan->buffers + worker->thread * tw_attention_scratch_bytes(cache);
    for (int64_t number = tw_claim_job(worker); number < jobs;) {
        tw_attention_job job = find_job(plan, &seq, number), next;
        const int64_t waves = is_decode(plan, &job) ? 2 : 6; /* Prefill's jobs differ in size. */
        const bool early = number + waves * worker->threads < jobs;
        if (early)
            number = tw_claim_job(worker);
        if (early && number < jobs) {
            next = find_job(plan, &seq, number);
            job.next = is_decode(plan, &next) == is_decode(plan, &job) ? &next : NULL;
        }
        if (is_decode(plan, &job))
            plan->decode->attention_decode(&job, scratch);
        else
            plan->prefill->attention_prefill(&job, scratch);
        if (!early)
            number = tw_claim_job(worker);
    }
}

static int merge_job_rows(const sequence_plan *seq) {
    return (int)tw_ceil_div(MERGE_JOB_PARTIALS, tw_max(seq->splits, 1));
}

/* Merges one output row from its KV splits. */
static void merge_row(const attention_plan *plan, const sequence_plan *seq, int token, int head) {
    const tw_attention_problem *p = plan->problem;
    const tw_head_plane partials = partials_of(plan, seq);
    const int dim = p->cache.value_dim;
    float acc[TW_ATTENTION_MAX_CPU_DIM], largest = -FLT_MAX, total = 0;
    memset(acc, 0, (size_t)dim * sizeof *acc);
    for (int split = 0; split < seq->splits; split++)
        largest = fmaxf(largest, ((const float *)tw_head_at(&partials, split, token, head))[dim]);
    for (int split = 0; split < seq->splits; split++) {
        const float *partial = (const float *)tw_head_at(&partials, split, token, head);
        const float weight = expf(partial[dim] - largest) / MERGE_HEADROOM;
        total += weight;
        for (int i = 0; i < dim; i++)
            acc[i] += weight * partial[i];
    }
    for (int i = 0; total != 0 && i < dim; i++)
        acc[i] /= total;
    token += seq->range.first_token;
    const tw_matrix_view to = {tw_head_at(&p->out, seq->range.number, token, head),
                               p->out.dtype,
                               0,
                               p->out.column_stride,
                               1,
                               dim};
    const tw_matrix_view from = tw_dense_view(acc, TW_FLOAT32, dim, 1, dim);
    plan->decode->copy(&to, &from);
    if (p->lse.data)
        tw_store_float(tw_head_at(&p->lse, seq->range.number, token, head), TW_FLOAT32,
                       largest + logf(total * MERGE_HEADROOM));
}

static void merge_splits_task(void *shared, tw_worker *worker) {
    const attention_plan *plan = shared;
    const tw_cache *cache = &plan->problem->cache;
    const int heads = cache->heads * plan->problem->group;
    const sequence_plan *seq = plan->sequences, *end = seq + cache->sequences.count + 1;
    for (int64_t number; (number = tw_claim_job(worker)) < end->first_merge;) {
        while (number >= seq[1].first_merge)
            seq++;
        const int rows = merge_job_rows(seq), first = (int)(number - seq->first_merge) * rows;
        for (int row = first; row < tw_min(first + rows, seq->range.tokens * heads); row++)
            merge_row(plan, seq, row / heads, row % heads);
    }
}

/* bfloat16 holds these formats exactly, but for q8_0, whose own rounding is three times as coarse.
 */
static bool suits_bfloat16(tw_format format) {
    return format != TW_FORMAT_FP32 && format != TW_FORMAT_FP16;
}

static bool heads_lie_together(const tw_head_rows *rows, int dim) {
    const int64_t stride = rows->values.head_stride;
    return stride > 0 && stride <= 2 * tw_value_bytes(rows->format, dim);
}

/* The KV heads in a decode job. Heads that are adjacent in memory are read together, unless that
 * would leave threads idle. The estimate of the time takes each job to cost half a head extra. */
static int job_heads_for(const tw_cache *cache, int64_t splits, int threads) {
    if (!heads_lie_together(&cache->k, cache->dim) ||
        !heads_lie_together(&cache->v, cache->values_in_keys ? cache->dim : cache->value_dim))
        return 1;
    const int64_t most = tw_min(JOB_HEAD_BYTES / tw_value_bytes(cache->k.format, cache->dim),
                                tw_min(TW_ATTENTION_JOB_HEADS, cache->heads));
    int best = 1;
    for (int64_t heads = 1, least_time = INT64_MAX; heads <= most; heads++) {
        const int64_t jobs = splits * tw_ceil_div(cache->heads, heads);
        const int64_t time = tw_ceil_div(jobs, threads) * (2 * heads + 1);
        if (time < least_time) {
            least_time = time;
            best = (int)heads;
        }
    }
    return best;
}

/* Chooses the kernels and the job sizes. */
static attention_plan plan_call(const tw_cpu *cpu, const tw_attention_problem *p) {
    const tw_isa *isa = cpu->choice.isa;
    const tw_kv_sequences *s = &p->cache.sequences;
    const bool narrow = tw_rounds_to_bfloat16(cpu)
                            ? p->cache.k.format != TW_FORMAT_FP32
                            : suits_bfloat16(p->q.format) && suits_bfloat16(p->cache.k.format);
    const tw_kernels *prefill = narrow ? isa->kernels : isa->float32_kernels;
    attention_plan plan = {p, prefill, prefill->attention_decode ? prefill : isa->float32_kernels};
    plan.decode_rows = is_latent(&p->cache) ? TW_ATTENTION_LATENT_ROWS : TW_ATTENTION_DECODE_ROWS;
    for (int64_t i = 0; i < s->count; i++) {
        const tw_kv_range range = tw_kv_range_of(s, i);
        plan.all_keys += range.tokens ? range.keys - first_key_of(&plan, &range) : 0;
    }
    int64_t rows = 0, splits = 0;
    for (int64_t i = 0; i < s->count; i++) {
        const sequence_plan seq = plan_kv_splits(&plan, i);
        splits += seq.splits;
        rows += (int64_t)rows_of(&plan, &seq.range) * p->cache.heads * seq.splits;
    }
    plan.job_rows = TW_ATTENTION_JOB_ROWS >> tw_has_wide_heads(&p->cache);
    /* Each job of a split reads all its keys, so a latent's rows part only for idle threads. */
    const int threads = cpu->team.threads;
    const int64_t jobs = (is_latent(&p->cache) ? 1 : 4) * (int64_t)threads;
    while (plan.job_rows > TW_ATTENTION_LATENT_ROWS && rows < jobs * plan.job_rows)
        plan.job_rows /= 2;
    plan.job_heads = job_heads_for(&p->cache, splits, threads);
    return plan;
}

/* Numbers the sequences' jobs, merge jobs and partials by prefix sums. Fills `list` unless it is
 * NULL, and returns the totals. */
static sequence_plan plan_sequences(const attention_plan *plan, sequence_plan *list) {
    const tw_cache *cache = &plan->problem->cache;
    sequence_plan totals = {0};
    for (int64_t i = 0; i <= cache->sequences.count; i++) {
        const sequence_plan seq = plan_kv_splits(plan, i);
        if (list)
            list[i] = (sequence_plan){seq.range,        seq.splits,         seq.split_keys,
                                      totals.first_job, totals.first_merge, totals.first_partial};
        const int rows = rows_of(plan, &seq.range);
        const int64_t merged = seq.splits > 1 ? (int64_t)rows * cache->heads : 0;
        totals.first_job += tw_ceil_div(rows, plan->job_rows) * seq.splits * head_jobs(plan, rows);
        totals.first_merge += tw_ceil_div(merged, merge_job_rows(&seq));
        totals.first_partial += merged * seq.splits * (cache->value_dim + 1);
    }
    if (list)
        list[cache->sequences.count + 1] = totals;
    return totals;
}

static int64_t buffer_bytes_of(const tw_cpu *cpu, const tw_cache *cache) {
    return cpu->team.threads * tw_attention_scratch_bytes(cache);
}

static int64_t list_bytes_of(const tw_cache *cache) {
    return (cache->sequences.count + 2) * (int64_t)sizeof(sequence_plan);
}

/* The sequences that have partial results share MAX_KV_SPLITS splits, with two or more each. */
int64_t tw_cpu_attention_scratch(const tw_cpu *cpu, const tw_attention_problem *problem) {
    const tw_cache *cache = &problem->cache;
    const tw_kv_sequences *s = &cache->sequences;
    const bool shares_tokens = !s->paged_tokens && !tw_has(&s->cu_seqlens);
    const int64_t most_tokens = shares_tokens ? s->tokens / tw_max(s->count, 1) : s->tokens;
    const int64_t partial_rows = tw_min(tw_min(s->count, MAX_KV_SPLITS / 2) * SPLIT_ROWS +
                                            (is_latent(cache) ? LATENT_SPLIT_ROWS : 0),
                                        most_tokens * problem->group * MAX_KV_SPLITS);
    return buffer_bytes_of(cpu, cache) + list_bytes_of(cache) +
           partial_rows * cache->heads * (cache->value_dim + 1) * (int64_t)sizeof(float);
}

/* Lets the kernels read consecutive pages of one row as the rows of a single page. */
static void join_single_rows(tw_head_rows *rows) {
    rows->values.row_stride = rows->values.page_stride;
    rows->block_scales.row_stride = rows->block_scales.page_stride;
}

tw_status tw_cpu_attention(void *self, const tw_attention_problem *given) {
    tw_cpu *cpu = self;
    tw_attention_problem problem = *given;
    const tw_kv_sequences *s = &problem.cache.sequences;
    TW_TRY(tw_check_kv_ranges(s, false, problem.window));
    if (problem.cache.k.format == TW_FORMAT_Q8_0)
        tw_prepare_q8_0_factors();
    if (tw_has(&s->page_table) && s->page_keys == 1) {
        join_single_rows(&problem.cache.k);
        join_single_rows(&problem.cache.v);
    }
    attention_plan plan = plan_call(cpu, &problem);
    const sequence_plan totals = plan_sequences(&plan, NULL);
    const int64_t buffer_bytes = buffer_bytes_of(cpu, &problem.cache);
    const int64_t list_bytes = list_bytes_of(&problem.cache);
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(
        &cpu->scratch, buffer_bytes + list_bytes + totals.first_partial * (int64_t)sizeof(float),
        &scratch));
    plan.buffers = scratch->data;
    plan.sequences = (sequence_plan *)(scratch->data + buffer_bytes);
    plan.partials = (float *)(scratch->data + buffer_bytes + list_bytes);
    plan_sequences(&plan, plan.sequences);
    tw_parallel(&cpu->team, totals.first_job, attention_task, &plan);
    if (totals.first_merge)
        tw_parallel(&cpu->team, totals.first_merge, merge_splits_task, &plan);
    tw_scratch_return(&cpu->scratch, scratch);
    return TW_OK;
}
