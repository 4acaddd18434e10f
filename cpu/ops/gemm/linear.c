/* Schedules tw_linear, tw_multi_linear and tw_glu on the CPU. A call has one or more projections of
 * the same tokens. Tokens are taken in passes, and a job is one tile of a pass's output: a part of
 * the tokens by a part of one projection's rows. All jobs of a pass run in one parallel region.
 * Threads claim them from a counter for each part of the tokens (claim_rows), or with few tokens
 * from ranges of rows (row_ranges.h).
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

enum { PASS_TOKENS = 4 * TW_JOB_TOKENS, MOST_PARTS = 64, STRIP_ROWS = 16 };

typedef struct projection {
    const tw_linear_problem *problem;
    const tw_token_group *group; /* Its kernel, and the pass's tokens as that kernel packs them. */
    bool tokens_in_l2;
    int most_strips, fewest_strips; /* In a job. */
    int first_strip, end_strip;     /* Strips are numbered through all the projections' rows. */
} projection;

typedef struct linear_pass {
    projection projections[TW_MAX_PROJECTIONS];
    tw_token_group groups[TW_MAX_PROJECTIONS];
    int count, group_count;
    int first_token, tokens;
    int parts, part_tokens; /* Of the tokens. */
    int strips;             /* Of STRIP_ROWS rows. */
    /* The most tokens in a private buffer, or 0 if the packed tokens are shared. */
    int private_tokens;
    struct {
        _Alignas(64) _Atomic int strips;
    } claimed[MOST_PARTS]; /* So far, in each part. */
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

/* A GLU's count twice. */
static int64_t matrix_rows(const linear_pass *pass) {
    return (int64_t)total_rows(pass) * (1 + pass->projections[0].problem->gated);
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
        tw_view_columns(tw_view_rows(all, token, pass->part_tokens), rows.first, rows.count);
    const tw_gemm_job job = {
        .rows = rows,
        .next = next,
        .packed = private ? private
                          : own->group->packed + tw_packed_bytes(kernel, token, p->weights.columns),
        .out = {out, NULL, out.rows},
        .x_scales = tw_scales_from(p->x_scales, pass->first_token + token),
        .biases = {p->bias},
        .gating = p->gated ? &p->gating : NULL,
        .tokens_in_l2 = own->tokens_in_l2,
    };
    kernel->multiply(&job, scratch);
}

static void linear_ranges_task(void *shared, tw_worker *worker) {
    const linear_pass *pass = shared;
    tw_range_cursor cursor = {&pass->partition, pass->ranges, pass->team, worker->thread};
    tw_weight_rows rows, next;
    for (int matrix; (matrix = tw_claim_rows(&cursor, &rows, &next)) >= 0;)
        multiply_rows(pass, &pass->projections[matrix], rows, next, 0, NULL,
                      pass->workers + worker->thread * pass->worker_bytes);
}

typedef struct claim {
    const projection *own; /* NULL if nothing was left. */
    tw_weight_rows rows;
    bool is_early; /* Whether enough is left for a thread to hold two jobs. */
} claim;

/* Guided self-scheduling: a job is about a third of a thread's share of the part's remaining rows.
 * So the last jobs are small, and the threads finish together even if some run at half speed. */
static claim claim_rows(linear_pass *pass, int part, int threads) {
    _Atomic int *claimed = &pass->claimed[part].strips;
    const projection *own = pass->projections;
    for (int first = *claimed; first < pass->strips;) {
        while (first >= own->end_strip)
            own++;
        const int64_t share = (int64_t)(pass->strips - first) * pass->parts / threads;
        const int64_t wanted = tw_max(share / 3 / own->fewest_strips, 1) * own->fewest_strips;
        const int end = (int)tw_min(first + tw_min(wanted, own->most_strips), own->end_strip);
        if (atomic_compare_exchange_weak(claimed, &first, end)) {
            tw_weight_rows rows = tw_all_rows(own->problem);
            rows.first = (first - own->first_strip) * STRIP_ROWS;
            rows.count = (int)tw_min((end - first) * STRIP_ROWS, rows.count - rows.first);
            return (claim){own, rows, share > 3 * (end - first)};
        }
    }
    return (claim){NULL};
}

/* A thread stays with one part of the tokens while that has rows left, since the packed tokens may
 * be in its L2. Then it helps with the other parts. It claims a job ahead, to prefetch the weights.
 */
static void linear_parts_task(void *shared, tw_worker *worker) {
    linear_pass *pass = shared;
    char *scratch = pass->workers + worker->thread * pass->worker_bytes;
    const int start = (int)((int64_t)worker->thread * pass->parts / worker->threads);
    for (int i = 0; i < pass->parts; i++) {
        const int part = (start + (worker->thread % 2 ? pass->parts - i : i)) % pass->parts;
        const int token = part * pass->part_tokens;
        claim job = claim_rows(pass, part, worker->threads);
        tw_token_group private = {pass->groups[0].kernel};
        if (job.own && pass->private_tokens) {
            private.x = tw_slice_tokens(pass->groups[0].x, token, pass->part_tokens);
            private.packed = scratch + tw_round_up(private.kernel->scratch_bytes, TW_PAGE);
            tw_pack_group_locally(&private);
        }
        while (job.own) {
            const claim next =
                job.is_early ? claim_rows(pass, part, worker->threads) : (claim){NULL};
            multiply_rows(pass, job.own, job.rows, next.rows, token, private.packed, scratch);
            job = job.is_early ? next : claim_rows(pass, part, worker->threads);
        }
    }
}

/* Each thread reads a part's packed tokens from other cores, and each part dequantises the weights
 * again. The sum is least at about sqrt(threads tokens / rows) parts. */
static int64_t count_parts(const tw_team *team, const linear_pass *pass) {
    enum { FEWEST_TOKENS = 64 };
    const int64_t tokens = pass->tokens;
    const int64_t most = tw_min(tw_min(team->threads, MOST_PARTS), tokens / FEWEST_TOKENS);
    int64_t parts =
        tw_ceil_div(tokens, pass->private_tokens ? pass->private_tokens : TW_JOB_TOKENS);
    while (2 * parts <= most && parts * parts * matrix_rows(pass) <= team->threads * tokens)
        parts *= 2;
    return parts;
}

/* Jobs are sized as if all projections were one matrix. */
static void plan_jobs(const tw_team *team, linear_pass *pass) {
    const int tokens = pass->tokens, rows = (int)tw_max(total_rows(pass), 1);
    int64_t block = TW_GEMV_TOKENS;
    for (int i = 0; i < pass->group_count; i++)
        block = tw_max(block, pass->groups[i].kernel->token_block);
    pass->part_tokens = (int)tw_round_up(tw_ceil_div(tokens, count_parts(team, pass)), block);
    pass->parts = (int)tw_ceil_div(tokens, pass->part_tokens);
    for (int part = 0; part < pass->parts; part++)
        atomic_init(&pass->claimed[part].strips, 0);
    pass->strips = 0;
    for (projection *own = pass->projections; own < pass->projections + pass->count; own++) {
        const tw_gemm_kernel *kernel = own->group->kernel;
        tw_weight_rows joined = tw_all_rows(own->problem);
        joined.count = rows;
        own->tokens_in_l2 =
            tw_tokens_stay_in_l2(team, kernel, pass->part_tokens, own->problem->weights.columns);
        own->most_strips =
            tw_job_rows(team, kernel, &joined, pass->part_tokens, pass->parts) / STRIP_ROWS;
        own->fewest_strips = own->tokens_in_l2 || own->problem->gated ? 2 : 4;
        own->first_strip = pass->strips;
        own->end_strip = pass->strips += (int)tw_ceil_div(own->problem->weights.rows, STRIP_ROWS);
    }
}

/* The size of a private buffer in tokens, or 0 to share one. The matrix unit stalls on tokens that
 * another core packed, and private buffers avoid that. But they must fit L2, so the weights are
 * read more often, which pays only while the weights stay in L3. */
static int private_tokens_for(const tw_team *team, const linear_pass *pass) {
    enum { FEWEST = 128, L3_WEIGHTS = 4 << 20 };
    const tw_linear_problem *p = pass->projections[0].problem;
    const tw_gemm_kernel *kernel = pass->groups[0].kernel;
    const int64_t columns = p->weights.columns, block = kernel->token_block;
    if (pass->group_count > 1 || !kernel->on_matrix_unit || p->tokens < PASS_TOKENS ||
        columns * matrix_rows(pass) >= L3_WEIGHTS)
        return 0;
    const int64_t fitting = team->topology.l2_bytes / 8 / tw_max(columns, 1) / block * block;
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
        pass->projections[i].tokens_in_l2 = true;
    pass->part_tokens = pass->tokens;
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
    if (!pass->private_tokens)
        tw_pack_groups(team, pass->groups, pass->group_count, packed);
    if (pass->ranges) {
        run_ranges(team, pass);
        return;
    }
    plan_jobs(team, pass);
    tw_parallel(team, pass->parts * tw_ceil_div(pass->strips, 2), linear_parts_task, pass);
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
    const int private_tokens = pass->private_tokens = private_tokens_for(&cpu->team, pass);
    scratch_layout at = {
        (int)tw_even_part(p->tokens, private_tokens ? MOST_PARTS * private_tokens : PASS_TOKENS)};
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
