/* The chunked gated delta rule, in one pass over the tokens.
 *
 * For a chunk with rows Q, K and V, inverse norms rq (times the scale) and rk, the decay gamma_i
 * from the chunk's start through token i, and the decay D_ij from just after token j through i:
 *
 *     E_ij = D_ij rk_j for j <= i, else 0          w_j = E_last,j
 *     T = (I + A)^-1, with A_ij = beta_i rk_i E_ij (K K^T)_ij for j < i
 *     P_ij = rq_i E_ij (Q K^T)_ij
 *
 *     R = beta (V - gamma rk (K S^T))              the residual against the old state
 *     U = T R                                      what each token writes
 *     O = gamma rq (Q S^T) + P U
 *     S^T = gamma_last S^T + K^T (w U)
 *
 * Q and K enter products exactly as they came, with their norms applied to the float32 results.
 * S stays float32, and only copies of it are rounded. Scratch holds S^T in strips [K][STRIP],
 * transposed on the way in and out, so that V and O keep their token-major layout.
 *
 * A head's state is larger than L1, and writing it back to L2 for every chunk would take longer
 * than the products. So a span of chunks is prepared first (gdn_chunk.h); then each strip stays
 * in L1 while those terms stream past it (gdn_strip.h).
 */
#include "cpu/kernels/gdn_strip.h"

_Static_assert(TW_LARGEST_BLOCK % BLOCK == 0, "a strip of the carry must hold K rounded up");

enum { SPAN_CHUNKS = 4, SPAN = SPAN_CHUNKS * CHUNK };

/* The part of a job that lies in one value head. */
typedef struct head_part {
    int head;
    tw_block g, beta; /* [tokens][1] */
    head_terms terms[SPAN_CHUNKS];
} head_part;

typedef struct strip_part {
    const head_part *head;
    tw_block v, out; /* [tokens][STRIP] */
    tw_block state;  /* S^T, [K][STRIP] */
} strip_part;

typedef struct gdn_scratch {
    const tw_gdn_job *job;
    int depth; /* K rounded up to BLOCK */
    int head_count;
    tw_block k, q; /* [tokens][K] */
    strip_part strips[TW_GDN_JOB_STRIPS];
    head_part heads[TW_GDN_JOB_HEADS];
    key_terms keys[SPAN_CHUNKS];
    union {
        chunk_workspace chunk_work;
        strip_workspace strip_work;
    };
    lookahead ahead;
} gdn_scratch;

const int64_t TW_PER_ISA(tw_gdn_scratch_bytes) = sizeof(gdn_scratch);

/* The job's tokens of tensor[:, head]. */
static tw_block token_rows(const tw_gdn_job *job, const tw_tensor *tensor, int head) {
    const bool matrix = tensor->rank == 3;
    return (tw_block){
        .data = tw_element(tensor, job->first_token) + head * tw_byte_stride(tensor, 1),
        .dtype = tensor->dtype,
        .row_stride = tw_byte_stride(tensor, 0),
        .column_stride = matrix ? tw_byte_stride(tensor, 2) : 0,
        .rows = job->tokens,
        .columns = matrix ? (int)tensor->shape[2] : 1,
    };
}

static tw_block transposed_state(const tw_gdn_job *job, int head) {
    const tw_tensor *state = &job->problem->args.state;
    return (tw_block){
        .data = tw_element(state, job->slot) + head * tw_byte_stride(state, 1),
        .dtype = state->dtype,
        .row_stride = tw_byte_stride(state, 3),
        .column_stride = tw_byte_stride(state, 2),
        .rows = job->problem->key_dim,
        .columns = job->problem->value_dim,
    };
}

static void locate_parts(gdn_scratch *s, const tw_gdn_job *job) {
    const tw_gdn_prefill_args *args = &job->problem->args;
    const int strips_per_head = (int)tw_ceil_div(job->problem->value_dim, STRIP);
    s->job = job;
    s->depth = (int)tw_round_up(job->problem->key_dim, BLOCK);
    s->k = token_rows(job, &args->k, job->key_head);
    s->q = token_rows(job, &args->q, job->key_head);
    s->head_count = 0;
    for (int i = 0; i < job->strips; i++) {
        const int strip = job->first_strip + i, column = strip % strips_per_head * STRIP;
        const int head = tw_gdn_value_head(job->problem, job->key_head, strip / strips_per_head);
        if (i == 0 || column == 0) {
            head_part *part = &s->heads[s->head_count++];
            part->head = head;
            part->g = token_rows(job, &args->g, head);
            part->beta = token_rows(job, &args->beta, head);
        }
        s->strips[i] = (strip_part){
            .head = &s->heads[s->head_count - 1],
            .v = tw_block_columns(token_rows(job, &args->v, head), column, STRIP),
            .out = tw_block_columns(token_rows(job, &args->out, head), column, STRIP),
        };
        if (job->slot >= 0)
            s->strips[i].state = tw_block_columns(transposed_state(job, head), column, STRIP);
    }
}

static void look_ahead_to_chunk(gdn_scratch *s, int64_t token) {
    if (token >= s->job->tokens)
        return;
    lookahead_add(&s->ahead, tw_block_rows(s->heads->beta, (int)token, CHUNK));
    lookahead_add(&s->ahead, tw_block_rows(s->heads->g, (int)token, CHUNK));
    lookahead_add(&s->ahead, tw_block_rows(s->q, (int)token, CHUNK));
    lookahead_add(&s->ahead, tw_block_rows(s->k, (int)token, CHUNK));
}

static void look_ahead_to_strip(gdn_scratch *s, const strip_part *strip, int first) {
    if (!streams_output(&strip->out, s->job->stream_output))
        lookahead_add(&s->ahead, tw_block_rows(strip->out, first, SPAN));
    lookahead_add(&s->ahead, tw_block_rows(strip->v, first, SPAN));
    if (first == 0)
        lookahead_add(&s->ahead, strip->state);
}

/* Each chunk prefetches the next, and the last the first strip. */
static void prepare_span(gdn_scratch *s, int first, int chunks) {
    const tw_gdn_prefill_args *args = &s->job->problem->args;
    for (int chunk = 0; chunk < chunks; chunk++) {
        const int token = first + chunk * CHUNK;
        lookahead_clear(&s->ahead);
        if (chunk + 1 < chunks)
            look_ahead_to_chunk(s, token + CHUNK);
        else
            look_ahead_to_strip(s, s->strips, first);
        lookahead_spread(&s->ahead, KEY_FETCHES + HEAD_FETCHES * s->head_count);

        const tw_block k = tw_block_rows(s->k, token, CHUNK), q = tw_block_rows(s->q, token, CHUNK);
        prepare_keys(&s->keys[chunk], &s->chunk_work, args, &k, &q, s->depth, &s->ahead);
        for (head_part *part = s->heads; part < s->heads + s->head_count; part++) {
            const tw_block g = tw_block_rows(part->g, token, CHUNK);
            const tw_block beta = tw_block_rows(part->beta, token, CHUNK);
            load_gates(&part->terms[chunk], &s->chunk_work, args, part->head, &g, &beta);
            prepare_head(&part->terms[chunk], &s->chunk_work, &s->ahead);
        }
    }
    for (int i = 0; i < s->head_count; i++)
        defer_decays(s->heads[i].terms, chunks);
}

/* Each strip prefetches the next, and the last the next span's first chunk. */
static void advance_span(gdn_scratch *s, int first, int chunks) {
    const tw_gdn_job *job = s->job;
    const bool first_span = first == 0, last_span = job->tokens - first <= SPAN;
    for (int i = 0; i < job->strips; i++) {
        const strip_part *strip = &s->strips[i];
        lookahead_clear(&s->ahead);
        if (i + 1 < job->strips)
            look_ahead_to_strip(s, strip + 1, first);
        else
            look_ahead_to_chunk(s, (int64_t)first + SPAN);
        lookahead_spread(&s->ahead, STRIP_FETCHES * chunks);

        /* With a single span the strips take turns in one buffer, which then never leaves L1. */
        float *state = job->carry;
        if (!first_span || !last_span)
            state += i * tw_gdn_strip_floats(job->problem->key_dim);
        const tw_block ours = tw_dense_block(state, TW_FLOAT32, STRIP, s->depth, STRIP);
        if (first_span) {
            copy_block(&ours, job->has_state ? &strip->state : &tw_empty_block);
            make_nans_packable(state, s->depth * STRIP);
        }
        for (int chunk = 0; chunk < chunks; chunk++) {
            const tw_block v = tw_block_rows(strip->v, first + chunk * CHUNK, CHUNK);
            const tw_block out = tw_block_rows(strip->out, first + chunk * CHUNK, CHUNK);
            advance_strip(state, s->depth, &s->keys[chunk], &strip->head->terms[chunk], &v, &out,
                          job->stream_output, &s->strip_work, &s->ahead);
        }
        if (last_span)
            copy_block(&strip->state, &ours);
    }
}

int TW_PER_ISA(tw_gdn_prefill_step)(const tw_gdn_job *job, void *scratch) {
    gdn_scratch *s = scratch;
    locate_parts(s, job);
    if (job->slot < 0) {
        for (int i = 0; i < job->strips; i++)
            copy_block(&s->strips[i].out, &tw_empty_block);
        return job->tokens;
    }
    const int first = job->tokens_done, tokens = (int)tw_min(SPAN, job->tokens - first);
    const int chunks = (int)tw_ceil_div(tokens, CHUNK);
    product_begin();
    prepare_span(s, first, chunks);
    advance_span(s, first, chunks);
    product_end();
    if (job->stream_output)
        vec_finish_streaming();
    return first + tokens;
}
