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

enum { GROUP = 16, LOW_PANEL = 2 * GROUP, HIGH_PANEL = 256 };

/* The columns of a K block (KC) in a low and a high panel. Vector microkernels need the K block in
 * L1. The matrix unit can stream it from L2, and would lose more by storing and reloading its
 * accumulators. */
enum {
    LOW_K_BLOCK = TW_MATRIX_UNIT ? 64 * K_TILE : QUANT_GROUP,
    HIGH_K_BLOCK = TW_MATRIX_UNIT ? 16 * K_TILE : QUANT_GROUP,
    /* It keeps the rows out of each other's cache sets. GGUF's own codes have their factors there.
     */
    K_BLOCK_PADDING = TW_INT_OPERANDS == 8 && !TW_INT16_DOT ? sizeof(group_factors)
                                                            : CACHE_LINE / sizeof(operand),
};

typedef struct panel {
    tw_weight_rows rows;
    int height; /* The rows of both matrices, padded to a multiple of LOW_PANEL. */
} panel;

typedef struct panel_k_block {
    _Alignas(64) operand rows[HIGH_PANEL * (HIGH_K_BLOCK + K_BLOCK_PADDING)];
    float scales[HIGH_PANEL]; /* Of each row, if it was quantised to integers. */
} panel_k_block;

static inline panel panel_at(tw_weight_rows rows, int first, int most_height) {
    rows.first += first;
    rows.count = (int)tw_min(rows.count - first, most_height / tw_matrices_in(&rows));
    return (panel){rows, (int)tw_round_up(rows.count * tw_matrices_in(&rows), LOW_PANEL)};
}

static inline bool is_low(const panel *p) {
    return p->height <= LOW_PANEL;
}

static inline int k_block_columns(const panel *p) {
    return is_low(p) ? LOW_K_BLOCK : HIGH_K_BLOCK;
}

static inline int k_block_ld(const panel *p) {
    return k_block_columns(p) + K_BLOCK_PADDING;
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

/* One K block of one group, and its destination. */
typedef struct group_k_block {
    tw_weight_rows group;
    int column, depth, ld;
    operand *to;
    float *scales;
    streams *ahead; /* Optional: prefetches that advance once for each row. */
} group_k_block;
