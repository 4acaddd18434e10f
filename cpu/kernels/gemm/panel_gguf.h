/* Dequantises rows of GGUF blocks into the GEMM's A in bfloat16, a run of SUPER_BLOCK columns at a
 * time. With few tokens this is most of the GEMM's work, so the loop does nothing else but:
 *
 * - unpack the factors of the next four rows, which has a long latency;
 * - prefetch each row's place in the next panel;
 * - on a matrix unit, follow each row with one product of the previous run. That is side work in
 *   reverse, since the vector work is the longer and has code for each format. */
#pragma once

#include "cpu/kernels/dequant/gguf_bf16.h"
#include "cpu/kernels/gemm/panel.h"

typedef struct gguf_run {
    tw_format format;
    const char *const *rows; /* Where each starts. */
    int count;               /* A multiple of GROUP. */
    int column, depth, ld;
    operand *to;
    int64_t next_offsets[2]; /* From each group's rows to those that it prefetches. */
    /* Optional, for a low panel on a matrix unit: a whole run of A and of one block of tokens,
     * whose product is added to the sums in the tiles. */
    const operand *a, *b;
    bool narrow;
    /* Cache lines to prefetch, so many for each K tile. */
    uintptr_t tokens;
    int token_lines;
} gguf_run;

/* Lists a group's rows. Its last stands in for any that it lacks. */
static inline void list_rows(const char **rows, const tw_weight_rows *group) {
    const char *first = stored_row(TW_FORMAT_BF16, group, 0).values;
    const int64_t stride = group->views[0]->values.row_stride;
    for (int i = 0; i < GROUP; i++)
        rows[i] = first + tw_min(i, group->count - 1) * stride;
}

TW_INLINE void unpack_rows(tw_format format, const char *const *rows, int64_t offset,
                           float_factors *to) {
    const char *some[FACTOR_ROWS];
    TW_UNROLL
    for (int i = 0; i < FACTOR_ROWS; i++)
        some[i] = rows[i] + offset;
    if (tw_has_group_scales(format))
        unpack_float_factors(format, some, to);
}

#if IS_TUNED && TW_MATRIX_UNIT
#define UNROLL_ROWS TW_UNROLL
#else
#define UNROLL_ROWS _Pragma("GCC unroll 1")
#endif

TW_INLINE void dequant_run_as(tw_format format, const gguf_run *run) {
    _Static_assert(FACTOR_ROWS == 4, "Each row is followed by one of a K tile's four products.");
    if (!dequantises_to_bf16(format))
        __builtin_unreachable();
    const int block = block_columns(format), block_bytes = tw_layout_of(format).block_bytes;
    const int blocks = block == SUPER_BLOCK ? 1 : run->depth / block;
    const int64_t offset = tw_value_bytes(format, run->column), ld = run->ld;
    const char *const *rows = run->rows;
    const operand *a = run->a, *b = run->b;
    const bool narrow = run->narrow;
    operand *to = run->to;
    float_factors all_factors[2][FACTOR_ROWS];
    unpack_rows(format, rows, offset, all_factors[0]);
    for (unsigned quad = 0; quad < (unsigned)run->count / FACTOR_ROWS; quad++) {
        const float_factors *factors = all_factors[quad % 2];
        const int64_t next_offset = run->next_offsets[quad * FACTOR_ROWS / GROUP];
        if (quad + 1 < (unsigned)run->count / FACTOR_ROWS)
            unpack_rows(format, rows + FACTOR_ROWS, offset, all_factors[~quad % 2]);
        if (!a)
            microkernel_keep_awake();
        for (int i = 0; TW_MATRIX_UNIT && i < run->token_lines; i++)
            __builtin_prefetch(
                (const char *)(run->tokens + (quad * run->token_lines + i) * CACHE_LINE), 0, 2);
        UNROLL_ROWS
        for (int i = 0; i < FACTOR_ROWS; i++, to += ld) {
            const char *from = *rows++ + offset;
            TW_UNROLL
            for (int at = 0; at < TW_MATRIX_UNIT * SUPER_BLOCK / block * block_bytes;
                 at += CACHE_LINE)
                __builtin_prefetch((const char *)((uintptr_t)from + next_offset + at), 0, 2);
            UNROLL_VEC_PAIRS
            for (int j = 0; j < SUPER_BLOCK / block; j++)
                if (j < blocks)
                    dequant_block_to_bf16(format, &to[j * block], from + j * block_bytes,
                                          &factors[i]);
#if TW_MATRIX_UNIT
            if (a)
                microkernel_product(i, &a[quad * K_TILE], &a[quad * K_TILE + GROUP * ld],
                                    ld * (int64_t)sizeof *a, &b[quad * K_TILE * BLOCK], A_IN_L1,
                                    narrow);
#endif
        }
    }
    (void)b, (void)narrow;
}

static __attribute__((noinline, unused)) void dequant_run(const gguf_run *run) {
    WITH_FORMAT(INT16_CASES, run->format, dequant_run_as, run)
}

/* Whether dequant_run takes the matrix. */
static inline bool is_dequantised_in_runs(const tw_weight_view *view) {
    return tw_layout_of(view->format).cpu == TW_CPU_INT16 && dequantises_to_bf16(view->format) &&
           view->values.column_stride == 1;
}

static inline void dequant_group_in_runs(const group_k_block *g) {
    const char *rows[GROUP];
    if (!g->group.count)
        return;
    list_rows(rows, &g->group);
    gguf_run run = {g->group.views[0]->format, rows, GROUP, .ld = g->ld,
                    .next_offsets = {g->next_offset}};
    for (int first = 0; first < g->depth; first += SUPER_BLOCK) {
        run.column = g->column + first;
        run.depth = (int)tw_min(g->depth - first, SUPER_BLOCK);
        run.to = g->to + first;
        dequant_run(&run);
    }
    for (int i = 0; g->ahead && i < g->group.count; i++)
        streams_advance(g->ahead);
}
