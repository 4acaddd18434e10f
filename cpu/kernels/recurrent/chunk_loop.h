/* What surrounds the chunk loop in the prefills of GDN, KDA and Mamba-2: moving a strip between the
 * state pool and the carry, and planning the prefetches. gdn_prefill.c explains chunks, spans and
 * strips. */
#pragma once

#include "cpu/kernels/recurrent/gdn_strip.h"
#include "cpu/kernels/recurrent/stochastic.h"

_Static_assert(TW_LARGEST_BLOCK % BLOCK == 0, "a strip of the carry must hold K rounded up");

enum { SPAN_CHUNKS = CHUNKED_SPAN_TOKENS / CHUNK };

typedef struct chunk_loop {
    const gdn_span *span;
    int depth, chunks; /* K rounded up to BLOCK, and the number of chunks in the span. */
    lookahead ahead;
} chunk_loop;

/* For a strip that is stored in a 16-bit state. */
typedef struct strip_staging {
    float strip_f32[STRIP * TW_GDN_MAX_HEAD_DIM];
    uint16_t rounded_strip[STRIP * TW_GDN_MAX_HEAD_DIM];
} strip_staging;

static inline void begin_span(chunk_loop *loop, const gdn_span *span) {
    loop->span = span;
    loop->depth = (int)tw_round_up(span->job->problem->key_dim, BLOCK);
    loop->chunks = (int)tw_ceil_div(span->tokens, CHUNK);
    microkernel_begin();
}

static inline void end_span(const gdn_span *span) {
    microkernel_end();
    if (span->stream_output)
        vec_finish_streaming();
}

static inline tw_matrix_view chunk_of(const gdn_span *span, tw_matrix_view rows, int chunk) {
    return tw_view_rows(rows, chunk * CHUNK, (int)tw_min(CHUNK, span->tokens - chunk * CHUNK));
}

/* The strip as [K][rows] in a slot of the pool. A negative slot gives an empty view, which copies
 * as zeros. */
static inline tw_matrix_view transposed_state(const gdn_span *span, const struct span_strip *strip,
                                              int64_t slot) {
    return slot < 0 ? tw_empty_view : tw_view_transposed(strip_state(span, strip, slot));
}

static inline void plan_chunk_prefetch(chunk_loop *loop, int head, int token) {
    const gdn_span *span = loop->span;
    const tw_matrix_view views[] = {span->heads[head].beta, span->heads[head].g, span->q, span->k};
    for (int i = 0; i < TW_COUNT(views); i++)
        if (token < views[i].rows)
            lookahead_add(&loop->ahead, tw_view_rows(views[i], token, CHUNK));
}

static inline void plan_strip_prefetch(chunk_loop *loop, const struct span_strip *strip) {
    const gdn_span *span = loop->span;
    if (!span->job->with_norm && !streams_output(&strip->out, span->stream_output))
        lookahead_add(&loop->ahead, tw_view_rows(strip->out, 0, span->tokens));
    if (span->job->problem->op != TW_GDN_LAYER)
        lookahead_add(&loop->ahead, tw_view_rows(strip->v, 0, span->tokens));
    if (span->job->tokens_done == 0)
        lookahead_add(&loop->ahead,
                      transposed_state(span, strip, span->job->sequence->initial_slot));
}

/* While a chunk's terms are prepared, in so many calls of lookahead_fetch, the next chunk's inputs
 * are prefetched. After the last chunk comes `strip`. */
static inline void plan_prefetch_after_chunk(chunk_loop *loop, int chunk,
                                             const struct span_strip *strip, int fetches) {
    lookahead_clear(&loop->ahead);
    if (chunk + 1 < loop->chunks)
        plan_chunk_prefetch(loop, strip->head, (chunk + 1) * CHUNK);
    else
        plan_strip_prefetch(loop, strip);
    lookahead_spread(&loop->ahead, fetches);
}

static inline tw_matrix_view working_strip(const chunk_loop *loop, int strip) {
    return tw_dense_view(strip_carry(loop->span, strip), TW_FLOAT32, STRIP, loop->depth, STRIP);
}

/* Returns strip `i` as S^T [depth][STRIP], before the span. Each of its chunks calls
 * lookahead_fetch `fetches` times, for the next strip's rows or else the next span's first
 * chunk. */
static inline float *begin_strip(chunk_loop *loop, int i, int fetches) {
    const gdn_span *span = loop->span;
    const tw_gdn_job *job = span->job;
    lookahead_clear(&loop->ahead);
    if (i + 1 < job->strips)
        plan_strip_prefetch(loop, &span->strips[i + 1]);
    else
        plan_chunk_prefetch(loop, 0, span->tokens);
    lookahead_spread(&loop->ahead, fetches * loop->chunks);

    float *state = strip_carry(span, i);
    if (job->tokens_done == 0) {
        const tw_matrix_view working = working_strip(loop, i);
        const tw_matrix_view initial =
            transposed_state(span, &span->strips[i], job->sequence->initial_slot);
        copy_view(&working, &initial);
        make_nans_packable(state, loop->depth * STRIP);
    }
    return state;
}

/* Writes a strip to a slot of the pool, with stochastic rounding if the pool has 16 bits. Both
 * views are transposed, [K][rows]. */
static inline void store_strip(const tw_matrix_view *slot, const tw_matrix_view *working,
                               strip_staging *staging) {
    if (slot->dtype == TW_FLOAT32) {
        copy_view(slot, working);
        return;
    }
    const tw_matrix_view to = tw_view_transposed(*slot), from = tw_view_transposed(*working);
    const int depth = (int)tw_round_up(working->rows, VEC_PAIR);
    const tw_matrix_view rows =
        tw_dense_view(staging->strip_f32, TW_FLOAT32, depth, to.rows, depth);
    copy_view(&rows, &from);
    const uint32_t checksum = checksum_of(staging->strip_f32, rows.rows * rows.columns);
    round_stochastically(&to, &rows, STRIP, &checksum, staging->rounded_strip);
}

/* Writes strip `i` to the span's checkpoints. */
static inline void end_strip(const chunk_loop *loop, int i, strip_staging *staging) {
    const gdn_span *span = loop->span;
    const tw_matrix_view working = working_strip(loop, i);
    for (const tw_checkpoint *at = span->checkpoints; at < span->checkpoints_end; at++) {
        const tw_matrix_view slot = transposed_state(span, &span->strips[i], at->slot);
        store_strip(&slot, &working, staging);
    }
}

/* Calls function(..., the dtype of v, the dtype of out), with constants or TW_DTYPE_NONE for any.
 * With bfloat16 operands, the loads of V and the stores of O run between tile instructions, so the
 * usual dtypes have code of their own: all bfloat16, and the layer's with a float32 output. */
#define WITH_ROW_DTYPES(v, out, function, ...)                                                     \
    do {                                                                                           \
        const bool narrow = TW_BF16_DOT && (v)->dtype == TW_BFLOAT16;                              \
        if (narrow && (out)->dtype == TW_BFLOAT16)                                                 \
            function(__VA_ARGS__, TW_BFLOAT16, TW_BFLOAT16);                                       \
        else if (narrow && (out)->dtype == TW_FLOAT32)                                             \
            function(__VA_ARGS__, TW_BFLOAT16, TW_FLOAT32);                                        \
        else                                                                                       \
            function(__VA_ARGS__, TW_DTYPE_NONE, TW_DTYPE_NONE);                                   \
    } while (0)
