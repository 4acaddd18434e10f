/* The GEMM of linear, GLU and MoE: out [T][N] = epilogue(x [T][K] W^T), for W in any format. It is
 * chosen when there are too many tokens for the GEMV (cpu/ops/gemm/gemm.c). Operands are bfloat16,
 * float32 or int16 (operands.h), and accumulators are float32.
 *
 * It computes the transpose, C = W x^T. The weights are then the microkernel's A, and as both are
 * row-major, dequantising is all the packing that the weights need. The tokens are B, which
 * gemm_pack_tokens packs beforehand for the whole of K. The loop nest follows BLIS:
 *
 *     NC  a job: at most TW_JOB_TOKENS tokens                            the caller
 *     MC    for each panel of HIGH_PANEL (256) or LOW_PANEL (32) rows    gemm_run_job
 *     KC      for each K block of 256 to 2048 columns                    gemm_panel
 *               dequantise the panel's K block into A, in L1 or L2       panel.h
 *     NR        for each block of VEC_PAIR (2 LANES) tokens              gemm_panel
 *     MR          for each BLOCK (16 or 32) rows                         gemm_token_block
 *                   C [MR][NR] += A [MR][KC] B [KC][NR]                  microkernel_k_block
 *             transpose C, then scale, gate and store it                 panel_epilogue
 *
 * Unlike in BLIS, the KC loop is inside the MC loop, so a panel's accumulators stay in L2 until the
 * epilogue. The matrix unit reads low panels of bfloat16 weights in place, with no copy.
 *
 * The microkernel's side work prefetches the weights one stage ahead. A compute-bound job has high
 * panels, which reuse the packed tokens, and a stage is one K block. A memory-bound job has low
 * panels, and a stage is as many K blocks as make STAGE_BYTES. That is usually whole rows, so
 * memory is read in order. */
#pragma once

#include "cpu/kernels/gemm/panel.h"

/* K blocks are padded to whole K tiles, and the microkernel takes one prefetch step in each. */
enum { STAGE_BYTES = (TW_MATRIX_UNIT ? 256 : 64) << 10, K_TILE = 32 };

/* One quantisation group of a packed block of tokens. A block's groups follow each other, so
 * without scales they form one contiguous B [K][VEC_PAIR]. */
typedef struct packed_group {
    _Alignas(64) operand x[QUANT_GROUP * VEC_PAIR]; /* B [QUANT_GROUP][VEC_PAIR] */
#if TW_INT16_OPERANDS
    float scales[VEC_PAIR];
#endif
} packed_group;

typedef struct gemm_scratch {
    panel_k_block a;
    _Alignas(64) float transposed[2][LANES][HIGH_PANEL + GROUP];
    float accumulators[TW_JOB_TOKENS * HIGH_PANEL]; /* [token blocks][height][VEC_PAIR] */
} gemm_scratch;

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(packed_group);
}

/* The depth of the block that starts at `column`: at most `most`, and padded to whole K tiles. */
static int padded_depth(int column, int columns, int most) {
    return (int)tw_min(most, tw_round_up(columns - column, K_TILE));
}

/* The microkernel skips the second half of a token block if that half is empty. */
static bool is_narrow(int tokens) {
    return tokens <= LANES;
}

static void gemm_pack_tokens(char *packed, const tw_token_rows *x, int first) {
    enum { LD = QUANT_GROUP + CACHE_LINE / sizeof(operand) };
    const int columns = x->view.columns, count = is_narrow(x->count) ? LANES : VEC_PAIR;
    for (int column = first; column < tw_min(first + TW_PACK_COLUMNS, columns);
         column += QUANT_GROUP) {
        packed_group *group = (packed_group *)packed + column / QUANT_GROUP;
        const int depth = padded_depth(column, columns, QUANT_GROUP);
        _Alignas(64) operand rows[VEC_PAIR][LD];
        for (int t = 0; t < count; t++) {
            const tw_matrix_view from =
                t < x->count ? tw_view_columns(tw_token_row(x, t), column, QUANT_GROUP)
                             : tw_empty_view;
#if TW_INT16_OPERANDS
            group->scales[t] = quantise_row(rows[t], depth, &from);
#else
            const tw_matrix_view to = operand_view(rows[t], 0, 1, depth);
            copy_operands(&to, &from);
#endif
        }
        pack_b_transposed(group->x, VEC_PAIR, rows[0], LD, count, depth);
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
        ahead->steps_left = args.depth / K_TILE;
#if TW_INT16_OPERANDS
        /* An int16 K block is one quantisation group. Its int32 results are multiplied by the rows'
         * and tokens' scales, and then accumulated in float32. */
        _Alignas(64) float integers[BLOCK * VEC_PAIR];
        const float *token_scales = ((const packed_group *)args.b)->scales;
        float *acc = args.c;
        args.c = integers;
        args.add = false;
        microkernel_k_block(args, (side_work){prefetch_step, ahead});
        for (int token = 0; token < (args.narrow ? LANES : VEC_PAIR); token += LANES)
            for (int r = 0; r < BLOCK; r++) {
                const int i = r * VEC_PAIR + token;
                const vec part =
                    __builtin_convertvector((ivec)vec_load(&integers[i]), vec) * a->scales[row + r];
                vec_store(&acc[i], vec_fma(part, vec_load(&token_scales[token]),
                                           first.add ? vec_load(&acc[i]) : (vec){0}));
            }
#else
        microkernel_k_block(args, (side_work){prefetch_step, ahead});
#endif
    }
}

/* Transposes a panel's accumulators to [tokens][rows], LANES tokens at a time, and hands them to
 * the epilogue. In a GLU this also separates the alternating groups of gate and up rows. */
static void panel_epilogue(gemm_scratch *s, const tw_gemm_job *job, const panel *p) {
    const int gated = tw_matrices_in(&p->rows) - 1;
    for (int first = 0; first < job->out.count; first += LANES) {
        const float *acc =
            &s->accumulators[first / VEC_PAIR * p->height * VEC_PAIR + first % VEC_PAIR];
        for (int row = 0; row < p->height; row += LANES) {
            const int group = row / GROUP, column = (group >> gated) * GROUP + row % GROUP;
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load(&acc[(row + i) * VEC_PAIR]);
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
    prefetcher ahead = {.token_lines =
                            low ? 0
                                : (int)tw_ceil_div(sizeof(operand[K_TILE * VEC_PAIR]) / CACHE_LINE,
                                                   p->height / BLOCK)};
    for (int column = 0; column < columns; column += kc) {
        if (column % stage == 0) {
            const int stage_depth = padded_depth(column, columns, stage),
                      following = column + stage;
            const int steps = blocks * (p->height / BLOCK) * (stage_depth / K_TILE);
            const int dequant_steps =
                low && !in_place ? (int)tw_ceil_div(stage_depth, kc) * p->height : 0;
            stream_columns(&ahead.weights, following < columns ? p : next,
                           following < columns ? following : 0, stage, steps + dequant_steps);
        }
        k_block_args args = {.depth = padded_depth(column, columns, kc), .add = column > 0};
        if (in_place) {
            const tw_weight_rows upper = group_of(p, 0), lower = group_of(p, 1);
            args.a = stored_row(TW_FORMAT_BF16, &upper, 0).values + column * sizeof(operand);
            args.a_bottom = stored_row(TW_FORMAT_BF16, &lower, 0).values + column * sizeof(operand);
            args.lda = view->values.row_stride / (int64_t)sizeof(operand);
        } else {
            dequant_k_block(&s->a, p, column, args.depth, low ? &ahead.weights : NULL);
        }
        for (int block = 0; block < blocks; block++) {
            const char *tokens = job->packed + block * block_bytes + packed_bytes(column);
            args.b = tokens;
            args.c = &acc[block * block_floats];
            args.narrow = is_narrow(job->out.count - block * VEC_PAIR);
            ahead.tokens =
                (uintptr_t)(block + 1 < blocks
                                ? tokens + block_bytes
                                : job->packed +
                                      (column + kc < columns ? packed_bytes(column + kc) : 0));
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

#define GEMM_KERNEL                                                                                \
    {VEC_PAIR, packed_bytes, gemm_pack_tokens, sizeof(gemm_scratch), gemm_run_job, TW_MATRIX_UNIT}
