#include "group.h"

#include <string.h>

const char other_pattern[] = "";

const tensor *under_views(const tensor *t) {
    while (is_view(t))
        t = t->src[0];
    return t;
}

bool is_all_of(const tensor *t, const tensor *whole) {
    return t && whole &&
           (t == whole || (under_views(t) == under_views(whole) && t->data == whole->data &&
                           ggml_nelements(t) == ggml_nelements(whole) && ggml_is_contiguous(t) &&
                           ggml_is_contiguous(whole)));
}

int number_of(const group *g, const tensor *t) {
    int number = t->op == GGML_OP_NONE ? -1 : g->last;
    while (number >= 0 && g->plan->nodes[number] != t)
        number--;
    return number;
}

static member *find_member(group *g, const tensor *t) {
    for (member *m = g->members; m < g->members + g->count; m++)
        if (g->plan->nodes[m->node] == t)
            return m;
    return NULL;
}

static void add_member(group *g, const tensor *t) {
    const int number = find_member(g, t) ? -1 : number_of(g, t);
    if (number >= 0 && require(g, g->count < MAX_MEMBERS, "its group has too many nodes"))
        g->members[g->count++] = (member){number, number == g->last};
}

/* Views of leaves need not be members, since their uses do not matter. */
static const tensor *follow_views(group *g, const tensor *t) {
    const tensor *under = under_views(t);
    for (; t != under && under->op != GGML_OP_NONE; t = t->src[0])
        add_member(g, t);
    return under;
}

const tensor *take_viewed(group *g, const tensor *t, enum ggml_op op) {
    if (!require(g, comes_from(t, op), other_pattern))
        return NULL;
    const tensor *node = follow_views(g, t);
    add_member(g, node);
    const member *m = find_member(g, node);
    require(g, m && !g->plan->outcomes[m->node].rule, other_pattern);
    require(g, node->flags & GGML_TENSOR_FLAG_COMPUTE, other_pattern);
    require(g, host_knows_node(node), "a node has an option that Tilewright lacks");
    return g->refusal ? NULL : node;
}

const tensor *take(group *g, const tensor *t, enum ggml_op op) {
    const tensor *node = take_viewed(g, t, op);
    require(g, is_all_of(t, node), other_pattern);
    return require(g, node && node->type == GGML_TYPE_F32, "it is not float32") ? node : NULL;
}

const tensor *take_unary(group *g, const tensor *t, enum ggml_unary_op op) {
    const tensor *node = take(g, t, GGML_OP_UNARY);
    return require(g, node && ggml_get_unary_op(node) == op, other_pattern) ? node->src[0] : NULL;
}

void keep(group *g, const tensor *node) {
    member *m = find_member(g, node);
    if (require(g, m, other_pattern))
        m->is_kept = true;
}

/* The arena may be too small, and the plan is then made again. An address is never NULL. */
char *arena_allocate(group *g, size_t bytes) {
    enum { ALIGNMENT = 128 };
    for (byte_range *left = g->spare.ranges; left < g->spare.ranges + g->spare.count; left++) {
        const uintptr_t start = GGML_PAD(left->start, ALIGNMENT);
        if (start + bytes <= left->end) {
            left->start = start + bytes;
            return (char *)start;
        }
    }
    const arena *a = g->plan->arena;
    const uintptr_t address = (a->data ? (uintptr_t)a->data : (uintptr_t)a) + g->arena_bytes;
    g->arena_bytes += GGML_PAD(bytes, ALIGNMENT);
    return (char *)address;
}

void move_to_arena(group *g, const tensor *node) {
    member *m = find_member(g, node);
    if (require(g, m && !m->is_kept && !m->moved_to, other_pattern))
        m->moved_to = arena_allocate(g, ggml_nbytes(node));
}

void keep_in_bfloat16(group *g, const tensor *node) {
    member *m = find_member(g, node);
    if (require(g, m && m->moved_to, other_pattern))
        m->is_bfloat16 = true;
}

void prefer_bfloat16(group *g, const tensor *node, const tensor *product) {
    enum { FEW_TOKENS = 64 };
    if (!g->refusal && g->plan->workers.rounds_on_amx && product->src[0]->type != GGML_TYPE_F32 &&
        ggml_nrows(product) > FEW_TOKENS)
        keep_in_bfloat16(g, node);
}

bool is_in_arena(group *g, const tensor *t) {
    const member *m = find_member(g, under_views(t));
    return m && m->moved_to;
}

bool is_in_bfloat16(group *g, const tensor *t) {
    const member *m = find_member(g, under_views(t));
    return m && m->is_bfloat16;
}

char *address_of(group *g, const tensor *t) {
    if (!require(g, t, other_pattern))
        return NULL;
    const tensor *under = follow_views(g, t);
    const member *m = find_member(g, under);
    if (m && m->moved_to)
        return (char *)((uintptr_t)m->moved_to +
                        (((uintptr_t)t->data - (uintptr_t)under->data) >> m->is_bfloat16));
    require(g, !m || m->is_kept, other_pattern);
    ggml_backend_buffer_t buffer = owner_of(t)->buffer;
    require(g, t->data && (!buffer || ggml_backend_buffer_is_host(buffer)),
            "a tensor is in a buffer with a private layout");
    return t->data;
}

void *allocate(group *g, size_t bytes, void (*release)(void *memory)) {
    void *memory = g->refusal ? NULL : plan_allocate(g->plan, bytes, release);
    require(g, memory, "there is no memory");
    return memory;
}

int find_writer(const group *g, const tensor *owner, int before) {
    int number = before - 1;
    while (number >= 0 &&
           (g->plan->nodes[number]->view_src != owner || is_view(g->plan->nodes[number])))
        number--;
    return number;
}

bool is_input(const group *g, const tensor *t) {
    return t && t->data && number_of(g, owner_of(t)) < 0 &&
           find_writer(g, owner_of(t), g->last) < 0;
}

bool is_constant(const tensor *t) {
    return t && t->op == GGML_OP_NONE && t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) &&
           t->buffer && ggml_backend_buffer_is_host(t->buffer) &&
           ggml_backend_buffer_get_usage(t->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

static void *copy_of(group *g, const void *data, size_t bytes) {
    void *copy = allocate(g, bytes, NULL);
    return copy ? memcpy(copy, data, bytes) : NULL;
}

void add_call(group *g, library_op op, const void *arguments) {
    const call new = {NULL, op, copy_of(g, arguments, *(const size_t *)arguments)};
    call **end = &g->calls;
    while (*end)
        end = &(*end)->next;
    *end = copy_of(g, &new, sizeof new);
}

void add_hook(group *g, hook **list, bool (*run)(void *data), const void *data, size_t bytes) {
    const hook new = {*list, run, copy_of(g, data, bytes)};
    *list = copy_of(g, &new, sizeof new);
}

/* A result that does not reach ggml's memory must have no reader outside the group. */
static void check_uses(group *g) {
    tensor **nodes = g->plan->nodes;
    for (const member *m = g->members; m < g->members + g->count; m++) {
        const tensor *node = nodes[m->node];
        const member *maker = find_member(g, under_views(node));
        if (!maker || maker->is_kept)
            continue;
        int uses = 0;
        for (const member *reader = g->members; reader < g->members + g->count; reader++)
            for (int i = 0; i < GGML_MAX_SRC; i++)
                uses += nodes[reader->node]->src[i] == node;
        require(g,
                uses == host_use_count(g->plan->graph, m->node) &&
                    !(node->flags & GGML_TENSOR_FLAG_OUTPUT),
                "a result inside its group is needed outside it");
    }
}

bool overlap(const tensor *a, const tensor *b) {
    const uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
    return x < y + ggml_nbytes(b) && y < x + ggml_nbytes(a);
}

/* ggml's allocator reuses memory on the assumption that nodes run in order, and a member runs late.
 * So no node that it passes may write what it reads, or touch what it writes. */
static void check_passing(group *g, const member *m, const tensor *passed) {
    const tensor *node = g->plan->nodes[m->node];
    bool conflicts = m->is_kept && overlap(node, passed);
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const tensor *read = node->src[i];
        conflicts |= read && !find_member(g, under_views(read)) && overlap(read, passed);
        conflicts |= m->is_kept && passed->src[i] && overlap(node, passed->src[i]);
    }
    require(g, !conflicts, "another node runs in the middle of its group, on the same memory");
}

static void check_order(group *g) {
    tensor **nodes = g->plan->nodes;
    int first = g->last;
    for (const member *m = g->members; m < g->members + g->count; m++)
        if (m->node < first && !is_idle(nodes[m->node]))
            first = m->node;
    for (int passed = first; passed < g->last; passed++) {
        if (is_idle(nodes[passed]) || find_member(g, nodes[passed]))
            continue;
        for (const member *m = g->members; m < g->members + g->count; m++)
            if (m->node < passed && !is_idle(nodes[m->node]))
                check_passing(g, m, nodes[passed]);
    }
}

static void prepend_hooks(hook **list, hook *hooks) {
    for (hook *next; hooks; hooks = next) {
        next = hooks->next;
        hooks->next = *list;
        *list = hooks;
    }
}

void refuse_as_library(group *g) {
    const char *message = tw_last_error();
    require(g, false, copy_of(g, message, strlen(message) + 1));
}

void commit(group *g, const char *rule, tw_context *checker) {
    plan *p = g->plan;
    if (g->refusal)
        return;
    check_uses(g);
    check_order(g);
    for (const hook *guard = g->guards; guard && !g->refusal; guard = guard->next)
        require(g, guard->run(guard->data), "its indices differ from each other");
    if (!g->refusal && g->arena_bytes > p->arena->wanted)
        p->arena->wanted = g->arena_bytes;
    const bool fits = g->arena_bytes <= p->arena->bytes;
    for (const call *c = g->calls; c && fits && !g->refusal; c = c->next)
        if (make_call(checker, c) != TW_OK)
            refuse_as_library(g);
    if (g->refusal)
        return;
    for (const member *m = g->members; m < g->members + g->count; m++)
        if (!is_view(p->nodes[m->node]))
            p->outcomes[m->node].rule = rule;
    p->outcomes[g->last].task = g->task;
    p->outcomes[g->last].calls = g->calls;
    prepend_hooks(&p->guards, g->guards);
    prepend_hooks(&p->preparations, g->preparations);
}
