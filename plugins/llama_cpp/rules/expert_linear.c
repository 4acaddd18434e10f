/* The rule for a MUL_MAT_ID that no larger group takes, as with LoRA or an unusual activation:
 *
 *     out[t, j] = x[t, j] W[ids[t, j]]^T, or zero if there is no such expert
 *
 * Its weights have lost ggml's repacking, and the library has no such op. So this is a grouped GEMM
 * in one parallel region. The pairs (t, j) are sorted by expert, and a job is one tw_linear on one
 * thread: a group of an expert's pairs, by a part of its rows.
 *
 * A MUL_MAT with a matrix for each head, as in MLA, is the same with the heads as its experts. */
#include <stdatomic.h>
#include <string.h>

#include "rules.h"

enum { GROUP_PAIRS = 256, JOBS_PER_THREAD = 4, ROW_BLOCK = 64, MOST_JOB_ROWS = 1024 };

typedef struct expert_group {
    int32_t expert, first, count; /* A range of the sorted pairs. */
} expert_group;

typedef struct expert_linear {
    const plan *plan;
    const tensor *node;
    tw_weights_options matrix; /* Of the first expert. */
    int32_t *ends;             /* Of each expert's pairs. */
    int32_t *pairs;            /* t top_k + j */
    expert_group *groups;
    int64_t most_pairs; /* In a group. */
    char *buffers;      /* For each thread, a group's rows of x and then a job's results. */
    size_t x_bytes, buffer_bytes;

    /* Of the current run. */
    int64_t group_count, job_rows, row_parts;
    _Atomic int64_t claimed;
    _Atomic bool has_failed;
} expert_linear;

static int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t parts_of(int64_t whole, int64_t part) {
    return (whole + part - 1) / part;
}

/* A pair's row of x, which may be the same for all j, or of out. */
static char *row_of(const expert_linear *e, const tensor *t, int64_t pair) {
    const int64_t *ne = e->node->ne, outer = pair / ne[1];
    return (char *)t->data + outer / ne[2] * t->nb[3] + outer % ne[2] * t->nb[2] +
           pair % ne[1] % t->ne[1] * t->nb[1];
}

/* -1 if there is none. */
static int32_t expert_of(const expert_linear *e, int64_t pair) {
    const tensor *ids = e->node->src[2];
    if (!ids)
        return (int32_t)(pair / e->node->ne[1] % e->node->ne[2]);
    const int32_t id = *(const int32_t *)((const char *)ids->data + pair / ids->ne[0] * ids->nb[1] +
                                          pair % ids->ne[0] * ids->nb[0]);
    return id >= 0 && id < e->node->src[0]->ne[2] ? id : -1;
}

/* A counting sort. The groups do not depend on the threads, since their sizes choose the kernel. */
static void group_by_expert(expert_linear *e) {
    const int64_t experts = e->node->src[0]->ne[2], pairs = ggml_nrows(e->node);
    memset(e->ends, 0, (size_t)experts * sizeof *e->ends);
    for (int64_t pair = 0; pair < pairs; pair++)
        if (expert_of(e, pair) >= 0)
            e->ends[expert_of(e, pair)]++;
    e->group_count = 0;
    for (int32_t expert = 0, first = 0; expert < experts; expert++) {
        int32_t left = e->ends[expert];
        e->ends[expert] = first;
        while (left) {
            const int32_t count = (int32_t)(left / parts_of(left, e->most_pairs));
            e->groups[e->group_count++] = (expert_group){expert, first, count};
            first += count, left -= count;
        }
    }
    for (int32_t pair = 0; pair < pairs; pair++)
        if (expert_of(e, pair) >= 0)
            e->pairs[e->ends[expert_of(e, pair)]++] = pair;
        else
            memset(row_of(e, e->node, pair), 0, e->node->nb[1]);
}

static tw_status multiply(const expert_linear *e, const expert_group *own, int64_t first_row,
                          char *buffer) {
    const tensor *stack = e->node->src[0], *x = e->node->src[1];
    const int32_t *pairs = e->pairs + own->first;
    const int64_t rows = lesser(e->job_rows, stack->ne[1] - first_row);
    const size_t x_bytes = (size_t)x->ne[0] * sizeof(float);
    float *results = (float *)(buffer + e->x_bytes);
    for (int32_t i = 0; i < own->count; i++)
        memcpy(buffer + i * x_bytes, row_of(e, x, pairs[i]), x_bytes);

    tw_weights_options part = e->matrix;
    part.data.data = (char *)stack->data + own->expert * stack->nb[2] + first_row * stack->nb[1];
    part.data.shape[0] = rows;
    tw_weights *weights;
    tw_status status = tw_weights_create(e->plan->workers.alone, &part, &weights);
    const tw_linear_args product = {
        sizeof product, .x = tw_dense_tensor(buffer, TW_FLOAT32, SHAPE(own->count, x->ne[0])),
        .out = tw_dense_tensor(results, TW_FLOAT32, SHAPE(own->count, rows)), .weights = weights};
    if (status == TW_OK)
        status = tw_linear(e->plan->workers.alone, &product);
    tw_weights_destroy(weights);
    for (int32_t i = 0; i < own->count; i++)
        memcpy((float *)row_of(e, e->node, pairs[i]) + first_row, results + i * rows,
               (size_t)rows * sizeof(float));
    return status;
}

static void run_jobs(void *data, int32_t thread) {
    expert_linear *e = data;
    for (int64_t job; (job = e->claimed++) < e->group_count * e->row_parts;)
        if (multiply(e, &e->groups[job / e->row_parts], job % e->row_parts * e->job_rows,
                     e->buffers + thread * e->buffer_bytes) != TW_OK)
            e->has_failed = true;
}

static bool run_expert_linear(void *data) {
    expert_linear *e = data;
    const workers *all = &e->plan->workers;
    const int64_t rows = e->node->ne[0];
    group_by_expert(e);
    if (!e->group_count)
        return true;
    const int64_t for_threads = parts_of((int64_t)JOBS_PER_THREAD * all->threads, e->group_count);
    const int64_t for_buffers = parts_of(rows, MOST_JOB_ROWS);
    const int64_t parts = for_threads > for_buffers ? for_threads : for_buffers;
    e->job_rows = parts_of(rows, parts * ROW_BLOCK) * ROW_BLOCK;
    e->row_parts = parts_of(rows, e->job_rows);
    e->claimed = 0;
    e->has_failed = false;
    host_executor(all->host, run_jobs, e, all->threads);
    return !e->has_failed;
}

void match_expert_linear(group *g, const tensor *last) {
    const tensor *stack = last->src[0], *x = last->src[1], *ids = last->src[2];
    const int64_t pairs = ggml_nrows(last), experts = stack->ne[2];
    expert_linear e = {g->plan, last, {sizeof e.matrix}};
    require(g, ids || (stack->op == GGML_OP_NONE && experts > 1 && experts == x->ne[2]),
            other_pattern);
    /* This borrows the whole stack only to have it checked. */
    if (!weights_of(g, stack, true) || !host_weight_format(stack->type, &e.matrix))
        return;
    /* Each job would check the grid again. */
    require(g, !e.matrix.grid.data, "ggml never repacks its weights' type");
    require(g, x->type == GGML_TYPE_F32 && x->nb[0] == sizeof(float) && pairs <= INT32_MAX,
            "its input is not rows of float32");
    address_of(g, x), address_of(g, last);
    if (ids)
        address_of(g, ids);
    tw_tensor first = axes_of(g, stack);
    first.shape[1] = 1;
    e.matrix.data = reshaped(g, first, 2, &first.shape[2]);

    e.most_pairs = lesser(ids ? last->ne[2] : pairs / experts, GROUP_PAIRS);
    e.x_bytes = GGML_PAD((size_t)(e.most_pairs * x->ne[0]) * sizeof(float), 128);
    e.buffer_bytes = e.x_bytes + (size_t)e.most_pairs * MOST_JOB_ROWS * sizeof(float);
    e.buffers = arena_allocate(g, (size_t)g->plan->workers.threads * e.buffer_bytes);
    e.ends = allocate(g, (size_t)(experts + pairs) * sizeof *e.ends, NULL);
    e.pairs = e.ends ? e.ends + experts : NULL;
    e.groups = allocate(g, (size_t)(experts + pairs / e.most_pairs) * sizeof *e.groups, NULL);
    add_hook(g, &g->task, run_expert_linear, &e, sizeof e);
}
