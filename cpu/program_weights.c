#include "cpu/program_weights.h"

#include "common/error.h"
#include "cpu/runtime/placement/migrate.h"

enum {
    MOST_PREFETCHED = 256 << 10, /* By one thread for one op. It is half of a small L2. */
    BURST_LINES = 16,            /* About as many misses as a core keeps in flight. */
};

int tw_projections_in(const tw_recorded_op *op, const tw_linear_problem **projections) {
    if (op->kind != TW_OP_multi_linear) {
        *projections = op->problem;
        return op->kind == TW_OP_linear;
    }
    const tw_multi_linear_problem *p = op->problem;
    *projections = p->projections;
    return p->count;
}

static bool partition_op(const tw_recorded_op *op, int threads, tw_row_partition *partition) {
    const tw_linear_problem *projections;
    const int count = tw_projections_in(op, &projections);
    return count && tw_partition_rows(projections, count, threads, partition) &&
           partition->ranges > 1;
}

typedef struct byte_range {
    const char *data;
    int64_t bytes;
} byte_range;

/* The memory of some rows' values. It is empty unless the rows follow one another closely. */
static byte_range values_of(const tw_weight_view *view, int expert, int first, int count) {
    const int64_t row_bytes = tw_value_bytes(view->format, view->columns);
    const int64_t stride = count > 1 ? view->values.row_stride : row_bytes;
    if (count == 0 || stride < row_bytes || stride > 2 * row_bytes ||
        view->values.column_stride != tw_dtype_bytes(tw_layout_of(view->format).values))
        return (byte_range){NULL};
    return (byte_range){tw_weight_row_at(view, view->format, expert, first).values,
                        (count - 1) * stride + row_bytes};
}

static tw_prefetch_target target_of(const tw_row_partition *partition, int range) {
    tw_weight_rows rows = {{NULL}};
    for (int matrix = 0; matrix < partition->count && !rows.count; matrix++)
        rows = tw_rows_in_range(partition, range, matrix);
    if (!rows.count)
        return (tw_prefetch_target){{NULL}};
    tw_prefetch_target target = {.bytes = MOST_PREFETCHED / tw_matrices_in(&rows)};
    for (int i = 0; i < tw_matrices_in(&rows); i++) {
        const byte_range values = values_of(rows.views[i], 0, rows.first, rows.count);
        target.streams[i] = values.data;
        target.bytes = tw_min(target.bytes, values.bytes);
    }
    return target;
}

bool tw_has_prefetch_targets(const tw_recorded_op *op, int threads) {
    return partition_op(op, threads, &(tw_row_partition){0});
}

void tw_find_prefetch_targets(const tw_recorded_op *op, int threads, tw_prefetch_target *targets) {
    tw_row_partition partition;
    if (!partition_op(op, threads, &partition))
        return;
    for (int thread = 0; thread < threads; thread++)
        targets[thread] = target_of(&partition, thread);
}

/* The offset that is prefetched after `done` bytes: every other run of RUN bytes, and then the runs
 * between. Rows that were wholly in L2 would leave memory idle while they are multiplied, whereas
 * rows that are half there keep it busy and still go at the speed of the arithmetic. */
static int64_t prefetch_offset(int64_t done, int64_t bytes) {
    enum { RUN = 256 };
    const int64_t half = bytes / (2 * RUN) * RUN, at = done < half ? done : done - half;
    return done >= 2 * half ? done : at + at / RUN * RUN + (done < half ? 0 : RUN);
}

bool tw_prefetch_burst(const tw_prefetch_target *target, int64_t *done) {
    const int streams = target->streams[1] ? 2 : 1;
    const int64_t first = *done;
    *done = tw_min(first + BURST_LINES / streams * CACHE_LINE, target->bytes);
    for (int64_t at = first; at < *done; at += CACHE_LINE)
        for (int i = 0; i < streams; i++)
            __builtin_prefetch(target->streams[i] + prefetch_offset(at, target->bytes), 0, 2);
    return first < *done;
}

/* Moves the ranges from `first` to `last` of one matrix, whose threads are all on one node. */
static tw_status move_ranges(const tw_team *team, const tw_row_partition *partition, int matrix,
                             int first, int last) {
    tw_weight_rows rows = tw_rows_in_range(partition, first, matrix);
    const tw_weight_rows final = tw_rows_in_range(partition, last, matrix);
    rows.count = final.first + final.count - rows.first;
    for (int i = 0; i < tw_matrices_in(&rows); i++) {
        const byte_range values = values_of(rows.views[i], 0, rows.first, rows.count);
        TW_TRY(tw_move_to_node(&team->topology, tw_node_of_thread(team, first), values.data,
                               (size_t)values.bytes));
    }
    return TW_OK;
}

static tw_status place_ranges(const tw_team *team, const tw_row_partition *partition) {
    for (int first = 0, last = 0; last < partition->ranges; last++) {
        if (last + 1 < partition->ranges &&
            tw_node_of_thread(team, last + 1) == tw_node_of_thread(team, first))
            continue;
        for (int matrix = 0; matrix < partition->count; matrix++)
            TW_TRY(move_ranges(team, partition, matrix, first, last));
        first = last + 1;
    }
    return TW_OK;
}

/* Divides the rows of one expert's matrix among the nodes, as tw_node_of_row does. */
static tw_status place_expert(const tw_team *team, const tw_weight_view *view, int expert) {
    for (int thread = 0, first = 0; thread < team->threads; thread++) {
        const int node = tw_node_of_thread(team, thread);
        if (thread + 1 < team->threads && tw_node_of_thread(team, thread + 1) == node)
            continue;
        const int end = (int)tw_ceil_div((thread + 1) * (int64_t)view->rows, team->threads);
        const byte_range values = values_of(view, expert, first, end - first);
        TW_TRY(tw_move_to_node(&team->topology, node, values.data, (size_t)values.bytes));
        first = end;
    }
    return TW_OK;
}

static tw_status place_experts(const tw_team *team, const tw_expert_bank *bank) {
    for (int expert = 0; expert < bank->experts; expert++) {
        TW_TRY(place_expert(team, &bank->gate, expert));
        TW_TRY(place_expert(team, &bank->up, expert));
        TW_TRY(place_expert(team, &bank->down, expert));
    }
    return TW_OK;
}

tw_status tw_place_weights(const tw_team *team, const tw_recorded_op *op) {
    tw_row_partition partition;
    if (partition_op(op, team->threads, &partition))
        return place_ranges(team, &partition);
    for (int bank = 0; op->kind == TW_OP_moe && bank < TW_BANKS; bank++)
        TW_TRY(place_experts(team, &((const tw_moe_problem *)op->problem)->banks[bank]));
    return TW_OK;
}
