/* The higher-precision form of gdn_strip.h, for bfloat16 operands and a chunk in which some beta
 * |k|^2 is negative or exceeds 1.
 *
 * There the delta rule hardly damps an error, so nothing on the path from one state to the next may
 * be rounded to bfloat16. S and w U are each written as the sum of a high and a low bfloat16 part,
 * with a GEMM for each part, which is accurate to 2^-17. T and P stay float32 and are applied with
 * FMAs, because when a key repeats, T's rounding errors all have the same sign. Q S^T only reaches
 * the output, so it uses the high part of S alone. */
#pragma once

#include "cpu/kernels/recurrent/gdn_strip.h"

typedef struct hi_lo_workspace {
    strip_workspace high;
    union {
        _Alignas(64) operand low_state[TW_GDN_MAX_HEAD_DIM * STRIP];
        operand low_update[CHUNK * STRIP]; /* The low part of w U */
    };
    float low_ks[CHUNK * STRIP]; /* K times the low part of S^T */
} hi_lo_workspace;

/* Packs two rows of a strip as B operands: high = bfloat16(x), and low = bfloat16(x - high). */
TW_INLINE void pack_hi_lo(operand *high, operand *low, int row, int column, vec upper, vec lower) {
    pack_b_rows(high, STRIP, row, column, upper, lower);
    const vec pairs = vec_load(&high[row * STRIP + 2 * column]);
    pack_b_rows(low, STRIP, row, column, upper - bf16x2_widen(0, pairs),
                lower - bf16x2_widen(1, pairs));
}

/* X = L X in float32, for a lower triangular L. It goes bottom-up, 8 rows at a time, so no row is
 * overwritten while another still needs it. */
static inline void multiply_lower_in_place(float *x, const float l[CHUNK][CHUNK]) {
    enum { ROWS = 8, VECTORS = STRIP / LANES };
    for (int top = CHUNK - ROWS; top >= 0; top -= ROWS) {
        vec acc[ROWS][VECTORS] = {{{0}}};
        for (int j = 0; j < top; j++) {
            TW_UNROLL
            for (int i = 0; i < ROWS; i++)
                for (int v = 0; v < VECTORS; v++)
                    acc[i][v] = vec_fma(vec_splat(l[top + i][j]),
                                        vec_load(&x[j * STRIP + v * LANES]), acc[i][v]);
        }
        TW_UNROLL
        for (int j = 0; j < ROWS; j++) {
            TW_UNROLL
            for (int i = j; i < ROWS; i++)
                for (int v = 0; v < VECTORS; v++)
                    acc[i][v] = vec_fma(vec_splat(l[top + i][top + j]),
                                        vec_load(&x[(top + j) * STRIP + v * LANES]), acc[i][v]);
        }
        TW_UNROLL
        for (int i = 0; i < ROWS; i++)
            for (int v = 0; v < VECTORS; v++)
                vec_store(&x[(top + i) * STRIP + v * LANES], acc[i][v]);
    }
}

/* The iterator over V, and the low part's share of K S^T. */
typedef struct hi_lo_pass {
    row_pass values;
    const float *low_ks;
} hi_lo_pass;

/* Side work: two rows of R = beta V + ks_scale (K S^T) in float32, written over the high part's
 * share of K S^T. */
TW_INLINE bool store_residual(void *context) {
    hi_lo_pass *hi_lo = context;
    row_pass *pass = &hi_lo->values;
    if (pass->next == CHUNK)
        return false;
    TW_UNROLL
    for (int half = 0; half < 2; half++) {
        const int i = pass->next + half;
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            float *acc = &pass->work->acc[i * STRIP + j];
            const vec ks = vec_load(acc) + vec_load(&hi_lo->low_ks[i * STRIP + j]);
            const vec v = load_values(pass, i, j);
            vec_store(acc,
                      vec_fma(vec_splat(pass->head->ks_scale[i]), ks, pass->head->beta[i] * v));
        }
    }
    pass->next += 2;
    return true;
}

/* Like gdn_advance_strip. It is not inlined, so that it takes no registers from the usual path. */
static __attribute__((noinline)) void
gdn_advance_strip_hi_lo(float *state, int depth, const key_terms *keys, const head_terms *head,
                        const tw_matrix_view *v, const tw_matrix_view *out, bool stream_output,
                        hi_lo_workspace *hi_lo, lookahead *ahead) {
    strip_workspace *work = &hi_lo->high;
    hi_lo_pass residuals = {start_values(work, head, v, TW_DTYPE_NONE), hi_lo->low_ks};
    lookahead_fetch(ahead);
    for (int i = 0; i < depth; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES)
            pack_hi_lo(work->rounded_state, hi_lo->low_state, i, j, vec_load(&state[i * STRIP + j]),
                       vec_load(&state[(i + 1) * STRIP + j]));
    }
    lookahead_fetch(ahead);
    microkernel(hi_lo->low_ks, keys->kq[0], KEY_LD, hi_lo->low_state, CHUNK, STRIP, depth,
                NO_SIDE_WORK);
    microkernel(work->acc, keys->kq[0], KEY_LD, work->rounded_state, CHUNK, STRIP, depth,
                NO_SIDE_WORK);
    lookahead_fetch(ahead);
    microkernel(qs(work), keys->kq[CHUNK], KEY_LD, work->rounded_state, CHUNK, STRIP, depth,
                (side_work){store_residual, &residuals});
    lookahead_fetch(ahead);
    multiply_lower_in_place(work->acc, head->inverse_f32);
    lookahead_fetch(ahead);
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES)
            pack_hi_lo(work->weighted_update, hi_lo->low_update, i, j,
                       vec_load(&work->acc[i * STRIP + j]) * head->update_scale[i],
                       vec_load(&work->acc[(i + 1) * STRIP + j]) * head->update_scale[i + 1]);
    }
    microkernel_add(state, head->decay, keys->kt, hi_lo->low_update, depth, STRIP, NO_SIDE_WORK);
    multiply_lower_in_place(work->acc, head->attention_f32);
    lookahead_fetch(ahead);
    update_and_store(state, 1, depth, keys, head, out, TW_DTYPE_NONE, stream_output, work);
}
