/* Schedules qk_rope on the CPU. A job is some consecutive tokens with all their heads, so one token
 * runs on the calling thread. The cache is checked before anything is written, and is then written
 * by kv_append's code.
 *
 * The check of a quantised cache reads the rotated keys. A first pass therefore stages them in
 * scratch, together with each token's table of cosines and sines. */
#include "cpu/kernels/rope.h"
#include "common/attention/kv_limits.h"
#include "common/error.h"
#include "cpu/ops/attention/kv_append.h"

enum { JOB_ELEMENTS = 16384 };

typedef struct rope_plan {
    const tw_rope_problem *problem;
    const tw_kernels *kernels;
    int64_t job_tokens, jobs;
    bool stages;   /* Set in the first pass. */
    float *tables; /* NULL unless there is a first pass. */
    tw_head_plane staged;
} rope_plan;

static void rotate(const rope_plan *plan, const tw_rope_heads *heads, const tw_head_plane *to,
                   int64_t token, const float *table) {
    const tw_rope_problem *p = plan->problem;
    const tw_key_place at = {0, (int32_t)token};
    const tw_matrix_view x = tw_heads_at(&heads->x, at, heads->count, p->dim);
    const tw_matrix_view out = tw_heads_at(to, at, heads->count, p->dim);
    plan->kernels->rope_heads(p, &out, &x, &heads->weight, table);
}

static void rope_token(const rope_plan *plan, int64_t token) {
    const tw_rope_problem *p = plan->problem;
    _Alignas(CACHE_LINE) float own[TW_ROPE_TABLE_FLOATS];
    float *table = plan->tables ? &plan->tables[token * 2 * tw_rope_table_columns(p->pairs)] : own;
    if (plan->tables && !plan->stages) {
        const tw_key_place at = {0, (int32_t)token};
        const tw_matrix_view from = tw_heads_at(&plan->staged, at, p->k.count, p->dim);
        const tw_matrix_view to = tw_heads_at(&p->k.out, at, p->k.count, p->dim);
        plan->kernels->copy(&to, &from);
    } else {
        plan->kernels->rope_table(p, token, table);
        rotate(plan, &p->k, plan->stages ? &plan->staged : &p->k.out, token, table);
    }
    if (!plan->stages)
        rotate(plan, &p->q, &p->q.out, token, table);
}

static void rope_task(void *shared, tw_worker *worker) {
    const rope_plan *plan = shared;
    for (int64_t job; (job = tw_claim_job(worker)) < plan->jobs;)
        for (int64_t token = job * plan->job_tokens;
             token < tw_min((job + 1) * plan->job_tokens, plan->problem->tokens); token++)
            rope_token(plan, token);
}

/* Scratch holds the append's own part, and for a quantised cache the tables and the staged keys. */
typedef struct scratch_layout {
    int64_t tables_at, keys_at, bytes;
} scratch_layout;

static scratch_layout lay_out_scratch(const tw_rope_problem *p) {
    const int64_t tokens = tw_is_quantised(&p->append.cache) ? p->tokens : 0;
    scratch_layout layout = {tw_round_up(tw_append_scratch_bytes(&p->append), CACHE_LINE)};
    layout.keys_at =
        layout.tables_at + tokens * 2 * tw_rope_table_columns(p->pairs) * (int64_t)sizeof(float);
    layout.bytes = layout.keys_at + tokens * tw_staged_keys(p, NULL).row_stride;
    return layout;
}

int64_t tw_cpu_qk_rope_scratch(const tw_cpu *cpu, const tw_rope_problem *p) {
    (void)cpu;
    return p->appends ? lay_out_scratch(p).bytes : 0;
}

tw_status tw_cpu_qk_rope(void *self, const tw_rope_problem *p) {
    tw_cpu *cpu = self;
    rope_plan plan = {p, cpu->choice.isa->kernels,
                      tw_ceil_div(tw_job_grain(&cpu->team, JOB_ELEMENTS),
                                  (int64_t)(p->q.count + p->k.count) * p->dim)};
    plan.jobs = tw_ceil_div(p->tokens, plan.job_tokens);
    if (!p->appends) {
        tw_parallel(&cpu->team, plan.jobs, rope_task, &plan);
        return TW_OK;
    }

    tw_append_problem append = p->append;
    const scratch_layout layout = lay_out_scratch(p);
    tw_scratch *scratch = NULL;
    if (layout.bytes)
        TW_TRY(tw_scratch_borrow(&cpu->scratch, layout.bytes, &scratch));
    if (scratch && layout.bytes > layout.keys_at) {
        plan.tables = (float *)(scratch->data + layout.tables_at);
        append.new_k = plan.staged = tw_staged_keys(p, scratch->data + layout.keys_at);
        plan.stages = true;
        tw_parallel(&cpu->team, plan.jobs, rope_task, &plan);
        plan.stages = false;
    }
    const tw_status status = tw_check_append(cpu, &append, scratch ? scratch->data : NULL);
    if (status == TW_OK) {
        tw_parallel(&cpu->team, plan.jobs, rope_task, &plan);
        tw_write_append(cpu, &append);
    }
    if (scratch)
        tw_scratch_return(&cpu->scratch, scratch);
    return status;
}
