/* The MoE layer on the CPU, in plain loops over tw_weight_at. Token by token, the threads share the
 * neurons of its experts and then its outputs. */
#include "common/error.h"
#include "cpu/backend.h"

enum { JOB_ROWS = 16 };

typedef struct chosen_expert {
    const tw_expert_bank *bank;
    int expert;
    float weight;
    float *activations; /* [I] */
} chosen_expert;

typedef struct token_plan {
    const tw_moe_problem *problem;
    int64_t token;
    float *x;
    chosen_expert chosen[TW_MOE_MAX_TOP_K + 1];
    int count, jobs_per_expert;
} token_plan;

static float dot_row(const tw_weight_view *view, int expert, int number, const float *x) {
    const tw_weight_row row = tw_weight_row_at(view, view->format, expert, number);
    double sum = 0;
    for (int k = 0; k < view->columns; k++)
        sum += tw_weight_at(view, row, k) * x[k];
    return (float)sum * tw_tensor_scale(view, expert);
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static void take_neurons(void *shared, tw_seat *seat) {
    const token_plan *plan = shared;
    for (int job; (job = (int)tw_claim_job(seat)) < plan->count * plan->jobs_per_expert;) {
        const chosen_expert *c = &plan->chosen[job / plan->jobs_per_expert];
        const int first = job % plan->jobs_per_expert * JOB_ROWS;
        for (int i = first; i < tw_min(first + JOB_ROWS, c->bank->gate.rows); i++) {
            const float gate = dot_row(&c->bank->gate, c->expert, i, plan->x);
            c->activations[i] = gate * sigmoid(gate) * dot_row(&c->bank->up, c->expert, i, plan->x);
        }
    }
}

static void take_outputs(void *shared, tw_seat *seat) {
    const token_plan *plan = shared;
    const tw_moe_problem *p = plan->problem;
    for (int first; (first = (int)tw_claim_job(seat) * JOB_ROWS) < p->hidden;)
        for (int h = first; h < tw_min(first + JOB_ROWS, p->hidden); h++) {
            float sum = 0;
            for (const chosen_expert *c = plan->chosen; c < plan->chosen + plan->count; c++)
                sum += c->weight * dot_row(&c->bank->down, c->expert, h, c->activations);
            tw_store_float(tw_matrix_at(&p->out, plan->token, h), p->out.dtype, sum);
        }
}

static float element(const tw_matrix *matrix, int64_t row, int column) {
    return tw_load_float(tw_matrix_at(matrix, row, column), matrix->dtype);
}

static float shared_weight(const tw_moe_problem *p, const float *x) {
    if (!p->shared_gate.data)
        return 1;
    double logit = 0;
    for (int h = 0; h < p->hidden; h++)
        logit += element(&p->shared_gate, 0, h) * x[h];
    return sigmoid((float)logit);
}

static void choose_experts(token_plan *plan) {
    const tw_moe_problem *p = plan->problem;
    const tw_expert_bank *routed = &p->banks[TW_ROUTED];
    float *activations = plan->x + p->hidden;
    for (int slot = 0; slot < routed->top_k; slot++, activations += routed->gate.rows) {
        const char *id = tw_matrix_at(&p->ids, plan->token, slot);
        const int expert = tw_expert_named(p, tw_load_integer(id, p->ids.dtype));
        if (expert >= 0)
            plan->chosen[plan->count++] = (chosen_expert){
                routed, expert, element(&p->weights, plan->token, slot), activations};
    }
    if (p->banks[TW_SHARED].experts)
        plan->chosen[plan->count++] =
            (chosen_expert){&p->banks[TW_SHARED], 0, shared_weight(p, plan->x), activations};
}

tw_status tw_cpu_moe(void *self, const tw_moe_problem *p) {
    tw_cpu *cpu = self;
    const tw_expert_bank *routed = &p->banks[TW_ROUTED], *shared = &p->banks[TW_SHARED];
    const int64_t floats = p->hidden + routed->top_k * routed->gate.rows + shared->gate.rows;
    const int jobs = (int)tw_ceil_div(tw_max(routed->gate.rows, shared->gate.rows), JOB_ROWS);
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(&cpu->scratch, floats * (int64_t)sizeof(float), &scratch));
    for (int64_t token = 0; token < p->tokens; token++) {
        token_plan plan = {p, token, (float *)scratch->data, .jobs_per_expert = jobs};
        for (int h = 0; h < p->hidden; h++)
            plan.x[h] = element(&p->x, token, h);
        choose_experts(&plan);
        tw_team_run(&cpu->team, (int64_t)plan.count * jobs, take_neurons, &plan);
        tw_team_run(&cpu->team, tw_ceil_div(p->hidden, JOB_ROWS), take_outputs, &plan);
    }
    tw_scratch_return(&cpu->scratch, scratch);
    return TW_OK;
}
