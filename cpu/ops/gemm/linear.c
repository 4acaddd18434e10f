/* Schedules tw_linear, tw_multi_linear and tw_glu on the CPU. A call has one or more projections of
 * the same tokens. Tokens are taken in passes, and a job is one tile of a pass's output: a part of
 * the tokens by a part of one projection's rows. All jobs of a pass run in one parallel region.
 * Threads claim them from a shared counter, or with few tokens from ranges of rows (row_ranges.h).
 *
 * Usually the threads pack a pass's tokens together into a shared buffer, once for each kernel that
 * reads them. With many tokens and small weights on a matrix unit, each thread instead packs the
 * parts that it multiplies into a private buffer (see private_tokens_for). */
#include "common/error.h"
#include "cpu/onednn.h"
#include "cpu/ops/gemm/gemm.h"
#include "cpu/ops/gemm/row_ranges.h"
#include "cpu/ops/gemm/widen.h"
#include "cpu/runtime/spinning_team.h"

enum { PASS_TOKENS = 4 * TW_JOB_TOKENS, MAX_PRIVATE_PARTS = 64 };

typedef struct projection {
    const tw_linear_problem *problem;
    const tw_token_group *group; /* Its kernel, and the pass's tokens as that kernel packs them. */
    int job_rows, job_tokens;
    int first_row_part;
} projection;

/* Jobs are numbered by their part of the tokens, and within that through all projections' rows. */
typedef struct linear_pass {
    projection projections[TW_MAX_PROJECTIONS];
    tw_token_group groups[TW_MAX_PROJECTIONS];
    int count, group_count;
    int first_token, tokens;
    int row_parts;
    int64_t jobs;
    /* A thread claims its next job early, so that a memory-bound job can prefetch its weights. */
    bool claims_early;
    /* The most tokens in a private buffer, or 0 if the packed tokens are shared. */
    int private_tokens;
    _Atomic int claimed[MAX_PRIVATE_PARTS]; /* The jobs claimed so far in each part. */
    /* Each thread's kernel scratch, followed by its private buffer. */
    char *workers;
    int64_t worker_bytes;
    /* Only with few tokens. */
    const tw_team *team;
    tw_row_partition partition;
    tw_row_range *ranges;
} linear_pass;

static int total_rows(const linear_pass *pass) {
    int rows = 0;
    for (int i = 0; i < pass->count; i++)
        rows += pass->projections[i].problem->weights.rows;
    return rows;
}

static const projection *projection_of(const linear_pass *pass, int64_t job) {
    const projection *own = &pass->projections[pass->count - 1];
    while (own->first_row_part > job % pass->row_parts)
        own--;
    return own;
}

static tw_weight_rows rows_of(const linear_pass *pass, const projection *own, int64_t job) {
    tw_weight_rows rows = tw_all_rows(own->problem);
    rows.first = (int)(job % pass->row_parts - own->first_row_part) * own->job_rows;
    rows.count = (int)tw_min(own->job_rows, rows.count - rows.first);
    return rows;
}

/* The job's first token within the pass. */
static int first_token(const linear_pass *pass, const projection *own, int64_t job) {
    return (int)(job / pass->row_parts) * own->job_tokens;
}

/* Multiplies the tokens from `token` on by some rows. `private` holds those tokens packed, or is
 * NULL if they are shared. `next` has the rows of the thread's next job, if it is known. */
static void multiply_rows(const linear_pass *pass, const projection *own, tw_weight_rows rows,
                          tw_weight_rows next, int token, const char *private, char *scratch) {
    const tw_linear_problem *p = own->problem;
    const tw_gemm_kernel *kernel = own->group->kernel;
    const tw_matrix_view all = tw_view_rows(tw_view_of(&p->out, (int)p->tokens, p->weights.rows),
                                            pass->first_token, pass->tokens);
    const tw_matrix_view out =
        tw_view_columns(tw_view_rows(all, token, own->job_tokens), rows.first, rows.count);
    const tw_gemm_job job = {
        .rows = rows,
        .next = next,
        .packed = private ? private
                          : own->group->packed + tw_packed_bytes(kernel, token, p->weights.columns),
        .out = {out, NULL, out.rows},
        .x_scales = tw_scales_from(p->x_scales, pass->first_token + token),
        .biases = {p->bias},
        .gating = p->gated ? &p->gating : NULL,
    };
    kernel->multiply(&job, scratch);
}

/* `next` is the thread's next job, or at least pass->jobs for none. */
static void linear_run_job(const linear_pass *pass, int64_t number, int64_t next,
                           const char *private, char *scratch) {
    const projection *own = projection_of(pass, number);
    const int token = first_token(pass, own, number);
    const tw_weight_rows next_rows = next < pass->jobs
                                         ? rows_of(pass, projection_of(pass, next), next)
                                         : (tw_weight_rows){{NULL}};
    if (token < pass->tokens) /* A kernel with larger blocks of tokens may have fewer parts. */
        multiply_rows(pass, own, rows_of(pass, own, number), next_rows, token, private, scratch);
}

static void linear_ranges_task(void *shared, tw_worker *worker) {
    const linear_pass *pass = shared;
    tw_range_cursor cursor = {&pass->partition, pass->ranges, pass->team, worker->thread};
    tw_weight_rows rows, next;
    for (int matrix; (matrix = tw_claim_rows(&cursor, &rows, &next)) >= 0;)
        multiply_rows(pass, &pass->projections[matrix], rows, next, 0, NULL,
                      pass->workers + worker->thread * pass->worker_bytes);
}

static void linear_shared_task(void *shared, tw_worker *worker) {
    const linear_pass *pass = shared;
    for (int64_t number = tw_claim_job(worker); number < pass->jobs;) {
        const int64_t next = pass->claims_early ? tw_claim_job(worker) : pass->jobs;
        linear_run_job(pass, number, next, NULL,
                       pass->workers + worker->thread * pass->worker_bytes);
        number = pass->claims_early ? next : tw_claim_job(worker);
    }
}

/* Claims the next job of one part of the tokens, or returns pass->jobs if none is left. */
static int64_t claim_in_part(linear_pass *pass, int64_t part) {
    const int index = pass->claimed[part]++;
    return index < pass->row_parts ? part * pass->row_parts + index : pass->jobs;
}

/* A thread packs one part of the tokens into its private buffer, and runs that part's jobs. Each
 * part is handed out more than once, so that threads that finish early help the others. */
static void linear_private_task(void *shared, tw_worker *worker) {
    linear_pass *pass = shared;
    const tw_gemm_kernel *kernel = pass->groups[0].kernel;
    const projection *first = pass->projections; /* All divide the tokens alike. */
    char *scratch = pass->workers + worker->thread * pass->worker_bytes;
    const int64_t parts = pass->jobs / pass->row_parts;
    for (int64_t ticket;
         (ticket = tw_claim_job(worker)) < parts + tw_max(parts, 2 * worker->threads);) {
        int64_t number = claim_in_part(pass, ticket % parts);
        if (number == pass->jobs)
            continue;
        const tw_token_group group = {
            kernel,
            tw_slice_tokens(pass->groups[0].x, first_token(pass, first, number), first->job_tokens),
            scratch + tw_round_up(kernel->scratch_bytes, TW_PAGE)};
        tw_pack_group_locally(&group);
        while (number < pass->jobs) {
            const int64_t next =
                pass->claims_early ? claim_in_part(pass, ticket % parts) : pass->jobs;
            linear_run_job(pass, number, next, group.packed, scratch);
            number = pass->claims_early ? next : claim_in_part(pass, ticket % parts);
        }
    }
}

/* Divides the tokens evenly, and more finely if the rows alone would leave threads idle. Jobs are
 * sized as if all projections were one matrix. */
static void plan_jobs(const tw_team *team, linear_pass *pass) {
    const int tokens = pass->tokens, rows = (int)tw_max(total_rows(pass), 1);
    const int64_t for_threads =
        tw_min(team->threads / tw_ceil_div(rows, 64), tw_min(tokens / 64, MAX_PRIVATE_PARTS));
    const int max_tokens = pass->private_tokens ? pass->private_tokens : TW_JOB_TOKENS;
    const int64_t parts = tw_max(tw_ceil_div(tokens, max_tokens), for_threads);
    int64_t token_parts = 0;
    pass->row_parts = 0;
    pass->claims_early = false;
    for (projection *own = pass->projections; own < pass->projections + pass->count; own++) {
        const tw_gemm_kernel *kernel = own->group->kernel;
        const int block = kernel->token_block;
        tw_weight_rows joined = tw_all_rows(own->problem);
        joined.count = rows;
        own->job_tokens =
            (int)tw_round_up(tw_ceil_div(tokens, parts), tw_max(block, TW_GEMV_TOKENS));
        const int64_t own_parts = tw_ceil_div(tokens, own->job_tokens);
        own->job_rows = tw_job_rows(team, kernel, &joined, own->job_tokens, own_parts);
        own->first_row_part = pass->row_parts;
        pass->row_parts += (int)tw_ceil_div(own->problem->weights.rows, own->job_rows);
        token_parts = tw_max(token_parts, own_parts);
        pass->claims_early |=
            block > 1 && tw_is_memory_bound(own->job_tokens, &joined, kernel->on_matrix_unit);
    }
    pass->jobs = pass->row_parts * token_parts;
}

/* The size of a private buffer in tokens, or 0 to share one. The matrix unit stalls on tokens that
 * another core packed, and private buffers avoid that. But they must fit L2, so the weights are
 * read more often, which pays only while the weights stay in L3. */
static int private_tokens_for(const linear_pass *pass) {
    enum { FEWEST = 128, L3_WEIGHTS = 8 << 20 };
    const tw_linear_problem *p = pass->projections[0].problem;
    const tw_gemm_kernel *kernel = pass->groups[0].kernel;
    const int64_t columns = p->weights.columns, block = kernel->token_block;
    if (pass->group_count > 1 || !kernel->on_matrix_unit || p->tokens < PASS_TOKENS ||
        columns * total_rows(pass) * (1 + p->gated) >= L3_WEIGHTS)
        return 0;
    const int64_t fitting = TW_L2_OPERANDS / 2 / tw_max(columns, 1) / block * block;
    return (int)tw_min(tw_max(fitting, FEWEST), TW_JOB_TOKENS);
}

static tw_gemm_choice choose_kernels(const tw_cpu *cpu, const tw_linear_problem *p) {
    return tw_choose_gemm_kernels(cpu, &p->weights, p->gated ? &p->up : NULL, p->x.dtype, p->kernel,
                                  p->precise);
}

/* Projections that take the same kernel share one group of packed tokens. */
static void add_projection(const tw_cpu *cpu, linear_pass *pass, const tw_linear_problem *p) {
    const tw_gemm_choice choice = choose_kernels(cpu, p);
    const tw_gemm_kernel *kernel = tw_gemm_kernel_for(&choice, p->tokens);
    tw_token_group *group = pass->groups;
    while (group < pass->groups + pass->group_count && group->kernel != kernel)
        group++;
    if (group == pass->groups + pass->group_count)
        pass->groups[pass->group_count++].kernel = kernel;
    pass->projections[pass->count++] = (projection){p, group};
}

/* If oneDNN refuses a call, it has written nothing and our own kernels take over. */
static bool runs_on_onednn(tw_cpu *cpu, const tw_linear_problem *p) {
    return p->kernel == TW_KERNEL_AUTOMATIC && tw_onednn_is_faster(p) &&
           tw_onednn_linear(cpu, p) == TW_OK;
}

/* Runs the projections that tw_linear would give to oneDNN, and drops them from the pass. */
static void offer_to_onednn(tw_cpu *cpu, linear_pass *pass) {
    const int count = pass->count;
    pass->count = 0;
    for (int i = 0; i < count; i++)
        if (!runs_on_onednn(cpu, pass->projections[i].problem))
            pass->projections[pass->count++] = pass->projections[i];
}

static void run_ranges(const tw_team *team, linear_pass *pass) {
    for (int i = 0; i < pass->count; i++)
        pass->projections[i].job_tokens = pass->tokens;
    pass->team = team;
    tw_reset_ranges(&pass->partition, pass->ranges);
    if (pass->partition.ranges > 1)
        tw_advance_prefetch(team);
    tw_parallel(team, pass->partition.ranges, linear_ranges_task, pass);
}

static bool packs_as_is(const tw_gemm_kernel *kernel, tw_dtype x) {
    return tw_widened(x) == x || (x == TW_INT8 && kernel->is_w8a8);
}

/* `widened` is x for the kernels that do not take 8-bit tokens. */
static void run_pass(const tw_team *team, linear_pass *pass, tw_matrix_view x,
                     tw_matrix_view widened, char *packed) {
    pass->tokens = x.rows;
    for (tw_token_group *group = pass->groups; group < pass->groups + pass->group_count; group++)
        group->x = (tw_token_rows){packs_as_is(group->kernel, x.dtype) ? x : widened, NULL, x.rows};
    for (int part = 0; pass->private_tokens && part < MAX_PRIVATE_PARTS; part++)
        pass->claimed[part] = 0;
    if (!pass->private_tokens)
        tw_pack_groups(team, pass->groups, pass->group_count, packed);
    if (pass->ranges) {
        run_ranges(team, pass);
        return;
    }
    plan_jobs(team, pass);
    tw_parallel(team, pass->jobs, pass->private_tokens ? linear_private_task : linear_shared_task,
                pass);
}

/* Byte offsets in the scratch, which starts with the threads' own parts. */
typedef struct scratch_layout {
    int max_tokens; /* In a pass. */
    int64_t ranges, packed, widened, end;
} scratch_layout;

/* `p` points to `count` projections of the same tokens. */
static scratch_layout plan_passes(const tw_cpu *cpu, linear_pass *pass, const tw_linear_problem *p,
                                  int count) {
    add_projection(cpu, pass, p);
    for (int i = 1; i < count; i++)
        add_projection(cpu, pass, &p[i]);
    const int columns = p->weights.columns;
    const int private_tokens = pass->private_tokens = private_tokens_for(pass);
    scratch_layout at = {(int)tw_even_part(
        p->tokens, private_tokens ? MAX_PRIVATE_PARTS * private_tokens : PASS_TOKENS)};
    int64_t packed_bytes = 0;
    bool widens = false;
    for (int i = 0; i < pass->group_count; i++) {
        const tw_gemm_kernel *kernel = pass->groups[i].kernel;
        pass->worker_bytes =
            tw_max(pass->worker_bytes,
                   tw_round_up(kernel->scratch_bytes, TW_PAGE) +
                       tw_round_up(tw_packed_bytes(kernel, private_tokens, columns), TW_PAGE));
        packed_bytes += tw_packed_bytes(kernel, private_tokens ? 0 : at.max_tokens, columns);
        widens |= !packs_as_is(kernel, p->x.dtype);
    }
    at.ranges = cpu->team.threads * pass->worker_bytes;
    at.packed = at.ranges + tw_round_up(cpu->team.threads * (int64_t)sizeof(tw_row_range), TW_PAGE);
    at.widened = at.packed + packed_bytes;
    at.end = at.widened + widens * at.max_tokens * 2 * (int64_t)columns;
    return at;
}

static tw_status run_projections(tw_cpu *cpu, const tw_linear_problem *p, int count) {
    linear_pass pass = {0};
    const scratch_layout at = plan_passes(cpu, &pass, p, count);
    tw_scratch *scratch;
    TW_TRY(tw_scratch_borrow(&cpu->scratch, at.end, &scratch));
    pass.workers = scratch->data;
    if (tw_partition_rows(p, count, tw_parallel_threads(&cpu->team), &pass.partition))
        pass.ranges = (tw_row_range *)(scratch->data + at.ranges);
    else if (count > 1) /* Only now, when nothing can fail, may an output be written. */
        offer_to_onednn(cpu, &pass);
    for (int64_t first = 0; pass.count && first < p->tokens; first += at.max_tokens) {
        const tw_matrix_view x = tw_view_rows(tw_view_of(&p->x, (int)p->tokens, p->weights.columns),
                                              (int)first, at.max_tokens);
        const tw_matrix_view widened =
            at.end > at.widened ? tw_widen_tokens(&cpu->team, &x, scratch->data + at.widened) : x;
        pass.first_token = (int)first;
        run_pass(&cpu->team, &pass, x, widened, scratch->data + at.packed);
    }
    tw_scratch_return(&cpu->scratch, scratch);
    return TW_OK;
}

tw_status tw_cpu_linear(void *self, const tw_linear_problem *p) {
    tw_cpu *cpu = self;
    if (p->kernel == TW_KERNEL_LIBRARY)
        return tw_onednn_linear(cpu, p);
    if (runs_on_onednn(cpu, p))
        return TW_OK;
    if (!p->choice)
        return run_projections(cpu, p, 1);
    const tw_gemm_choice choice = choose_kernels(cpu, p);
    const bool gemv = tw_gemm_kernel_for(&choice, p->tokens) == choice.gemv;
    tw_explain_gemm_choice(p->choice, &choice, gemv ? TW_KERNEL_GEMV : TW_KERNEL_TILES);
    return TW_OK;
}

tw_status tw_cpu_multi_linear(void *self, const tw_multi_linear_problem *p) {
    return p->count == 1 ? tw_cpu_linear(self, p->projections)
                         : run_projections(self, p->projections, p->count);
}

int64_t tw_cpu_linear_scratch(const tw_cpu *cpu, const tw_linear_problem *p) {
    return plan_passes(cpu, &(linear_pass){0}, p, 1).end;
}

int64_t tw_cpu_multi_linear_scratch(const tw_cpu *cpu, const tw_multi_linear_problem *p) {
    return plan_passes(cpu, &(linear_pass){0}, p->projections, p->count).end;
}
