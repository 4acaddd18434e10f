/* Schedules GDN, KDA and Mamba-2, and their layers, on the CPU.
 * cpu/kernels/recurrent/gdn_prefill.c explains chunks, spans and strips.
 *
 * A job is some strips of one key head's value heads, through one sequence, and its width is the
 * number of strips. Threads claim jobs longest sequence first. A job with all the strips prepares
 * each chunk's keys once; narrower jobs repeat that work but fill more threads. When no job is
 * left, idle threads steal half the strips of a running job between two of its spans. Strips are
 * independent, so the result's bits do not depend on how they are divided.
 *
 * The layer's norm needs whole heads, so its jobs are no narrower than a head, unless that would
 * leave many threads idle. Then a second pass applies the norm (gdn_second_pass.h). That pass also
 * writes the convolution's states, except for jobs that are sure to have a key head to
 * themselves. Mamba-2's norm spans many heads, so its layer always takes the second pass. */
#include "common/error.h"
#include "common/integers.h"
#include "cpu/backend.h"
#include "cpu/ops/recurrent/gdn_second_pass.h"
#include "cpu/ops/recurrent/sequences.h"
#include "cpu/runtime/work_stealing.h"

enum { MIN_TOKENS_TO_STEAL = 256 };

/* The cost model of a chunk: the time to prepare its keys, to prepare a value head, and to advance
 * a strip. KDA's heads share no work on the keys. */
enum { KEY_COST = 14, HEAD_COST = 5, KDA_HEAD_COST = 35, STRIP_COST = 10 };

/* The start of a thread's scratch. The kernel's scratch, the carry and the layer's buffers
 * follow. */
typedef struct gdn_worker {
    tw_gdn_job job;
    _Alignas(64) char kernel_scratch[];
} gdn_worker;

typedef struct gdn_plan {
    const tw_gdn_problem *problem;
    const tw_kernels *kernels;
    int threads;
    int strips_per_head, strips; /* The strips of a value head, and of a key head. */
    int max_width;               /* The most strips in a job. */
    bool stream_output;
    bool work_stealing;    /* Whether any sequence is long enough for it. */
    bool second_pass_norm; /* Whether chunked sequences leave their norm to the second pass. */
    bool rounds;           /* Whether the chunked form may round its operands to bfloat16. */
    int64_t kernel_bytes, carry_bytes;
    const tw_sequence *sequences;
    int count;
    int64_t live_tokens; /* All tokens but padding. */
    tw_steal_slot *steal_slots;
    char *workers;
    int64_t worker_bytes;
} gdn_plan;

/* Whether the sequence takes the recurrent form rather than the chunked one. */
static bool is_recurrent(const gdn_plan *plan, const tw_sequence *sequence) {
    const tw_gdn_op op = plan->problem->op;
    return op == TW_GDN_DECODE ||
           (op == TW_GDN_LAYER && sequence->tokens <= TW_GDN_MOST_RECURRENT_TOKENS) ||
           (sequence->tokens > 1 && tw_saves_every_state(sequence));
}

static bool is_delta_layer(const gdn_plan *plan) {
    return plan->problem->op == TW_GDN_LAYER && plan->problem->rule != TW_RULE_MAMBA2;
}

/* Whether the sequence's jobs apply the layer's norm themselves. */
static bool has_norm(const gdn_plan *plan, const tw_sequence *sequence) {
    return is_delta_layer(plan) && (!plan->second_pass_norm || is_recurrent(plan, sequence));
}

/* Whether one job alone reads a key head's convolution state, and so may overwrite it. */
static bool owns_key_head(const gdn_plan *plan, const tw_sequence *sequence) {
    return is_delta_layer(plan) && is_recurrent(plan, sequence) && plan->max_width == plan->strips;
}

/* The recurrent form gains nothing from bfloat16, so only a call in bfloat16 gives it that. */
static tw_dtype inner_dtype(const gdn_plan *plan, const tw_sequence *sequence) {
    const bool narrow =
        is_recurrent(plan, sequence) ? tw_gdn_may_round(plan->problem) : plan->rounds;
    return narrow ? TW_BFLOAT16 : TW_FLOAT32;
}

static int64_t count_jobs(const gdn_plan *plan, int width) {
    return plan->problem->key_heads * tw_ceil_div(plan->strips, width);
}

/* The next narrower width to try. Widths of more than a head are whole heads, and a narrower job
 * may straddle two heads. */
static int next_width(const gdn_plan *plan, int width) {
    return width > plan->strips_per_head ? width - plan->strips_per_head : width - 1;
}

/* The job width at which a sequence finishes soonest on its share of the threads. */
static int best_width(const gdn_plan *plan, const tw_sequence *sequence, int narrowest) {
    if (sequence->slot < 0 || owns_key_head(plan, sequence))
        return plan->max_width;
    const int64_t threads =
        tw_ceil_div((int64_t)plan->threads * sequence->tokens, plan->live_tokens);
    int best = plan->max_width;
    int64_t best_time = INT64_MAX;
    for (int width = plan->max_width; width >= narrowest; width = next_width(plan, width)) {
        const int64_t jobs = count_jobs(plan, width);
        const int64_t heads = tw_ceil_div(width, plan->strips_per_head);
        const int64_t preparing = plan->problem->rule == TW_RULE_KDA ? KDA_HEAD_COST * heads
                                                                     : KEY_COST + HEAD_COST * heads;
        const int64_t time = tw_ceil_div(jobs, threads) * (preparing + (int64_t)STRIP_COST * width);
        if (time < best_time) {
            best_time = time;
            best = width;
        }
    }
    return best;
}

static int job_width(const gdn_plan *plan, const tw_sequence *sequence) {
    return best_width(plan, sequence, has_norm(plan, sequence) ? plan->strips_per_head : 1);
}

static gdn_worker *worker_of(const gdn_plan *plan, int64_t thread) {
    return (gdn_worker *)(plan->workers + thread * plan->worker_bytes);
}

static float *carry_of(const gdn_plan *plan, gdn_worker *own) {
    return (float *)(own->kernel_scratch + plan->kernel_bytes);
}

/* The strips that a job keeps when it is stolen from: the smaller half, in whole heads if it
 * applies the norm. */
static int strips_to_keep(const gdn_plan *plan, const tw_gdn_job *job) {
    const int unit = job->with_norm ? plan->strips_per_head : 1;
    return job->strips / unit / 2 * unit;
}

static int64_t stealable_work(const gdn_plan *plan, const tw_gdn_job *job) {
    const int64_t tokens = job->sequence->tokens - job->tokens_done;
    const bool divisible = job->sequence->slot >= 0 && !owns_key_head(plan, job->sequence) &&
                           strips_to_keep(plan, job);
    return divisible && tokens >= MIN_TOKENS_TO_STEAL ? tokens * job->strips : 0;
}

/* Moves the job's later strips, with their state, to the thief. The thief was the first to finish,
 * so it gets the larger half. */
static void give_half(const gdn_plan *plan, tw_gdn_job *job, tw_steal_slot *thief) {
    gdn_worker *receiver = worker_of(plan, thief - plan->steal_slots);
    const int kept = strips_to_keep(plan, job);
    const size_t strip_floats = (size_t)tw_gdn_strip_floats(plan->problem->key_dim);
    tw_gdn_job *half = &receiver->job;
    *half = *job;
    half->first_strip += kept;
    half->strips -= kept;
    half->carry = carry_of(plan, receiver);
    half->buffers = (char *)half->carry + plan->carry_bytes;
    if (job->tokens_done > 0)
        memcpy(half->carry, job->carry + kept * strip_floats,
               half->strips * strip_floats * sizeof(float));
    job->strips = kept;
    tw_deliver_work(thief, stealable_work(plan, half));
}

/* The loop over a sequence's spans. Before each span, the job serves any waiting thief. */
static void run_job(const gdn_plan *plan, int thread) {
    gdn_worker *own = worker_of(plan, thread);
    tw_gdn_job *job = &own->job;
    for (;;) {
        for (tw_steal_slot *thief;
             plan->work_stealing &&
             (thief = tw_offer_work(&plan->steal_slots[thread], stealable_work(plan, job)));)
            give_half(plan, job, thief);
        if (job->tokens_done == job->sequence->tokens)
            return;
        plan->kernels->gdn_run_span(job, own->kernel_scratch);
    }
}

/* Jobs are numbered through the sequences in order, and a thread claims rising numbers, so it walks
 * the list once. */
static void gdn_task(void *shared, tw_worker *worker) {
    const int thread = worker->thread;
    const gdn_plan *plan = shared;
    gdn_worker *own = worker_of(plan, thread);
    int64_t claimed = tw_claim_job(worker), first = 0;
    for (int i = 0; i < plan->count; i++) {
        const tw_sequence *sequence = &plan->sequences[i];
        const int width = job_width(plan, sequence),
                  jobs_per_head = (int)tw_ceil_div(plan->strips, width);
        const int64_t end = first + count_jobs(plan, width);
        /* A claim is a contended atomic, and none is needed if no thread gets a second job. */
        const bool is_one_wave = i + 1 == plan->count && end <= worker->threads;
        for (; claimed < end; claimed = is_one_wave ? end : tw_claim_job(worker)) {
            const int first_strip = (int)((claimed - first) % jobs_per_head) * width;
            own->job = (tw_gdn_job){
                .problem = plan->problem,
                .sequence = sequence,
                .recurrent = is_recurrent(plan, sequence),
                .with_norm = has_norm(plan, sequence),
                .inner_dtype = inner_dtype(plan, sequence),
                .stream_output = plan->stream_output,
                .key_head = (int)((claimed - first) / jobs_per_head),
                .first_strip = first_strip,
                .strips = (int)tw_min(width, plan->strips - first_strip),
                .carry = carry_of(plan, own),
                .buffers = (char *)carry_of(plan, own) + plan->carry_bytes,
            };
            run_job(plan, thread);
            if (sequence->slot >= 0 && owns_key_head(plan, sequence))
                tw_gdn_save_windows(plan->kernels, plan->problem, sequence, own->job.key_head);
        }
        first = end;
    }
    while (plan->work_stealing &&
           tw_await_work(plan->steal_slots, plan->threads, &plan->steal_slots[thread]))
        run_job(plan, thread);
}

static void run_plan(gdn_plan *plan, const tw_team *team) {
    const tw_sequence *list = plan->sequences;
    int chunked = 0; /* In the layer, chunked sequences come first in the list. */
    for (int i = 0; i < plan->count; i++) {
        plan->live_tokens += list[i].slot >= 0 ? list[i].tokens : 0;
        plan->work_stealing |= list[i].tokens >= MIN_TOKENS_TO_STEAL;
        chunked += list[i].slot >= 0 && !is_recurrent(plan, &list[i]);
    }
    plan->second_pass_norm = 2 * best_width(plan, list, 1) <= plan->strips_per_head;
    if (plan->work_stealing)
        memset(plan->steal_slots, 0, plan->threads * sizeof(tw_steal_slot));
    tw_parallel(team, plan->count * count_jobs(plan, job_width(plan, list)), gdn_task, plan);
    if (is_delta_layer(plan))
        tw_gdn_second_pass(team, plan->kernels, plan->problem, list,
                           plan->max_width == plan->strips ? chunked : plan->count,
                           plan->second_pass_norm ? chunked : 0);
    else if (plan->problem->op == TW_GDN_LAYER)
        tw_gdn_second_pass(team, plan->kernels, plan->problem, list, plan->count, plan->count);
}

static gdn_plan plan_call(const tw_cpu *cpu, const tw_gdn_problem *problem) {
    const tw_isa *isa = cpu->choice.isa;
    const bool rounds =
        tw_gdn_may_round(problem) || (tw_rounds_to_bfloat16(cpu) && problem->op != TW_GDN_DECODE &&
                                      tw_gdn_suits_bfloat16(problem));
    gdn_plan plan = {
        .problem = problem,
        .kernels = rounds ? isa->kernels : isa->float32_kernels,
        .rounds = rounds,
        .threads = cpu->team.threads,
        .strips_per_head = (int)tw_ceil_div(problem->value_dim, TW_GDN_STRIP),
    };
    const int group = problem->value_heads / problem->key_heads;
    plan.strips = plan.strips_per_head * group;
    plan.max_width = plan.strips_per_head * (int)tw_min(tw_min(group, TW_GDN_JOB_HEADS),
                                                        TW_GDN_JOB_STRIPS / plan.strips_per_head);
    plan.stream_output =
        tw_outgrows_caches(cpu, problem->sequences.tokens * problem->value_heads *
                                    problem->value_dim * tw_dtype_bytes(problem->out.dtype));
    plan.kernel_bytes = *plan.kernels->rule_scratch_bytes[problem->rule];
    plan.carry_bytes =
        (int64_t)sizeof(float) * plan.max_width * tw_gdn_strip_floats(problem->key_dim);
    const int64_t buffer_bytes =
        problem->op == TW_GDN_LAYER
            ? tw_gdn_buffer_bytes(problem->key_dim, plan.max_width * TW_GDN_STRIP)
            : 0;
    plan.worker_bytes = tw_round_up(
        (int64_t)sizeof(gdn_worker) + plan.kernel_bytes + plan.carry_bytes + buffer_bytes, TW_PAGE);
    return plan;
}

/* Scratch holds the workers, their work-stealing slots and the list of sequences. */
static int64_t list_offset(const gdn_plan *plan) {
    return plan->threads * (plan->worker_bytes + (int64_t)sizeof(tw_steal_slot));
}

int64_t tw_cpu_gdn_scratch(const tw_cpu *cpu, const tw_gdn_problem *problem) {
    const gdn_plan plan = plan_call(cpu, problem);
    return tw_round_up(list_offset(&plan) + tw_most_list_bytes(&problem->sequences), TW_PAGE);
}

tw_status tw_cpu_gdn(void *self, const tw_gdn_problem *problem) {
    tw_cpu *cpu = self;
    gdn_plan plan = plan_call(cpu, problem);
    const int64_t slots_at = plan.threads * plan.worker_bytes, list_at = list_offset(&plan);
    int64_t list_bytes;
    tw_scratch *scratch;
    TW_TRY(tw_list_bytes(&problem->sequences, &list_bytes));
    TW_TRY(tw_scratch_borrow(&cpu->scratch, tw_round_up(list_at + list_bytes, TW_PAGE), &scratch));
    plan.workers = scratch->data;
    plan.steal_slots = (tw_steal_slot *)(scratch->data + slots_at);
    plan.sequences = (tw_sequence *)(scratch->data + list_at);
    const tw_status status =
        tw_list_sequences(&problem->sequences, scratch->data + list_at, &plan.count);
    if (status == TW_OK && plan.count > 0)
        run_plan(&plan, &cpu->team);
    tw_scratch_return(&cpu->scratch, scratch);
    return status;
}
