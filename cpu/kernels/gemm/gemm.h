/* The GEMM of linear, GLU and MoE: out [T][N] = epilogue(x [T][K] W^T), for W in any format. It is
 * chosen when there are too many tokens for the GEMV (cpu/ops/gemm/gemm.c). This file is the loop
 * nest, and each of these instantiates it for one kind of operand (operands.h):
 *
 *     gemm.c              bfloat16 or float32, for any weights
 *     gemm_int16.c        int16 with a scale for each 256 columns, for GGUF and int4 weights
 *     gemm_int8.c         int8 with scales for parts of a row, for the same, with VNNI
 *     gemm_int8_codes.c   int8 tokens and GGUF's own codes, without VNNI
 *     gemm_w8a8.c         int8 with one scale for each row and token, for int8 weights
 *
 * It computes the transpose, C = W x^T. The weights are then the microkernel's A, and as both are
 * row-major, dequantising is all the packing that the weights need. The tokens are B, which
 * are packed beforehand for the whole of K. The loop nest follows BLIS:
 *
 *     NC  a job: at most TW_JOB_TOKENS tokens                            the caller
 *     MC    for each panel of rows                                       gemm_run_job
 *     KC      for each K block                                           gemm_panel
 *               dequantise the panel's K block into A, in L1 or L2       fill_group
 *     NR        for each block of VEC_PAIR (2 LANES) tokens              gemm_k_block
 *     MR          for each BLOCK (16 or 32) rows                         gemm_token_block
 *                   C [MR][NR] += A [MR][KC] B [KC][NR]                  multiply_k_block
 *                 after the last K block, scale, gate and store C        finish_token_block
 *
 * Unlike in BLIS, the KC loop is inside the MC loop, so a panel's accumulators stay in L2, and the
 * epilogue finds them in L1. There are three kinds of panel (panel.h has their sizes):
 *
 *     high   The packed tokens do not fit L2. Each block of them comes into L1 for many rows.
 *     low    They fit, and are few. A is dequantised into L1, and the tokens pass by it. The
 *            matrix unit reads bfloat16 or int8 weights in place, with no copy, and multiplies
 *            while GGUF's blocks are dequantised (gemm_overlapped_panel).
 *     deep   They fit, and are many, so K is short. On a matrix unit both operands then come
 *            from L2, and the sums stay in tiles for four times as many columns.
 *
 * The microkernel's side work prefetches the weights one stage ahead. A stage is one K block, or in
 * a low panel as many as make STAGE_BYTES. That is often whole rows, so memory is read in order. */
#pragma once

#include "cpu/kernels/gemm/panel.h"
#include "cpu/runtime/prefetch.h"
#if TW_MATRIX_UNIT && !TW_INT_OPERANDS
#include "cpu/kernels/gemm/panel_gguf.h"
#endif

enum {
    STAGE_BYTES = (TW_MATRIX_UNIT ? 128 : 64) << 10,
    MOST_LOW_PANEL_TOKENS = 192,
    /* The depth for each step of side work. Vector microkernels do theirs all at once anyway. */
    STEP_DEPTH = TW_MATRIX_UNIT ? +K_TILE : +QUANT_GROUP,
};

typedef struct gemm_scratch {
    panel_k_block a;
    _Alignas(
        64) float accumulators[TW_JOB_TOKENS * HIGH_PANEL]; /* [token blocks][height][VEC_PAIR] */
} gemm_scratch;

/* What fill_group wrote for some rows of A, beside their operands, and the format that it read. */
typedef struct filled_rows {
    const float *scales;
    tw_format format;
} filled_rows;

/* The including file defines these three. A packed block of tokens has packed_bytes(K), and its B
 * for the K block at `column` starts at packed_bytes(column) - packed_bytes(0). */
static int64_t packed_bytes(int columns);
/* Writes the rows of A that a group has. */
static void fill_group(const group_k_block *g);
/* microkernel_k_block, with any scales. */
TW_INLINE void multiply_k_block(k_block_args args, filled_rows filled, side_work side);

/* A file whose accumulators stay int32 defines FINISH_SUMS. It turns some rows of them into
 * float32, for LANES tokens from `token` of a packed block. */
#ifdef FINISH_SUMS
TW_INLINE void FINISH_SUMS(float *acc, int rows, const char *block, int token);
#endif

static int64_t packed_offset(int column) {
    return packed_bytes(column) - packed_bytes(0);
}

/* The depth of the block that starts at `column`: at most `most`, and padded to whole K tiles. */
static int padded_depth(int column, int columns, int most) {
    return (int)tw_min(most, tw_round_up(columns - column, K_TILE));
}

/* The microkernel skips the second half of a token block if that half is empty. */
static bool is_narrow(int tokens) {
    return tokens <= LANES;
}

/* Packing stages a block's tokens as rows of operands, and then transposes them. */
enum { STAGED_LD = QUANT_GROUP + CACHE_LINE / sizeof(operand) };

static int staged_tokens(const tw_token_rows *x) {
    return is_narrow(x->count) ? LANES : VEC_PAIR;
}

/* QUANT_GROUP columns of a token, or none of one in the padding. */
static tw_matrix_view token_columns(const tw_token_rows *x, int token, int first) {
    return token < x->count ? tw_view_columns(tw_token_row(x, token), first, QUANT_GROUP)
                            : tw_empty_view;
}

/* Packing calls this as it stages each token's `columns`, to fetch that token's next columns and a
 * share of the destination `b`. Other cores have read those lines, and stores would take them back
 * one at a time. It matters only beside a matrix unit. */
TW_INLINE void prefetch_for_packing(const tw_token_rows *x, int token, tw_matrix_view columns,
                                    const void *b, int depth) {
    if (!TW_MATRIX_UNIT)
        return;
    const int64_t bytes = columns.columns * columns.column_stride;
    for (int64_t at = 0; tw_view_has_dense_rows(&columns) && at < bytes; at += CACHE_LINE)
        __builtin_prefetch((const char *)((uintptr_t)columns.data + bytes + at), 0, 2);
    const int spread = VEC_PAIR / staged_tokens(x); /* A narrow block has every other line. */
    const int64_t share = (int64_t)sizeof(operand) * depth * spread;
    tw_prefetch_to_write((const char *)b + token * share, share, CACHE_LINE * spread);
}

/* It prefetches through `ahead`, or the panel `next`, if either is given. */
static void fill_k_block(panel_k_block *to, const panel *p, int column, int depth, streams *ahead,
                         const panel *next) {
    const int ld = k_block_ld(p);
    for (int row = 0; row < p->height; row += GROUP) {
        const group_k_block g = {group_of(p, row / GROUP),
                                 column,
                                 depth,
                                 ld,
                                 &to->rows[row * ld],
                                 &to->scales[row],
                                 ahead,
                                 next ? offset_to(p, next, row / GROUP) : 0};
        fill_group(&g);
        for (int i = g.group.count; i < GROUP; i++) {
            memset(&g.to[i * ld], 0, depth * sizeof(operand));
            g.scales[i] = 0;
        }
    }
}

/* The prefetches that are spread through dequantisation and the microkernel: the next stage of
 * weights, the next packed tokens that are not in L2, and the outputs that the epilogue is about to
 * store. */
typedef struct prefetcher {
    streams weights;
    uintptr_t tokens;
    int token_lines, steps_left;
    tw_token_rows out;
    int next_out, outs_per_step;
} prefetcher;

TW_INLINE void prefetch_outputs(prefetcher *ahead) {
    const int end = (int)tw_min(ahead->next_out + ahead->outs_per_step, ahead->out.count);
    for (int token = ahead->next_out; token < end; token++) {
        const tw_matrix_view row = tw_token_row(&ahead->out, token);
        const uintptr_t offset = (uintptr_t)row.data % CACHE_LINE;
        tw_prefetch_to_write((const char *)((uintptr_t)row.data - offset),
                             (int64_t)offset + row.columns * row.column_stride, CACHE_LINE);
    }
    ahead->next_out = end;
}

/* prefetch_step in four parts. */
TW_INLINE void prefetch_quarter(void *context, int which) {
    prefetcher *ahead = context;
    const int lines = which % 2 ? 0 : (ahead->token_lines + !which) / 2;
    for (int i = 0; i < lines; i++, ahead->tokens += CACHE_LINE)
        __builtin_prefetch((const char *)ahead->tokens, 0, 2);
    if (which == 1)
        streams_advance(&ahead->weights);
    if (which == 3 && ahead->next_out < ahead->out.count)
        prefetch_outputs(ahead);
}

TW_INLINE bool prefetch_step(void *context) {
    prefetcher *ahead = context;
    if (ahead->steps_left == 0)
        return false;
    ahead->steps_left--;
    for (int i = 0; i < ahead->token_lines; i++, ahead->tokens += CACHE_LINE)
        __builtin_prefetch((const char *)ahead->tokens, 0, 2);
    streams_advance(&ahead->weights);
    if (TW_MATRIX_UNIT && ahead->next_out < ahead->out.count)
        prefetch_outputs(ahead);
    return true;
}

/* The steps of side work in the MR loop. */
static int steps_of(const panel *p, int depth) {
    return p->height / BLOCK * (int)tw_ceil_div(depth, STEP_DEPTH);
}

/* A high panel prefetches each block of tokens during the one before. Any other takes its share of
 * the next job's tokens. */
static prefetcher start_prefetcher(const tw_gemm_job *job, const panel *p, int blocks) {
    if (!job->tokens_in_l2)
        return (prefetcher){
            .token_lines = (int)tw_ceil_div(sizeof(operand[STEP_DEPTH * VEC_PAIR]) / CACHE_LINE,
                                            p->height / BLOCK)};
    const int columns = p->rows.views[0]->columns;
    const int64_t row_share = tw_ceil_div(job->next_packed_bytes, job->rows.count);
    return (prefetcher){.tokens = (uintptr_t)job->packed + blocks * packed_bytes(columns) +
                                  (p->rows.first - job->rows.first) * row_share,
                        .token_lines = (int)tw_ceil_div(p->rows.count * row_share / CACHE_LINE,
                                                        tw_max(blocks * steps_of(p, columns), 1))};
}

static void plan_output_prefetch(prefetcher *ahead, const tw_gemm_job *job, const panel *p,
                                 int block, int depth) {
    if (!TW_MATRIX_UNIT || !tw_view_has_dense_rows(&job->out.view))
        return;
    ahead->out = tw_slice_tokens(job->out, block * VEC_PAIR, VEC_PAIR);
    ahead->out.view =
        tw_view_columns(ahead->out.view, p->rows.first - job->rows.first, p->rows.count);
    ahead->next_out = 0;
    ahead->outs_per_step = (int)tw_ceil_div(VEC_PAIR, steps_of(p, depth));
}

/* The MR loop: multiplies a panel's K block by one block of tokens. `first` has the arguments for
 * the first BLOCK rows, and its A is NULL unless the weights are read in place. */
static void gemm_token_block(const panel_k_block *a, const panel *p, k_block_args first,
                             prefetcher *ahead) {
    for (int row = 0; row < p->height; row += BLOCK) {
        k_block_args args = first;
        args.c += row * VEC_PAIR;
        if (!TW_MATRIX_UNIT || !args.a) {
            args.lda = k_block_ld(p);
            args.a = &a->rows[row * args.lda];
            args.a_bottom = &a->rows[(row + BLOCK / 2) * args.lda];
        }
        ahead->steps_left = (int)tw_ceil_div(args.depth, STEP_DEPTH);
        const filled_rows filled = {&a->scales[row], group_of(p, row / GROUP).views[0]->format};
        multiply_k_block(args, filled, (side_work){prefetch_step, ahead, prefetch_quarter});
    }
}

/* Hands a panel's accumulators for one block of tokens to the epilogue. */
static void finish_token_block(const tw_gemm_job *job, const panel *p, int block, float *acc) {
    const int first = block * VEC_PAIR, tokens = (int)tw_min(VEC_PAIR, job->out.count - first);
#ifdef FINISH_SUMS
    const char *packed = job->packed + block * packed_bytes(p->rows.views[0]->columns);
    for (int token = 0; token < tokens; token += LANES)
        FINISH_SUMS(&acc[token], p->height, packed, token);
#endif
    gemm_epilogue(job, &(tw_accumulators){{acc, &acc[GROUP * VEC_PAIR]},
                                          first,
                                          tokens,
                                          p->rows.first - job->rows.first,
                                          p->rows.count});
}

/* The NR loop: multiplies the K block at `column` by the blocks of tokens from `block` on. `args`
 * has what they share. */
TW_INLINE void gemm_k_block(gemm_scratch *s, const tw_gemm_job *job, const panel *p,
                            k_block_args args, int column, int block, prefetcher *ahead) {
    const int columns = p->rows.views[0]->columns, end = column + args.depth;
    const int blocks = (int)tw_ceil_div(job->out.count, VEC_PAIR);
    const int64_t block_bytes = packed_bytes(columns);
    const bool is_last = end >= columns;
    for (; block < blocks; block++) {
        const char *tokens = job->packed + block * block_bytes + packed_offset(column);
        args.b = tokens;
        /* With a single K block, the blocks of tokens take turns in the same accumulators. */
        args.c = &s->accumulators[column == 0 && is_last ? 0 : block * p->height * VEC_PAIR];
        args.narrow = is_narrow(job->out.count - block * VEC_PAIR);
        if (!job->tokens_in_l2)
            ahead->tokens =
                (uintptr_t)(block + 1 < blocks ? tokens + block_bytes
                                               : job->packed + (is_last ? 0 : packed_offset(end)));
        if (is_last)
            plan_output_prefetch(ahead, job, p, block, args.depth);
        gemm_token_block(&s->a, p, args, ahead);
        if (is_last)
            finish_token_block(job, p, block, args.c);
    }
}

/* The KC loop. The last stage prefetches the start of the panel `next`. */
static void gemm_panel(gemm_scratch *s, const tw_gemm_job *job, const panel *p, const panel *next) {
    const tw_weight_view *view = p->rows.views[0];
    const int columns = view->columns, blocks = (int)tw_ceil_div(job->out.count, VEC_PAIR);
    const bool low = is_low(p), in_place = low && is_usable_in_place(p);
    const bool streamed = !job->tokens_in_l2 || !prefetches_while_dequantising(p);
    const int kc = in_place ? DEEP_K_BLOCK : p->k_block;
    const int stage =
        kc *
        (low ? (int)tw_max(STAGE_BYTES / (LOW_PANEL * tw_value_bytes(view->format, kc)), 1) : 1);
    prefetcher ahead = start_prefetcher(job, p, blocks);
    for (int column = 0; column < columns; column += kc) {
        if (streamed && column % stage == 0) {
            const int stage_depth = padded_depth(column, columns, stage),
                      following = column + stage;
            const int dequant_steps =
                low && !in_place ? (int)tw_ceil_div(stage_depth, kc) * p->height : 0;
            stream_columns(&ahead.weights, following < columns ? p : next,
                           following < columns ? following : 0, stage,
                           blocks * steps_of(p, stage_depth) + dequant_steps);
        }
        k_block_args args = {.depth = padded_depth(column, columns, kc), .add = column > 0};
        args.reuse = in_place || args.depth > K_BLOCK ? NEITHER_IN_L1 : low ? A_IN_L1 : B_IN_L1;
        if (in_place) {
            const tw_weight_rows upper = group_of(p, 0), lower = group_of(p, 1);
            args.a = stored_row(IN_PLACE_FORMAT, &upper, 0).values + column * sizeof(operand);
            args.a_bottom =
                stored_row(IN_PLACE_FORMAT, &lower, 0).values + column * sizeof(operand);
            args.lda = view->values.row_stride / (int64_t)sizeof(operand);
        } else {
            fill_k_block(&s->a, p, column, args.depth, streamed && low ? &ahead.weights : NULL,
                         streamed ? NULL : next);
        }
        gemm_k_block(s, job, p, args, column, 0, &ahead);
    }
}

#if TW_MATRIX_UNIT && !TW_INT_OPERANDS
static bool can_overlap(const tw_gemm_job *job, const panel *p) {
    const tw_weight_view *gate = p->rows.views[0], *up = p->rows.views[1];
    return job->tokens_in_l2 && p->k_block == K_BLOCK && is_dequantised_in_runs(gate) &&
           (!up || (up->format == gate->format && is_dequantised_in_runs(up))) && gate->columns > 0;
}

/* gemm_panel for a low panel of GGUF blocks, where dequantising takes longer than the products of
 * a block of tokens. So the first block's products are one run behind, and are issued while the
 * other half of A is written. Its sums stay in tiles meanwhile. */
static void gemm_overlapped_panel(gemm_scratch *s, const tw_gemm_job *job, const panel *p,
                                  const panel *next) {
    _Static_assert(K_BLOCK == 2 * SUPER_BLOCK, "The runs take turns in the halves of A.");
    const int columns = p->rows.views[0]->columns, ld = k_block_ld(p);
    const int blocks = (int)tw_ceil_div(job->out.count, VEC_PAIR);
    const tw_weight_rows upper = group_of(p, 0), lower = group_of(p, 1);
    const char *rows[LOW_PANEL];
    list_rows(rows, &upper);
    list_rows(&rows[GROUP], lower.count ? &lower : &upper);
    prefetcher ahead = start_prefetcher(job, p, blocks);
    gguf_run run = {upper.views[0]->format,
                    rows,
                    LOW_PANEL,
                    .ld = ld,
                    .next_offsets = {offset_to(p, next, 0), offset_to(p, next, 1)},
                    .narrow = is_narrow(job->out.count)};
    for (; run.column < columns; run.column += SUPER_BLOCK) {
        const int into_block = run.column % K_BLOCK, start = run.column - into_block;
        run.depth = (int)tw_min(columns - run.column, SUPER_BLOCK);
        run.to = &s->a.rows[into_block];
        run.tokens = ahead.tokens;
        run.token_lines = run.a ? ahead.token_lines : 0;
        ahead.tokens += (uintptr_t)run.token_lines * CACHE_LINE * (SUPER_BLOCK / K_TILE);
        dequant_run(&run);
        run.a = run.to;
        run.b = (const operand *)(job->packed + packed_offset(run.column));
        const bool is_last = run.column + SUPER_BLOCK >= columns;
        if (is_last) {
            plan_output_prefetch(&ahead, job, p, 0, run.depth);
            gemm_token_block(&s->a, p,
                             (k_block_args){s->accumulators, run.a, run.a + GROUP * ld, run.b, ld,
                                            run.depth, .narrow = run.narrow, .reuse = A_IN_L1},
                             &ahead);
            finish_token_block(job, p, 0, s->accumulators);
        }
        if (blocks == 1 || !(into_block || is_last))
            continue;
        const k_block_args others = {
            .depth = into_block + run.depth, .add = start > 0, .reuse = A_IN_L1};
        if (!is_last)
            store_block(s->accumulators, BLOCK, false);
        gemm_k_block(s, job, p, others, start, 1, &ahead);
        if (!is_last)
            load_block(s->accumulators, false);
    }
}
#endif

/* The MC loop. */
static void gemm_run_job(const tw_gemm_job *job, void *scratch) {
    const bool deep = job->tokens_in_l2 && job->out.count > MOST_LOW_PANEL_TOKENS;
    const int height = deep ? DEEP_PANEL : job->tokens_in_l2 ? LOW_PANEL : HIGH_PANEL;
    const int kc = deep ? DEEP_K_BLOCK : K_BLOCK;
    microkernel_begin();
    for (int first = 0; first < job->rows.count;) {
        const panel p = panel_at(job->rows, first, height, kc);
        first += p.rows.count;
        const panel next = first < job->rows.count ? panel_at(job->rows, first, height, kc)
                                                   : panel_at(job->next, 0, height, kc);
#if TW_MATRIX_UNIT && !TW_INT_OPERANDS
        if (can_overlap(job, &p)) {
            gemm_overlapped_panel(scratch, job, &p, &next);
            continue;
        }
#endif
        gemm_panel(scratch, job, &p, &next);
    }
    microkernel_end();
}

/* The first fields of a tw_gemm_kernel. */
#define GEMM_KERNEL(pack)                                                                          \
    VEC_PAIR, packed_bytes, pack, sizeof(gemm_scratch), gemm_run_job, TW_MATRIX_UNIT
