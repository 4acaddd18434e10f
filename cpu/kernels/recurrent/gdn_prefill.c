/* Gated DeltaNet prefill: the chunkwise-parallel gated delta rule, fused into one pass over the
 * tokens. Per value head, with a state S [V][K], it computes what this recurrence does:
 *
 *     S = exp(g_t) S;   u_t = beta_t (v_t - S k_t);   S = S + u_t k_t^T;   o_t = scale S q_t
 *
 * Within a chunk of C tokens, each u_t depends linearly on the earlier ones: (I + A) U = R, with A
 * strictly lower triangular. Inverting I + A (the UT transform of the WY representation) turns the
 * chunk into GEMMs. Let Q, K and V hold a row for each of its tokens, rq and rk be the inverse L2
 * norms of the rows (1 without l2norm; rq includes the scale), gamma_i the decay from the chunk's
 * start through token i, and D_ij the decay from just after token j through token i. A vector
 * before a matrix scales its rows, so beta V is diag(beta) V. These terms do not depend on the
 * state (gdn_chunk.h):
 *
 *     E_ij = D_ij rk_j for j <= i, else 0          w_j = E_last,j
 *     T = (I + A)^-1, with A_ij = beta_i rk_i E_ij (K K^T)_ij for j < i
 *     P_ij = rq_i E_ij (Q K^T)_ij                  intra-chunk attention
 *
 * These take the state through the chunk (gdn_strip.h):
 *
 *     R = beta (V - gamma rk (K S^T))              the residual against the old state
 *     U = T R                                      the rows u_t; v_new in fla
 *     O = gamma rq (Q S^T) + P U                   inter-chunk plus intra-chunk output
 *     S^T = gamma_last S^T + K^T (w U)
 *
 * The usual WY form multiplies T into K and into V beforehand. Here T is applied once, to R, which
 * saves a GEMM and lets Q and K enter every GEMM exactly as given: their norms scale the float32
 * results.
 *
 * GEMM operands are bfloat16 if the ISA has bfloat16 dot products or AMX and the call allows it
 * (tw_gdn_may_round) or its context does, and otherwise float32. Accumulators and S are float32;
 * only the copies of S that serve as operands are rounded. With bfloat16 operands, a chunk in which
 * some beta |k|^2 is outside [0, 1 + 1/64] needs more precision, and takes gdn_hi_lo.h in place of
 * gdn_strip.h.
 *
 * The work is tiled in three units:
 *
 *     chunk   C = 32 tokens with bfloat16 operands, 16 with float32
 *     span    up to 4 chunks, which is one call of tw_gdn_chunked
 *     strip   32 rows of S, and so 32 columns of V and O. Rows of S evolve independently.
 *
 * A head's state is larger than L1, and writing it back to L2 after every chunk would take longer
 * than the GEMMs. So the chunk loop is the inner one, and a strip stays in L1 throughout it:
 *
 *     for each span of the sequence                run_job in cpu/ops/recurrent/gdn.c
 *         for each chunk                           prepare_span
 *             K K^T and Q K^T of the key head
 *             T, P and w of each value head
 *         for each strip                           advance_span
 *             for each chunk: R, U, O and S        the chunk loop, which is sequential
 *
 * Decay is lazy (defer_decays): within a span, S is stored divided by the decay so far, which is
 * folded into the row scales instead.
 *
 * Between spans the strips lie in the job's `carry` as S^T [K][STRIP]. They are transposed on the
 * way from and to the state pool, so that V and O keep their token-major layout.
 *
 * tw_gdn_prefill uses this kernel, and so does tw_gdn_layer for sequences of more than
 * TW_GDN_MOST_RECURRENT_TOKENS. Sequences of several tokens that save the state after each go to
 * gdn_decode.c. */
#include "cpu/kernels/recurrent/gdn_hi_lo.h"
#include "cpu/kernels/recurrent/stochastic.h"

_Static_assert(TW_LARGEST_BLOCK % BLOCK == 0, "a strip of the carry must hold K rounded up");

enum { SPAN_CHUNKS = CHUNKED_SPAN_TOKENS / CHUNK };

/* A thread's scratch. Nothing in it outlives the span. */
typedef struct gdn_scratch {
    const gdn_span *span;
    int depth, chunks; /* K rounded up to BLOCK, and the number of chunks in the span. */
    head_terms heads[TW_GDN_JOB_HEADS][SPAN_CHUNKS];
    key_terms keys[SPAN_CHUNKS];
    union {
        chunk_workspace chunk_work;
        hi_lo_workspace strip_work;
        struct { /* Staging for a strip that is stored in a 16-bit state. */
            float strip_f32[STRIP * TW_GDN_MAX_HEAD_DIM];
            uint16_t rounded_strip[STRIP * TW_GDN_MAX_HEAD_DIM];
        };
    };
    lookahead ahead;
} gdn_scratch;

_Static_assert(sizeof(gdn_scratch) >= MIN_SCRATCH_BYTES, "both forms use the same scratch");
const int64_t TW_PER_ISA(tw_gdn_scratch_bytes) = sizeof(gdn_scratch);

static tw_matrix_view chunk_of(const gdn_span *span, tw_matrix_view rows, int chunk) {
    return tw_view_rows(rows, chunk * CHUNK, (int)tw_min(CHUNK, span->tokens - chunk * CHUNK));
}

/* The strip as [K][rows] in a slot of the pool. A negative slot gives an empty view, which copies
 * as zeros. */
static tw_matrix_view transposed_state(const gdn_span *span, const struct span_strip *strip,
                                       int64_t slot) {
    return slot < 0 ? tw_empty_view : tw_view_transposed(strip_state(span, strip, slot));
}

static void plan_chunk_prefetch(gdn_scratch *s, int token) {
    const tw_matrix_view views[] = {s->span->heads->beta, s->span->heads->g, s->span->q,
                                    s->span->k};
    for (int i = 0; i < TW_COUNT(views); i++)
        if (token < views[i].rows)
            lookahead_add(&s->ahead, tw_view_rows(views[i], token, CHUNK));
}

static void plan_strip_prefetch(gdn_scratch *s, const struct span_strip *strip) {
    const gdn_span *span = s->span;
    if (!span->job->with_norm && !streams_output(&strip->out, span->stream_output))
        lookahead_add(&s->ahead, tw_view_rows(strip->out, 0, span->tokens));
    if (span->job->problem->op != TW_GDN_LAYER)
        lookahead_add(&s->ahead, tw_view_rows(strip->v, 0, span->tokens));
    if (span->job->tokens_done == 0)
        lookahead_add(&s->ahead, transposed_state(span, strip, span->job->sequence->initial_slot));
}

/* Computes the terms that do not depend on the state, for every chunk and value head of the span.
 * Each chunk prefetches the next chunk's inputs, and the last chunk prefetches the first
 * strip's. */
static void prepare_span(gdn_scratch *s) {
    const gdn_span *span = s->span;
    for (int chunk = 0; chunk < s->chunks; chunk++) {
        lookahead_clear(&s->ahead);
        if (chunk + 1 < s->chunks)
            plan_chunk_prefetch(s, (chunk + 1) * CHUNK);
        else
            plan_strip_prefetch(s, span->strips);
        lookahead_spread(&s->ahead, KEY_PREFETCH_CALLS + HEAD_PREFETCH_CALLS * span->head_count);

        const tw_matrix_view k = chunk_of(span, span->k, chunk), q = chunk_of(span, span->q, chunk);
        gdn_prepare_keys(&s->keys[chunk], &s->chunk_work, span->job->problem, &k, &q, s->depth,
                         &s->ahead);
        for (int h = 0; h < span->head_count; h++) {
            head_terms *terms = &s->heads[h][chunk];
            load_gates(s->chunk_work.g, terms->beta, CHUNK, span, &span->heads[h], chunk * CHUNK);
            make_nans_packable(s->chunk_work.g, CHUNK);
            make_nans_packable(terms->beta, CHUNK);
            gdn_prepare_head(terms, &s->chunk_work, &s->ahead);
        }
    }
    for (int h = 0; h < span->head_count; h++)
        defer_decays(s->heads[h], s->chunks);
}

/* Writes a strip to a slot of the pool, with stochastic rounding if the pool has 16 bits. Both
 * views are transposed, [K][rows]. */
static void store_strip(gdn_scratch *s, const tw_matrix_view *slot, const tw_matrix_view *working) {
    if (slot->dtype == TW_FLOAT32) {
        copy_view(slot, working);
        return;
    }
    const tw_matrix_view to = tw_view_transposed(*slot), from = tw_view_transposed(*working);
    const int depth = (int)tw_round_up(s->depth, VEC_PAIR);
    const tw_matrix_view rows = tw_dense_view(s->strip_f32, TW_FLOAT32, depth, to.rows, depth);
    copy_view(&rows, &from);
    const uint32_t checksum = checksum_of(s->strip_f32, rows.rows * rows.columns);
    round_stochastically(&to, &rows, STRIP, &checksum, s->rounded_strip);
}

/* With bfloat16 operands, the loads of V and the stores of O run between tile instructions, so the
 * usual dtypes have code of their own: all bfloat16, and the layer's with a float32 output. */
TW_INLINE void advance_chunk(gdn_scratch *s, float *state, int chunk, const head_terms *head,
                             const tw_matrix_view *v, const tw_matrix_view *out) {
    const key_terms *keys = &s->keys[chunk];
    const bool stream = s->span->stream_output, narrow = TW_BF16_DOT && v->dtype == TW_BFLOAT16;
    strip_workspace *work = &s->strip_work.high;
    if (TW_BF16_DOT && head->hi_lo)
        gdn_advance_strip_hi_lo(state, s->depth, keys, head, v, out, stream, &s->strip_work,
                                &s->ahead);
    else if (narrow && out->dtype == TW_BFLOAT16)
        gdn_advance_strip(state, s->depth, keys, head, v, TW_BFLOAT16, out, TW_BFLOAT16, stream,
                          work, &s->ahead);
    else if (narrow && out->dtype == TW_FLOAT32)
        gdn_advance_strip(state, s->depth, keys, head, v, TW_BFLOAT16, out, TW_FLOAT32, stream,
                          work, &s->ahead);
    else
        gdn_advance_strip(state, s->depth, keys, head, v, TW_DTYPE_NONE, out, TW_DTYPE_NONE, stream,
                          work, &s->ahead);
}

/* Takes each strip through all the span's chunks, and writes its outputs and checkpoints. Each
 * strip prefetches the next strip's rows, and the last strip prefetches the next span's first
 * chunk. */
static void advance_span(gdn_scratch *s) {
    const gdn_span *span = s->span;
    const tw_gdn_job *job = span->job;
    for (int i = 0; i < job->strips; i++) {
        const struct span_strip *strip = &span->strips[i];
        lookahead_clear(&s->ahead);
        if (i + 1 < job->strips)
            plan_strip_prefetch(s, strip + 1);
        else
            plan_chunk_prefetch(s, span->tokens);
        lookahead_spread(&s->ahead, STRIP_PREFETCH_CALLS * s->chunks);

        float *state = strip_carry(span, i);
        const tw_matrix_view working = tw_dense_view(state, TW_FLOAT32, STRIP, s->depth, STRIP);
        if (job->tokens_done == 0) {
            const tw_matrix_view initial =
                transposed_state(span, strip, job->sequence->initial_slot);
            copy_view(&working, &initial);
            make_nans_packable(state, s->depth * STRIP);
        }
        /* The chunk loop: each chunk reads the state that the one before it left. */
        for (int chunk = 0; chunk < s->chunks; chunk++) {
            const tw_matrix_view v = chunk_of(span, strip->v, chunk),
                                 out = chunk_of(span, strip->out, chunk);
            advance_chunk(s, state, chunk, &s->heads[strip->head][chunk], &v, &out);
        }
        for (const tw_checkpoint *at = span->checkpoints; at < span->checkpoints_end; at++) {
            const tw_matrix_view slot = transposed_state(span, strip, at->slot);
            store_strip(s, &slot, &working);
        }
    }
}

void TW_PER_ISA(tw_gdn_chunked)(const gdn_span *span, void *scratch) {
    gdn_scratch *s = scratch;
    s->span = span;
    s->depth = (int)tw_round_up(span->job->problem->key_dim, BLOCK);
    s->chunks = (int)tw_ceil_div(span->tokens, CHUNK);
    microkernel_begin();
    prepare_span(s);
    advance_span(s);
    microkernel_end();
    if (span->stream_output)
        vec_finish_streaming();
}
