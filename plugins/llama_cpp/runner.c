/* llama.cpp runs a decode graph again until a shape changes. The first run makes the plan's calls
 * one by one. Before the second, each step's calls are recorded as a program. Prefill is never
 * recorded, since a program holds scratch of its own and would save nothing there. */
#include "runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan.h"
#include "report.h"

enum {
    MOST_PLANS = 256, /* Beside a GPU, each layer's share is a graph of its own. */
    MOST_RECORDED_TOKENS = 64,
};

typedef struct kept_plan {
    plan *plan;
    uint64_t id;
    bool has_run;
} kept_plan;

struct runner {
    host_backend *host;
    report *report;                           /* NULL unless it logs. */
    tw_context *contexts[TW_MAX_THREADS + 1]; /* By their threads. Prefill may have more. */
    arena arena;
    kept_plan kept[MOST_PLANS]; /* The oldest first. */
    int count, nodes_left;
};

static bool rounds = true, logs, has_amx;
static char settings[100];

static bool read_switch(const char *name, bool *is_on) {
    const char *value = getenv(name);
    if (value && *value)
        *is_on = strcmp(value, "1") == 0;
    return !value || !*value || *is_on || strcmp(value, "0") == 0;
}

static tw_status create_context(host_backend *host, int threads, tw_context **context) {
    const tw_context_options options = {
        sizeof options, .threads = threads, .executor = host_executor, .executor_data = host,
        .round_activations = rounds ? TW_ROUND_TO_INT8 | TW_ROUND_TO_BFLOAT16 : 0};
    return tw_context_create(&options, context);
}

const char *runner_read_settings(void) {
    if (!read_switch("TILEWRIGHT_LLAMA_ROUND", &rounds))
        return "TILEWRIGHT_LLAMA_ROUND is neither 0 nor 1";
    if (!read_switch("TILEWRIGHT_LLAMA_LOG", &logs))
        return "TILEWRIGHT_LLAMA_LOG is neither 0 nor 1";
    tw_context *context;
    tw_context_info info = {sizeof info};
    if (create_context(NULL, 1, &context) != TW_OK)
        return tw_last_error();
    tw_context_get_info(context, &info);
    const bool has_vectors = strcmp(info.isa, "portable") != 0;
    has_amx = strncmp(info.isa, "amx", 3) == 0;
    snprintf(settings, sizeof settings, "on %s, with the rounding of activations %s", info.isa,
             rounds ? "on" : "off");
    tw_context_destroy(context);
    return has_vectors ? NULL : "Tilewright has no vector kernels for this processor";
}

const char *runner_settings(void) {
    return settings;
}

runner *runner_create(host_backend *host, bool may_log) {
    runner *r = calloc(1, sizeof *r);
    if (r) {
        r->host = host;
        r->report = logs && may_log ? report_create() : NULL;
    }
    return r;
}

static void drop_plan(runner *r, int number) {
    plan_free(r->kept[number].plan);
    memmove(&r->kept[number], &r->kept[number + 1],
            (size_t)(--r->count - number) * sizeof *r->kept);
}

void runner_free(runner *r) {
    while (r->count)
        drop_plan(r, r->count - 1);
    for (int threads = 0; threads <= TW_MAX_THREADS; threads++)
        tw_context_destroy(r->contexts[threads]);
    free(r->report);
    free(r->arena.data);
    free(r);
}

int runner_nodes_left(const runner *r) {
    return r->nodes_left;
}

static bool run_hooks(const hook *list) {
    while (list && list->run(list->data))
        list = list->next;
    return !list;
}

/* Nobody says when a graph is gone. But a new one is built in the memory of the last, so a plan is
 * dropped once another graph's list of nodes lies where its own did. */
static void drop_dead_plans(runner *r, graph *whole) {
    const uintptr_t first = (uintptr_t)ggml_graph_nodes(whole);
    const uintptr_t end = first + (size_t)ggml_graph_n_nodes(whole) * sizeof(tensor *);
    for (int i = r->count - 1; i >= 0; i--) {
        const plan *old = r->kept[i].plan;
        const uintptr_t start = (uintptr_t)old->nodes;
        if (!r->kept[i].id ||
            (start < end && first < start + (size_t)old->count * sizeof(tensor *)))
            drop_plan(r, i);
    }
    if (r->count == MOST_PLANS)
        drop_plan(r, 0);
}

/* Plans hold addresses in the arena, so all of them go when it grows. */
static plan *make_plan(runner *r, graph *whole, workers all) {
    plan *new;
    while ((new = plan_create(whole, all, &r->arena)) && r->arena.wanted > r->arena.bytes) {
        plan_free(new);
        while (r->count)
            drop_plan(r, r->count - 1);
        free(r->arena.data);
        r->arena.data = aligned_alloc(128, r->arena.wanted);
        r->arena.bytes = r->arena.wanted = r->arena.data ? r->arena.wanted : 0;
        if (!r->arena.data)
            return NULL;
    }
    return new;
}

static kept_plan *find_plan(runner *r, graph *whole, workers all) {
    const uint64_t id = host_graph_id(whole);
    for (kept_plan *kept = r->kept; id && kept < r->kept + r->count; kept++)
        if (kept->id == id && kept->plan->workers.threads == all.threads &&
            run_hooks(kept->plan->guards))
            return kept;
    drop_dead_plans(r, whole);
    plan *new = make_plan(r, whole, all);
    if (!new)
        return NULL;
    r->kept[r->count] = (kept_plan){new, id};
    return &r->kept[r->count++];
}

static tw_status record(tw_context *context, step *s) {
    tw_status status = tw_program_create(context, &s->program);
    for (const call *next = s->calls; next && status == TW_OK; next = next->next)
        status = make_call(tw_program_recorder(s->program), next);
    if (status != TW_OK) {
        tw_program_destroy(s->program);
        s->program = NULL;
    }
    return status;
}

static enum ggml_status fail(const char *cause) {
    fprintf(stderr, "tilewright: a graph failed: %s\n", cause);
    return GGML_STATUS_FAILED;
}

static enum ggml_status status_after(host_backend *host, tw_status result) {
    const enum ggml_status status = host_take_status(host);
    return result == TW_OK ? status : fail(tw_last_error());
}

/* An abort takes effect between two calls, or after a program. */
static enum ggml_status run_step(workers all, const graph *whole, step *s, bool records) {
    enum ggml_status status = s->node_count
                                  ? host_run_nodes(all.host, whole, s->nodes, s->node_count)
                                  : GGML_STATUS_SUCCESS;
    if (status == GGML_STATUS_SUCCESS && s->task) {
        const bool is_done = run_hooks(s->task);
        status = host_take_status(all.host);
        if (!is_done)
            return fail("there is no memory for a product");
    }
    if (status != GGML_STATUS_SUCCESS)
        return status;
    if (records && !s->program && s->call_count > 1 && record(all.together, s) != TW_OK)
        return fail(tw_last_error());
    if (s->program)
        return status_after(all.host, tw_program_run(s->program, NULL));
    for (const call *next = s->calls; next && status == GGML_STATUS_SUCCESS; next = next->next)
        status = status_after(all.host, make_call(all.together, next));
    return status;
}

/* NULL if it cannot be made. With one thread it never calls the executor. */
static tw_context *context_for(runner *r, int threads) {
    if (!r->contexts[threads])
        create_context(r->host, threads, &r->contexts[threads]);
    return r->contexts[threads];
}

enum ggml_status runner_compute(runner *r, graph *whole, int threads) {
    threads = threads < TW_MAX_THREADS ? threads : TW_MAX_THREADS;
    const workers all = {r->host, threads, context_for(r, threads), context_for(r, 1),
                         rounds && has_amx};
    if (!all.together || !all.alone)
        return fail(tw_last_error());
    kept_plan *kept = find_plan(r, whole, all);
    if (!kept)
        return fail("there is no memory for its plan");
    const plan *p = kept->plan;
    if (!run_hooks(p->preparations))
        return fail("its recurrent states could not be moved");

    const bool records = kept->has_run && p->tokens <= MOST_RECORDED_TOKENS;
    enum ggml_status status = GGML_STATUS_SUCCESS;
    r->nodes_left = 0;
    for (step *s = p->steps; s < p->steps + p->step_count && status == GGML_STATUS_SUCCESS; s++) {
        r->nodes_left += s->node_count;
        status = run_step(all, whole, s, records);
    }
    if (r->report && status == GGML_STATUS_SUCCESS)
        report_run(r->report, p);
    kept->has_run = true;
    return status;
}
