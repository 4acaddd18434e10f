/* The GEMV of gemv.h on int16 tokens, for the grid types. For each super-block, with x's scale s:
 *
 *     dot += s d sum_k (scale_k q_k) x_k
 *
 * The sum is exact in int32. A run of a row's blocks is unpacked to L1, and its entries are then
 * looked up in registers and multiplied with VPMADDWD (dequant/grid.h). The lookups limit it, and
 * not memory, so the tile is one row by 1, 2 or 4 tokens.
 *
 * It is chosen if either matrix of a GLU has a grid. The other may be any GGUF type, so a packed
 * token starts as tw_gemv_int16's does, and its columns then follow again, with the even ones of
 * each GRID_STEP before the odd ones. */
#include "cpu/kernels/dequant/grid.h"
#include "cpu/kernels/gemv/gemv.h"
#include "cpu/kernels/kernels.h"

enum { RUN_BLOCKS = 16, GRID_AHEAD = 2048 };

typedef struct plain_group {
    _Alignas(64) int16_t x[QUANT_GROUP];
    float scale;
} plain_group;

static int64_t plain_groups_at(int columns) {
    return columns / QUANT_GROUP * (int64_t)sizeof(int16_group);
}

static int64_t grid_token_bytes(int columns) {
    return plain_groups_at(columns) + columns / QUANT_GROUP * (int64_t)sizeof(plain_group);
}

static void gemv_pack_grid(char *packed, const tw_token_rows *x, int first) {
    TW_PER_ISA(tw_gemv_int16).pack(packed, x, first);
    plain_group *group =
        (plain_group *)(packed + plain_groups_at(x->view.columns)) + first / QUANT_GROUP;
    const tw_matrix_view from = tw_view_columns(tw_token_row(x, 0), first, QUANT_GROUP);
    _Alignas(64) int16_t plain[QUANT_GROUP];
    group->scale = quantise_row(plain, QUANT_GROUP, &from);
    for (int step = 0; step < QUANT_GROUP; step += GRID_STEP)
        for (int i = 0; i < VEC_PAIR; i++) {
            group->x[step + i] = plain[step + 2 * i];
            group->x[step + VEC_PAIR + i] = plain[step + 2 * i + 1];
        }
}

/* Adds the dot products of `block` with group `number` of each token to `acc`. */
TW_INLINE void dot_grid_block(grid_kind kind, int tokens, const char *grid, const grid_block *block,
                              const plain_group *const x[], int number, vec acc[]) {
    const int steps = tokens == 1 ? 4 : 1;
    ivec sums[2][MAX_TOKENS] = {{{0}}};
#pragma GCC unroll 1
    for (size_t first = 0; first < SUPER_BLOCK; first += steps * GRID_STEP) {
        TW_UNROLL
        for (int i = 0; i < steps; i++) {
            const size_t column = first + i * GRID_STEP;
            i16vec w[2];
            grid_products(w, kind, grid, block, column);
            TW_UNROLL
            for (int n = 0; n < 2 * tokens; n++) {
                const int odd = n / tokens, t = n % tokens, chain = tokens == 1 ? odd : 0;
                const vec own = vec_load(&x[t][number].x[column + odd * VEC_PAIR]);
                sums[chain][t] = i16_dot(w[odd], (i16vec)own, sums[chain][t]);
            }
        }
    }
    TW_UNROLL
    for (int t = 0; t < tokens; t++)
        acc[t] = vec_fma(__builtin_convertvector(sums[0][t] + sums[1][t], vec) * block->d,
                         vec_splat(x[t][number].scale), acc[t]);
}

TW_INLINE void dot_grid_rows(grid_kind kind, int tokens, const gemv_args *args) {
    const tw_weight_view *view = args->view;
    const char *grid = view->grid.data;
    const int blocks = view->columns / SUPER_BLOCK;
    const int64_t block_bytes = tw_value_bytes(view->format, SUPER_BLOCK);
    const plain_group *x[MAX_TOKENS];
    for (int t = 0; t < tokens; t++)
        x[t] = (const plain_group *)(args->x[t] + plain_groups_at(view->columns));
    const char *first_row =
        tw_weight_row_at(view, view->format, args->rows->expert, args->rows->first).values;
    for (int r = 0; r < args->rows->count; r++) {
        vec acc[MAX_TOKENS] = {{0}};
        for (int first = 0; first < blocks; first += RUN_BLOCKS) {
            const char *row = first_row + r * view->values.row_stride;
            const int count = (int)tw_min(RUN_BLOCKS, blocks - first);
            grid_block unpacked[RUN_BLOCKS];
            unpack_grid_blocks(unpacked, view->format, row + first * block_bytes, count, 1, 0);
            for (int i = 0; i < count; i++) {
                const uintptr_t ahead =
                    ahead_of_row(args, row, r, (first + i) * block_bytes + GRID_AHEAD);
                __builtin_prefetch((const char *)ahead, 0, 3);
                __builtin_prefetch((const char *)(ahead + CACHE_LINE), 0, 3);
                dot_grid_block(kind, tokens, grid, &unpacked[i], x, first + i, acc);
            }
        }
        const vec4 four = vec_sum_four(acc);
        for (int t = 0; t < tokens; t++)
            args->acc[t][r] = four[t];
    }
}

TW_INLINE void dot_grid_tokens(grid_kind kind, const gemv_args *args) {
    if (IS_TUNED && args->tokens == 1)
        dot_grid_rows(kind, 1, args);
    else if (IS_TUNED && args->tokens == 2)
        dot_grid_rows(kind, 2, args);
    else
        dot_grid_rows(kind, MAX_TOKENS, args);
}

static void gemv_grid(const gemv_args *args) {
    if (tw_has_grid(args->view->format))
        WITH_GRID_KIND(grid_kind_of(args->view->format), dot_grid_tokens, args);
    else
        gemv_int16_rows(args);
}

static void gemv_grid_job(const tw_gemm_job *job, void *scratch) {
    gemv_run_job(job, scratch, gemv_grid, grid_token_bytes(job->rows.views[0]->columns));
}

const tw_gemm_kernel TW_PER_ISA(tw_gemv_grid) = {1, grid_token_bytes, gemv_pack_grid,
                                                 sizeof(gemv_scratch), gemv_grid_job};
