/* tw_linear and tw_glu: packs a pass of tokens, and shares out the rows of the weights. */
#include "common/error.h"
#include "cpu/onednn.h"
#include "cpu/ops/products.h"
#include "cpu/ops/widen.h"

enum { PASS_TOKENS = 4 * TW_JOB_TOKENS };

typedef struct linear_pass {
    const tw_linear_problem *problem;
    tw_weight_rows rows;
    tw_token_group tokens;
    tw_block out;
    tw_matrix x_scales;
    int job_rows, job_tokens, row_cuts;
    int64_t jobs;
    bool claims_early; /* So that a short job can prefetch the thread's next. */
    char *workers;
    int64_t worker_bytes;
} linear_pass;

static tw_weight_rows rows_of(const linear_pass *pass, int64_t job) {
    tw_weight_rows rows = pass->rows;
    rows.first = (int)(job % pass->row_cuts) * pass->job_rows;
    rows.count = (int)tw_min(pass->job_rows, rows.count - rows.first);
    return rows;
}

static void work(void *shared, tw_seat *seat) {
    const linear_pass *pass = shared;
    const tw_linear_problem *p = pass->problem;
    const tw_multiplier *multiplier = pass->tokens.multiplier;
    for (int64_t number = tw_claim_job(seat); number < pass->jobs;) {
        const int64_t next = pass->claims_early ? tw_claim_job(seat) : pass->jobs;
        const tw_weight_rows rows = rows_of(pass, number);
        const int token = (int)(number / pass->row_cuts) * pass->job_tokens;
        const tw_block out = tw_block_columns(tw_block_rows(pass->out, token, pass->job_tokens),
                                              rows.first, rows.count);
        tw_product_job job = {
            .rows = rows,
            .next = next < pass->jobs ? rows_of(pass, next) : (tw_weight_rows){{NULL}},
            .packed = pass->tokens.packed + tw_packed_bytes(multiplier, token, p->weights.columns),
            .out = {out, NULL, out.rows},
            .x_scales = tw_scales_from(pass->x_scales, token),
            .gating = &p->gating,
        };
        if (p->bias.data)
            job.bias = tw_block_columns(tw_matrix_block(&p->bias, 1, p->weights.rows), rows.first,
                                        rows.count);
        multiplier->multiply(&job, pass->workers + seat->thread * pass->worker_bytes);
        number = pass->claims_early ? next : tw_claim_job(seat);
    }
}

/* Tokens are cut evenly, and further if the rows alone would leave threads idle. */
static void plan_jobs(const tw_team *team, linear_pass *pass) {
    const tw_multiplier *multiplier = pass->tokens.multiplier;
    const int tokens = pass->out.rows, block = multiplier->token_block;
    const int64_t for_threads =
        tw_min(team->threads / tw_ceil_div(pass->rows.count, 64), tokens / 64);
    const int64_t cuts = tw_max(tw_ceil_div(tokens, TW_JOB_TOKENS), for_threads);
    pass->job_tokens = (int)tw_round_up(tw_ceil_div(tokens, cuts), tw_max(block, TW_GEMV_TOKENS));
    const int64_t token_cuts = tw_ceil_div(tokens, pass->job_tokens);
    pass->job_rows = tw_job_rows(team, multiplier, &pass->rows, pass->job_tokens, token_cuts);
    pass->row_cuts = (int)tw_ceil_div(pass->rows.count, pass->job_rows);
    pass->jobs = pass->row_cuts * token_cuts;
    pass->claims_early =
        block > 1 && tw_are_few(pass->job_tokens, &pass->rows, multiplier->on_matrix_unit);
}

tw_status tw_cpu_linear(void *self, const tw_linear_problem *p) {
    tw_cpu *cpu = self;
    if (p->kernel == TW_KERNEL_LIBRARY)
        return tw_onednn_linear(cpu, p);
    if (p->kernel == TW_KERNEL_AUTOMATIC && tw_onednn_is_faster(p) &&
        tw_onednn_linear(cpu, p) == TW_OK)
        return TW_OK;
    const tw_weight_view *up = p->gated ? &p->up : NULL;
    const tw_multipliers choice =
        tw_choose_multipliers(cpu, &p->weights, up, tw_widened(p->x.dtype), p->kernel, p->precise);
    const tw_multiplier *multiplier = tw_multiplier_for(&choice, p->tokens);
    if (p->choice) {
        tw_explain_multipliers(p->choice, &choice,
                               multiplier == choice.gemv ? TW_KERNEL_GEMV : TW_KERNEL_TILES);
        return TW_OK;
    }
    const int most = (int)tw_even_part(p->tokens, PASS_TOKENS);
    linear_pass pass = {p,
                        {{&p->weights, up}, .count = p->weights.rows},
                        .worker_bytes = tw_round_up(multiplier->scratch_bytes, TW_PAGE)};
    const int64_t packed_at = cpu->team.threads * pass.worker_bytes;
    const int64_t widened_at = packed_at + tw_packed_bytes(multiplier, most, p->weights.columns);
    const bool widens = tw_widened(p->x.dtype) != p->x.dtype;
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(
        &cpu->scratch, widened_at + widens * most * 2 * (int64_t)p->weights.columns, &scratch));
    pass.workers = scratch->data;
    for (int64_t first = 0; first < p->tokens; first += most) {
        tw_block x = tw_block_rows(tw_matrix_block(&p->x, (int)p->tokens, p->weights.columns),
                                   (int)first, most);
        if (widens)
            x = tw_widen_tokens(&cpu->team, &x, scratch->data + widened_at);
        pass.x_scales = tw_scales_from(p->x_scales, first);
        pass.tokens = (tw_token_group){multiplier, {x, NULL, x.rows}};
        pass.out = tw_block_rows(tw_matrix_block(&p->out, (int)p->tokens, p->weights.rows),
                                 (int)first, most);
        tw_pack_groups(&cpu->team, &pass.tokens, 1, scratch->data + packed_at);
        plan_jobs(&cpu->team, &pass);
        tw_team_run(&cpu->team, pass.jobs, work, &pass);
    }
    tw_scratch_return(&cpu->scratch, scratch);
    return TW_OK;
}
