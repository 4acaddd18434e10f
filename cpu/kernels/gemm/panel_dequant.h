/* Dequantises weights into the GEMM's A operand, which takes the place of BLIS's packing of A. With
 * integer operands, each row of a K block is quantised again, with a scale of its own.
 *
 * This gives gemm.h its fill_group. */
#pragma once

#include "cpu/kernels/dequant/tail.h"
#include "cpu/kernels/gemm/panel.h"
#if TW_BF16_DOT && !TW_INT_OPERANDS
#include "cpu/kernels/gemm/panel_gguf.h"
#endif
#if TW_BF16_DOT && TW_BYTE_LOOKUP && !TW_INT_OPERANDS
#include "cpu/kernels/dequant/fp8_table.h"
#endif

#if TW_INT_OPERANDS
/* The including file defines this. It makes a row of A, and returns its scale. */
TW_INLINE float requantise(operand *to, const float *weights, int depth);
#endif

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

/* See prefetches_while_dequantising. */
TW_INLINE void prefetch_block(tw_format format, const char *block, int64_t offset) {
    for (int at = 0; TW_MATRIX_UNIT && at < tw_layout_of(format).block_bytes; at += CACHE_LINE)
        __builtin_prefetch((const char *)((uintptr_t)block + (uintptr_t)(offset + at)), 0, 2);
}

TW_INLINE void dequant_group_as(tw_format format, const group_k_block *given) {
#if TW_BF16_DOT && !TW_INT_OPERANDS
    if (dequantises_to_bf16(format))
        __builtin_unreachable();
#endif
    const group_k_block g = *given;
    const tw_weight_view *view = g.group.views[0];
    const tw_dtype dtype = TW_BF16_DOT && !TW_INT_OPERANDS ? TW_BFLOAT16 : TW_FLOAT32;
    const int fast = (int)tw_max(tw_min(g.depth, vector_columns(view) - g.column), 0);
    tw_weight_row rows[GROUP];
    group_factors groups[GROUP][DEEP_K_BLOCK / SUPER_BLOCK];
#if TW_BF16_DOT && TW_BYTE_LOOKUP && !TW_INT_OPERANDS
    fp8_table tables[DEEP_K_BLOCK / FP8_BLOCK];
#endif
    for (int i = 0; i < g.group.count; i++) {
        rows[i] = stored_row(format, &g.group, i);
        for (int first = 0; first < fast; first += SUPER_BLOCK)
            unpack_group_scales(format, rows[i], g.column + first, &groups[i][first / SUPER_BLOCK]);
    }
    for (int i = 0; i < g.group.count; i++) {
        microkernel_keep_awake();
        _Alignas(64) float floats[QUANT_GROUP];
        char *to = TW_INT_OPERANDS ? (char *)floats : (char *)&g.to[i * g.ld];
#if TW_BF16_DOT && TW_BYTE_LOOKUP && !TW_INT_OPERANDS
        if (format == TW_FORMAT_BLOCK_FP8)
            look_up_fp8_row(&g.to[i * g.ld], tables, i == 0 || rows[i].scales != rows[i - 1].scales,
                            view, rows[i], g.column, fast);
        else
#endif
            for (int first = 0; first < fast; first += block_columns(format)) {
                const weight_block block = open_block(format, view, rows[i], g.column + first);
                prefetch_block(format, block.values, g.next_offset);
                dequant_block(format, to + first * tw_dtype_bytes(dtype), dtype, &block,
                              &groups[i][first / SUPER_BLOCK]);
            }
        if (fast < g.depth)
            dequant_row_tail(to, dtype, given, rows[i], fast);
#if TW_INT_OPERANDS
        g.scales[i] = requantise(&g.to[i * g.ld], floats, g.depth);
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
    _Static_assert(STAGED_WEIGHTS / DEEP_K_BLOCK >= 1, "A call takes at least one row.");
    staged_rows part = {g->group.views[0], .first = g->column, .columns = g->depth, .ld = g->ld};
    const tw_format format = part.view->format;
    for (int first = 0; first < g->group.count; first += part.rows) {
        part.row = stored_row(format, &g->group, first);
        part.rows = (int)tw_min(STAGED_WEIGHTS / g->depth, g->group.count - first);
        part.to = &g->to[first * g->ld];
#if TW_INT_OPERANDS
        if (TW_INT_OPERANDS == 16 && tw_has_grid(format)) {
            dequant_grid_int16(&part, &g->scales[first]);
        } else {
            _Alignas(64) float floats[STAGED_WEIGHTS];
            part.to = floats, part.ld = g->depth;
            dequant_staged(&part, TW_FLOAT32);
            for (int i = first; i < first + part.rows; i++)
                g->scales[i] =
                    requantise(&g->to[i * g->ld], &floats[(i - first) * g->depth], g->depth);
        }
#else
        dequant_staged(&part, OPERAND_DTYPE);
#endif
        for (int i = 0; g->ahead && i < part.rows; i++)
            streams_advance(g->ahead);
    }
}

static void fill_group(const group_k_block *g) {
    const tw_format format = g->group.views[0]->format;
    if (tw_is_staged(g->group.views[0])) {
        dequant_group_staged(g);
    } else if (!TW_INT_OPERANDS && vector_columns(g->group.views[0]) == 0) {
        dequant_group_tails(g);
#if TW_BF16_DOT && !TW_INT_OPERANDS
    } else if (dequantises_to_bf16(format)) {
        dequant_group_in_runs(g);
#endif
        /* NOLINTNEXTLINE(bugprone-branch-clone): they differ unless emulated. */
    } else if (TW_INT_OPERANDS || tw_layout_of(format).cpu == TW_CPU_INT16) {
        WITH_FORMAT(INT16_CASES, format, dequant_group_as, g)
    } else {
        WITH_FORMAT(FLOAT_CASES, format, dequant_group_as, g)
    }
}
