/* Cuts a delta rule call into jobs, which threads claim longest sequence first.
 *
 * A job is some strips of one key head through one sequence. A job with all of them prepares each
 * chunk's keys once; narrower jobs repeat that work but fill more threads. When no job is left,
 * idle threads take half the strips of running ones. Strips are independent, so no cut changes a
 * bit of the result. */
#include "common/error.h"
#include "common/integers.h"
#include "cpu/backend.h"
#include "cpu/ops/handoff.h"
#include "cpu/ops/sequences.h"

enum {
    PAGE = 4096,
    FEWEST_TOKENS_TO_SHARE = 256,
};

/* What a job spends on a chunk, in tenths of a strip's time. */
enum { KEY_COST = 14, HEAD_COST = 5, STRIP_COST = 10 };

/* The start of a thread's scratch. The job's carry follows the kernel's part. */
typedef struct gdn_worker {
    tw_gdn_job job;
    _Alignas(64) char kernel_scratch[];
} gdn_worker;

typedef struct gdn_plan {
    const tw_gdn_problem *problem;
    const tw_kernels *kernels;
    int threads;
    int strips_per_head, strips; /* Of a value head, and of a key head. */
    int widest;                  /* The most strips in a job. */
    bool stream_output;
    const tw_sequence *sequences;
    int count;
    int64_t live_tokens;
    tw_desk *desks;
    char *workers;
    int64_t worker_bytes;
    _Alignas(64) _Atomic int64_t next_job;
} gdn_plan;

static int64_t count_jobs(const gdn_plan *plan, int width) {
    return plan->problem->key_heads * tw_ceil_div(plan->strips, width);
}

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
        const int64_t jobs = count_jobs(plan, width);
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

static gdn_worker *worker_of(const gdn_plan *plan, int64_t thread) {
    return (gdn_worker *)(plan->workers + thread * plan->worker_bytes);
}

static float *carry_of(const gdn_plan *plan, gdn_worker *worker) {
    return (float *)(worker->kernel_scratch + *plan->kernels->gdn_scratch_bytes);
}

static int64_t work_to_share(const tw_gdn_job *job) {
    const int64_t tokens = job->tokens - job->tokens_done;
    return job->slot >= 0 && job->strips > 1 && tokens >= FEWEST_TOKENS_TO_SHARE
               ? tokens * job->strips
               : 0;
}

/* The helper was the first to finish, so it gets the larger half. */
static void give_half(const gdn_plan *plan, tw_gdn_job *job, tw_desk *helper) {
    gdn_worker *receiver = worker_of(plan, helper - plan->desks);
    const int kept = job->strips / 2;
    const size_t strip_floats = (size_t)tw_gdn_strip_floats(plan->problem->key_dim);
    tw_gdn_job *half = &receiver->job;
    *half = *job;
    half->first_strip += kept;
    half->strips -= kept;
    half->carry = carry_of(plan, receiver);
    if (job->tokens_done > 0)
        memcpy(half->carry, job->carry + kept * strip_floats,
               half->strips * strip_floats * sizeof(float));
    job->strips = kept;
    tw_deliver_work(helper, work_to_share(half));
}

static void finish_job(const gdn_plan *plan, int thread) {
    gdn_worker *worker = worker_of(plan, thread);
    tw_gdn_job *job = &worker->job;
    for (;;) {
        for (tw_desk *helper; (helper = tw_offer_work(&plan->desks[thread], work_to_share(job)));)
            give_half(plan, job, helper);
        if (job->tokens_done == job->tokens)
            return;
        job->tokens_done = plan->kernels->gdn_prefill_step(job, worker->kernel_scratch);
    }
}

/* Jobs are numbered through the sequences in order, and a thread's numbers only rise. */
static void work(void *shared, int thread) {
    gdn_plan *plan = shared;
    gdn_worker *worker = worker_of(plan, thread);
    int64_t claimed = plan->next_job++, first = 0;
    for (int i = 0; i < plan->count; i++) {
        const tw_sequence *sequence = &plan->sequences[i];
        const int width = job_width(plan, sequence), cuts = (int)tw_ceil_div(plan->strips, width);
        const int64_t end = first + count_jobs(plan, width);
        for (; claimed < end; claimed = plan->next_job++) {
            const int first_strip = (int)((claimed - first) % cuts) * width;
            worker->job = (tw_gdn_job){
                .problem = plan->problem,
                .first_token = sequence->first_token,
                .tokens = sequence->tokens,
                .slot = sequence->slot,
                .has_state = sequence->has_state,
                .stream_output = plan->stream_output,
                .key_head = (int)((claimed - first) / cuts),
                .first_strip = first_strip,
                .strips = (int)tw_min(width, plan->strips - first_strip),
                .carry = carry_of(plan, worker),
            };
            finish_job(plan, thread);
        }
        first = end;
    }
    while (tw_await_work(plan->desks, plan->threads, &plan->desks[thread]))
        finish_job(plan, thread);
}

/* Keys of a few dimensions are all nearly parallel, which is the worst case for bfloat16. */
static const tw_kernels *choose_kernels(const tw_isa *isa, const tw_gdn_prefill_args *args) {
    const bool all_bf16 = args->q.dtype == TW_BFLOAT16 && args->k.dtype == TW_BFLOAT16 &&
                          args->v.dtype == TW_BFLOAT16 && args->out.dtype == TW_BFLOAT16;
    return all_bf16 && args->k.shape[2] >= 16 && !args->precise ? isa->kernels
                                                                : isa->float32_kernels;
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
    plan.stream_output =
        tw_outgrows_caches(cpu, problem->batch.tokens * problem->value_heads * problem->value_dim *
                                    tw_dtype_bytes(problem->args.out.dtype));
    const int64_t carry_bytes =
        (int64_t)sizeof(float) * plan.widest * tw_gdn_strip_floats(problem->key_dim);
    plan.worker_bytes = tw_round_up(
        (int64_t)sizeof(gdn_worker) + *plan.kernels->gdn_scratch_bytes + carry_bytes, PAGE);

    /* Scratch holds the workers, their desks and the list of sequences. */
    const int64_t desks_at = plan.threads * plan.worker_bytes;
    const int64_t list_at = desks_at + plan.threads * (int64_t)sizeof(tw_desk);
    const int64_t bytes = list_at + (problem->batch.sequences + 1) * (int64_t)sizeof(tw_sequence);
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(&cpu->scratch, tw_round_up(bytes, PAGE), &scratch));
    tw_sequence *list = (tw_sequence *)(scratch->data + list_at);
    plan.workers = scratch->data;
    plan.desks = (tw_desk *)(scratch->data + desks_at);
    plan.sequences = list;

    const tw_status status = tw_list_sequences(&problem->batch, list, &plan.count);
    if (status == TW_OK && plan.count > 0) {
        memset(plan.desks, 0, plan.threads * sizeof(tw_desk));
        for (int i = 0; i < plan.count; i++)
            plan.live_tokens += list[i].slot >= 0 ? list[i].tokens : 0;
        tw_team_run(&cpu->team, plan.count * count_jobs(&plan, job_width(&plan, list)), work,
                    &plan);
    }
    tw_scratch_return(&cpu->scratch, scratch);
    return status;
}
