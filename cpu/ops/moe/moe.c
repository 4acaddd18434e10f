/* Plans the MoE layer on the CPU: cuts the tokens into passes, chooses the kernels and the jobs'
 * sizes, and lays out the scratch. stages.c has the formula and runs each pass. */
#include "common/error.h"
#include "cpu/ops/moe/pass.h"
#include "cpu/runtime/spinning_team.h"

/* The bytes of the largest group's packed tokens and its float32 activations. */
static int64_t group_bytes(const tw_gemm_choice *choice, const tw_weight_view *gate) {
    const int64_t for_gemv = tw_min(choice->max_gemv_tokens, TW_JOB_TOKENS);
    return tw_max(tw_packed_bytes(choice->gemv, for_gemv, gate->columns),
                  tw_packed_bytes(choice->gemm, TW_JOB_TOKENS, gate->columns)) +
           (int64_t)sizeof(float) * TW_JOB_TOKENS * gate->rows;
}

/* Chooses the kernels and sizes their scratch. Finds the most bytes that each stage can pack,
 * whatever the routing. */
static void choose_kernels(moe_pass *pass, int tokens, int64_t packed_bytes[STAGES]) {
    const tw_moe_problem *p = pass->problem;
    pass->kernel_bytes = pass->cpu->choice.isa->kernels->gemv->scratch_bytes;
    for (int stage = 0; stage < STAGES; stage++) {
        int64_t bytes = 0;
        for (int b = 0; b < TW_BANKS && p->banks[b].experts; b++) {
            const tw_expert_bank *bank = &p->banks[b];
            const tw_weight_view *view = stage == DOWN ? &bank->down : &bank->gate;
            const tw_gemm_choice choice = pass->choices[stage][b] =
                tw_choose_gemm_kernels(pass->cpu, view, stage == DOWN ? NULL : &bank->up,
                                       p->x.dtype, p->kernel, p->precise);
            const int64_t assignments = (int64_t)tokens * bank->top_k,
                          for_gemv = tw_min(assignments, (int64_t)choice.max_gemv_tokens *
                                                             tw_max_groups(p, tokens));
            /* At most this many groups take the GEMM and end in a partial block of tokens. */
            const int64_t ragged =
                tw_min(bank->experts, assignments / ((int64_t)choice.max_gemv_tokens + 1));
            bytes += tw_packed_bytes(choice.gemv, for_gemv, view->columns);
            if (stage == GATE_UP && pass->few_tokens)
                bytes += tw_packed_bytes(choice.gemv, tokens, view->columns);
            if (ragged)
                bytes += tw_packed_bytes(
                    choice.gemm, assignments + ragged * choice.gemm->token_block, view->columns);
            if (stage == GATE_UP && pass->by_groups)
                pass->group_bytes = tw_max(pass->group_bytes, group_bytes(&choice, view));
            pass->kernel_bytes =
                tw_max(pass->kernel_bytes,
                       tw_max(choice.gemv->scratch_bytes, ragged ? choice.gemm->scratch_bytes : 0));
        }
        packed_bytes[stage] = stage == GATE_UP && pass->by_groups ? 0 : bytes;
    }
}

/* The most tokens in a pass. Every pass reads all the experts, so it is longer if each expert gets
 * few of the tokens. It must not depend on the threads, since a group's size chooses its kernel. */
static int pass_tokens(const tw_expert_bank *routed) {
    return routed->experts > 8 * routed->top_k ? 4096 : 2048;
}

/* The fewest tokens for which gate and up jobs are whole groups. There must be enough groups for
 * the threads, and a typical group's activations must fit a cache. */
static int64_t min_tokens_for_groups(const moe_pass *pass, int threads) {
    enum { MAX_INTERMEDIATE = 2048 };
    const tw_moe_problem *p = pass->problem;
    if (p->banks[TW_ROUTED].experts < 4 * threads || !tw_max_assignments(p, 1) ||
        tw_max(p->banks[TW_ROUTED].gate.rows, p->banks[TW_SHARED].gate.rows) > MAX_INTERMEDIATE)
        return INT64_MAX;
    /* A matrix unit gains more from tokens that its own core has packed. */
    const int thread_tokens = pass->cpu->choice.isa->kernels->gemm->on_matrix_unit
                                  ? TW_JOB_TOKENS / 2
                                  : 2 * TW_JOB_TOKENS;
    return tw_ceil_div((int64_t)thread_tokens * threads, tw_max_assignments(p, 1));
}

/* The width of a down job with which the threads finish soonest. Every job reads all the packed
 * activations, which with many tokens costs about as much as 128 more columns. With few tokens, the
 * aim is four or more jobs for each thread. */
static int choose_job_outputs(int hidden, int tokens, int threads) {
    const bool many = tokens > FEW_TOKENS;
    const int step = many ? 32 : 16, jobs = threads * (many ? 1 : 4), read_cost = many ? 128 : 0;
    int64_t best = 0, soonest = INT64_MAX;
    for (int64_t outputs = tw_min(tw_round_up(tw_ceil_div(hidden, jobs), 32), MAX_JOB_OUTPUTS);
         outputs >= 32; outputs -= step) {
        const int64_t end = tw_ceil_div(hidden, threads * outputs) * (outputs + read_cost);
        if (end < soonest) {
            soonest = end;
            best = outputs;
        }
    }
    return (int)best;
}

static int64_t reserve(int64_t *used, int64_t bytes) {
    const int64_t at = *used;
    *used = tw_round_up(at + bytes, TW_PAGE);
    return at;
}

/* Byte offsets in the scratch, which starts with the threads' own parts. */
typedef struct scratch_layout {
    int64_t packed[STAGES], tokens[STAGES];
    int64_t activations, groups, jobs, unfinished, token_ids, routing_weights;
    int64_t steal_slots, down_jobs, end;
} scratch_layout;

static scratch_layout plan_pass(moe_pass *pass, int tokens, int threads) {
    const tw_moe_problem *p = pass->problem;
    const int64_t assignments = tw_max_assignments(p, tokens), groups = tw_max_groups(p, tokens);
    int64_t intermediate = 0; /* The activations of one token. */
    for (int b = 0; b < TW_BANKS; b++)
        intermediate += (int64_t)p->banks[b].top_k * p->banks[b].gate.rows;
    pass->by_groups = tokens >= min_tokens_for_groups(pass, threads);
    pass->few_tokens = tokens <= FEW_TOKENS && !pass->by_groups;
    pass->job_outputs = choose_job_outputs(p->hidden, tokens, threads);
    int64_t packed_bytes[STAGES];
    choose_kernels(pass, tokens, packed_bytes);
    const int64_t acc_floats =
        tw_max((int64_t)tokens * pass->job_outputs, FEW_TOKENS * MAX_JOB_OUTPUTS);
    const int64_t gate_bytes = pass->cpu->choice.isa->kernels->gemv->packed_bytes(p->hidden);
    const int64_t own_bytes =
        tw_max(acc_floats * (int64_t)sizeof(float), tw_max(pass->group_bytes, gate_bytes));
    pass->worker_bytes = tw_round_up(pass->kernel_bytes + own_bytes, TW_PAGE);

    scratch_layout at = {.end = pass->cpu->team.threads * pass->worker_bytes};
    at.packed[GATE_UP] = reserve(&at.end, tw_max(packed_bytes[GATE_UP], packed_bytes[DOWN]));
    at.packed[DOWN] = pass->few_tokens ? reserve(&at.end, packed_bytes[DOWN]) : at.packed[GATE_UP];
    at.activations =
        reserve(&at.end, !pass->by_groups * tokens * intermediate * (int64_t)sizeof(float));
    for (int stage = 0; stage < STAGES; stage++)
        at.tokens[stage] = reserve(&at.end, (groups + TW_BANKS) * (int64_t)sizeof(tw_token_group));
    at.jobs = reserve(&at.end, groups * (int64_t)sizeof(group_jobs));
    at.unfinished = reserve(&at.end, groups * (int64_t)sizeof(_Atomic int));
    at.groups = reserve(&at.end, groups * (int64_t)sizeof(tw_expert_group));
    at.token_ids = reserve(&at.end, assignments * (int64_t)sizeof(int32_t));
    at.routing_weights = reserve(&at.end, assignments * (int64_t)sizeof(float));
    at.steal_slots = reserve(&at.end, pass->cpu->team.threads * (int64_t)sizeof(tw_steal_slot));
    at.down_jobs = reserve(&at.end, pass->cpu->team.threads * (int64_t)sizeof(down_job));
    return at;
}

/* A shorter call may need more scratch: its passes may be longer, too short for whole groups, or
 * of few tokens. Borrowing enough for it here means that it never allocates, which split experts
 * rely on between their passes. */
static int64_t scratch_of_shorter_calls(const moe_pass *pass, int tokens, int threads) {
    const tw_moe_problem *p = pass->problem;
    const int64_t longest = tw_min(p->tokens, pass_tokens(&p->banks[TW_ROUTED]));
    const int64_t peaks[] = {longest, tw_min(longest, min_tokens_for_groups(pass, threads) - 1),
                             tw_min(longest, FEW_TOKENS)};
    int64_t most = 0;
    for (int i = 0; i < TW_COUNT(peaks); i++)
        if (peaks[i] != tokens)
            most = tw_max(most, plan_pass(&(moe_pass){p, pass->cpu}, (int)peaks[i], threads).end);
    return most;
}

/* A program's team may have fewer threads than the context, which changes the plan. */
int64_t tw_cpu_moe_scratch(const tw_cpu *cpu, const tw_moe_problem *p) {
    const int most = (int)tw_even_part(p->tokens, pass_tokens(&p->banks[TW_ROUTED]));
    int64_t bytes = 0;
    for (int threads = 1; threads <= cpu->team.threads; threads++) {
        moe_pass pass = {p, cpu};
        bytes = tw_max(bytes, plan_pass(&pass, most, threads).end);
        bytes = tw_max(bytes, scratch_of_shorter_calls(&pass, most, threads));
    }
    return bytes;
}

tw_status tw_cpu_moe(void *self, const tw_moe_problem *p) {
    tw_cpu *cpu = self;
    const int most = (int)tw_even_part(p->tokens, pass_tokens(&p->banks[TW_ROUTED]));
    const int threads = tw_parallel_threads(&cpu->team);
    moe_pass pass = {p, cpu};
    const scratch_layout at = plan_pass(&pass, most, threads);
    if (p->choice) {
        const tw_gemm_choice *routed = &pass.choices[GATE_UP][TW_ROUTED];
        tw_explain_gemm_choice(p->choice, routed,
                               most <= routed->max_gemv_tokens ? TW_KERNEL_GEMV : p->kernel);
        return TW_OK;
    }
    const int64_t bytes = tw_max(at.end, scratch_of_shorter_calls(&pass, most, threads));
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(&cpu->scratch, bytes, &scratch));
    char *base = pass.workers = scratch->data;
    pass.activations = (float *)(base + at.activations);
    for (int stage = 0; stage < STAGES; stage++) {
        pass.tokens[stage] = (tw_token_group *)(base + at.tokens[stage]);
        pass.packed[stage] = base + at.packed[stage];
    }
    pass.jobs = (group_jobs *)(base + at.jobs);
    pass.unfinished = (_Atomic int *)(base + at.unfinished);
    pass.steal_slots = (tw_steal_slot *)(base + at.steal_slots);
    pass.down_jobs = (down_job *)(base + at.down_jobs);
    pass.sorted =
        (tw_expert_groups){(tw_expert_group *)(base + at.groups), (int32_t *)(base + at.token_ids),
                           (float *)(base + at.routing_weights)};

    for (int64_t first = 0; first < p->tokens; first += most) {
        pass.x = tw_view_rows(tw_view_of(&p->x, (int)p->tokens, p->hidden), (int)first, most);
        pass.out = tw_view_rows(tw_view_of(&p->out, (int)p->tokens, p->hidden), (int)first, most);
        tw_group_by_expert(p, first, pass.x.rows, &pass.sorted);
        tw_moe_run_stages(&pass);
    }
    tw_scratch_return(&cpu->scratch, scratch);
    return TW_OK;
}
