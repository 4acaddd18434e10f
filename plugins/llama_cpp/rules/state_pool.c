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

/* The moves that take some gathered rows to the destination of `copy`. */
static row_moves moves_of(group *g, const tensor *gathered, const tensor *copy,
                          const tensor *pool) {
    const tensor *gather = take_viewed(g, gathered, GGML_OP_GET_ROWS), *ids = source(gather, 1);
    if (!gather || ggml_is_empty(copy))
        return (row_moves){0};
    if (!require(g,
                 is_all_of(gather->src[0], pool) && gather->ne[0] == pool->ne[0] &&
                     ggml_nelements(gathered) == ggml_nelements(copy) &&
                     number_of(g, gather) < number_of(g, copy) && is_input(g, ids) &&
                     ggml_is_contiguous(ids),
                 other_pattern))
        return (row_moves){0};
    return (row_moves){(const int32_t *)ids->data + first_row(g, gathered, gather),
                       first_row(g, copy, pool), ggml_nelements(copy) / pool->ne[0]};
}

const tensor *take_state_pool(group *g, const tensor *states) {
    const tensor *pool = source(take_viewed(g, states, GGML_OP_GET_ROWS), 0), *copies[2] = {NULL};
    if (!pool || !require(g,
                          owner_of(pool)->op == GGML_OP_NONE && address_of(g, pool) &&
                              ggml_is_contiguous(pool) && ggml_is_matrix(pool),
                          other_pattern))
        return NULL;
    pool_update update = {pool->data, .row_bytes = pool->nb[1], .row_count = pool->ne[1]};
    int gathers = 0, count = 0;
    for (int number = 0; number < g->last && !g->refusal; number++) {
        const tensor *node = g->plan->nodes[number];
        if (!touches(node, owner_of(pool)) || !take_viewed(g, node, node->op))
            continue;
        if (node->op == GGML_OP_GET_ROWS) {
            require(g, !count, other_pattern);
            gathers++;
            continue;
        }
        require(g, node->view_src == owner_of(pool), other_pattern);
        keep(g, node);
        if (node->op == GGML_OP_CPY) {
            if (require(g, count < 2, "it keeps earlier states for a rollback"))
                copies[count++] = node;
            continue;
        }
        require(g,
                (node->op == GGML_OP_FILL || node->op == GGML_OP_SCALE) &&
                    host_scalar_of(node) == 0 && ggml_is_contiguous(node) && !gathers && !count &&
                    !update.cleared,
                other_pattern);
        update.cleared = node->data;
        update.cleared_bytes = ggml_nbytes(node);
    }
    if (!require(g, count > 0, other_pattern))
        return NULL;
    const tensor *last = copies[count - 1];
    update.moves[0] = moves_of(g, states, last, pool);
    if (count == 2)
        update.moves[1] = moves_of(g, copies[0]->src[0], copies[0], pool);
    add_hook(g, &g->preparations, update_pool, &update, sizeof update);
    return g->refusal ? NULL : last;
}
