/* Goes through a graph from its last node to its first, and tries the rules on each node that is
 * still free. A rule follows edges back from that node, so the largest groups are found first. */
#include "plan.h"

#include <stdlib.h>

#include "rules/rules.h"
#include "spare.h"

static const struct rule {
    const char *name;
    enum ggml_op last; /* The op that its group ends in. */
    void (*match)(group *g, const tensor *last);
} rules[] = {
    {"GDN layer", GGML_OP_MUL, match_gdn_layer},
    {"KDA layer", GGML_OP_CONT, match_kda_layer},
    {"KDA layer", GGML_OP_MUL, match_kda_layer},
    {"Mamba-2 layer", GGML_OP_MUL, match_mamba2_layer},
    {"attention layer", GGML_OP_MUL, match_attention_layer},
    {"attention layer", GGML_OP_FLASH_ATTN_EXT, match_attention_layer},
    {"residual and norm", GGML_OP_MUL, match_residual_norm},
    {"norm", GGML_OP_MUL, match_norm},
    {"MoE", GGML_OP_ADD, match_moe_with_shared_expert},
    {"MoE", GGML_OP_ADD, match_moe},
    {"experts", GGML_OP_MUL_MAT_ID, match_experts},
    {"expert linear", GGML_OP_MUL_MAT_ID, match_expert_linear},
    {"MLP", GGML_OP_MUL_MAT, match_mlp},
    {"GDN layer", GGML_OP_MUL_MAT, match_gdn_layer},
    {"Mamba-2 layer", GGML_OP_MUL_MAT, match_mamba2_layer},
    {"attention layer", GGML_OP_MUL_MAT, match_attention_layer},
    {"linear", GGML_OP_MUL_MAT, match_linear},
    {"head linear", GGML_OP_MUL_MAT, match_expert_linear},
    {"linear", GGML_OP_ADD, match_linear},
    {"attention", GGML_OP_FLASH_ATTN_EXT, match_attention},
    {"delta rule", GGML_OP_GATED_DELTA_NET, match_delta_rule},
    {"embedding", GGML_OP_GET_ROWS, match_embedding},
};

tw_status make_call(tw_context *context, const call *c) {
    switch (c->op) {
#define CASE(name)                                                                                 \
    case OP_##name:                                                                                \
        return tw_##name(context, c->arguments);
        OPS(CASE)
#undef CASE
    }
    return TW_INVALID_ARGUMENT;
}

typedef struct allocation {
    struct allocation *next;
    void (*release)(void *memory);
    max_align_t memory[];
} allocation;

void *plan_allocate(plan *p, size_t bytes, void (*release)(void *memory)) {
    allocation *new = calloc(1, sizeof *new + bytes);
    if (!new)
        return NULL;
    *new = (allocation){p->allocations, release};
    p->allocations = new;
    return new->memory;
}

void plan_free(plan *p) {
    if (!p)
        return;
    for (int i = 0; i < p->step_count; i++)
        tw_program_destroy(p->steps[i].program);
    for (allocation *next, *old = p->allocations; old; old = next) {
        next = old->next;
        if (old->release)
            old->release(old->memory);
        free(old);
    }
    free(p);
}

bool is_view(const tensor *node) {
    return node->op == GGML_OP_RESHAPE || node->op == GGML_OP_VIEW || node->op == GGML_OP_PERMUTE ||
           node->op == GGML_OP_TRANSPOSE;
}

bool is_idle(const tensor *node) {
    return node->op == GGML_OP_NONE || is_view(node) || ggml_is_empty(node) ||
           !(node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

/* Only a whole group shows what memory is spare, so a large one is matched again to use it. */
static void match(group *g, const struct rule *rule) {
    enum { FEW_TOKENS = 16 };
    const tensor *node = g->plan->nodes[g->last];
    group again = *g;
    if (take(g, node, node->op))
        rule->match(g, node);
    if (g->refusal || !g->arena_bytes || g->plan->tokens <= FEW_TOKENS)
        return;
    find_spare_memory(g, &again.spare);
    *g = again;
    if (take(g, node, node->op))
        rule->match(g, node);
}

/* `checker` is a program that is never run: recording a call on it checks the call. */
static void try_rules(plan *p, int last, tw_program *checker) {
    const tensor *node = p->nodes[last];
    const outcome *result = &p->outcomes[last];
    for (size_t i = 0; i < sizeof rules / sizeof *rules && !result->rule; i++) {
        if (node->op != rules[i].last)
            continue;
        group g = {p, last};
        match(&g, &rules[i]);
        commit(&g, rules[i].name, tw_program_recorder(checker));
        for (int n = 0; g.refusal && g.refusal != other_pattern && n < g.count; n++)
            p->outcomes[g.members[n].node].reason = g.refusal;
    }
}

static void list_steps(plan *p, tensor **left) {
    step *now = NULL;
    call **end = NULL;
    for (int i = 0; i < p->count; i++) {
        const outcome *result = &p->outcomes[i];
        const bool is_left = !result->rule && !is_idle(p->nodes[i]);
        if (!is_left && !result->task && !result->calls)
            continue;
        if (!now || ((is_left || result->task) && (now->task || now->calls))) {
            *(now = &p->steps[p->step_count++]) = (step){left};
            end = &now->calls;
        }
        if (is_left)
            *left++ = p->nodes[i], now->node_count++;
        if (result->task)
            now->task = result->task;
        for (call *next = result->calls; next; next = next->next)
            *end = next, end = &next->next, now->call_count++;
    }
}

plan *plan_create(graph *whole, workers all, arena *scratch) {
    plan *new = calloc(1, sizeof *new);
    if (!new)
        return NULL;
    *new = (plan){whole, ggml_graph_nodes(whole), ggml_graph_n_nodes(whole), .workers = all,
                  .arena = scratch};
    const size_t count = (size_t) new->count;
    new->outcomes = plan_allocate(new, count * sizeof *new->outcomes, NULL);
    new->steps = plan_allocate(new, count * sizeof *new->steps, NULL);
    tensor **left = (tensor **)plan_allocate(new, count * sizeof(tensor *), NULL);
    tw_program *checker = NULL;
    if (!new->outcomes || !new->steps || !left ||
        tw_program_create(all.together, &checker) != TW_OK) {
        plan_free(new);
        return NULL;
    }
    for (int last = new->count - 1; last >= 0; last--) {
        const tensor *node = new->nodes[last];
        const int64_t tokens = node->op == GGML_OP_MUL_MAT      ? node->ne[1]
                               : node->op == GGML_OP_MUL_MAT_ID ? node->ne[2]
                                                                : 0;
        new->tokens = tokens > new->tokens ? tokens : new->tokens;
        if (!is_idle(node))
            try_rules(new, last, checker);
    }
    tw_program_destroy(checker);
    list_steps(new, left);
    return new;
}
