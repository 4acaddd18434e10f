/* KDA prefill: the chunked delta rule of gdn_prefill.c, with a decay for each key channel.
 *
 *     S = S diag(exp(g_t));   u_t = beta_t (v_t - S k_t);   S = S + u_t k_t^T;   o_t = scale S q_t
 *
 * Here the decay d(j, i) from just after token j through token i is a vector, and so is gamma_i,
 * the decay from the chunk's start. They multiply the rows of K and Q by element, before any GEMM.
 * These terms do not depend on the state (kda_chunk.h):
 *
 *     G_ij = sum(k_i k_j d(j, i))                  W_j = k_j d(j, last)
 *     T = (I + A)^-1, with A_ij = beta_i rk_i rk_j G_ij for j < i
 *     P_ij = rq_i rk_j sum(q_i k_j d(j, i)) for j <= i
 *
 * These take the state through the chunk:
 *
 *     U = T beta (V - rk ((K gamma) S^T))
 *     O = rq ((Q gamma) S^T) + P U
 *     S^T = diag(gamma_last) S^T + W^T (rk U)
 *
 * With bfloat16 operands, W is the sum of a high and a low part. Its rounding errors would
 * otherwise build up in directions of the state that no key overwrites. A chunk in which some beta
 * |k|^2 is outside [0, 1 + 1/64] hardly damps any error, and would need every operand split. It
 * goes token by token in float32 instead.
 *
 * Chunks, spans and strips are GDN's. Value heads share no terms, so a span takes them one at a
 * time. tw_kda_prefill and tw_kda_layer use this kernel where GDN's ops use gdn_prefill.c. */
#include "cpu/kernels/recurrent/chunk_loop.h"
#include "cpu/kernels/recurrent/kda_chunk.h"

/* A thread's scratch. Nothing in it outlives the span. */
typedef struct kda_scratch {
    chunk_loop loop;
    channel_gate gate;
    kda_terms chunks[SPAN_CHUNKS];
    union {
        kda_workspace chunk_work;
        struct {
            operand weighted_update[CHUNK * LANE_DEPTH * STRIP]; /* rk U, as the B of W^T */
            strip_workspace strip_work;
        };
        strip_staging staging;
    };
} kda_scratch;

_Static_assert(sizeof(kda_scratch) >= MIN_SCRATCH_BYTES, "both forms use the same scratch");
const int64_t TW_PER_ISA(tw_kda_scratch_bytes) = sizeof(kda_scratch);

/* Computes one value head's terms for every chunk of the span. Each chunk prefetches the next
 * chunk's inputs, and the last prefetches those of the head's first strip. */
static void prepare_head(kda_scratch *s, const struct span_strip *first_strip) {
    chunk_loop *loop = &s->loop;
    const gdn_span *span = loop->span;
    const tw_gdn_problem *p = span->job->problem;
    const struct span_head *head = &span->heads[first_strip->head];
    load_channel_gate(&s->gate, p, head->number, loop->depth);
    for (int chunk = 0; chunk < loop->chunks; chunk++) {
        plan_prefetch_after_chunk(loop, chunk, first_strip, KDA_PREFETCH_CALLS);
        kda_terms *terms = &s->chunks[chunk];
        const tw_matrix_view k = chunk_of(span, span->k, chunk), q = chunk_of(span, span->q, chunk),
                             g = chunk_of(span, head->g, chunk);
        load_decays(s->chunk_work.decays[0], DECAY_LD, loop->depth, &g, p, &s->gate, terms->decay);
        load_betas(terms->head.beta, CHUNK, span, head, chunk * CHUNK);
        make_nans_packable(terms->decay, loop->depth);
        make_nans_packable(terms->head.beta, CHUNK);
        kda_prepare_chunk(terms, &s->chunk_work, p, &k, &q, loop->depth, &loop->ahead);
    }
}

/* S^T = diag(decay) S^T. If `old` is not NULL, it receives S^T as it was, packed as a B operand. */
TW_INLINE void decay_rows(float *state, const float *decay, int depth, operand *old) {
    for (int row = 0; row < depth; row += 2) {
        const vec upper_decay = vec_splat(decay[row]), lower_decay = vec_splat(decay[row + 1]);
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            float *at = &state[row * STRIP + j];
            const vec upper = vec_load(at), lower = vec_load(at + STRIP);
            if (old)
                pack_b_rows(old, STRIP, row, j, upper, lower);
            vec_store(at, upper * upper_decay);
            vec_store(at + STRIP, lower * lower_decay);
        }
    }
}

/* Packs U and rk U as B operands. With bfloat16, each row of rk U is there twice, for the two parts
 * of W. */
TW_INLINE void pack_kda_updates(operand *weighted, strip_workspace *work, const head_terms *head) {
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            vec upper = vec_load(&work->acc[i * STRIP + j]);
            vec lower = vec_load(&work->acc[(i + 1) * STRIP + j]);
            pack_b_rows(work->update, STRIP, i, j, upper, lower);
            upper *= head->update_scale[i];
            lower *= head->update_scale[i + 1];
            if (TW_BF16_DOT) {
                pack_b_rows(weighted, STRIP, 2 * i, j, upper, upper);
                pack_b_rows(weighted, STRIP, 2 * i + 2, j, lower, lower);
            } else {
                pack_b_rows(weighted, STRIP, i, j, upper, lower);
            }
        }
    }
}

/* Side work for microkernel_k_block, which has half as many steps as microkernel_add. */
TW_INLINE bool store_output_twice(void *context) {
    store_output(context);
    return store_output(context);
}

/* Like gdn_advance_strip. */
TW_INLINE void kda_advance_strip(kda_scratch *s, float *state, const kda_terms *terms,
                                 const tw_matrix_view *v, const tw_matrix_view *out,
                                 tw_dtype v_dtype, tw_dtype out_dtype) {
    const int depth = s->loop.depth;
    const head_terms *head = &terms->head;
    strip_workspace *work = &s->strip_work;
    lookahead *ahead = &s->loop.ahead;
    row_pass values = start_values(work, head, v, v_dtype);
    lookahead_fetch(ahead);
    /* A float32 state is its own operand, so it can decay only after it has been read. */
    if (TW_BF16_DOT)
        decay_rows(state, terms->decay, depth, work->rounded_state);
    const operand *old = TW_BF16_DOT ? work->rounded_state : (const operand *)state;
    solve_updates(work, terms->kq, old, depth, &values, ahead);
    pack_kda_updates(s->weighted_update, work, head);
    microkernel_lower(work->acc, head->attention, work->update, STRIP); /* P U */
    lookahead_fetch(ahead);

    row_pass outputs = start_outputs(work, head, out, out_dtype, s->loop.span->stream_output);
    const side_work stores = {store_output_twice, &outputs};
    if (TW_BF16_DOT) {
        for (int row = 0; row < depth; row += BLOCK) {
            const operand *a = &terms->wt[row * 2 * CHUNK];
            const k_block_args args = {
                .c = &state[row * STRIP],
                .a = a,
                .a_bottom = a + BLOCK / 2 * 2 * CHUNK,
                .b = s->weighted_update,
                .lda = 2 * CHUNK,
                .depth = 2 * CHUNK,
                .add = true,
            };
            microkernel_k_block(args, stores);
        }
        drain_side_work(stores);
    } else {
        decay_rows(state, terms->decay, depth, NULL);
        microkernel_add(state, 1, terms->wt, s->weighted_update, depth, STRIP, stores);
    }
    finish_outputs(&outputs, out);
}

/* The recurrent form on S^T, for a chunk with head.hi_lo. A token's update joins the next token's
 * pass over the state. */
static __attribute__((noinline)) void advance_by_tokens(kda_scratch *s, float *state,
                                                        const kda_terms *terms,
                                                        const tw_matrix_view *v,
                                                        const tw_matrix_view *out) {
    enum { VECTORS = STRIP / LANES };
    const int depth = s->loop.depth;
    const head_terms *head = &terms->head;
    float *rows = s->strip_work.acc; /* V, and then O */
    const tw_matrix_view staged = tw_dense_view(rows, TW_FLOAT32, STRIP, v->rows, STRIP);
    copy_view(&staged, v);
    _Alignas(64) float keys[2][TW_GDN_MAX_HEAD_DIM] = {{0}}, q[TW_GDN_MAX_HEAD_DIM];
    const float *last_k = keys[1];
    vec u[VECTORS] = {{0}};
    for (int t = 0; t < v->rows; t++) {
        lookahead_fetch(&s->loop.ahead);
        float *k = keys[t % 2];
        vec k_dot_q = {0}, s_dot_k[VECTORS] = {{0}}, s_dot_q[VECTORS] = {{0}};
        for (int c = 0; c < depth; c += LANES) {
            vec_store(&k[c], load_operands(&terms->kq[t][c]) * head->update_scale[t]);
            vec_store(&q[c], load_operands(&terms->kq[CHUNK + t][c]) * head->qs_scale[t]);
            k_dot_q = vec_fma(vec_load(&k[c]), vec_load(&q[c]), k_dot_q);
        }
        for (int c = 0; c < depth; c++) {
            // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): filled by vectors
            const vec k_c = vec_splat(k[c]), q_c = vec_splat(q[c]), last = vec_splat(last_k[c]);
            const float decay = terms->decays[t * depth + c];
            TW_UNROLL
            for (int j = 0; j < VECTORS; j++) {
                float *at = &state[c * STRIP + j * LANES];
                const vec x = vec_fma(last, u[j], vec_load(at)) * decay;
                vec_store(at, x);
                s_dot_k[j] = vec_fma(x, k_c, s_dot_k[j]);
                s_dot_q[j] = vec_fma(x, q_c, s_dot_q[j]);
            }
        }
        for (int j = 0; j < VECTORS; j++) {
            float *at = &rows[t * STRIP + j * LANES];
            u[j] = head->beta[t] * (vec_load(at) - s_dot_k[j]);
            vec_store(at, s_dot_q[j] + u[j] * vec_sum(k_dot_q));
        }
        last_k = k;
    }
    for (int c = 0; c < depth; c++)
        for (int j = 0; j < VECTORS; j++) {
            float *at = &state[c * STRIP + j * LANES];
            vec_store(at, vec_fma(vec_splat(last_k[c]), u[j], vec_load(at)));
        }
    make_nans_packable(state, depth * STRIP);
    copy_view(out, &staged);
}

void TW_PER_ISA(tw_kda_chunked)(const gdn_span *span, void *scratch) {
    kda_scratch *s = scratch;
    begin_span(&s->loop, span);
    for (int i = 0; i < span->job->strips; i++) {
        const struct span_strip *strip = &span->strips[i];
        if (i == 0 || strip->row == 0)
            prepare_head(s, strip);
        float *state = begin_strip(&s->loop, i, STRIP_PREFETCH_CALLS);
        for (int chunk = 0; chunk < s->loop.chunks; chunk++) {
            const kda_terms *terms = &s->chunks[chunk];
            const tw_matrix_view v = chunk_of(span, strip->v, chunk),
                                 out = chunk_of(span, strip->out, chunk);
            if (TW_BF16_DOT && terms->head.hi_lo)
                advance_by_tokens(s, state, terms, &v, &out);
            else
                WITH_ROW_DTYPES(&v, &out, kda_advance_strip, s, state, terms, &v, &out);
        }
        end_strip(&s->loop, i, &s->staging);
    }
    end_span(span);
}
