/* Products with many tokens, as C^T = W X^T on the block product, for any of its operands.
 *
 * A panel of weights is decoded a slab of columns at a time, and then meets each block of RUN
 * tokens. Sums stay in L2 until the last slab.
 *
 * Weights are prefetched a stage ahead. With few tokens panels are low and a stage is as many slabs
 * as make STAGE_BYTES, so that it is whole rows and memory is read in order. Else it is one slab.
 */
#pragma once

#include "cpu/kernels/panel.h"

enum { STAGE_BYTES = (TW_TILES ? 256 : 64) << 10, STEP = 32 /* columns */ };

/* A block of tokens is packed as one of these after another. Without scales they join up. */
typedef struct token_span {
    _Alignas(64) operand x[WORD_SPAN * RUN]; /* A right operand. */
#if TW_WORDS
    float scales[RUN];
#endif
} token_span;

typedef struct tiles_scratch {
    panel_slab slab;
    _Alignas(64) float by_token[2][LANES][HIGH_PANEL + GROUP];
    float sums[TW_JOB_TOKENS * HIGH_PANEL]; /* [blocks][height][RUN] */
} tiles_scratch;

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, WORD_SPAN) * (int64_t)sizeof(token_span);
}

static int depth_at(int column, int columns, int most) {
    return (int)tw_min(most, tw_round_up(columns - column, STEP));
}

/* The matrix unit skips the second half of a block that has no tokens there. */
static bool is_narrow(int tokens) {
    return TW_TILES && tokens <= LANES;
}

static void pack(char *packed, const tw_token_rows *x, int first) {
    enum { LD = WORD_SPAN + CACHE_LINE / sizeof(operand) };
    const int columns = x->block.columns, count = is_narrow(x->count) ? LANES : RUN;
    for (int column = first; column < tw_min(first + TW_PACK_COLUMNS, columns);
         column += WORD_SPAN) {
        token_span *span = (token_span *)packed + column / WORD_SPAN;
        const int depth = depth_at(column, columns, WORD_SPAN);
        _Alignas(64) operand rows[RUN][LD];
        for (int t = 0; t < count; t++) {
            const tw_block from = t < x->count
                                      ? tw_block_columns(tw_token_row(x, t), column, WORD_SPAN)
                                      : tw_empty_block;
#if TW_WORDS
            span->scales[t] = quantise_row(rows[t], depth, &from);
#else
            const tw_block to = operand_block(rows[t], 0, 1, depth);
            copy_block(&to, &from);
#endif
        }
        transpose_to_right(span->x, RUN, rows[0], LD, count, depth);
    }
}

/* What is prefetched between the steps of decoding and of products. */
typedef struct prefetching {
    streams weights;
    uintptr_t tokens;
    int token_lines, steps_left;
} prefetching;

TW_INLINE bool prefetch_step(void *context) {
    prefetching *ahead = context;
    if (ahead->steps_left == 0)
        return false;
    ahead->steps_left--;
    for (int i = 0; i < ahead->token_lines; i++, ahead->tokens += CACHE_LINE)
        __builtin_prefetch((const char *)ahead->tokens, 0, 2);
    streams_advance(&ahead->weights);
    return true;
}

/* Takes `product`, which is for the first BLOCK rows, down the panel's slab. */
static void multiply_slab(const panel_slab *slab, const panel *of, deep_product product,
                          prefetching *ahead) {
    for (int row = 0; row < of->height; row += BLOCK) {
        deep_product p = product;
        p.c += row * RUN;
        if (!TW_TILES || !p.a) {
            p.lda = slab_ld(of);
            p.a = &slab->rows[row * p.lda];
            p.a_lower = &slab->rows[(row + BLOCK / 2) * p.lda];
        }
        ahead->steps_left = p.depth / STEP;
#if TW_WORDS
        _Alignas(64) float integers[BLOCK * RUN];
        const float *token_scales = ((const token_span *)p.b)->scales;
        float *sums = p.c;
        p.c = integers;
        p.add = false;
        product_deep(p, (side_work){prefetch_step, ahead});
        for (int i = 0; i < BLOCK * RUN; i += LANES) {
            const vec part = __builtin_convertvector((ivec)vec_load(&integers[i]), vec) *
                             slab->scales[row + i / RUN];
            vec_store(&sums[i], vec_fma(part, vec_load(&token_scales[i % RUN]),
                                        product.add ? vec_load(&sums[i]) : (vec){0}));
        }
#else
        product_deep(p, (side_work){prefetch_step, ahead});
#endif
    }
}

static void prefetch_outputs(const tw_product_job *job, const panel *p, int first_token) {
    for (int t = first_token; t < tw_min(first_token + LANES, job->out.count); t++) {
        const tw_block out = tw_block_columns(tw_token_row(&job->out, t),
                                              p->rows.first - job->rows.first, p->rows.count);
        for (int column = 0; column < out.columns; column += RUN)
            prefetch_run(&out, out.dtype, 0, column);
    }
}

/* Turns the sums round, LANES tokens at a time. */
static void finish_panel(tiles_scratch *s, const tw_product_job *job, const panel *p) {
    const int gated = tw_matrices_in(&p->rows) - 1;
    for (int first = 0; first < job->out.count; first += LANES) {
        const float *sums = &s->sums[first / RUN * p->height * RUN + first % RUN];
        prefetch_outputs(job, p, first);
        for (int row = 0; row < p->height; row += LANES) {
            const int group = row / GROUP, column = (group >> gated) * GROUP + row % GROUP;
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load(&sums[(row + i) * RUN]);
            vec_transpose(square);
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                vec_store(&s->by_token[group & gated][i][column], square[i]);
        }
        const tw_sums turned = {{s->by_token[0][0], s->by_token[1][0]},
                                HIGH_PANEL + GROUP,
                                first,
                                (int)tw_min(LANES, job->out.count - first),
                                p->rows.first - job->rows.first,
                                p->rows.count};
        finish_sums(job, &turned);
    }
}

/* Writes the panel's sums for each block of tokens, `block_floats` apart. */
static void multiply_panel(tiles_scratch *s, const tw_product_job *job, const panel *p,
                           const panel *next, float *sums, int block_floats) {
    const tw_weight_view *view = p->rows.views[0];
    const int columns = view->columns, blocks = (int)tw_ceil_div(job->out.count, RUN);
    const bool low = is_low(p), direct = low && is_operand(p);
    const int slab = slab_columns(p);
    const int stage =
        slab *
        (low ? (int)tw_max(STAGE_BYTES / (LOW_PANEL * tw_value_bytes(view->format, slab)), 1) : 1);
    const int64_t block_bytes = packed_bytes(columns);
    prefetching ahead = {
        .token_lines =
            low ? 0
                : (int)tw_ceil_div(sizeof(operand[STEP * RUN]) / CACHE_LINE, p->height / BLOCK)};
    for (int column = 0; column < columns; column += slab) {
        if (column % stage == 0) {
            const int own = depth_at(column, columns, stage), following = column + stage;
            const int steps = blocks * (p->height / BLOCK) * (own / STEP);
            const int decoded = low && !direct ? (int)tw_ceil_div(own, slab) * p->height : 0;
            stream_columns(&ahead.weights, following < columns ? p : next,
                           following < columns ? following : 0, stage, steps + decoded);
        }
        deep_product product = {.depth = depth_at(column, columns, slab), .add = column > 0};
        if (direct) {
            const tw_weight_rows upper = group_of(p, 0), lower = group_of(p, 1);
            product.a = stored_row(TW_FORMAT_BF16, &upper, 0).values + column * sizeof(operand);
            product.a_lower =
                stored_row(TW_FORMAT_BF16, &lower, 0).values + column * sizeof(operand);
            product.lda = view->values.row_stride / (int64_t)sizeof(operand);
        } else {
            decode_slab(&s->slab, p, column, product.depth, low ? &ahead.weights : NULL);
        }
        for (int block = 0; block < blocks; block++) {
            const char *tokens = job->packed + block * block_bytes + packed_bytes(column);
            product.b = tokens;
            product.c = &sums[block * block_floats];
            product.narrow = is_narrow(job->out.count - block * RUN);
            ahead.tokens =
                (uintptr_t)(block + 1 < blocks
                                ? tokens + block_bytes
                                : job->packed +
                                      (column + slab < columns ? packed_bytes(column + slab) : 0));
            multiply_slab(&s->slab, p, product, &ahead);
        }
    }
}

/* Sums are finished a high panel at a time, even if they come from several low ones. */
static void multiply(const tw_product_job *job, void *scratch) {
    tiles_scratch *s = scratch;
    const int height = tw_are_few(job->out.count, &job->rows, TW_TILES) ? LOW_PANEL : HIGH_PANEL;
    product_begin();
    for (int first = 0; first < job->rows.count;) {
        const panel whole = panel_at(job->rows, first, HIGH_PANEL);
        for (int row = 0; row < whole.height; row += height) {
            const panel p = panel_at(job->rows, first, height);
            first += p.rows.count;
            const panel next = first < job->rows.count ? panel_at(job->rows, first, height)
                                                       : panel_at(job->next, 0, height);
            multiply_panel(s, job, &p, &next, &s->sums[row * RUN], whole.height * RUN);
        }
        finish_panel(s, job, &whole);
    }
    product_end();
}

#define TILES_MULTIPLIER {RUN, packed_bytes, pack, sizeof(tiles_scratch), multiply, TW_TILES}
