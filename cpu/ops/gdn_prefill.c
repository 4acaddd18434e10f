/* Cuts a delta rule call into jobs, which threads claim longest sequence first.
 *
 * A job is some strips of one key head through one sequence. A job with all of them prepares each
 * chunk's keys once; narrower jobs repeat that work but fill more threads. The cut changes no bit
 * of the result, because strips are independent. */
#include "common/error.h"
#include "common/integers.h"
#include "cpu/backend.h"
#include "cpu/ops/sequences.h"

enum { PAGE = 4096 };

/* What a job spends on a chunk, in tenths of a strip's time. */
enum { KEY_COST = 8, HEAD_COST = 5, STRIP_COST = 10 };

typedef struct gdn_plan {
    const tw_gdn_problem *problem;
    const tw_kernels *kernels;
    int threads;
    int strips_per_head, strips; /* Of a value head, and of a key head. */
    int widest;                  /* The most strips in a job. */
    const tw_sequence *sequences;
    int count;
    int64_t live_tokens;
    char *thread_scratch;
    int64_t thread_scratch_bytes;
    _Alignas(64) _Atomic int64_t next_job;
} gdn_plan;

/* Widths of more than a head are whole heads. A narrower job may lie in two. */
static int next_width(const gdn_plan *plan, int width) {
    return width > plan->strips_per_head ? width - plan->strips_per_head : width - 1;
}

/* The strips in each job of a sequence: the width that ends soonest on its share of the threads. */
static int job_width(const gdn_plan *plan, const tw_sequence *sequence) {
    if (sequence->slot < 0)
        return plan->widest;
    const int64_t threads =
        tw_ceil_div((int64_t)plan->threads * sequence->tokens, plan->live_tokens);
    int best = plan->widest;
    int64_t best_time = INT64_MAX;
    for (int width = plan->widest; width > 0; width = next_width(plan, width)) {
        const int64_t jobs = plan->problem->key_heads * tw_ceil_div(plan->strips, width);
        const int64_t heads = tw_ceil_div(width, plan->strips_per_head);
        const int64_t time = tw_ceil_div(jobs, threads) *
                             (KEY_COST + HEAD_COST * heads + (int64_t)STRIP_COST * width);
        if (time < best_time) {
            best_time = time;
            best = width;
        }
    }
    return best;
}

static int64_t count_jobs(const gdn_plan *plan, int width) {
    return plan->problem->key_heads * tw_ceil_div(plan->strips, width);
}

/* Jobs are numbered through the sequences in order, and a thread's numbers only rise. */
static void work(void *shared, int thread) {
    gdn_plan *plan = shared;
    int64_t claimed = plan->next_job++, first = 0;
    for (int i = 0; i < plan->count; i++) {
        const tw_sequence *sequence = &plan->sequences[i];
        const int width = job_width(plan, sequence), cuts = (int)tw_ceil_div(plan->strips, width);
        const int64_t end = first + count_jobs(plan, width);
        for (; claimed < end; claimed = plan->next_job++) {
            const int first_strip = (int)((claimed - first) % cuts) * width;
            const tw_gdn_job job = {
                .problem = plan->problem,
                .first_token = sequence->first_token,
                .tokens = sequence->tokens,
                .slot = sequence->slot,
                .has_state = sequence->has_state,
                .key_head = (int)((claimed - first) / cuts),
                .first_strip = first_strip,
                .strips = (int)tw_min(width, plan->strips - first_strip),
            };
            plan->kernels->gdn_prefill(&job,
                                       plan->thread_scratch + thread * plan->thread_scratch_bytes);
        }
        first = end;
    }
}

static const tw_kernels *choose_kernels(const tw_isa *isa, const tw_gdn_prefill_args *args) {
    const bool all_bf16 = args->q.dtype == TW_BFLOAT16 && args->k.dtype == TW_BFLOAT16 &&
                          args->v.dtype == TW_BFLOAT16 && args->out.dtype == TW_BFLOAT16;
    return all_bf16 && !args->precise ? isa->kernels : isa->float32_kernels;
}

tw_status tw_cpu_gdn_prefill(void *self, const tw_gdn_problem *problem) {
    tw_cpu *cpu = self;
    gdn_plan plan = {
        .problem = problem,
        .kernels = choose_kernels(cpu->choice.isa, &problem->args),
        .threads = cpu->team.threads,
        .strips_per_head = (int)tw_ceil_div(problem->value_dim, TW_GDN_STRIP),
    };
    const int group = problem->value_heads / problem->key_heads;
    plan.strips = plan.strips_per_head * group;
    plan.widest = plan.strips_per_head * (int)tw_min(tw_min(group, TW_GDN_JOB_HEADS),
                                                     TW_GDN_JOB_STRIPS / plan.strips_per_head);
    plan.thread_scratch_bytes =
        tw_round_up(plan.kernels->gdn_scratch_bytes(problem->key_dim, plan.widest), PAGE);

    const int64_t list_offset = plan.threads * plan.thread_scratch_bytes;
    const int64_t list_bytes = (problem->batch.sequences + 1) * (int64_t)sizeof(tw_sequence);
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(&cpu->scratch, list_offset + tw_round_up(list_bytes, PAGE), &scratch));
    tw_sequence *list = (tw_sequence *)(scratch->data + list_offset);
    plan.thread_scratch = scratch->data;
    plan.sequences = list;

    const tw_status status = tw_list_sequences(&problem->batch, list, &plan.count);
    if (status == TW_OK && plan.count > 0) {
        for (int i = 0; i < plan.count; i++)
            plan.live_tokens += list[i].slot >= 0 ? list[i].tokens : 0;
        tw_team_run(&cpu->team, plan.count * count_jobs(&plan, job_width(&plan, list)), work,
                    &plan);
    }
    tw_scratch_return(&cpu->scratch, scratch);
    return status;
}
