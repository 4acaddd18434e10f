/* Mamba-2 prefill: the chunked scan of state space duality. Per head, with a state S [P][N] and the
 * step size dt_t after its softplus, it computes what this recurrence does:
 *
 *     S = exp(g_t) S + dt_t x_t b_t^T;   y_t = S c_t + d x_t;   g_t = -exp(a_log) dt_t
 *
 * That is gdn_prefill.c's scan with Q = C, K = B and U = dt X. The update does not read the state,
 * so there is no T, and a strip takes three GEMMs for a chunk instead of five:
 *
 *     E_ij = D_ij dt_j for j <= i, else 0          w_j = E_last,j
 *     P_ij = E_ij (Q K^T)_ij, plus d if i = j
 *     O = gamma (Q S^T) + P X
 *     S^T = gamma_last S^T + K^T (w X)
 *
 * dt and d are folded into P, so a bfloat16 X enters P X as it is. Operand types, chunks, spans,
 * strips and the lazy decay are GDN's. tw_mamba2_prefill and tw_mamba2_layer use this kernel where
 * GDN's ops use gdn_prefill.c. */
#include "cpu/kernels/recurrent/chunk_loop.h"

enum { GROUP_PREFETCH_CALLS = PACK_PREFETCH_CALLS + 1, SCAN_PREFETCH_CALLS = 4 };

/* A thread's scratch. Nothing in it outlives the span. */
typedef struct mamba2_scratch {
    chunk_loop loop;
    head_terms heads[TW_GDN_JOB_HEADS][SPAN_CHUNKS];
    key_terms keys[SPAN_CHUNKS];
    union {
        chunk_workspace chunk_work;
        struct {
            operand weighted[CHUNK * STRIP]; /* w X */
            strip_workspace strip_work;
        };
        strip_staging staging;
    };
} mamba2_scratch;

_Static_assert(sizeof(mamba2_scratch) >= MIN_SCRATCH_BYTES, "both forms use the same scratch");
const int64_t TW_PER_ISA(tw_mamba2_scratch_bytes) = sizeof(mamba2_scratch);

/* Computes one head's P and row scales. `work` holds Q K^T in its first rows, and g. head->beta
 * holds dt. E is a running product, as in gdn_prepare_head. */
static void mamba2_prepare_head(head_terms *head, chunk_workspace *work, float skip) {
    _Alignas(64) float token_decay[CHUNK], log_gamma[CHUNK];
    for (int i = 0; i < CHUNK; i += LANES)
        vec_store(&token_decay[i], vec_exp(vec_load(&work->g[i])));
    vec e[CHUNK_VECTORS] = {{0}};
    float sum = 0;
    TW_UNROLL
    for (int i = 0; i < CHUNK; i++) {
        log_gamma[i] = sum += work->g[i];
        TW_UNROLL
        for (int part = 0; part < CHUNK_VECTORS; part++) {
            const int j = part * LANES;
            const ivec diagonal = vec_lane_mask(i - j);
            vec p = {0};
            if (j <= i) {
                e[part] = vec_select(diagonal, vec_load(&head->beta[j]), e[part] * token_decay[i]);
                p = vec_fma(e[part], vec_load(&work->gram[i][j]),
                            vec_select(diagonal, vec_splat(skip), (vec){0}));
            }
            vec_store(&work->square[i][j], p);
        }
    }
    round_square(head->attention, work->square[0]);
    for (int part = 0; part < CHUNK_VECTORS; part++) {
        const int i = part * LANES;
        const vec gamma = vec_exp(vec_load(&log_gamma[i]));
        vec_store(&head->ks_scale[i], (vec){0});
        vec_store(&head->qs_scale[i], gamma);
        vec_store(&head->update_scale[i], e[part]);
        head->decay = gamma[LANES - 1];
    }
}

static void prepare_span(mamba2_scratch *s) {
    chunk_loop *loop = &s->loop;
    const gdn_span *span = loop->span;
    chunk_workspace *work = &s->chunk_work;
    for (int chunk = 0; chunk < loop->chunks; chunk++) {
        plan_prefetch_after_chunk(loop, chunk, span->strips,
                                  GROUP_PREFETCH_CALLS + span->head_count);
        key_terms *keys = &s->keys[chunk];
        const tw_matrix_view k = chunk_of(span, span->k, chunk), q = chunk_of(span, span->q, chunk);
        const operand *kt = pack_keys(keys, work, &k, &q, loop->depth, &loop->ahead);
        microkernel(work->gram[0], keys->kq[CHUNK], KEY_LD, kt, CHUNK, CHUNK, loop->depth,
                    NO_SIDE_WORK);
        lookahead_fetch(&loop->ahead);
        for (int h = 0; h < span->head_count; h++) {
            const struct span_head *head = &span->heads[h];
            head_terms *terms = &s->heads[h][chunk];
            load_gates(work->g, terms->beta, CHUNK, span, head, chunk * CHUNK);
            make_nans_packable(work->g, CHUNK);
            make_nans_packable(terms->beta, CHUNK);
            mamba2_prepare_head(terms, work, head_skip(span->job->problem, head->number));
            lookahead_fetch(&loop->ahead);
        }
    }
    for (int h = 0; h < span->head_count; h++)
        defer_decays(s->heads[h], loop->chunks);
}

/* The iterator over X, and where w X goes. X itself takes the place of R. */
typedef struct input_pass {
    row_pass values;
    operand *weighted;
} input_pass;

/* Side work: packs two rows of X and of w X as B operands. */
TW_INLINE bool pack_inputs(void *context) {
    input_pass *inputs = context;
    row_pass *pass = &inputs->values;
    const int i = pass->next;
    if (i == CHUNK)
        return false;
    const vec upper_scale = vec_splat(pass->head->update_scale[i]),
              lower_scale = vec_splat(pass->head->update_scale[i + 1]);
    TW_UNROLL
    for (int j = 0; j < STRIP; j += LANES) {
        const vec upper = load_values(pass, i, j), lower = load_values(pass, i + 1, j);
        pack_b_rows(pass->work->residual, STRIP, i, j, upper, lower);
        pack_b_rows(inputs->weighted, STRIP, i, j, upper * upper_scale, lower * lower_scale);
    }
    pass->next += 2;
    return true;
}

/* Like gdn_advance_strip. It calls lookahead_fetch SCAN_PREFETCH_CALLS times. */
TW_INLINE void mamba2_advance_strip(mamba2_scratch *s, float *state, const key_terms *keys,
                                    const head_terms *head, const tw_matrix_view *x,
                                    const tw_matrix_view *out, tw_dtype x_dtype,
                                    tw_dtype out_dtype) {
    const int depth = s->loop.depth;
    strip_workspace *work = &s->strip_work;
    lookahead *ahead = &s->loop.ahead;
    input_pass inputs = {start_values(work, head, x, x_dtype), s->weighted};
    lookahead_fetch(ahead);
    const operand *old = pack_b(work->rounded_state, state, depth, STRIP);
    lookahead_fetch(ahead);
    microkernel(qs(work), keys->kq[CHUNK], KEY_LD, old, CHUNK, STRIP, depth,
                (side_work){pack_inputs, &inputs}); /* Q S^T */
    lookahead_fetch(ahead);
    microkernel_lower(work->acc, head->attention, work->residual, STRIP); /* P X */
    lookahead_fetch(ahead);
    row_pass outputs = start_outputs(work, head, out, out_dtype, s->loop.span->stream_output);
    microkernel_add(state, head->decay, keys->kt, inputs.weighted, depth, STRIP,
                    (side_work){store_output, &outputs});
    finish_outputs(&outputs, out);
}

void TW_PER_ISA(tw_mamba2_chunked)(const gdn_span *span, void *scratch) {
    mamba2_scratch *s = scratch;
    begin_span(&s->loop, span);
    prepare_span(s);
    for (int i = 0; i < span->job->strips; i++) {
        const struct span_strip *strip = &span->strips[i];
        float *state = begin_strip(&s->loop, i, SCAN_PREFETCH_CALLS);
        for (int chunk = 0; chunk < s->loop.chunks; chunk++) {
            const tw_matrix_view x = chunk_of(span, strip->v, chunk),
                                 out = chunk_of(span, strip->out, chunk);
            WITH_ROW_DTYPES(&x, &out, mamba2_advance_strip, s, state, &s->keys[chunk],
                            &s->heads[strip->head][chunk], &x, &out);
        }
        end_strip(&s->loop, i, &s->staging);
    }
    end_span(span);
}
