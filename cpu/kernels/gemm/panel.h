/* Dequantises weights into the GEMM's A operand (gemm.h), which takes the place of BLIS's packing
 * of A. A panel is up to HIGH_PANEL rows of weights, and is dequantised one K block at a time. A is
 * row-major like the weights, so nothing is transposed. With int16 operands, each row of a K block
 * is quantised again, with a scale of its own.
 *
 * A GLU's panel alternates groups of GROUP rows of gate and of up, so that one block of
 * accumulators holds both inputs of its activation. */
#pragma once

#include "cpu/kernels/dequant/tail.h"
#include "cpu/kernels/gemm/gemm_kernel.h"
#include "cpu/kernels/gemm/microkernel.h"
#include "cpu/kernels/gemm/prefetch_streams.h"
#include "cpu/kernels/gemm/quantise.h"
#if TW_BF16_DOT && !TW_INT16_OPERANDS
#include "cpu/kernels/dequant/gguf_bf16.h"
#endif
#if TW_BF16_DOT && TW_BYTE_LOOKUP
#include "cpu/kernels/dequant/fp8_table.h"
#endif

enum { GROUP = 16, LOW_PANEL = 2 * GROUP, HIGH_PANEL = 256 };

/* The columns of a K block (KC) in a low and a high panel. Vector microkernels need the K block in
 * L1. The matrix unit can stream it from L2, and would lose more by storing and reloading its
 * accumulators. */
enum {
    LOW_K_BLOCK = TW_MATRIX_UNIT ? 2048 : QUANT_GROUP,
    HIGH_K_BLOCK = TW_MATRIX_UNIT ? 512 : QUANT_GROUP,
    K_BLOCK_PADDING = CACHE_LINE / sizeof(operand),
};

typedef struct panel {
    tw_weight_rows rows;
    int height; /* The rows of both matrices, padded to a multiple of LOW_PANEL. */
} panel;

typedef struct panel_k_block {
    _Alignas(64) operand rows[HIGH_PANEL * (HIGH_K_BLOCK + K_BLOCK_PADDING)];
    float scales[HIGH_PANEL]; /* For int16 operands. */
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

/* Whether the matrix unit can load a panel directly from the stored weights. */
static inline bool is_usable_in_place(const panel *p) {
    const tw_weight_view *gate = p->rows.views[0],
                         *last = p->rows.views[tw_matrices_in(&p->rows) - 1];
    return gate->format == TW_FORMAT_BF16 && last->format == TW_FORMAT_BF16 &&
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

static __attribute__((noinline)) void
dequant_row_tail(char *to, tw_dtype dtype, const group_k_block *g, tw_weight_row row, int first) {
    for (; first < g->depth; first += TAIL_COLUMNS) {
        float floats[TAIL_COLUMNS];
        dequant_tail(floats, g->group.views[0], row, g->column + first);
        for (int i = 0; i < tw_min(TAIL_COLUMNS, g->depth - first); i += VEC_PAIR)
            vec_store_two_as(to + (first + i) * tw_dtype_bytes(dtype), dtype, vec_load(&floats[i]),
                             vec_load(&floats[i + LANES]), false);
    }
}

/* Two vector pairs of e4m3 are dequantised before either is stored, so that they can share a
 * lookup. */
TW_INLINE void dequant_block(tw_format format, char *to, tw_dtype dtype, const weight_block *block,
                             const group_factors *groups) {
    const int pairs = tw_layout_of(format).values == TW_FLOAT8_E4M3 ? 2 : 1;
    UNROLL_VEC_PAIRS
    for (int c = 0; c < block_columns(format); c += pairs * VEC_PAIR) {
        if (format == TW_FORMAT_BF16 && dtype == TW_BFLOAT16) {
            vec_store(to + c * sizeof(operand), vec_load(block->values + c * sizeof(operand)));
            continue;
        }
        vec_pair w[2];
        for (int i = 0; i < pairs; i++)
            w[i] = dequant_vec_pair(format, block, groups, c + i * VEC_PAIR);
        for (int i = 0; i < pairs; i++)
            vec_store_two_as(to + (c + i * VEC_PAIR) * tw_dtype_bytes(dtype), dtype, w[i].half[0],
                             w[i].half[1], false);
    }
}

#if TW_BF16_DOT && !TW_INT16_OPERANDS
/* dequant_group_as for a format that dequantises_to_bf16. Its rows are whole blocks. */
TW_INLINE void dequant_group_to_bf16(tw_format format, const group_k_block g) {
    const char *first_row =
        stored_row(format, &g.group, 0).values + tw_value_bytes(format, g.column);
    const int64_t stride = g.group.views[0]->values.row_stride;
    const int64_t block_bytes = tw_layout_of(format).block_bytes;
    const int block = block_columns(format), blocks = g.depth / block;
    float_factors factors[GROUP][LOW_K_BLOCK / SUPER_BLOCK];
    for (int i = 0; tw_has_group_scales(format) && i < g.group.count; i++)
        for (int b = 0; b < blocks; b++)
            unpack_float_factors(format, first_row + i * stride + b * block_bytes, &factors[i][b]);
    for (int i = 0; i < g.group.count; i++) {
        for (int b = 0; b < blocks; b++)
            dequant_block_to_bf16(format, &g.to[i * g.ld + b * block],
                                  first_row + i * stride + b * block_bytes,
                                  &factors[i][b * block / SUPER_BLOCK]);
        if (g.ahead)
            streams_advance(g.ahead);
    }
}
#endif

TW_INLINE void dequant_group_as(tw_format format, const group_k_block *given) {
#if TW_BF16_DOT && !TW_INT16_OPERANDS
    if (dequantises_to_bf16(format)) {
        dequant_group_to_bf16(format, *given);
        return;
    }
#endif
    const group_k_block g = *given;
    const tw_weight_view *view = g.group.views[0];
    const tw_dtype dtype = TW_BF16_DOT && !TW_INT16_OPERANDS ? TW_BFLOAT16 : TW_FLOAT32;
    const int fast = (int)tw_max(tw_min(g.depth, vector_columns(view) - g.column), 0);
    tw_weight_row rows[GROUP];
    group_factors groups[GROUP][LOW_K_BLOCK / SUPER_BLOCK];
#if TW_BF16_DOT && TW_BYTE_LOOKUP
    fp8_table tables[LOW_K_BLOCK / FP8_BLOCK];
#endif
    for (int i = 0; i < g.group.count; i++) {
        rows[i] = stored_row(format, &g.group, i);
        for (int first = 0; first < fast; first += SUPER_BLOCK)
            unpack_group_scales(format, rows[i], g.column + first, &groups[i][first / SUPER_BLOCK]);
    }
    for (int i = 0; i < g.group.count; i++) {
        _Alignas(64) float floats[QUANT_GROUP];
        char *to = TW_INT16_OPERANDS ? (char *)floats : (char *)&g.to[i * g.ld];
#if TW_BF16_DOT && TW_BYTE_LOOKUP
        if (format == TW_FORMAT_BLOCK_FP8)
            look_up_fp8_row(&g.to[i * g.ld], tables, i == 0 || rows[i].scales != rows[i - 1].scales,
                            view, rows[i], g.column, fast);
        else
#endif
            for (int first = 0; first < fast; first += block_columns(format)) {
                const weight_block block = open_block(format, view, rows[i], g.column + first);
                dequant_block(format, to + first * tw_dtype_bytes(dtype), dtype, &block,
                              &groups[i][first / SUPER_BLOCK]);
            }
        if (fast < g.depth)
            dequant_row_tail(to, dtype, given, rows[i], fast);
#if TW_INT16_OPERANDS
        g.scales[i] = quantise_group(&g.to[i * g.ld], floats, g.depth);
#endif
        if (g.ahead)
            streams_advance(g.ahead);
    }
}

/* For rows without any vector_columns: strided or very short rows, and TW_CPU_SCALAR formats. */
static __attribute__((noinline)) void dequant_group_tails(const group_k_block *g) {
    for (int i = 0; i < g->group.count; i++) {
        dequant_row_tail((char *)&g->to[i * g->ld], TW_BF16_DOT ? TW_BFLOAT16 : TW_FLOAT32, g,
                         stored_row(g->group.views[0]->format, &g->group, i), 0);
        if (g->ahead)
            streams_advance(g->ahead);
    }
}

/* For the views of staged.h. Their rows are whole K tiles. */
static __attribute__((noinline)) void dequant_group_staged(const group_k_block *g) {
    _Static_assert((int)LOW_K_BLOCK <= STAGED_WEIGHTS, "A call takes at least one row.");
    staged_rows part = {g->group.views[0], .first = g->column, .columns = g->depth, .ld = g->ld};
    const tw_format format = part.view->format;
    for (int first = 0; first < g->group.count; first += part.rows) {
        part.row = stored_row(format, &g->group, first);
        part.rows = (int)tw_min(STAGED_WEIGHTS / g->depth, g->group.count - first);
        part.to = &g->to[first * g->ld];
#if TW_INT16_OPERANDS
        if (tw_has_grid(format)) {
            dequant_grid_int16(&part, &g->scales[first]);
        } else {
            _Alignas(64) float floats[STAGED_WEIGHTS];
            part.to = floats, part.ld = g->depth;
            dequant_staged(&part, TW_FLOAT32);
            for (int i = first; i < first + part.rows; i++)
                g->scales[i] =
                    quantise_group(&g->to[i * g->ld], &floats[(i - first) * g->depth], g->depth);
        }
#else
        dequant_staged(&part, OPERAND_DTYPE);
#endif
        for (int i = 0; g->ahead && i < part.rows; i++)
            streams_advance(g->ahead);
    }
}

static void gemm_dequant_group(const group_k_block *g) {
    const tw_format format = g->group.views[0]->format;
    if (tw_is_staged(g->group.views[0])) {
        dequant_group_staged(g);
    } else if (!TW_INT16_OPERANDS && vector_columns(g->group.views[0]) == 0) {
        dequant_group_tails(g);
        /* NOLINTNEXTLINE(bugprone-branch-clone): they differ unless emulated. */
    } else if (TW_INT16_OPERANDS || tw_layout_of(format).cpu == TW_CPU_INT16) {
        WITH_FORMAT(INT16_CASES, format, dequant_group_as, g)
    } else {
        WITH_FORMAT(FLOAT_CASES, format, dequant_group_as, g)
    }
    for (int i = g->group.count; i < GROUP; i++) {
        memset(&g->to[i * g->ld], 0, g->depth * sizeof(operand));
        g->scales[i] = 0;
    }
}

static inline void dequant_k_block(panel_k_block *to, const panel *p, int column, int depth,
                                   streams *ahead) {
    for (int row = 0; row < p->height; row += GROUP)
        gemm_dequant_group(&(group_k_block){group_of(p, row / GROUP), column, depth, k_block_ld(p),
                                            &to->rows[row * k_block_ld(p)], &to->scales[row],
                                            ahead});
}
