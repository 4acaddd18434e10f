#include "cpu/ops/gemm/row_ranges.h"

#include "cpu/runtime/prefetch.h"

enum {
    MOST_TOKENS = 64,             /* As in tw_tokens_stay_in_l2. */
    FEWEST_RANGE_BYTES = 8 << 10, /* Less is not worth handing to another thread. */
    FEWEST_JOB_BYTES = 32 << 10,
    MOST_JOB_BYTES = 256 << 10,
    /* The owner claims about a quarter of what is left. A core whose other hardware thread is busy
     * runs at half speed, and the others would wait for a longer job. */
    OWN_JOBS = 4,
};

typedef struct tw_partitioned_matrix matrix;

bool tw_partition_rows(const tw_linear_problem *projections, int count, int threads,
                       tw_row_partition *partition) {
    if (projections->tokens > MOST_TOKENS)
        return false;
    const int strip_rows = projections->tokens > TW_GEMV_TOKENS ? 32 : 16;
    int strips = 0;
    int64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        const tw_linear_problem *p = &projections[i];
        matrix *m = &partition->matrices[i];
        *m = (matrix){tw_all_rows(p), strips, (int)tw_ceil_div(p->weights.rows, strip_rows)};
        for (int view = 0; view < tw_matrices_in(&m->rows); view++)
            m->strip_bytes +=
                strip_rows * tw_value_bytes(m->rows.views[view]->format, p->weights.columns);
        strips += m->strips;
        bytes += m->strips * m->strip_bytes;
    }
    partition->count = count;
    partition->strip_rows = strip_rows;
    partition->strips = strips;
    partition->bytes = bytes;
    partition->ranges = (int)tw_max(tw_min(tw_min(threads, strips), bytes / FEWEST_RANGE_BYTES), 1);
    return true;
}

/* The boundary between strips that is nearest to the range's share of the bytes. */
static int first_strip_of(const tw_row_partition *partition, int range) {
    int64_t before = partition->bytes / partition->ranges * range;
    for (int i = 0; i < partition->count && range < partition->ranges; i++) {
        const matrix *m = &partition->matrices[i];
        if (before < m->strips * m->strip_bytes)
            return m->first_strip + (int)((before + m->strip_bytes / 2) / m->strip_bytes);
        before -= m->strips * m->strip_bytes;
    }
    return partition->strips;
}

static tw_weight_rows rows_of_strips(const tw_row_partition *partition, const matrix *m, int first,
                                     int end) {
    tw_weight_rows rows = m->rows;
    const int64_t height = partition->strip_rows;
    rows.first = (int)tw_min(tw_max(first - m->first_strip, 0) * height, rows.count);
    rows.count = (int)tw_min(tw_max(end - m->first_strip, 0) * height, rows.count) - rows.first;
    return rows;
}

tw_weight_rows tw_rows_in_range(const tw_row_partition *partition, int range, int number) {
    return rows_of_strips(partition, &partition->matrices[number], first_strip_of(partition, range),
                          first_strip_of(partition, range + 1));
}

static uint64_t between(int front, int back) {
    return (uint64_t)back << 32 | (uint64_t)front;
}

void tw_reset_ranges(const tw_row_partition *partition, tw_row_range *ranges) {
    tw_prefetch_to_write(ranges, partition->ranges * (int64_t)sizeof *ranges, sizeof *ranges);
    for (int range = 0, front = 0, back; range < partition->ranges; range++, front = back) {
        back = first_strip_of(partition, range + 1);
        atomic_store_explicit(&ranges[range].left, between(front, back), memory_order_relaxed);
    }
}

/* The strips in the next job from a range that has `left` of them. It is a power of two, so that
 * most jobs are followed by one of the same shape. A thief takes less than the owner, since all the
 * other threads may be about to steal there too. */
static int job_strips(const tw_row_partition *partition, const matrix *m, int left, bool is_own) {
    const int64_t share = left * m->strip_bytes / (is_own ? OWN_JOBS : partition->ranges);
    const int64_t bytes =
        tw_min(tw_max(share, is_own ? FEWEST_JOB_BYTES : FEWEST_RANGE_BYTES), MOST_JOB_BYTES);
    int strips = 1;
    while (strips * m->strip_bytes < bytes && 2 * strips <= left &&
           2 * strips * partition->strip_rows <= TW_JOB_ROWS)
        strips *= 2;
    return strips;
}

/* A job ends at the edge of its matrix. */
static int claim_from(const tw_row_partition *partition, tw_row_range *range, bool is_own,
                      tw_weight_rows *rows, tw_weight_rows *next) {
    uint64_t left = atomic_load_explicit(&range->left, memory_order_relaxed);
    for (;;) {
        const int front = (int)(uint32_t)left, back = (int)(left >> 32);
        if (front == back)
            return -1;
        const matrix *m = &partition->matrices[partition->count - 1];
        while (m->first_strip > (is_own ? front : back - 1))
            m--;
        const int strips = job_strips(partition, m, back - front, is_own);
        const int first = is_own ? front : (int)tw_max(back - strips, m->first_strip);
        const int end = is_own ? (int)tw_min(front + strips, m->first_strip + m->strips) : back;
        if (atomic_compare_exchange_weak_explicit(
                &range->left, &left, is_own ? between(end, back) : between(front, first),
                memory_order_relaxed, memory_order_relaxed)) {
            *rows = rows_of_strips(partition, m, first, end);
            *next = is_own
                        ? rows_of_strips(partition, m, end, (int)tw_min(end + strips, back))
                        : rows_of_strips(partition, m, (int)tw_max(first - strips, front), first);
            return (int)(m - partition->matrices);
        }
    }
}

/* The cursor goes round the ranges twice: for those on its own node, and then for the others. */
int tw_claim_rows(tw_range_cursor *c, tw_weight_rows *rows, tw_weight_rows *next) {
    const int ranges = c->partition->ranges, own_node = tw_node_of_thread(c->team, c->thread);
    for (; c->visited < (own_node < 0 ? 1 : 2) * ranges; c->visited++) {
        const int range = (c->thread + c->visited) % ranges;
        if (c->visited == 1)
            tw_prefetch_to_read(c->ranges, ranges * (int64_t)sizeof *c->ranges, sizeof *c->ranges);
        if ((tw_node_of_thread(c->team, range) == own_node) != (c->visited < ranges))
            continue;
        const int number =
            claim_from(c->partition, &c->ranges[range], range == c->thread, rows, next);
        if (number >= 0)
            return number;
    }
    return -1;
}
