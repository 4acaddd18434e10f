/* Products with many tokens, as C^T = W X^T on the block product, for any of its operands.
 *
 * Weights are the left operand, which is row-major, so rows are decoded just as they are stored.
 * A panel of them is decoded a slab of columns at a time, and then meets each block of RUN tokens
 * while that block's slab is in L1. Sums stay in L2 until the last slab. A GLU's panel alternates
 * GROUP rows of gate and of up, so that one block of sums holds both halves of its outputs.
 *
 * Weights are prefetched a stage ahead: as many slabs of a panel as make STAGE_BYTES. With few
 * tokens panels are low, so that a stage is whole rows and memory is read in order. */
#pragma once

#include "cpu/kernels/decode.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/multiplier.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/quantise.h"

enum {
    SLAB = WORD_SPAN,
    SLAB_LD = SLAB + CACHE_LINE / sizeof(operand),
    GROUP = 16,
    LOW_PANEL = 2 * GROUP,
    HIGH_PANEL = 256,
    STAGE_BYTES = 128 << 10,
};

/* A block of tokens is packed as one of these after another. */
typedef struct token_slab {
    _Alignas(64) operand x[SLAB * RUN]; /* A right operand. */
#if TW_WORDS
    float scales[RUN];
#endif
} token_slab;

typedef struct tiles_scratch {
    _Alignas(64) operand panel[HIGH_PANEL][SLAB_LD];
    float row_scales[HIGH_PANEL]; /* With words. */
    float by_token[2][RUN][HIGH_PANEL + GROUP];
    float sums[TW_JOB_TOKENS / RUN * HIGH_PANEL * RUN]; /* [blocks][height][RUN] */
} tiles_scratch;

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, SLAB) * (int64_t)sizeof(token_slab);
}

/* Rounds a row to operands, pads it with zeros and returns its scale. */
static float round_row(operand *to, int depth, const tw_block *from) {
#if TW_WORDS
    _Alignas(64) float floats[SLAB];
    const tw_block staged = tw_dense_block(floats, TW_FLOAT32, 0, 1, depth);
    copy_block(&staged, from);
    return quantise_span(to, floats, depth);
#else
    const tw_block row = operand_block(to, 0, 1, depth);
    copy_block(&row, from);
    return 1;
#endif
}

static int depth_at(int column, int columns) {
    return (int)tw_min(SLAB, tw_round_up(columns - column, 32));
}

static void pack(char *packed, const tw_token_rows *x, int first) {
    const int columns = x->block.columns;
    for (int column = first; column < tw_min(first + TW_PACK_COLUMNS, columns); column += SLAB) {
        token_slab *slab = (token_slab *)packed + column / SLAB;
        const int depth = depth_at(column, columns);
        _Alignas(64) operand rows[RUN][SLAB_LD];
        float scales[RUN];
        for (int t = 0; t < RUN; t++) {
            const tw_block from =
                t < x->count ? tw_block_columns(tw_token_row(x, t), column, SLAB) : tw_empty_block;
            scales[t] = round_row(rows[t], depth, &from);
        }
        transpose_to_right(slab->x, RUN, rows[0], SLAB_LD, depth);
#if TW_WORDS
        memcpy(slab->scales, scales, sizeof scales);
#else
        (void)scales;
#endif
    }
}

/* Some of a job's rows, and the `height` that they take up with padding. */
typedef struct panel {
    tw_weight_rows rows;
    int height;
} panel;

static int matrices_in(const tw_weight_rows *rows) {
    return rows->views[1] ? 2 : 1;
}

static panel panel_at(tw_weight_rows rows, int first, int most_height) {
    rows.first += first;
    rows.count = (int)tw_min(rows.count - first, most_height / matrices_in(&rows));
    return (panel){rows, (int)tw_round_up(rows.count * matrices_in(&rows), LOW_PANEL)};
}

/* What is prefetched between the steps of decoding and of products. */
typedef struct prefetching {
    lookahead weights;
    uintptr_t tokens;
    int token_lines, steps_left;
} prefetching;

enum { PRODUCT_STEPS = 32 }; /* In one BLOCK of rows. */

TW_INLINE bool prefetch_step(void *context) {
    prefetching *ahead = context;
    if (ahead->steps_left == 0)
        return false;
    ahead->steps_left--;
    for (int i = 0; i < ahead->token_lines; i++, ahead->tokens += CACHE_LINE)
        __builtin_prefetch((const char *)ahead->tokens, 0, 2);
    lookahead_trickle(&ahead->weights);
    return true;
}

static void look_ahead_to_stage(lookahead *ahead, const tw_weight_rows *rows, int first,
                                int columns) {
    for (int matrix = 0; matrix < 2 && rows->views[matrix]; matrix++) {
        const tw_weight_view *view = rows->views[matrix];
        const tw_format_layout layout = tw_layout_of(view->format);
        const tw_weight_row row = tw_weight_row_at(view, view->format, rows->expert, rows->first);
        const int count = (int)tw_min(columns, vector_columns(view) - first);
        if (count <= 0)
            continue;
        lookahead_add(ahead, (tw_block){(char *)row.values + tw_value_bytes(view->format, first),
                                        TW_UINT8, view->values.row_stride, 1, rows->count,
                                        (int)tw_value_bytes(view->format, count)});
        if (row.scales && layout.block_rows == 1 && view->scales.column_stride == 1)
            lookahead_add(ahead, (tw_block){(char *)row.scales + first / layout.block_columns,
                                            TW_UINT8, view->scales.row_stride, 1, rows->count,
                                            count / layout.block_columns});
    }
}

/* GROUP rows of one matrix, or fewer, and where they go. */
typedef struct group_slab {
    const tw_weight_view *view;
    int expert, first_row, rows, column, depth;
    operand (*to)[SLAB_LD];
    float *scales;
    lookahead *ahead; /* Optional: trickles once for each row. */
} group_slab;

static __attribute__((noinline)) void
decode_remainder(void *to, tw_dtype dtype, const group_slab *g, tw_weight_row row, int first) {
    for (int i = first; i < g->depth; i++)
        tw_store_float((char *)to + i * tw_dtype_bytes(dtype), dtype,
                       g->column + i < g->view->columns ? tw_weight_at(g->view, row, g->column + i)
                                                        : 0);
}

TW_INLINE void decode_group_as(tw_format format, const group_slab *g) {
    const tw_dtype dtype = TW_WORDS ? TW_FLOAT32 : OPERAND_DTYPE;
    const int column = g->column;
    const int fast = (int)tw_max(tw_min(g->depth, vector_columns(g->view) - column), 0);
    group_factors groups[GROUP];
    for (int i = 0; i < g->rows && fast; i++)
        open_groups(format, tw_weight_row_at(g->view, format, g->expert, g->first_row + i), column,
                    &groups[i]);
    for (int i = 0; i < g->rows; i++) {
        _Alignas(64) float floats[SLAB];
        char *to = TW_WORDS ? (char *)floats : (char *)g->to[i];
        const tw_weight_row row = tw_weight_row_at(g->view, format, g->expert, g->first_row + i);
        for (int first = 0; first < fast; first += block_columns(format)) {
            const weight_block block = open_block(format, g->view, row, column + first);
            UNROLL_RUNS
            for (int c = 0; c < block_columns(format); c += RUN) {
                char *at = to + (first + c) * tw_dtype_bytes(dtype);
                if (format == TW_FORMAT_BF16 && dtype == TW_BFLOAT16) {
                    vec_store(at, vec_load(block.values + c * sizeof(operand)));
                } else {
                    const run w = block_run(format, &block, &groups[i], c);
                    vec_store_two_as(at, dtype, w.half[0], w.half[1], false);
                }
            }
        }
        if (fast < g->depth)
            decode_remainder(to, dtype, g, row, fast);
#if TW_WORDS
        g->scales[i] = quantise_span(g->to[i], floats, g->depth);
#endif
        if (g->ahead)
            lookahead_trickle(g->ahead);
    }
}

static void decode_group(const group_slab *g) {
    if (TW_WORDS || tw_layout_of(g->view->format).block_bytes) {
        WITH_FORMAT(GGUF_CASES, g->view->format, decode_group_as, g)
    } else {
        WITH_FORMAT(OTHER_CASES, g->view->format, decode_group_as, g)
    }
    for (int i = g->rows; i < GROUP; i++)
        g->scales[i] = round_row(g->to[i], g->depth, &tw_empty_block);
}

static void decode_slab(tiles_scratch *s, const panel *p, int column, int depth, lookahead *ahead) {
    const int matrices = matrices_in(&p->rows);
    for (int group = 0; group < p->height / GROUP; group++) {
        const int first = group / matrices * GROUP;
        const int rows = (int)tw_max(tw_min(GROUP, p->rows.count - first), 0);
        decode_group(&(group_slab){p->rows.views[group % matrices], p->rows.expert,
                                   p->rows.first + first, rows, column, depth,
                                   &s->panel[group * GROUP], &s->row_scales[group * GROUP], ahead});
    }
}

/* Adds the slab's product with a block of tokens to their sums [height][RUN], or starts those. */
static void multiply_slab(const tiles_scratch *s, int height, float *sums, const token_slab *tokens,
                          int depth, bool add, prefetching *ahead) {
    for (int row = 0; row < height; row += BLOCK) {
        const side_work side = {prefetch_step, ahead};
        ahead->steps_left = PRODUCT_STEPS;
#if TW_WORDS
        _Alignas(64) float integers[BLOCK * RUN];
        product_more(integers, false, s->panel[row], SLAB_LD, tokens->x, RUN, depth, side);
        for (int i = 0; i < BLOCK * RUN; i += LANES) {
            float *to = &sums[row * RUN + i];
            const vec part = __builtin_convertvector((ivec)vec_load(&integers[i]), vec) *
                             s->row_scales[row + i / RUN];
            vec_store(to, vec_fma(part, vec_load(&tokens->scales[i % RUN]),
                                  add ? vec_load(to) : (vec){0}));
        }
#else
        product_more(&sums[row * RUN], add, s->panel[row], SLAB_LD, tokens->x, RUN, depth, side);
#endif
    }
}

static void finish_block(tiles_scratch *s, const tw_product_job *job, const panel *p, float *sums,
                         int first_token) {
    const int matrices = matrices_in(&p->rows),
              tokens = (int)tw_min(RUN, job->out.count - first_token);
    for (int group = 0; group < p->height / GROUP; group++) {
        const tw_block from = tw_block_transposed(
            tw_dense_block(&sums[group * GROUP * RUN], TW_FLOAT32, RUN, GROUP, RUN));
        const tw_block to =
            tw_dense_block(&s->by_token[group % matrices][0][group / matrices * GROUP], TW_FLOAT32,
                           HIGH_PANEL + GROUP, (int)tw_round_up(tokens, LANES), GROUP);
        copy_block(&to, &from);
    }
    for (int t = 0; t < tokens; t++)
        finish_sums(job, first_token + t, p->rows.first - job->rows.first, p->rows.count,
                    s->by_token[0][t], s->by_token[1][t]);
}

static void multiply_panel(tiles_scratch *s, const tw_product_job *job, const panel *p,
                           const panel *next) {
    const tw_weight_view *view = p->rows.views[0];
    const int columns = view->columns, slabs = (int)tw_ceil_div(columns, SLAB);
    const int blocks = (int)tw_ceil_div(job->out.count, RUN),
              steps = p->height / BLOCK * PRODUCT_STEPS;
    const int stage =
        (int)tw_max(STAGE_BYTES / (p->height * tw_value_bytes(view->format, SLAB)), 1);
    const bool few = p->height <= LOW_PANEL; /* Decoding then takes as long as the products. */
    const token_slab *packed = (const token_slab *)job->packed;
    prefetching ahead = {.token_lines =
                             few ? 0 : (int)tw_ceil_div(sizeof(token_slab) / CACHE_LINE, steps)};
    for (int slab = 0; slab < slabs; slab++) {
        if (slab % stage == 0) {
            const bool last = slab + stage >= slabs;
            lookahead_clear(&ahead.weights);
            look_ahead_to_stage(&ahead.weights, last ? &next->rows : &p->rows,
                                last ? 0 : (slab + stage) * SLAB, stage * SLAB);
            lookahead_spread(&ahead.weights,
                             (int)tw_min(stage, slabs - slab) * (blocks * steps + few * p->height));
        }
        const int depth = depth_at(slab * SLAB, columns);
        decode_slab(s, p, slab * SLAB, depth, few ? &ahead.weights : NULL);
        for (int block = 0; block < blocks; block++) {
            float *sums = &s->sums[block * p->height * RUN];
            ahead.tokens = (uintptr_t)&packed[block + 1 < blocks ? (block + 1) * slabs + slab
                                                                 : (slab + 1) % slabs];
            multiply_slab(s, p->height, sums, &packed[block * slabs + slab], depth, slab > 0,
                          &ahead);
            if (slab + 1 == slabs)
                finish_block(s, job, p, sums, block * RUN);
        }
    }
}

static void multiply(const tw_product_job *job, void *scratch) {
    const int height = job->out.count <= 64 ? LOW_PANEL : HIGH_PANEL;
    product_begin();
    for (int first = 0; first < job->rows.count;) {
        const panel p = panel_at(job->rows, first, height);
        first += p.rows.count;
        const panel next = first < job->rows.count ? panel_at(job->rows, first, height)
                                                   : panel_at(job->next, 0, height);
        multiply_panel(scratch, job, &p, &next);
    }
    product_end();
}

#define TILES_MULTIPLIER {RUN, packed_bytes, pack, sizeof(tiles_scratch), multiply}
