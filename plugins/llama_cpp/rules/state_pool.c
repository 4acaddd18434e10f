#include "state_pool.h"

#include <stdlib.h>
#include <string.h>

/* The rows that `from` names become those from `first` on. */
typedef struct row_moves {
    const int32_t *from;
    int64_t first, count;
} row_moves;

typedef struct pool_update {
    char *rows, *cleared;
    size_t row_bytes, cleared_bytes;
    int64_t row_count;
    row_moves moves[2]; /* The batch's, and the others'. */
} pool_update;

/* Copies the rows that move into `held` or out of it, or with NULL only counts them. Returns their
 * number, or -1 if one lies outside the pool. */
static int64_t visit_moving_rows(const pool_update *u, char *held, bool is_writing) {
    int64_t count = 0;
    for (const row_moves *m = u->moves; m < u->moves + 2; m++)
        for (int64_t i = 0; i < m->count; i++) {
            if (m->from[i] < 0 || m->from[i] >= u->row_count)
                return -1;
            if (m->from[i] == m->first + i)
                continue;
            if (held && is_writing)
                memcpy(u->rows + (m->first + i) * u->row_bytes, held + count * u->row_bytes,
                       u->row_bytes);
            else if (held)
                memcpy(held + count * u->row_bytes, u->rows + m->from[i] * u->row_bytes,
                       u->row_bytes);
            count++;
        }
    return count;
}

/* Rows may swap places, so all are read before any is written. */
static bool update_pool(void *data) {
    const pool_update *u = data;
    if (u->cleared)
        memset(u->cleared, 0, u->cleared_bytes);
    const int64_t count = visit_moving_rows(u, NULL, false);
    char *held = count > 0 ? malloc(count * u->row_bytes) : NULL;
    if (!held)
        return count == 0;
    visit_moving_rows(u, held, false);
    visit_moving_rows(u, held, true);
    free(held);
    return true;
}

static bool touches(const tensor *node, const tensor *pool) {
    bool does = node->view_src == pool;
    for (int i = 0; i < GGML_MAX_SRC; i++)
        does |= node->src[i] && owner_of(node->src[i]) == pool;
    return does && !is_view(node);
}

/* The number of the row of `whole` at which `part` starts, if it is some whole rows. */
static int64_t first_row(group *g, const tensor *part, const tensor *whole) {
    const size_t offset = (size_t)((const char *)part->data - (const char *)whole->data);
    require(g,
            part->type == GGML_TYPE_F32 && ggml_is_contiguous(part) && offset % whole->nb[1] == 0 &&
                ggml_nelements(part) % whole->ne[0] == 0,
            other_pattern);
    return (int64_t)(offset / whole->nb[1]);
}

/* The whole rows of which `all` are the parts, in order. */
static tensor joined_parts(group *g, const tensor *const *all, int parts, int64_t row_length) {
    tensor rows = *all[0];
    for (int i = 1; i < parts; i++)
        require(g,
                ggml_are_same_shape(all[i], &rows) && ggml_are_same_stride(all[i], &rows) &&
                    all[i]->data == (char *)rows.data + i * rows.ne[1] * rows.nb[1] &&
                    parts * rows.ne[0] * rows.ne[1] == row_length,
                other_pattern);
    rows.ne[1] *= parts;
    return rows;
}

/* The moves that take the rows that `ids` names, from its element `first` on, to `to`. */
static row_moves moves_to(group *g, const tensor *ids, int64_t first, const tensor *to,
                          const tensor *pool) {
    if (!require(g, is_input(g, ids) && ggml_is_contiguous(ids), other_pattern))
        return (row_moves){0};
    return (row_moves){(const int32_t *)ids->data + first, first_row(g, to, pool),
                       ggml_nelements(to) / pool->ne[0]};
}

/* The moves that take the parts of some gathered rows to the destinations of `copies`. */
static row_moves moves_of(group *g, const tensor *const *gathered, const tensor *const *copies,
                          int parts, const tensor *pool) {
    const tensor *gather = take_viewed(g, gathered[0], GGML_OP_GET_ROWS);
    for (int i = 1; i < parts; i++)
        require(g, take_viewed(g, gathered[i], GGML_OP_GET_ROWS) == gather, other_pattern);
    if (!gather || g->refusal || ggml_is_empty(copies[0]))
        return (row_moves){0};
    const tensor from = joined_parts(g, gathered, parts, pool->ne[0]);
    const tensor to = joined_parts(g, copies, parts, pool->ne[0]);
    if (!require(g,
                 is_all_of(gather->src[0], pool) && gather->ne[0] == pool->ne[0] &&
                     ggml_nelements(&from) == ggml_nelements(&to) &&
                     number_of(g, gather) < number_of(g, copies[0]),
                 other_pattern))
        return (row_moves){0};
    return moves_to(g, gather->src[1], first_row(g, &from, gather), &to, pool);
}

/* Takes every node that touches `pool`, and sets all of `update` but the batch's moves. The last
 * `parts` CPYs are put in `stores`. `scan` is the one SSM_SCAN that may read the pool, or NULL. */
static bool take_pool_nodes(group *g, const tensor *pool, const tensor *scan, int parts,
                            const tensor **stores, pool_update *update) {
    if (!require(g,
                 pool && owner_of(pool)->op == GGML_OP_NONE && ggml_is_contiguous(pool) &&
                     ggml_is_matrix(pool),
                 other_pattern))
        return false;
    *update =
        (pool_update){address_of(g, pool), .row_bytes = pool->nb[1], .row_count = pool->ne[1]};
    const tensor *copies[MAX_STATE_PARTS + 1] = {NULL};
    int gathers = 0, count = 0;
    for (int number = 0; number < g->last && !g->refusal; number++) {
        const tensor *node = g->plan->nodes[number];
        if (!touches(node, owner_of(pool)) || !take_viewed(g, node, node->op))
            continue;
        if (node->op == GGML_OP_GET_ROWS || node == scan) {
            require(g, !count, other_pattern);
            gathers++;
            continue;
        }
        require(g, node->view_src == owner_of(pool), other_pattern);
        keep(g, node);
        if (node->op == GGML_OP_CPY) {
            if (require(g, count <= parts, "it keeps earlier states for a rollback"))
                copies[count++] = node;
            continue;
        }
        require(g,
                (node->op == GGML_OP_FILL || node->op == GGML_OP_SCALE) &&
                    host_scalar_of(node) == 0 && ggml_is_contiguous(node) && !gathers && !count &&
                    !update->cleared,
                other_pattern);
        update->cleared = node->data;
        update->cleared_bytes = ggml_nbytes(node);
    }
    if (!require(g, count >= parts, other_pattern))
        return false;
    for (int i = 0; i < parts; i++)
        stores[i] = copies[count - parts + i];
    if (count > parts)
        update->moves[1] = moves_of(g, &(const tensor *){copies[0]->src[0]}, copies, 1, pool);
    return !g->refusal;
}

void take_state_parts(group *g, const tensor *const *states, int parts, const tensor **stores) {
    const tensor *pool = source(take_viewed(g, states[0], GGML_OP_GET_ROWS), 0);
    pool_update update;
    if (!take_pool_nodes(g, pool, NULL, parts, stores, &update))
        return;
    update.moves[0] = moves_of(g, states, stores, parts, pool);
    add_hook(g, &g->preparations, update_pool, &update, sizeof update);
}

const tensor *take_state_pool(group *g, const tensor *states) {
    const tensor *store = NULL;
    take_state_parts(g, &states, 1, &store);
    return g->refusal ? NULL : store;
}

/* The scan reads the pool as [N, P, H, rows], which is a view of the matrix. */
const tensor *take_scanned_pool(group *g, const tensor *scan) {
    const tensor *states = scan->src[0], *ids = scan->src[6], *store = NULL;
    const tensor *pool = is_view(states) ? states->src[0] : NULL;
    pool_update update;
    if (!require(g, pool && is_all_of(states, pool) && pool->ne[1] == states->ne[3],
                 other_pattern) ||
        !take_pool_nodes(g, pool, scan, 1, &store, &update))
        return NULL;
    update.moves[0] = moves_to(g, ids, 0, store, pool);
    require(g, update.moves[0].count == ggml_nelements(ids), other_pattern);
    add_hook(g, &g->preparations, update_pool, &update, sizeof update);
    return g->refusal ? NULL : store;
}
