/* One strip of the state through one chunk: the last four lines of the maths in gdn_prefill.c. */
#pragma once

#include "cpu/kernels/gdn_chunk.h"

enum { STRIP = TW_GDN_STRIP, STRIP_FETCHES = 7 };

/* This and the strip have to stay in L1 together, so the later buffers take the place of the
 * rounded state once both products with it are done. */
typedef struct strip_workspace {
    _Alignas(64) float sums[CHUNK][STRIP]; /* K S^T, then U, then P U */
    union {
        operand rounded_state[TW_GDN_MAX_HEAD_DIM * STRIP];
        struct {
            float q_reads[CHUNK][STRIP];            /* Q S^T */
            operand update[CHUNK * STRIP];          /* R, then U */
            operand weighted_update[CHUNK * STRIP]; /* w U */
            operand staging[CHUNK * STRIP]; /* V or O, where the caller's is ragged or strided */
        };
    };
    float spare[CHUNK][STRIP]; /* Q S^T, where a product cannot overwrite its own operand */
} strip_workspace;

TW_INLINE float *q_reads(strip_workspace *work) {
    return BLOCK_PRODUCT_STORES_LAST ? work->q_reads[0] : work->spare[0];
}

static inline bool usable_in_place(const tw_block *block) {
    return tw_block_has_dense_rows(block) && block->rows == CHUNK && block->columns == STRIP;
}

/* Kernels that round to bfloat16 are given nothing else, which saves them a branch. */
TW_INLINE tw_dtype dtype_of(const tw_block *block) {
    return TW_PAIRS ? TW_BFLOAT16 : block->dtype;
}

/* R = beta V + read_k (K S^T) */
TW_INLINE void pack_residual(strip_workspace *work, const head_terms *head, const tw_block *given) {
    const bool direct = usable_in_place(given);
    const tw_block staged = operand_block(work->staging, STRIP, CHUNK, STRIP);
    const tw_block v = direct ? *given : staged;
    if (!direct)
        copy_block(&staged, given);
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            vec r[2];
            TW_UNROLL
            for (int row = i; row < i + 2; row++) {
                const char *value = tw_block_at(&v, row, 0) + j * tw_dtype_bytes(dtype_of(&v));
                r[row - i] = vec_fma(vec_splat(head->read_k[row]), vec_load(&work->sums[row][j]),
                                     head->beta[row] * vec_load_as(value, dtype_of(&v)));
            }
            pack_rows(work->update, STRIP, i, j, r[0], r[1]);
        }
    }
}

/* U, and w U */
TW_INLINE void pack_updates(strip_workspace *work, const head_terms *head) {
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            const vec upper = vec_load(&work->sums[i][j]), lower = vec_load(&work->sums[i + 1][j]);
            pack_rows(work->update, STRIP, i, j, upper, lower);
            pack_rows(work->weighted_update, STRIP, i, j, upper * head->write[i],
                      lower * head->write[i + 1]);
        }
    }
}

/* Writing past the caches spares reading the lines first. That counts only on tiles, which wait for
 * memory, and needs each row of the strip to be one whole line. */
static inline bool streams_output(const tw_block *out, bool wanted) {
    return TW_TILES && wanted && tw_block_has_dense_rows(out) && out->columns == STRIP &&
           ((uintptr_t)out->data | (uintptr_t)out->row_stride) % CACHE_LINE == 0;
}

/* O = read_q (Q S^T) + P U */
TW_INLINE void store_output(strip_workspace *work, const head_terms *head, const tw_block *given,
                            bool stream_output) {
    const bool direct = usable_in_place(given);
    const bool stream = direct && streams_output(given, stream_output);
    const tw_block staged = operand_block(work->staging, STRIP, CHUNK, STRIP);
    const tw_block out = direct ? *given : staged;
    for (int i = 0; i < CHUNK; i++) {
        const vec scale = vec_splat(head->read_q[i]);
        const float *read = &q_reads(work)[i * STRIP], *within = work->sums[i];
        TW_UNROLL
        for (int j = 0; j < STRIP; j += 2 * LANES) {
            const vec first = vec_fma(scale, vec_load(&read[j]), vec_load(&within[j]));
            const vec second =
                vec_fma(scale, vec_load(&read[j + LANES]), vec_load(&within[j + LANES]));
            vec_store_two_as(tw_block_at(&out, i, 0) + j * tw_dtype_bytes(dtype_of(&out)),
                             dtype_of(&out), first, second, stream);
        }
    }
    if (!direct)
        copy_block(given, &staged);
}

/* `state` is [depth][STRIP]. Makes STRIP_FETCHES fetches. */
static inline void advance_strip(float *state, int depth, const key_terms *keys,
                                 const head_terms *head, const tw_block *v, const tw_block *out,
                                 bool stream_output, strip_workspace *work, lookahead *ahead) {
    lookahead_fetch(ahead);
    const operand *old = as_right(work->rounded_state, state, depth, STRIP);
    lookahead_fetch(ahead);
    product(work->sums[0], keys->kq[0], KEY_LD, old, CHUNK, STRIP, depth);
    lookahead_fetch(ahead);
    product(q_reads(work), keys->kq[CHUNK], KEY_LD, old, CHUNK, STRIP, depth);
    lookahead_fetch(ahead);
    pack_residual(work, head, v);
    product_lower(work->sums[0], head->inverse, work->update, STRIP);
    lookahead_fetch(ahead);
    pack_updates(work, head);
    product_lower(work->sums[0], head->attention, work->update, STRIP);
    lookahead_fetch(ahead);
    product_add(state, head->decay, keys->kt, work->weighted_update, depth, STRIP);
    lookahead_fetch(ahead);
    store_output(work, head, out, stream_output);
}
