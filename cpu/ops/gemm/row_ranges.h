/* The static partition of a memory-bound product: each thread owns a contiguous range of the
 * weights' rows. It depends only on the shapes and the thread count, so a program can prefetch a
 * thread's rows beforehand, and put them on its NUMA node.
 *
 * A thread takes jobs from the front of its own range. Then it steals from the back of the others',
 * those on its own node first. A job is a fraction of what is left of a range, as in guided
 * self-scheduling, so the streams are long at first and the threads still finish together. */
#pragma once

#include "cpu/kernels/gemm/gemm_kernel.h"
#include "cpu/runtime/threads.h"

/* The matrices' rows are cut into strips, which are numbered through all the matrices. The ranges
 * are whole strips, and have about the same number of bytes. */
typedef struct tw_row_partition {
    struct tw_partitioned_matrix {
        tw_weight_rows rows;
        int first_strip, strips;
        int64_t strip_bytes;
    } matrices[TW_MAX_PROJECTIONS];
    int count, strip_rows, strips;
    int64_t bytes;
    int ranges; /* At most the number of threads. */
} tw_row_partition;

static inline tw_weight_rows tw_all_rows(const tw_linear_problem *p) {
    return (tw_weight_rows){{&p->weights, p->gated ? &p->up : NULL}, .count = p->weights.rows};
}

/* Partitions `count` projections of the same tokens. Returns false if they have too many tokens to
 * be memory-bound. */
bool tw_partition_rows(const tw_linear_problem *projections, int count, int threads,
                       tw_row_partition *partition);

/* The part of matrix `number` that lies in a range. It may have no rows. */
tw_weight_rows tw_rows_in_range(const tw_row_partition *partition, int range, int number);

/* The strips that are left of a range: its front in the low half, and its back in the high one. */
typedef struct tw_row_range {
    _Alignas(64) _Atomic uint64_t left;
    char padding[120]; /* Cache lines are fetched in pairs. */
} tw_row_range;

/* Fills in partition->ranges of them. */
void tw_reset_ranges(const tw_row_partition *partition, tw_row_range *ranges);

/* One thread's way through the ranges. `visited` starts at 0. */
typedef struct tw_range_cursor {
    const tw_row_partition *partition;
    tw_row_range *ranges;
    const tw_team *team;
    int thread, visited;
} tw_range_cursor;

/* Claims up to TW_JOB_ROWS rows, and returns their matrix's number, or -1 if none are left. `next`
 * gets the rows that the thread is likely to claim after them, to prefetch. There may be none. */
int tw_claim_rows(tw_range_cursor *cursor, tw_weight_rows *rows, tw_weight_rows *next);
