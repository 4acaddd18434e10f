/* A plan says how to run one graph: which groups of nodes become Tilewright calls, and which nodes
 * are left to ggml. It holds addresses, so it lasts only as long as the graph's allocation. */
#pragma once

#include "host.h"

/* clang-format off */
#define OPS(X) \
    X(add_rmsnorm) X(attention) X(causal_conv1d) X(embedding) X(gated_rmsnorm) \
    X(gdn_decode) X(gdn_layer) X(gdn_prefill) X(glu) X(kda_decode) \
    X(kda_prefill) X(mamba2_layer) X(moe) X(moe_route) X(multi_linear) \
    X(output_gate) X(qk_rope) X(rmsnorm)
/* clang-format on */

typedef enum library_op {
#define NAME(name) OP_##name,
    OPS(NAME)
#undef NAME
} library_op;

typedef struct call {
    struct call *next;
    library_op op;
    const void *arguments;
} call;

tw_status make_call(tw_context *context, const call *c);

/* Work that is no call of the library, and that returns whether it succeeded. Guards and
 * preparations come before any node runs, and a guard fails if the plan does not fit what the
 * graph's inputs now hold. A task computes a node, and fails if there is no memory. */
typedef struct hook {
    struct hook *next;
    bool (*run)(void *data);
    void *data;
} hook;

/* Some nodes for ggml, then perhaps a task, and then some calls. */
typedef struct step {
    tensor **nodes;
    int node_count, call_count;
    const hook *task;
    call *calls;
    tw_program *program;
} step;

/* What became of one node. */
typedef struct outcome {
    const char *rule;   /* That took it, or NULL. */
    const char *reason; /* Why the last rule that looked at it did not, or NULL. */
    const hook *task;   /* This and the calls belong to the group that ends here. */
    call *calls;
} outcome;

/* Memory for the values inside a group. Groups run one after another, so they all share it. */
typedef struct arena {
    char *data;
    size_t bytes, wanted;
} arena;

/* ggml's threads. */
typedef struct workers {
    host_backend *host;
    int threads;
    tw_context *together; /* Its calls run on all of them. */
    tw_context *alone;    /* Its calls run on the thread that makes them. */
    bool rounds_on_amx;
} workers;

typedef struct plan {
    const graph *graph;
    tensor **nodes;
    int count;
    outcome *outcomes;

    workers workers;
    arena *arena;
    step *steps;
    int step_count;
    int64_t tokens; /* The most rows in any product. */
    /* Guards write only the plan's own memory. Preparations run once all of those have passed. */
    hook *guards, *preparations;

    struct key_lists *key_lists;
    struct allocation *allocations;
} plan;

/* Returns NULL if there is no memory. The plan is only good if `scratch` was large enough. Its
 * guards have passed. */
plan *plan_create(graph *whole, workers all, arena *scratch);
void plan_free(plan *p);

/* Zeroed memory that is freed with the plan, or NULL. `release` may be NULL, and is called on the
 * memory first. */
void *plan_allocate(plan *p, size_t bytes, void (*release)(void *memory));

/* Whether a node computes nothing: it is a view, is empty, or is not asked for. */
bool is_idle(const tensor *node);
bool is_view(const tensor *node);
