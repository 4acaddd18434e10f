/* MoE routing on the CPU. It instantiates common/moe/route_rule.h with one lane, so a single thread
 * routes each token. */
#include "common/moe/route.h"
#include "cpu/backend.h"

enum { ROUTE_LANES = 1, JOB_TOKENS = 4 };
#define route_max(key) (key)
#define route_sum(x) (x)
#define route_sigmoid(x) (1 / (1 + expf(-(x))))
#define route_product(a, b) ((a) * (b))
#define route_sync() ((void)0)
#define route_load tw_load_float
#define route_store tw_store_float
#include "common/moe/route_rule.h"

typedef struct route_plan {
    const tw_route_problem *problem;
    int64_t job_tokens;
} route_plan;

static void moe_route_task(void *shared, tw_worker *worker) {
    const route_plan *plan = shared;
    const int64_t tokens = plan->problem->tokens;
    route_scratch scratch = {0};
    for (int64_t first; (first = tw_claim_job(worker) * plan->job_tokens) < tokens;)
        for (int64_t token = first; token < tw_min(first + plan->job_tokens, tokens); token++)
            route_token(plan->problem, token, &scratch, 0);
}

tw_status tw_cpu_moe_route(void *self, const tw_route_problem *problem) {
    const tw_cpu *cpu = self;
    route_plan plan = {problem, tw_job_grain(&cpu->team, JOB_TOKENS)};
    tw_parallel(&cpu->team, tw_ceil_div(problem->tokens, plan.job_tokens), moe_route_task, &plan);
    return TW_OK;
}
