#include "spare.h"

static byte_range range_of(const tensor *t) {
    return (byte_range){(uintptr_t)t->data, (uintptr_t)t->data + ggml_nbytes(t)};
}

/* A full list loses the range, which is safe. */
static void append(spare_memory *spare, byte_range range) {
    if (range.start < range.end && spare->count < MAX_SPARE_RANGES)
        spare->ranges[spare->count++] = range;
}

/* Joins the range with those that it touches. */
static void include(spare_memory *spare, byte_range range) {
    for (int i = spare->count - 1; i >= 0; i--) {
        const byte_range old = spare->ranges[i];
        if (old.start <= range.end && range.start <= old.end) {
            range.start = old.start < range.start ? old.start : range.start;
            range.end = old.end > range.end ? old.end : range.end;
            spare->ranges[i] = spare->ranges[--spare->count];
        }
    }
    append(spare, range);
}

static void exclude(spare_memory *spare, byte_range range) {
    for (int i = spare->count - 1; i >= 0; i--) {
        const byte_range old = spare->ranges[i];
        if (old.start < range.end && range.start < old.end) {
            spare->ranges[i] = spare->ranges[--spare->count];
            append(spare, (byte_range){old.start, range.start});
            append(spare, (byte_range){range.end, old.end});
        }
    }
}

static bool is_never_made(const group *g, const tensor *t) {
    for (const member *m = g->members; m < g->members + g->count; m++)
        if (g->plan->nodes[m->node] == t)
            return !m->is_kept && !t->view_src;
    return false;
}

void find_spare_memory(const group *g, spare_memory *spare) {
    tensor **nodes = g->plan->nodes;
    const member *end = g->members + g->count;
    int first = g->last;
    for (const member *m = g->members; m < end; m++) {
        const tensor *node = nodes[m->node];
        if (is_never_made(g, node) && node->buffer && ggml_backend_buffer_is_host(node->buffer))
            include(spare, range_of(node));
        first = m->node < first ? m->node : first;
    }
    for (int number = first; number <= g->last; number++)
        if (!is_never_made(g, owner_of(nodes[number])))
            exclude(spare, range_of(owner_of(nodes[number])));
    for (const member *m = g->members; m < end; m++)
        for (int i = 0; i < GGML_MAX_SRC; i++) {
            const tensor *read = nodes[m->node]->src[i];
            if (read && !is_never_made(g, owner_of(read)))
                exclude(spare, range_of(owner_of(read)));
        }
}
