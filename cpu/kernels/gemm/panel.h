/* The panels of weights that become the GEMM's A operand (gemm.h). A panel is up to HIGH_PANEL
 * rows, and is taken one K block at a time. A is row-major like the weights, so nothing is
 * transposed.
 *
 * A GLU's panel alternates groups of GROUP rows of gate and of up, so that one block of
 * accumulators holds both inputs of its activation. */
#pragma once

#include "cpu/kernels/dequant/dequant.h"
#include "cpu/kernels/dequant/staged.h"
#include "cpu/kernels/gemm/gemm_kernel.h"
#include "cpu/kernels/gemm/microkernel.h"
#include "cpu/kernels/gemm/prefetch_streams.h"
#include "cpu/kernels/gemm/quantise.h"

/* The heights (MC) and the K blocks' columns (KC) of the panels that gemm.h describes. With K_BLOCK
 * columns, BLOCK rows of A or a block of B fit L1. */
enum {
    GROUP = TW_PANEL_GROUP,
    LOW_PANEL = 2 * GROUP,
    HIGH_PANEL = TW_MATRIX_UNIT ? +TW_MATRIX_UNIT_PANEL : +TW_VECTOR_PANEL,
    DEEP_PANEL = 2 * LOW_PANEL,
    K_BLOCK = TW_MATRIX_UNIT ? 16 * K_TILE : QUANT_GROUP,
    DEEP_K_BLOCK = TW_MATRIX_UNIT ? 4 * K_BLOCK : K_BLOCK,
    /* It keeps the rows out of each other's cache sets. GGUF's own codes have their factors there.
     */
    K_BLOCK_PADDING = TW_INT_OPERANDS == 8 && !TW_INT16_DOT ? sizeof(group_factors)
                                                            : CACHE_LINE / sizeof(operand),
};

typedef struct panel {
    tw_weight_rows rows;
    int height;  /* The rows of both matrices, padded to a multiple of LOW_PANEL. */
    int k_block; /* The columns that are taken at a time. */
} panel;

typedef struct panel_k_block {
    _Alignas(64)
        operand rows[(TW_MATRIX_UNIT ? DEEP_PANEL : HIGH_PANEL) * (DEEP_K_BLOCK + K_BLOCK_PADDING)];
    float scales[HIGH_PANEL]; /* Of each row, if it was quantised to integers. */
} panel_k_block;

static inline panel panel_at(tw_weight_rows rows, int first, int most_height, int k_block) {
    rows.first += first;
    rows.count = (int)tw_min(rows.count - first, most_height / tw_matrices_in(&rows));
    return (panel){rows, (int)tw_round_up(rows.count * tw_matrices_in(&rows), LOW_PANEL), k_block};
}

static inline bool is_low(const panel *p) {
    return p->height <= LOW_PANEL;
}

/* It is a constant for the vector microkernels, whose loads of A then need fewer registers. */
static inline int k_block_ld(const panel *p) {
    return (TW_MATRIX_UNIT ? p->k_block : K_BLOCK) + K_BLOCK_PADDING;
}

/* Group `number` of a panel, as rows of a single matrix. A group in the padding has no rows. */
static inline tw_weight_rows group_of(const panel *p, int number) {
    const int matrices = tw_matrices_in(&p->rows), first = number / matrices * GROUP;
    return (tw_weight_rows){{p->rows.views[number % matrices]},
                            p->rows.expert,
                            p->rows.first + first,
                            (int)tw_max(tw_min(GROUP, p->rows.count - first), 0)};
}

TW_INLINE tw_weight_row stored_row(tw_format format, const tw_weight_rows *group, int i) {
    return tw_weight_row_at(group->views[0], format, group->expert, group->first + i);
}

#define IN_PLACE_FORMAT (TW_INT_OPERANDS ? TW_FORMAT_INT8 : TW_FORMAT_BF16)

/* Whether the matrix unit can load a panel directly from the stored weights. */
static inline bool is_usable_in_place(const panel *p) {
    const tw_weight_view *gate = p->rows.views[0],
                         *last = p->rows.views[tw_matrices_in(&p->rows) - 1];
    return gate->format == IN_PLACE_FORMAT && last->format == IN_PLACE_FORMAT &&
           vector_columns(gate) == gate->columns && vector_columns(last) == gate->columns &&
           gate->values.row_stride == last->values.row_stride &&
           p->rows.count * tw_matrices_in(&p->rows) == p->height && TW_MATRIX_UNIT;
}

/* Sets `ahead` to prefetch some columns of a panel, and their scales, over `advances` steps. */
static inline void stream_columns(streams *ahead, const panel *p, int first, int columns,
                                  int advances) {
    const tw_weight_rows *rows = &p->rows;
    const int part =
        (int)tw_ceil_div(rows->count, is_low(p) ? VALUE_STREAMS / tw_matrices_in(rows) : 1);
    ahead->count = 0;
    for (int matrix = 0; matrix < 2 && rows->views[matrix]; matrix++) {
        const tw_weight_view *view = rows->views[matrix];
        const tw_format_layout layout = tw_layout_of(view->format);
        const tw_weight_row row = tw_weight_row_at(view, view->format, rows->expert, rows->first);
        const int dense = tw_is_staged(view) ? view->columns : vector_columns(view);
        const int count = (int)tw_min(columns, dense - first);
        if (count <= 0)
            continue;
        for (int i = 0; i < rows->count; i += part)
            streams_add(ahead,
                        row.values + i * view->values.row_stride +
                            tw_value_bytes(view->format, first),
                        view->values.row_stride, (int)tw_min(part, rows->count - i),
                        tw_value_bytes(view->format, count), advances);
        const int size = layout.grouped ? view->group_columns : layout.block_columns;
        for (int i = 0; i < 2 && row.scales && layout.block_rows == 1; i++) {
            const char *factors = i ? row.zeros : row.scales;
            const tw_weight_plane *plane = i ? &view->zeros : &view->scales;
            const int64_t step = plane->column_stride;
            if (factors && step > 0 && step <= (int64_t)sizeof(float))
                streams_add(ahead, factors + first / size * step, plane->row_stride, rows->count,
                            tw_ceil_div(count, size) * step, advances);
        }
    }
}

/* Dequantising GGUF's blocks takes longer than reading them, and with few tokens longer than a
 * matrix unit's products. So each block prefetches its own place in the next panel, in place of
 * streams. */
static inline bool prefetches_while_dequantising(const panel *p) {
    bool all = TW_MATRIX_UNIT;
    for (int i = 0; i < tw_matrices_in(&p->rows); i++) {
        const tw_weight_view *view = p->rows.views[i];
        all = all && tw_is_gguf(view->format) && !tw_is_staged(view) && vector_columns(view);
    }
    return all;
}

/* The bytes from a group's rows to those of the same group in the next panel, or 0 for none. */
static inline int64_t offset_to(const panel *p, const panel *next, int number) {
    const tw_weight_rows from = group_of(p, number), to = group_of(next, number);
    if (from.count == 0 || to.count == 0)
        return 0;
    return (int64_t)((uintptr_t)stored_row(to.views[0]->format, &to, 0).values -
                     (uintptr_t)stored_row(from.views[0]->format, &from, 0).values);
}

/* One K block of one group, and its destination. */
typedef struct group_k_block {
    tw_weight_rows group;
    int column, depth, ld;
    operand *to;
    float *scales;
    streams *ahead;      /* Optional: prefetches that advance once for each row. */
    int64_t next_offset; /* Optional: each block prefetches the bytes this far after its own. */
} group_k_block;
