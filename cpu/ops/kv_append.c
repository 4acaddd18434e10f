/* Shares appending among threads. Tokens are numbered through all the sequences, and a job is some
 * in a row. */
#include "common/error.h"
#include "common/kv_quantise.h"
#include "cpu/backend.h"
#include "cpu/ops/kv_spans.h"

enum { JOB_ELEMENTS = 8192 };

typedef struct append_plan {
    const tw_append_problem *problem;
    const tw_kernels *kernels;
    int64_t tokens, job_tokens;
} append_plan;

static tw_block heads_of(const tw_head_plane *plane, tw_key_place at, const tw_cache *cache) {
    return (tw_block){tw_head_at(plane, at.page, at.row, 0),
                      plane->dtype,
                      plane->head_stride,
                      plane->column_stride,
                      cache->heads,
                      cache->dim};
}

static void store_bytes(const tw_head_plane *plane, tw_key_place at, int head, const uint8_t *bytes,
                        int count) {
    char *to = tw_head_at(plane, at.page, at.row, head);
    for (int64_t i = 0, stride = plane->column_stride; i < count; i++)
        to[i * stride] = (char)bytes[i];
}

static void quantise_head(const tw_head_rows *to, tw_key_place at, int head, float *x, int dim) {
    uint8_t codes[TW_ATTENTION_MAX_DIM] = {0}, scales[TW_ATTENTION_MAX_DIM / 16];
    const float scale = tw_head_scale(to, head);
    for (int i = 0; i < dim; i++)
        x[i] /= scale;
    if (to->format == TW_FORMAT_FP8) {
        for (int i = 0; i < dim; i++)
            codes[i] = tw_to_e4m3(x[i]);
        store_bytes(&to->values, at, head, codes, dim);
        return;
    }
    for (int i = 0; i < dim / 16; i++)
        scales[i] = tw_to_nvfp4(&x[16 * i], &codes[8 * i]);
    store_bytes(&to->values, at, head, codes, dim / 16 * 8);
    store_bytes(&to->block_scales, at, head, scales, dim / 16);
}

static void append_token(const append_plan *plan, const tw_head_rows *to, tw_key_place at,
                         const tw_head_plane *from, tw_key_place token) {
    const tw_cache *cache = &plan->problem->cache;
    const tw_block heads = heads_of(from, token, cache);
    if (tw_layout_of(to->format).bits >= 16) {
        const tw_block stored = heads_of(&to->values, at, cache);
        plan->kernels->copy(&stored, &heads);
        return;
    }
    float x[TW_ATTENTION_MAX_DIM];
    const tw_block wide = tw_dense_block(x, TW_FLOAT32, cache->dim, 1, cache->dim);
    for (int head = 0; head < cache->heads; head++) {
        const tw_block row = tw_block_rows(heads, head, 1);
        plan->kernels->copy(&wide, &row);
        quantise_head(to, at, head, x, cache->dim);
    }
}

static void work(void *shared, tw_seat *seat) {
    const append_plan *plan = shared;
    const tw_append_problem *p = plan->problem;
    const tw_kv_sequences *s = &p->cache.sequences;
    tw_kv_span span = {0};
    int64_t next = 0, passed = 0; /* The sequence after `span`, and the tokens before it. */
    for (int64_t first; (first = tw_claim_job(seat) * plan->job_tokens) < plan->tokens;)
        for (int64_t t = first; t < tw_min(first + plan->job_tokens, plan->tokens); t++) {
            while (t >= passed + span.tokens) {
                passed += span.tokens;
                span = tw_kv_span_of(s, next++);
            }
            if (!span.keys)
                continue;
            const int own = (int)(t - passed);
            const tw_key_place at = tw_place_key(s, &span, span.keys - span.tokens + own);
            const tw_key_place token = {span.number, span.first_token + own};
            append_token(plan, &p->cache.k, at, &p->new_k, token);
            append_token(plan, &p->cache.v, at, &p->new_v, token);
        }
}

tw_status tw_cpu_kv_append(void *self, const tw_append_problem *problem) {
    const tw_cpu *cpu = self;
    const tw_cache *cache = &problem->cache;
    const tw_kv_sequences *s = &cache->sequences;
    TW_TRY(tw_check_kv_spans(s, true));
    for (int head = 0; head < cache->heads; head++)
        TW_TRY(tw_report_fault(tw_scale_fault(cache, head)));
    append_plan plan = {problem, cpu->choice.isa->kernels,
                        s->tokens * (s->paged_tokens ? s->count : 1),
                        tw_ceil_div(JOB_ELEMENTS, (int64_t)cache->heads * cache->dim)};
    tw_team_run(&cpu->team, tw_ceil_div(plan.tokens, plan.job_tokens), work, &plan);
    return TW_OK;
}
