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
 *     MC    for each panel of HIGH_PANEL (256) or LOW_PANEL (32) rows    gemm_run_job
 *     KC      for each K block of 256 to 2048 columns                    gemm_panel
 *               dequantise the panel's K block into A, in L1 or L2       fill_group
 *     NR        for each block of VEC_PAIR (2 LANES) tokens              gemm_panel
 *     MR          for each BLOCK (16 or 32) rows                         gemm_token_block
 *                   C [MR][NR] += A [MR][KC] B [KC][NR]                  multiply_k_block
 *             transpose C, then scale, gate and store it                 panel_epilogue
 *
 * Unlike in BLIS, the KC loop is inside the MC loop, so a panel's accumulators stay in L2 until the
 * epilogue. The matrix unit reads low panels of bfloat16 or int8 weights in place, with no copy.
 *
 * The microkernel's side work prefetches the weights one stage ahead. A compute-bound job has high
 * panels, which reuse the packed tokens, and a stage is one K block. A memory-bound job has low
 * panels, and a stage is as many K blocks as make STAGE_BYTES. That is usually whole rows, so
 * memory is read in order. */
#pragma once

#include "cpu/kernels/gemm/panel.h"

enum {
    STAGE_BYTES = (TW_MATRIX_UNIT ? 256 : 64) << 10,
    /* The depth for each step of side work. Vector microkernels do theirs all at once anyway. */
    STEP_DEPTH = TW_MATRIX_UNIT ? +K_TILE : +QUANT_GROUP,
};

typedef struct gemm_scratch {
    panel_k_block a;
    _Alignas(64) float transposed[2][LANES][HIGH_PANEL + GROUP];
    float accumulators[TW_JOB_TOKENS * HIGH_PANEL]; /* [token blocks][height][VEC_PAIR] */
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

/* A file whose accumulators stay int32 defines FINISH_SUMS, which gives their float32 values for
 * LANES tokens from `token` of a packed block. */
#ifndef FINISH_SUMS
#define FINISH_SUMS(acc, block, token) ((void)(block), acc)
#else
TW_INLINE vec FINISH_SUMS(vec acc, const char *block, int token);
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

static void fill_k_block(panel_k_block *to, const panel *p, int column, int depth, streams *ahead) {
    const int ld = k_block_ld(p);
    for (int row = 0; row < p->height; row += GROUP) {
        const group_k_block g = {group_of(p, row / GROUP), column,           depth, ld,
                                 &to->rows[row * ld],      &to->scales[row], ahead};
        fill_group(&g);
        for (int i = g.group.count; i < GROUP; i++) {
            memset(&g.to[i * ld], 0, depth * sizeof(operand));
            g.scales[i] = 0;
        }
    }
}

/* The prefetches that are spread through dequantisation and the microkernel: the next stage of
 * weights and, with high panels, the next block of packed tokens. */
typedef struct prefetcher {
    streams weights;
    uintptr_t tokens;
    int token_lines, steps_left;
} prefetcher;

TW_INLINE bool prefetch_step(void *context) {
    prefetcher *ahead = context;
    if (ahead->steps_left == 0)
        return false;
    ahead->steps_left--;
    for (int i = 0; i < ahead->token_lines; i++, ahead->tokens += CACHE_LINE)
        __builtin_prefetch((const char *)ahead->tokens, 0, 2);
    streams_advance(&ahead->weights);
    return true;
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
        multiply_k_block(args, filled, (side_work){prefetch_step, ahead});
    }
}

/* Transposes a panel's accumulators to [tokens][rows], LANES tokens at a time, and hands them to
 * the epilogue. In a GLU this also separates the alternating groups of gate and up rows. */
static void panel_epilogue(gemm_scratch *s, const tw_gemm_job *job, const panel *p) {
    const int gated = tw_matrices_in(&p->rows) - 1;
    for (int first = 0; first < job->out.count; first += LANES) {
        const float *acc =
            &s->accumulators[first / VEC_PAIR * p->height * VEC_PAIR + first % VEC_PAIR];
        const char *block =
            job->packed + first / VEC_PAIR * packed_bytes(p->rows.views[0]->columns);
        for (int row = 0; row < p->height; row += LANES) {
            const int group = row / GROUP, column = (group >> gated) * GROUP + row % GROUP;
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] =
                    FINISH_SUMS(vec_load(&acc[(row + i) * VEC_PAIR]), block, first % VEC_PAIR);
            vec_transpose(square);
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                vec_store(&s->transposed[group & gated][i][column], square[i]);
        }
        const tw_accumulators results = {{s->transposed[0][0], s->transposed[1][0]},
                                         HIGH_PANEL + GROUP,
                                         first,
                                         (int)tw_min(LANES, job->out.count - first),
                                         p->rows.first - job->rows.first,
                                         p->rows.count};
        gemm_epilogue(job, &results);
    }
}

/* The KC and NR loops. Token block i gets its accumulators at acc[i * block_floats]. The last stage
 * prefetches the start of the panel `next`. */
static void gemm_panel(gemm_scratch *s, const tw_gemm_job *job, const panel *p, const panel *next,
                       float *acc, int block_floats) {
    const tw_weight_view *view = p->rows.views[0];
    const int columns = view->columns, blocks = (int)tw_ceil_div(job->out.count, VEC_PAIR);
    const bool low = is_low(p), in_place = low && is_usable_in_place(p);
    const int kc = k_block_columns(p);
    const int stage =
        kc *
        (low ? (int)tw_max(STAGE_BYTES / (LOW_PANEL * tw_value_bytes(view->format, kc)), 1) : 1);
    const int64_t block_bytes = packed_bytes(columns);
    prefetcher ahead = {
        .token_lines = low ? 0
                           : (int)tw_ceil_div(sizeof(operand[STEP_DEPTH * VEC_PAIR]) / CACHE_LINE,
                                              p->height / BLOCK)};
    for (int column = 0; column < columns; column += kc) {
        if (column % stage == 0) {
            const int stage_depth = padded_depth(column, columns, stage),
                      following = column + stage;
            const int steps =
                blocks * (p->height / BLOCK) * (int)tw_ceil_div(stage_depth, STEP_DEPTH);
            const int dequant_steps =
                low && !in_place ? (int)tw_ceil_div(stage_depth, kc) * p->height : 0;
            stream_columns(&ahead.weights, following < columns ? p : next,
                           following < columns ? following : 0, stage, steps + dequant_steps);
        }
        k_block_args args = {.depth = padded_depth(column, columns, kc), .add = column > 0};
        if (in_place) {
            const tw_weight_rows upper = group_of(p, 0), lower = group_of(p, 1);
            args.a = stored_row(IN_PLACE_FORMAT, &upper, 0).values + column * sizeof(operand);
            args.a_bottom =
                stored_row(IN_PLACE_FORMAT, &lower, 0).values + column * sizeof(operand);
            args.lda = view->values.row_stride / (int64_t)sizeof(operand);
        } else {
            fill_k_block(&s->a, p, column, args.depth, low ? &ahead.weights : NULL);
        }
        for (int block = 0; block < blocks; block++) {
            const char *tokens = job->packed + block * block_bytes + packed_offset(column);
            args.b = tokens;
            args.c = &acc[block * block_floats];
            args.narrow = is_narrow(job->out.count - block * VEC_PAIR);
            ahead.tokens =
                (uintptr_t)(block + 1 < blocks
                                ? tokens + block_bytes
                                : job->packed +
                                      (column + kc < columns ? packed_offset(column + kc) : 0));
            gemm_token_block(&s->a, p, args, &ahead);
        }
    }
}

/* The MC loop. The epilogue runs once for each HIGH_PANEL rows, even if they were computed as
 * several low panels. */
static void gemm_run_job(const tw_gemm_job *job, void *scratch) {
    gemm_scratch *s = scratch;
    const int height =
        tw_is_memory_bound(job->out.count, &job->rows, TW_MATRIX_UNIT) ? LOW_PANEL : HIGH_PANEL;
    microkernel_begin();
    for (int first = 0; first < job->rows.count;) {
        const panel whole = panel_at(job->rows, first, HIGH_PANEL);
        for (int row = 0; row < whole.height; row += height) {
            const panel p = panel_at(job->rows, first, height);
            first += p.rows.count;
            const panel next = first < job->rows.count ? panel_at(job->rows, first, height)
                                                       : panel_at(job->next, 0, height);
            gemm_panel(s, job, &p, &next, &s->accumulators[row * VEC_PAIR],
                       whole.height * VEC_PAIR);
        }
        panel_epilogue(s, job, &whole);
    }
    microkernel_end();
}

/* The first fields of a tw_gemm_kernel. */
#define GEMM_KERNEL(pack)                                                                          \
    VEC_PAIR, packed_bytes, pack, sizeof(gemm_scratch), gemm_run_job, TW_MATRIX_UNIT
