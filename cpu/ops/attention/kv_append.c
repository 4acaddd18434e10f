/* kv_append on the CPU: copies or quantises new keys and values into the cache. Tokens are numbered
 * through all the sequences, and a job is some consecutive ones. For a quantised cache, a first
 * pass checks that they suit its scales (common/attention/kv_limits.h), so that a refused call
 * writes nothing. */
#include "cpu/ops/attention/kv_append.h"

#include "common/attention/kv_limits.h"
#include "common/error.h"
#include "cpu/ops/attention/kv_ranges.h"
#include "cpu/ops/attention/kv_writes.h"

enum { JOB_ELEMENTS = 8192 };

typedef struct append_plan {
    const tw_append_problem *problem;
    const tw_kernels *kernels;
    int64_t tokens, job_tokens, jobs;
    bool measures;            /* Set in the first pass. */
    tw_quant_stats *parts;    /* [jobs + N][2 Hkv]. Job j has row j + i for sequence i. */
    float *largest;           /* [2 Hkv], each head's largest magnitude in the call. */
    _Atomic bool is_in_doubt; /* Whether some new row, taken alone, is close to being refused. */
} append_plan;

static void store_bytes(const tw_head_plane *plane, tw_key_place at, int head, const uint8_t *bytes,
                        int count) {
    char *to = tw_head_at(plane, at.page, at.row, head);
    for (int64_t i = 0, stride = plane->column_stride; i < count; i++)
        to[i * stride] = (char)bytes[i];
}

static void quantise_head(const tw_head_rows *to, tw_key_place at, int head, float *x, int dim) {
    uint8_t codes[TW_ATTENTION_MAX_CPU_DIM / TW_Q8_0_COLUMNS * TW_Q8_0_BYTES] = {0};
    uint8_t scales[TW_ATTENTION_MAX_CPU_DIM / 16];
    const float scale = tw_head_scale(to, head);
    for (int i = 0; i < dim; i++)
        x[i] /= scale;
    if (to->format == TW_FORMAT_FP8) {
        for (int i = 0; i < dim; i++)
            codes[i] = tw_to_e4m3(x[i]);
    } else if (to->format == TW_FORMAT_Q8_0) {
        for (int i = 0; i < dim; i += TW_Q8_0_COLUMNS) {
            uint8_t *block = &codes[tw_value_bytes(TW_FORMAT_Q8_0, i)];
            const uint16_t d = tw_to_q8_0(&x[i], TW_Q8_0_COLUMNS,
                                          tw_largest_of(&x[i], TW_Q8_0_COLUMNS), block + sizeof d);
            memcpy(block, &d, sizeof d);
        }
    } else {
        tw_to_nvfp4(x, dim / 16, codes, scales);
        store_bytes(&to->block_scales, at, head, scales, dim / 16);
    }
    store_bytes(&to->values, at, head, codes, (int)tw_value_bytes(to->format, dim));
}

static void append_token(const append_plan *plan, const tw_head_rows *to, tw_key_place at,
                         const tw_head_plane *from, tw_key_place token, int dim) {
    const tw_cache *cache = &plan->problem->cache;
    const tw_matrix_view heads = tw_heads_at(from, token, cache->heads, dim);
    if (!tw_is_quantised(cache)) {
        const tw_matrix_view stored = tw_heads_at(&to->values, at, cache->heads, dim);
        plan->kernels->copy(&stored, &heads);
        return;
    }
    float x[TW_ATTENTION_MAX_CPU_DIM];
    const tw_matrix_view wide = tw_dense_view(x, TW_FLOAT32, dim, 1, dim);
    for (int head = 0; head < cache->heads; head++) {
        const tw_matrix_view row = tw_view_rows(heads, head, 1);
        plan->kernels->copy(&wide, &row);
        quantise_head(to, at, head, x, dim);
    }
}

static void measure_token(append_plan *plan, tw_quant_stats *stats, const tw_head_rows *to,
                          const tw_head_plane *from, tw_key_place token, int dim) {
    const tw_cache *cache = &plan->problem->cache;
    const tw_matrix_view heads = tw_heads_at(from, token, cache->heads, dim);
    const int columns = (int)tw_round_up(dim, TW_MEASURED_COLUMNS);
    float x[TW_ATTENTION_MAX_CPU_DIM];
    const tw_matrix_view wide = tw_dense_view(x, TW_FLOAT32, columns, 1, columns);
    for (int head = 0; head < cache->heads; head++) {
        const tw_matrix_view row = tw_view_rows(heads, head, 1);
        const float scale = tw_head_scale(to, head);
        plan->kernels->copy(&wide, &row);
        const tw_quant_stats own = tw_measure_quant_stats(x, columns, scale, to->format);
        stats[head] = tw_merge_quant_stats(stats[head], own);
        if (tw_missing_energy(own, to->format) > -own.energy / 2 && !plan->is_in_doubt)
            plan->is_in_doubt = true;
    }
}

static void kv_append_task(void *shared, tw_worker *worker) {
    append_plan *plan = shared;
    const tw_append_problem *p = plan->problem;
    const tw_kv_sequences *s = &p->cache.sequences;
    tw_kv_range range = {0};
    int64_t next = 0, passed = 0; /* The next sequence, and the tokens before `range`. */
    for (int64_t job; (job = tw_claim_job(worker)) < plan->jobs;)
        for (int64_t t = job * plan->job_tokens;
             t < tw_min((job + 1) * plan->job_tokens, plan->tokens); t++) {
            while (t >= passed + range.tokens) {
                passed += range.tokens;
                range = tw_kv_range_of(s, next++);
            }
            if (!range.keys)
                continue;
            const int offset = (int)(t - passed);
            const tw_key_place token = {range.number, range.first_token + offset};
            if (plan->measures) {
                tw_quant_stats *stats = &plan->parts[(job + range.number) * 2 * p->cache.heads];
                measure_token(plan, stats, &p->cache.k, &p->new_k, token, p->cache.dim);
                measure_token(plan, &stats[p->cache.heads], &p->cache.v, &p->new_v, token,
                              p->cache.value_dim);
            } else {
                const tw_key_place at = tw_place_key(s, &range, range.keys - range.tokens + offset);
                append_token(plan, &p->cache.k, at, &p->new_k, token, p->cache.dim);
                append_token(plan, &p->cache.v, at, &p->new_v, token, p->cache.value_dim);
            }
        }
}

/* The first pass: measures the new rows in parallel, and then judges each head of each sequence.
 * That is serial, and is skipped if every row fits with room to spare. */
static tw_status check_scales_fit(const tw_cpu *cpu, append_plan plan) {
    const tw_cache *cache = &plan.problem->cache;
    const tw_kv_sequences *s = &cache->sequences;
    const int k_and_v_heads = 2 * cache->heads;
    memset(plan.parts, 0, (size_t)((plan.jobs + s->count) * k_and_v_heads) * sizeof *plan.parts);
    memset(plan.largest, 0, (size_t)k_and_v_heads * sizeof *plan.largest);
    plan.measures = true;
    tw_parallel(&cpu->team, plan.jobs, kv_append_task, &plan);
    if (!plan.is_in_doubt)
        return TW_OK;
    for (int64_t row = 0; row < plan.jobs + s->count; row++)
        for (int i = 0; i < k_and_v_heads; i++)
            plan.largest[i] =
                tw_larger(plan.largest[i], plan.parts[row * k_and_v_heads + i].largest);
    for (int64_t i = 0, passed = 0; i < s->count; i++) {
        const tw_kv_range range = tw_kv_range_of(s, i);
        const int64_t first = passed / plan.job_tokens;
        passed += range.tokens;
        const int64_t count = tw_ceil_div(passed, plan.job_tokens) - first;
        for (int number = 0; range.tokens && range.keys && number < k_and_v_heads; number++)
            TW_TRY(tw_report_fault(tw_scale_fit_fault(cache, &range, number,
                                                      &plan.parts[(first + i) * k_and_v_heads],
                                                      count, plan.largest)));
    }
    return TW_OK;
}

static append_plan plan_append(const tw_append_problem *problem, const tw_kernels *kernels) {
    const tw_cache *cache = &problem->cache;
    const tw_kv_sequences *s = &cache->sequences;
    append_plan plan = {
        problem, kernels, s->tokens * (s->paged_tokens ? s->count : 1),
        tw_ceil_div(JOB_ELEMENTS, cache->heads * tw_max(cache->dim, cache->value_dim))};
    plan.jobs = tw_ceil_div(plan.tokens, plan.job_tokens);
    return plan;
}

/* Scratch holds the table of written pages, and then a plan's `parts` and `largest`. */
typedef struct scratch_layout {
    int64_t parts_at, largest_at, bytes;
} scratch_layout;

static scratch_layout lay_out_scratch(const tw_append_problem *problem) {
    const tw_kv_sequences *s = &problem->cache.sequences;
    const int64_t k_and_v_heads = tw_is_quantised(&problem->cache) ? 2 * problem->cache.heads : 0;
    const int64_t parts = (plan_append(problem, NULL).jobs + s->count) * k_and_v_heads;
    scratch_layout layout = {tw_write_slots(s) * (int64_t)sizeof(tw_page_write)};
    layout.largest_at = layout.parts_at + parts * (int64_t)sizeof(tw_quant_stats);
    layout.bytes = layout.largest_at + k_and_v_heads * (int64_t)sizeof(float);
    return layout;
}

int64_t tw_append_scratch_bytes(const tw_append_problem *problem) {
    return lay_out_scratch(problem).bytes;
}

tw_status tw_check_append(const tw_cpu *cpu, const tw_append_problem *problem, char *scratch) {
    const tw_cache *cache = &problem->cache;
    TW_TRY(tw_check_kv_ranges(&cache->sequences, true, 0));
    for (int head = 0; head < cache->heads; head++)
        TW_TRY(tw_report_fault(tw_scale_fault(cache, head)));
    if (!scratch)
        return TW_OK;
    TW_TRY(tw_check_kv_writes(&cache->sequences, (tw_page_write *)scratch));
    if (!tw_is_quantised(cache))
        return TW_OK;
    const scratch_layout layout = lay_out_scratch(problem);
    append_plan plan = plan_append(problem, cpu->choice.isa->kernels);
    plan.parts = (tw_quant_stats *)(scratch + layout.parts_at);
    plan.largest = (float *)(scratch + layout.largest_at);
    return check_scales_fit(cpu, plan);
}

void tw_write_append(const tw_cpu *cpu, const tw_append_problem *problem) {
    append_plan plan = plan_append(problem, cpu->choice.isa->kernels);
    tw_parallel(&cpu->team, plan.jobs, kv_append_task, &plan);
}

tw_status tw_cpu_kv_append(void *self, const tw_append_problem *problem) {
    tw_cpu *cpu = self;
    const int64_t bytes = tw_append_scratch_bytes(problem);
    tw_scratch *scratch = NULL;
    if (bytes)
        TW_TRY(tw_scratch_borrow(&cpu->scratch, bytes, &scratch));
    const tw_status status = tw_check_append(cpu, problem, scratch ? scratch->data : NULL);
    if (scratch)
        tw_scratch_return(&cpu->scratch, scratch);
    if (status == TW_OK)
        tw_write_append(cpu, problem);
    return status;
}

int64_t tw_cpu_kv_append_scratch(const tw_cpu *cpu, const tw_append_problem *problem) {
    (void)cpu;
    return tw_append_scratch_bytes(problem);
}
