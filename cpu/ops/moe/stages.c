/* The MoE layer on the CPU, as two grouped GEMMs with an activation, usually SwiGLU, between them:
 *
 *     out[t] = sum over t's experts e of weight[t][e] down_e (silu(gate_e x[t]) * up_e x[t])
 *
 * Each pass of tokens is sorted by expert (expert_groups.h), so that an expert's weights are read
 * once for a whole group of tokens. Each group takes the GEMV or the GEMM, by its size.
 *
 * In the gate and up stage, a job is some rows of one group's expert, or in a long prompt a whole
 * group. The down stage is output-stationary: a job owns some output columns for all tokens, and
 * goes through the groups in order, accumulating each result times its routing weight. So no expert
 * needs an output buffer, and no sum depends on the number of threads. With many tokens, idle
 * threads steal half the columns of a running job between two of its groups.
 *
 * With few tokens, as in decoding, those two stages are usually the only parallel regions. x is
 * packed once for all the experts, and the thread that finishes a group's last rows packs its
 * activations. Each job prefetches the first rows of its successor. On several NUMA nodes, threads
 * take the rows of their own node first (node_jobs.h). */
#include "cpu/ops/moe/pass.h"
#include "cpu/runtime/spinning_team.h"

static const tw_weight_rows no_rows;

static inline char *scratch_of(const moe_pass *pass, const tw_worker *worker) {
    return pass->workers + worker->thread * pass->worker_bytes;
}

static tw_weight_rows rows_of(const moe_pass *pass, int stage, int number) {
    const tw_expert_group *group = &pass->sorted.groups[number];
    const tw_expert_bank *bank = &pass->problem->banks[group->bank];
    const tw_weight_view *up = bank->lacks_gate ? NULL : &bank->up;
    return stage == DOWN ? (tw_weight_rows){{&bank->down}, group->expert, 0, bank->down.rows}
                         : (tw_weight_rows){{&bank->gate, up}, group->expert, 0, bank->gate.rows};
}

static tw_token_rows activations_of(const moe_pass *pass, int number) {
    const tw_expert_group *group = &pass->sorted.groups[number];
    const tw_expert_bank *banks = pass->problem->banks;
    const int inner = banks[group->bank].gate.rows;
    const int64_t shared_before =
        group->bank == TW_ROUTED ? pass->x.rows * banks[TW_SHARED].top_k : 0;
    float *first = pass->by_groups
                       ? NULL
                       : pass->activations + shared_before * banks[TW_SHARED].gate.rows +
                             (group->first - shared_before) * inner;
    return (tw_token_rows){tw_dense_view(first, TW_FLOAT32, inner, group->count, inner), NULL,
                           group->count};
}

/* The rows of `view` that belong to the tokens of group `number`. */
static tw_token_rows gather_group(const moe_pass *pass, tw_matrix_view view, int number) {
    const tw_expert_group *group = &pass->sorted.groups[number];
    return (tw_token_rows){view, &pass->sorted.token_ids[group->first], group->count};
}

static tw_token_group tokens_of(const moe_pass *pass, int stage, int number, tw_token_rows x) {
    const tw_gemm_choice *choice = &pass->choices[stage][pass->sorted.groups[number].bank];
    return (tw_token_group){tw_gemm_kernel_for(choice, x.count), x};
}

/* At most `count` rows, starting at `first`. */
static tw_weight_rows slice_rows(tw_weight_rows rows, int64_t first, int count) {
    rows.first = (int)first;
    rows.count = (int)tw_min(count, rows.count - first);
    return rows;
}

/* The GEMV reads up to four bands of a job's rows at once. This fetches the start of every band
 * into L2, for a job that no other job precedes. */
static void prefetch_bands(const tw_weight_rows *rows) {
    enum { BANDS = 4, BAND_BYTES = 256 };
    const int band_rows = (int)tw_ceil_div(rows->count, BANDS);
    for (int matrix = 0; matrix < tw_matrices_in(rows); matrix++)
        for (int first = 0; first < rows->count; first += band_rows) {
            const tw_weight_view *view = rows->views[matrix];
            const tw_weight_row row =
                tw_weight_row_at(view, view->format, rows->expert, rows->first + first);
            for (int at = 0; at < BAND_BYTES; at += CACHE_LINE)
                __builtin_prefetch((const char *)((uintptr_t)row.values + at), 0, 2);
            if (row.scales)
                __builtin_prefetch(row.scales, 0, 2);
        }
}

/* Computes the columns of a group's activations that belong to `rows`. */
static void run_gate_up(const moe_pass *pass, int group, tw_weight_rows rows, tw_weight_rows next,
                        const tw_token_group *tokens, tw_token_rows activations, char *scratch) {
    const tw_moe_problem *p = pass->problem;
    const int bank = pass->sorted.groups[group].bank;
    tw_gemm_job job = {rows, next, tokens->packed, activations, .gating = &p->banks[bank].gating};
    job.tokens_in_l2 =
        tw_tokens_stay_in_l2(&pass->cpu->team, tokens->kernel, activations.count, p->hidden);
    if (bank == TW_ROUTED) {
        job.biases[0] = p->gate_bias;
        job.biases[1] = p->up_bias;
    }
    job.out.view = tw_view_columns(activations.view, rows.first, rows.count);
    tokens->kernel->multiply(&job, scratch);
}

static int shared_gate_jobs(const moe_pass *pass) {
    return pass->problem->shared_gate.data ? (int)tw_ceil_div(pass->x.rows, JOB_LOGITS) : 0;
}

/* Computes the shared expert's routing weights, sigmoid(x . shared_gate), which only the down stage
 * reads. The GEMV's roles are swapped: the gate vector is its one token, and the tokens are its
 * weights. `claimed` is the worker's first job after the gate and up jobs. */
static void run_shared_gate(const moe_pass *pass, tw_job_cursor *cursor, int64_t claimed) {
    const tw_worker *worker = cursor->worker;
    const tw_matrix_view *x = &pass->x;
    const tw_weight_view view = {{x->data, 0, x->row_stride, x->column_stride},
                                 .format = tw_plain_format(x->dtype),
                                 .rows = x->rows,
                                 .columns = x->columns};
    const tw_token_group gate = {pass->cpu->choice.isa->kernels->gemv,
                                 {tw_view_of(&pass->problem->shared_gate, 1, x->columns), NULL, 1},
                                 scratch_of(pass, worker) + pass->kernel_bytes};
    for (; claimed < pass->gate_up_jobs + shared_gate_jobs(pass);
         claimed = tw_claim_near_job(cursor)) {
        const int first = (int)(claimed - pass->gate_up_jobs) * JOB_LOGITS;
        const int count = (int)tw_min(JOB_LOGITS, x->rows - first);
        float *weights = &pass->sorted.routing_weights[first];
        const tw_gemm_job job = {
            .rows = {{&view}, 0, first, count},
            .packed = gate.packed,
            .out = {tw_dense_view(weights, TW_FLOAT32, 0, 1, count), NULL, 1},
        };
        tw_pack_group_locally(&gate);
        gate.kernel->multiply(&job, scratch_of(pass, worker));
        for (int t = 0; t < count; t++)
            weights[t] = 1 / (1 + expf(-weights[t]));
    }
}

/* The rows of a gate and up job. `group` moves to the job's group. */
static tw_weight_rows gate_up_rows(const moe_pass *pass, int64_t job, int *group) {
    if (job < pass->jobs[*group].first)
        *group = 0;
    while (job >= pass->jobs[*group].end)
        ++*group;
    const group_jobs *own = &pass->jobs[*group];
    return slice_rows(rows_of(pass, GATE_UP, *group), (job - own->first) * own->rows, own->rows);
}

/* The rows that a down job reads of one group's expert, or none if there is no such job. */
static tw_weight_rows down_rows(const moe_pass *pass, int64_t job, int group) {
    const int64_t first = job * pass->job_outputs;
    return first < pass->out.columns && group < pass->sorted.count
               ? slice_rows(rows_of(pass, DOWN, group), first, pass->job_outputs)
               : no_rows;
}

/* The gate and up stage, where a job is some rows of one group. With few tokens, a thread claims
 * its next job early in order to prefetch it, but not near the end, where the threads must finish
 * together. Last it prefetches its first job of the down stage. */
static void moe_gate_up_rows_task(void *shared, tw_worker *worker) {
    const moe_pass *pass = shared;
    tw_job_cursor cursor = {pass->node_jobs, worker};
    int64_t job = tw_claim_near_job(&cursor);
    for (int group = 0; job < pass->gate_up_jobs;) {
        const bool claims_early =
            pass->few_tokens && job + 2 * (int64_t)worker->threads < pass->gate_up_jobs;
        const int64_t next = claims_early ? tw_claim_near_job(&cursor) : pass->gate_up_jobs;
        const tw_weight_rows rows = gate_up_rows(pass, job, &group);
        run_gate_up(pass, group, rows,
                    next < pass->gate_up_jobs ? gate_up_rows(pass, next, &(int){group}) : no_rows,
                    &pass->tokens[GATE_UP][group], activations_of(pass, group),
                    scratch_of(pass, worker));
        if (pass->few_tokens && --pass->unfinished[group] == 0)
            tw_pack_group_locally(&pass->tokens[DOWN][group]);
        job = claims_early ? next : tw_claim_near_job(&cursor);
    }
    run_shared_gate(pass, &cursor, job);
    const tw_weight_rows down = down_rows(pass, worker->thread, 0);
    if (pass->few_tokens && down.count)
        prefetch_bands(&down);
}

/* The gate and up stage, where a job takes a whole group from its tokens to its packed activations.
 * Only the packed activations leave the thread's cache. */
static void moe_gate_up_groups_task(void *shared, tw_worker *worker) {
    const moe_pass *pass = shared;
    char *scratch = scratch_of(pass, worker);
    char *buffer = scratch + pass->kernel_bytes;
    int i;
    while ((i = (int)tw_claim_job(worker)) < pass->gate_up_jobs) {
        const tw_weight_rows all = rows_of(pass, GATE_UP, i);
        tw_token_group in = tokens_of(pass, GATE_UP, i, gather_group(pass, pass->x, i));
        tw_token_group out = pass->tokens[DOWN][i];
        out.x.view.data = buffer + tw_place_groups(&in, 1, buffer);
        tw_pack_group_locally(&in);
        for (int first = 0; first < all.count; first += TW_JOB_ROWS)
            run_gate_up(pass, i, slice_rows(all, first, TW_JOB_ROWS), no_rows, &in, out.x, scratch);
        tw_pack_group_locally(&out);
    }
    run_shared_gate(pass, &(tw_job_cursor){NULL, worker}, i);
}

static tw_weight_rows rows_of_job(const moe_pass *pass, const down_job *job, int group) {
    return group < pass->sorted.count
               ? slice_rows(rows_of(pass, DOWN, group), job->first_column, job->sums.columns)
               : no_rows;
}

/* Adds the results of the job's next group to its sums. */
static void add_group(const moe_pass *pass, down_job *own, tw_weight_rows next, char *scratch) {
    const int i = own->groups_done++;
    const tw_token_group *tokens = &pass->tokens[DOWN][i];
    tw_gemm_job job = {
        .rows = rows_of_job(pass, own, i),
        .next = next,
        .packed = tokens->packed,
        .out = gather_group(pass, own->sums, i),
        .routing_weights = &pass->sorted.routing_weights[pass->sorted.groups[i].first],
        .tokens_in_l2 = tw_tokens_stay_in_l2(&pass->cpu->team, tokens->kernel, tokens->x.count,
                                             tokens->x.view.columns),
    };
    if (tokens->kernel->on_matrix_unit && own->groups_done < pass->sorted.count)
        job.next_packed_bytes =
            tw_packed_bytes(tokens[1].kernel, tokens[1].x.count, tokens[1].x.view.columns);
    if (pass->sorted.groups[i].bank == TW_ROUTED)
        job.biases[0] = pass->problem->down_bias;
    tokens->kernel->multiply(&job, scratch);
}

/* The columns that a job keeps when it is stolen from: the smaller half, in whole low panels. */
static int columns_to_keep(const down_job *job) {
    return job->sums.columns / 64 * 32;
}

static int64_t stealable_work(const moe_pass *pass, const down_job *job) {
    enum { FEWEST_GROUPS = 4 };
    const int64_t groups = pass->sorted.count - job->groups_done;
    return groups >= FEWEST_GROUPS ? groups * columns_to_keep(job) : 0;
}

/* The thief's sums stay in the owner's buffer. No job is left to claim, so nothing reuses that. */
static void serve_thieves(const moe_pass *pass, int thread) {
    down_job *own = &pass->down_jobs[thread];
    for (tw_steal_slot *thief;
         (thief = tw_offer_work(&pass->steal_slots[thread], stealable_work(pass, own)));) {
        down_job *half = &pass->down_jobs[thief - pass->steal_slots];
        const int kept = columns_to_keep(own);
        *half = (down_job){tw_view_columns(own->sums, kept, own->sums.columns),
                           own->first_column + kept, own->groups_done};
        own->sums.columns = kept;
        tw_deliver_work(thief, stealable_work(pass, half));
    }
}

/* Runs the rest of the thread's down job, and returns the number of its next one. With few tokens
 * it claims that just before the last group, in order to prefetch it. */
static int64_t finish_down_job(const moe_pass *pass, tw_job_cursor *cursor) {
    const int thread = cursor->worker->thread, groups = pass->sorted.count;
    down_job *own = &pass->down_jobs[thread];
    int64_t next = -1;
    while (own->groups_done < groups) {
        if (!pass->few_tokens)
            serve_thieves(pass, thread);
        else if (groups > 1 && own->groups_done == groups - 1)
            next = tw_claim_near_job(cursor);
        add_group(pass, own,
                  next < 0 ? rows_of_job(pass, own, own->groups_done + 1)
                           : down_rows(pass, next, 0),
                  scratch_of(pass, cursor->worker));
    }
    const tw_matrix_view out = tw_view_columns(pass->out, own->first_column, own->sums.columns);
    pass->cpu->choice.isa->kernels->copy(&out, &own->sums);
    return next < 0 ? tw_claim_near_job(cursor) : next;
}

/* The down stage, where a job accumulates `job_outputs` columns of every token. */
static void moe_down_task(void *shared, tw_worker *worker) {
    const moe_pass *pass = shared;
    tw_job_cursor cursor = {pass->node_jobs, worker};
    for (int64_t number = tw_claim_near_job(&cursor);
         number * pass->job_outputs < pass->out.columns; number = finish_down_job(pass, &cursor)) {
        const int first = (int)number * pass->job_outputs;
        const tw_matrix_view sums = tw_dense_view(
            scratch_of(pass, worker) + pass->kernel_bytes, TW_FLOAT32, pass->job_outputs,
            pass->out.rows, (int)tw_min(pass->job_outputs, pass->out.columns - first));
        memset(sums.data, 0, (size_t)(sums.rows * sums.row_stride));
        pass->down_jobs[worker->thread] = (down_job){sums, first};
    }
    while (!pass->few_tokens && tw_await_work(pass->steal_slots, pass->cpu->team.threads,
                                              &pass->steal_slots[worker->thread]))
        finish_down_job(pass, &cursor);
}

static void list_tokens(moe_pass *pass, int stage) {
    for (int i = 0; i < pass->sorted.count; i++)
        pass->tokens[stage][i] =
            tokens_of(pass, stage, i,
                      stage == DOWN ? activations_of(pass, i) : gather_group(pass, pass->x, i));
}

static void list_gate_up_jobs(moe_pass *pass) {
    pass->gate_up_jobs = 0;
    for (int i = 0; i < pass->sorted.count; i++) {
        const tw_token_group *tokens = &pass->tokens[GATE_UP][i];
        const tw_weight_rows all = rows_of(pass, GATE_UP, i);
        int rows = tw_job_rows(&pass->cpu->team, tokens->kernel, &all, tokens->x.count,
                               pass->sorted.count);
        if (pass->few_tokens) /* A job prefetches its successor only if their sizes are equal. */
            rows = (int)tw_min(rows, tw_round_up(tw_even_part(all.count, rows), 32));
        const int count = (int)tw_ceil_div(all.count, rows);
        pass->jobs[i] = (group_jobs){rows, pass->gate_up_jobs, pass->gate_up_jobs + count};
        pass->gate_up_jobs += count;
        atomic_init(&pass->unfinished[i], count);
    }
}

/* Whether a group's packed tokens are a slice of all the pass's. That holds if they are
 * consecutive, and the kernel packs each token by itself. */
static bool is_slice_of_x(const tw_token_group *group) {
    bool consecutive = true;
    for (int i = 1; i < group->x.count; i++)
        consecutive &= group->x.indices[i] == group->x.indices[0] + i;
    return consecutive && group->kernel->token_block == 1;
}

/* Packs all of x once for each bank's GEMV, or once in all if they are the same. Those copies come
 * after the groups in the list. A group that is a slice of one has no tokens of its own to pack. */
static void pack_x_once(moe_pass *pass) {
    const int count = pass->sorted.count;
    tw_token_group *groups = pass->tokens[GATE_UP], *whole = &groups[count];
    const tw_gemm_kernel *routed = pass->choices[GATE_UP][TW_ROUTED].gemv;
    for (int bank = 0; bank < TW_BANKS; bank++)
        whole[bank] = (tw_token_group){routed, {pass->x}};
    for (tw_token_group *group = groups; group < whole; group++)
        if (is_slice_of_x(group)) {
            whole[group->kernel != routed] =
                (tw_token_group){group->kernel, {pass->x, NULL, pass->x.rows}};
            group->x.count = 0;
        }
    tw_pack_groups(&pass->cpu->team, groups, count + TW_BANKS, pass->packed[GATE_UP]);
    for (tw_token_group *group = groups; group < whole; group++)
        if (group->x.count == 0)
            group->packed = whole[group->kernel != routed].packed +
                            tw_packed_bytes(group->kernel, group->x.indices[0], pass->x.columns);
}

static int node_of_rows(const moe_pass *pass, tw_weight_rows rows) {
    return tw_node_of_row(&pass->cpu->team, rows.first + rows.count / 2, rows.views[0]->rows);
}

static int node_of_gate_up_job(const void *pass, int64_t job) {
    return node_of_rows(pass, gate_up_rows(pass, job, &(int){0}));
}

static int node_of_down_job(const void *pass, int64_t job) {
    return node_of_rows(pass, down_rows(pass, job, 0));
}

/* Runs a stage whose jobs are rows of the experts' weights. */
static void run_rows(moe_pass *pass, int stage) {
    const tw_team *team = &pass->cpu->team;
    tw_node_jobs jobs;
    if (pass->few_tokens && pass->sorted.count && tw_node_of_thread(team, 0) >= 0) {
        jobs = stage == DOWN
                   ? (tw_node_jobs){team, tw_ceil_div(pass->out.columns, pass->job_outputs),
                                    node_of_down_job, pass}
                   : (tw_node_jobs){team, pass->gate_up_jobs, node_of_gate_up_job, pass};
        tw_reset_node_jobs(&jobs);
        pass->node_jobs = &jobs;
    }
    if (stage == DOWN && !pass->few_tokens)
        memset(pass->steal_slots, 0, team->threads * sizeof(tw_steal_slot));
    tw_parallel(team, team->threads, stage == DOWN ? moe_down_task : moe_gate_up_rows_task, pass);
    pass->node_jobs = NULL;
}

void tw_moe_run_stages(moe_pass *pass) {
    const tw_team *team = &pass->cpu->team;
    const int groups = pass->sorted.count;
    list_tokens(pass, DOWN);
    tw_place_groups(pass->tokens[DOWN], groups, pass->packed[DOWN]);
    if (pass->by_groups) {
        pass->gate_up_jobs = groups;
        tw_parallel(team, groups + shared_gate_jobs(pass), moe_gate_up_groups_task, pass);
    } else {
        list_tokens(pass, GATE_UP);
        list_gate_up_jobs(pass);
        if (pass->few_tokens)
            pack_x_once(pass);
        else
            tw_pack_groups(team, pass->tokens[GATE_UP], groups, pass->packed[GATE_UP]);
        run_rows(pass, GATE_UP);
        if (!pass->few_tokens)
            tw_pack_groups(team, pass->tokens[DOWN], groups, pass->packed[DOWN]);
    }
    run_rows(pass, DOWN);
}
