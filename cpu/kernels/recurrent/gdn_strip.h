/* The body of the chunk loop, which takes one strip of the state through one chunk in five GEMMs.
 * gdn_prefill.c defines the symbols, and head_terms in gdn_chunk.h the scales and the decay.
 *
 *     R = beta V + ks_scale (K S^T)            [CHUNK][STRIP], as are U and O
 *     U = T R
 *     O = qs_scale (Q S^T) + P U
 *     S^T = decay S^T + K^T (w U)              [K][STRIP]
 *
 * The elementwise work for R and O is the side work of GEMMs that do not depend on it, so on AMX
 * the vector and matrix units run together. */
#pragma once

#include "cpu/kernels/recurrent/gdn_chunk.h"

enum { STRIP_PREFETCH_CALLS = 6 };

/* The workspace and the strip must fit L1 together, so later buffers reuse the memory of the
 * rounded state. `qs` overwrites it during the very GEMM, Q S^T, that reads it. That is safe only
 * with MICROKERNEL_STORES_LAST, and otherwise Q S^T goes to `spare`. */
typedef struct strip_workspace {
    _Alignas(64) float acc[CHUNK * STRIP]; /* K S^T, then U, then P U */
    operand residual[CHUNK * STRIP];       /* R */
    union {
        operand rounded_state[TW_GDN_MAX_HEAD_DIM * STRIP]; /* S^T as a B operand */
        struct {
            float qs[CHUNK * STRIP];                /* Q S^T */
            operand update[CHUNK * STRIP];          /* U */
            operand weighted_update[CHUNK * STRIP]; /* w U */
        };
    };
    float spare[CHUNK * STRIP];   /* Q S^T, if the microkernel's C may not overlay its B */
    float staging[CHUNK * STRIP]; /* V or O, if the caller's rows are partial or strided */
} strip_workspace;

TW_INLINE float *qs(strip_workspace *work) {
    return MICROKERNEL_STORES_LAST ? work->qs : work->spare;
}

/* An iterator over the rows of V or O. As the side work of a GEMM, it takes two rows a call. */
typedef struct row_pass {
    strip_workspace *work;
    const head_terms *head;
    tw_matrix_view rows; /* The caller's tensor, or the staging buffer. */
    tw_dtype known;      /* The rows' dtype as a constant, or TW_DTYPE_NONE. */
    bool staged, stream;
    int next;
} row_pass;

TW_INLINE row_pass start_pass(strip_workspace *work, const head_terms *head,
                              const tw_matrix_view *given, tw_dtype known) {
    const bool staged =
        !tw_view_has_dense_rows(given) || given->rows != CHUNK || given->columns != STRIP;
    const tw_matrix_view staging =
        tw_dense_view(work->staging, known ? known : TW_FLOAT32, STRIP, CHUNK, STRIP);
    return (row_pass){work, head, staged ? staging : *given, known, staged};
}

TW_INLINE tw_dtype pass_dtype(const row_pass *pass) {
    return pass->known ? pass->known : pass->rows.dtype;
}

TW_INLINE char *pass_at(const row_pass *pass, int row, int column) {
    return tw_view_at(&pass->rows, row, 0) + column * tw_dtype_bytes(pass_dtype(pass));
}

/* A NaN in V that is not bfloat16 is made canonical, as make_nans_packable explains. */
TW_INLINE vec load_values(const row_pass *pass, int row, int column) {
    const vec v = vec_load_as(pass_at(pass, row, column), pass_dtype(pass));
    /* NOLINTNEXTLINE(misc-redundant-expression) */
    return TW_BF16_DOT && pass->known != TW_BFLOAT16 ? vec_select(v == v, v, vec_splat(NAN)) : v;
}

/* Side work: packs two rows of R = beta V + ks_scale (K S^T) as a B operand. */
TW_INLINE bool pack_residual(void *context) {
    row_pass *pass = context;
    if (pass->next == CHUNK)
        return false;
    TW_UNROLL
    for (int j = 0; j < STRIP; j += LANES) {
        vec r[2];
        TW_UNROLL
        for (int half = 0; half < 2; half++) {
            const int i = pass->next + half;
            const vec v = load_values(pass, i, j);
            r[half] = vec_fma(vec_splat(pass->head->ks_scale[i]),
                              vec_load(&pass->work->acc[i * STRIP + j]), pass->head->beta[i] * v);
        }
        pack_b_rows(pass->work->residual, STRIP, pass->next, j, r[0], r[1]);
    }
    pass->next += 2;
    return true;
}

/* Packs U and w U as B operands. */
TW_INLINE void pack_updates(strip_workspace *work, const head_terms *head) {
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            const vec upper = vec_load(&work->acc[i * STRIP + j]);
            const vec lower = vec_load(&work->acc[(i + 1) * STRIP + j]);
            pack_b_rows(work->update, STRIP, i, j, upper, lower);
            pack_b_rows(work->weighted_update, STRIP, i, j, upper * head->update_scale[i],
                        lower * head->update_scale[i + 1]);
        }
    }
}

/* Side work: stores two rows of O = qs_scale (Q S^T) + P U. */
TW_INLINE bool store_output(void *context) {
    row_pass *pass = context;
    if (pass->next == CHUNK)
        return false;
    TW_UNROLL
    for (int half = 0; half < 2; half++) {
        const int i = pass->next + half;
        const vec scale = vec_splat(pass->head->qs_scale[i]);
        const float *inter_chunk = &qs(pass->work)[i * STRIP],
                    *intra_chunk = &pass->work->acc[i * STRIP];
        TW_UNROLL
        for (int j = 0; j < STRIP; j += 2 * LANES)
            vec_store_two_as(pass_at(pass, i, j), pass_dtype(pass),
                             vec_fma(scale, vec_load(&inter_chunk[j]), vec_load(&intra_chunk[j])),
                             vec_fma(scale, vec_load(&inter_chunk[j + LANES]),
                                     vec_load(&intra_chunk[j + LANES])),
                             pass->stream);
    }
    pass->next += 2;
    return true;
}

/* Whether to write O with non-temporal stores, which do not read the cache lines first. That pays
 * only on AMX, where the kernel waits for memory, and each row of the strip must be whole
 * lines. */
static inline bool streams_output(const tw_matrix_view *out, bool wanted) {
    return TW_MATRIX_UNIT && wanted && tw_view_has_dense_rows(out) && out->columns == STRIP &&
           ((uintptr_t)out->data | (uintptr_t)out->row_stride) % CACHE_LINE == 0;
}

TW_INLINE row_pass start_values(strip_workspace *work, const head_terms *head,
                                const tw_matrix_view *v, tw_dtype known) {
    const row_pass values = start_pass(work, head, v, known);
    if (values.staged) {
        const tw_matrix_view staging = values.rows;
        copy_view(&staging, v);
    }
    return values;
}

TW_INLINE row_pass start_outputs(strip_workspace *work, const head_terms *head,
                                 const tw_matrix_view *out, tw_dtype known, bool stream_output) {
    row_pass outputs = start_pass(work, head, out, known);
    outputs.stream = !outputs.staged && streams_output(out, stream_output);
    return outputs;
}

TW_INLINE void finish_outputs(const row_pass *outputs, const tw_matrix_view *out) {
    if (outputs->staged) {
        const tw_matrix_view staging = outputs->rows;
        copy_view(out, &staging);
    }
}

/* S^T = decay S^T + K^T (w U), with the stores of O as its side work. */
TW_INLINE void update_and_store(float *state, float decay, int depth, const key_terms *keys,
                                const head_terms *head, const tw_matrix_view *out, tw_dtype known,
                                bool stream_output, strip_workspace *work) {
    row_pass outputs = start_outputs(work, head, out, known, stream_output);
    microkernel_add(state, decay, keys->kt, work->weighted_update, depth, STRIP,
                    (side_work){store_output, &outputs});
    finish_outputs(&outputs, out);
}

/* Computes Q S^T, and U in work->acc. `kq` has the rows of K and then of Q, and `old` is S^T as a B
 * operand. It calls lookahead_fetch four times. */
TW_INLINE void solve_updates(strip_workspace *work, const operand (*kq)[KEY_LD], const operand *old,
                             int depth, row_pass *values, lookahead *ahead) {
    lookahead_fetch(ahead);
    microkernel(work->acc, kq[0], KEY_LD, old, CHUNK, STRIP, depth, NO_SIDE_WORK); /* K S^T */
    lookahead_fetch(ahead);
    /* Q S^T, overlapped with R */
    microkernel(qs(work), kq[CHUNK], KEY_LD, old, CHUNK, STRIP, depth,
                (side_work){pack_residual, values});
    lookahead_fetch(ahead);
    microkernel_lower(work->acc, values->head->inverse, work->residual, STRIP); /* U = T R */
    lookahead_fetch(ahead);
}

/* Takes the strip `state`, which is S^T [depth][STRIP], through one chunk. It calls lookahead_fetch
 * STRIP_PREFETCH_CALLS times. `v_dtype` and `out_dtype` are constants, or TW_DTYPE_NONE for any. */
TW_INLINE void gdn_advance_strip(float *state, int depth, const key_terms *keys,
                                 const head_terms *head, const tw_matrix_view *v,
                                 const tw_matrix_view *out, bool stream_output,
                                 strip_workspace *work, lookahead *ahead, tw_dtype v_dtype,
                                 tw_dtype out_dtype) {
    row_pass values = start_values(work, head, v, v_dtype);
    lookahead_fetch(ahead);
    const operand *old = pack_b(work->rounded_state, state, depth, STRIP);
    solve_updates(work, keys->kq, old, depth, &values, ahead);
    pack_updates(work, head);
    microkernel_lower(work->acc, head->attention, work->update, STRIP); /* P U */
    lookahead_fetch(ahead);
    update_and_store(state, head->decay, depth, keys, head, out, out_dtype, stream_output, work);
}
