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
#include "cpu/kernels/recurrent/chunk_loop.h"
#include "cpu/kernels/recurrent/gdn_hi_lo.h"

/* A thread's scratch. Nothing in it outlives the span. */
typedef struct gdn_scratch {
    chunk_loop loop;
    head_terms heads[TW_GDN_JOB_HEADS][SPAN_CHUNKS];
    key_terms keys[SPAN_CHUNKS];
    union {
        chunk_workspace chunk_work;
        hi_lo_workspace strip_work;
        strip_staging staging;
    };
} gdn_scratch;

_Static_assert(sizeof(gdn_scratch) >= MIN_SCRATCH_BYTES, "both forms use the same scratch");
const int64_t TW_PER_ISA(tw_gdn_scratch_bytes) = sizeof(gdn_scratch);

/* Computes the terms that do not depend on the state, for every chunk and value head of the span.
 */
static void prepare_span(gdn_scratch *s) {
    chunk_loop *loop = &s->loop;
    const gdn_span *span = loop->span;
    for (int chunk = 0; chunk < loop->chunks; chunk++) {
        plan_prefetch_after_chunk(loop, chunk, span->strips,
                                  KEY_PREFETCH_CALLS + HEAD_PREFETCH_CALLS * span->head_count);
        const tw_matrix_view k = chunk_of(span, span->k, chunk), q = chunk_of(span, span->q, chunk);
        gdn_prepare_keys(&s->keys[chunk], &s->chunk_work, span->job->problem, &k, &q, loop->depth,
                         &loop->ahead);
        for (int h = 0; h < span->head_count; h++) {
            head_terms *terms = &s->heads[h][chunk];
            load_gates(s->chunk_work.g, terms->beta, CHUNK, span, &span->heads[h], chunk * CHUNK);
            make_nans_packable(s->chunk_work.g, CHUNK);
            make_nans_packable(terms->beta, CHUNK);
            gdn_prepare_head(terms, &s->chunk_work, &loop->ahead);
        }
    }
    for (int h = 0; h < span->head_count; h++)
        defer_decays(s->heads[h], loop->chunks);
}

/* Takes each strip through all the span's chunks, and writes its outputs and checkpoints. */
static void advance_span(gdn_scratch *s) {
    chunk_loop *loop = &s->loop;
    const gdn_span *span = loop->span;
    for (int i = 0; i < span->job->strips; i++) {
        const struct span_strip *strip = &span->strips[i];
        float *state = begin_strip(loop, i, STRIP_PREFETCH_CALLS);
        /* The chunk loop: each chunk reads the state that the one before it left. */
        for (int chunk = 0; chunk < loop->chunks; chunk++) {
            const key_terms *keys = &s->keys[chunk];
            const head_terms *head = &s->heads[strip->head][chunk];
            const tw_matrix_view v = chunk_of(span, strip->v, chunk),
                                 out = chunk_of(span, strip->out, chunk);
            if (TW_BF16_DOT && head->hi_lo)
                gdn_advance_strip_hi_lo(state, loop->depth, keys, head, &v, &out,
                                        span->stream_output, &s->strip_work, &loop->ahead);
            else
                WITH_ROW_DTYPES(&v, &out, gdn_advance_strip, state, loop->depth, keys, head, &v,
                                &out, span->stream_output, &s->strip_work.high, &loop->ahead);
        }
        end_strip(loop, i, &s->staging);
    }
}

void TW_PER_ISA(tw_gdn_chunked)(const gdn_span *span, void *scratch) {
    gdn_scratch *s = scratch;
    begin_span(&s->loop, span);
    prepare_span(s);
    advance_span(s);
    end_span(span);
}
