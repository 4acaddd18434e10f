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
 * The first three lines are gdn_chunk.h. Q and K enter products exactly as they came, with their
 * norms applied to the float32 results; S stays float32, and only copies of it are rounded.
 *
 * Scratch holds S^T in strips [K][STRIP], transposed once on the way in and once on the way out,
 * so that V and O keep their token-major layout.
 */
#ifndef MARK
#define MARK(i)
#endif
#include "common/integers.h"
#include "cpu/kernels/gdn_chunk.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/lookahead.h"

enum { STRIP = TW_GDN_STRIP, FETCHES_PER_STRIP = 8 };

typedef struct gdn_scratch {
    key_terms keys;
    head_terms head;
    _Alignas(64) operand state_right[TW_GDN_MAX_HEAD_DIM * STRIP];
    float reads[2 * CHUNK][STRIP]; /* K S^T and then Q S^T */
    float sums[CHUNK][STRIP];      /* U, later P U */
    operand residual[CHUNK * STRIP], update[CHUNK * STRIP], weighted_update[CHUNK * STRIP];
    operand staging[CHUNK * STRIP]; /* V or O, where the caller's rows are not operands */
    lookahead ahead;
    int fetch_lines; /* How far each fetch moves the lookahead. */
    int depth;       /* K rounded up to BLOCK */
    _Alignas(64) float state[]; /* [strips][depth][STRIP] */
} gdn_scratch;

int64_t gdn_scratch_bytes_kernel(int key_dim, int strips) {
    return (int64_t)(sizeof(gdn_scratch) +
                     sizeof(float) * STRIP * strips * tw_round_up(key_dim, BLOCK));
}

/* The part of a job that lies in one value head. */
typedef struct head_part {
    int head;
    tw_block g, beta;  /* [tokens][1] */
    tw_block v, out;   /* [tokens][columns] */
    tw_block state;    /* S^T, [K][columns] */
    float *strips;     /* The same in scratch. */
} head_part;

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

/* Returns how many parts the job has. */
static int split_by_head(head_part parts[TW_GDN_JOB_STRIPS], const tw_gdn_job *job, gdn_scratch *s) {
    const tw_gdn_prefill_args *args = &job->problem->args;
    const int strips_per_head = (int)tw_ceil_div(job->problem->value_dim, STRIP);
    int count = 0;
    for (int done = 0; done < job->strips; count++) {
        const int strip = job->first_strip + done, first = strip % strips_per_head;
        const int strips = (int)tw_min(strips_per_head - first, job->strips - done);
        const int head = tw_gdn_value_head(job->problem, job->key_head, strip / strips_per_head);
        const int column = first * STRIP, columns = strips * STRIP;
        parts[count] = (head_part){
            .head = head,
            .g = token_rows(job, &args->g, head),
            .beta = token_rows(job, &args->beta, head),
            .v = tw_block_columns(token_rows(job, &args->v, head), column, columns),
            .out = tw_block_columns(token_rows(job, &args->out, head), column, columns),
            .strips = &s->state[done * s->depth * STRIP],
        };
        if (job->slot >= 0)
            parts[count].state = tw_block_columns(transposed_state(job, head), column, columns);
        done += strips;
    }
    return count;
}

typedef enum state_move { CLEAR_STATE, LOAD_STATE, STORE_STATE } state_move;

static void move_state(const head_part *part, int depth, state_move move) {
    for (int column = 0; column < part->state.columns; column += STRIP) {
        const tw_block theirs = tw_block_columns(part->state, column, STRIP);
        const tw_block ours =
            tw_dense_block(&part->strips[column * depth], TW_FLOAT32, STRIP, depth, STRIP);
        if (move == STORE_STATE)
            copy_block(&theirs, &ours);
        else if (move == LOAD_STATE)
            copy_block(&ours, &theirs);
        else
            memset(ours.data, 0, sizeof(float) * STRIP * depth);
    }
}

TW_INLINE void fetch_ahead(gdn_scratch *s) {
#ifndef X_NOFETCH
    lookahead_fetch(&s->ahead, s->fetch_lines);
#endif
}

/* R = beta V + read_k (K S^T) */
TW_INLINE void pack_residual(gdn_scratch *s, tw_block v) {
    if (!holds_operands(&v, CHUNK, STRIP)) {
        const tw_block staged = operand_block(s->staging, STRIP, CHUNK, STRIP), given = v;
        copy_block(&staged, &given);
        v = staged;
    }
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            vec r[2];
            TW_UNROLL
            for (int row = i; row < i + 2; row++) {
                const char *value = tw_block_at(&v, row, 0) + j * sizeof(operand);
                r[row - i] = vec_fma(vec_splat(s->head.read_k[row]), vec_load(&s->reads[row][j]),
                                     s->head.beta[row] * vec_load_as(value, OPERAND_DTYPE));
            }
            pack_rows(s->residual, STRIP, i, j, r[0], r[1]);
        }
    }
}

/* U, and w U */
TW_INLINE void pack_updates(gdn_scratch *s) {
    for (int i = 0; i < CHUNK; i += 2) {
        TW_UNROLL
        for (int j = 0; j < STRIP; j += LANES) {
            const vec upper = vec_load(&s->sums[i][j]), lower = vec_load(&s->sums[i + 1][j]);
            pack_rows(s->update, STRIP, i, j, upper, lower);
            pack_rows(s->weighted_update, STRIP, i, j, upper * s->head.write[i],
                      lower * s->head.write[i + 1]);
        }
    }
}

/* O = read_q (Q S^T) + P U */
TW_INLINE void store_output(gdn_scratch *s, const tw_block *out) {
    const bool direct = holds_operands(out, CHUNK, STRIP);
    const tw_block to = direct ? *out : operand_block(s->staging, STRIP, CHUNK, STRIP);
    for (int i = 0; i < CHUNK; i++) {
        const vec scale = vec_splat(s->head.read_q[i]);
        const float *read = s->reads[CHUNK + i], *within = s->sums[i];
        TW_UNROLL
        for (int j = 0; j < STRIP; j += 2 * LANES)
            store_operands(
                tw_block_at(&to, i, 0) + j * sizeof(operand),
                vec_fma(scale, vec_load(&read[j]), vec_load(&within[j])),
                vec_fma(scale, vec_load(&read[j + LANES]), vec_load(&within[j + LANES])));
    }
    if (!direct)
        copy_block(out, &to);
}

/* Takes one strip of the state through the chunk. */
static void advance_strip(gdn_scratch *s, float *state, const tw_block *v, const tw_block *out) {
    const key_terms *keys = &s->keys;
    const head_terms *head = &s->head;
    const int depth = s->depth;

    fetch_ahead(s);
    const operand *old_state = recurrence_read(s->state_right, state, depth, STRIP, head->decay);
    MARK(7);
    fetch_ahead(s);
    product(s->reads[0], keys->kq[0], KEY_LD, old_state, CHUNK, STRIP, depth);
    MARK(8);
    fetch_ahead(s);
#if X_ORDER == 0
    product(s->reads[CHUNK], keys->kq[CHUNK], KEY_LD, old_state, CHUNK, STRIP, depth);
    MARK(9);
    fetch_ahead(s);
#endif
    pack_residual(s, *v);
    MARK(10);
    fetch_ahead(s);
    product_lower(s->sums[0], head->inverse, s->residual, STRIP);
    MARK(11);
#if X_ORDER == 1
    fetch_ahead(s);
    product(s->reads[CHUNK], keys->kq[CHUNK], KEY_LD, old_state, CHUNK, STRIP, depth);
    MARK(9);
#endif
    fetch_ahead(s);
    pack_updates(s);
    MARK(12);
    fetch_ahead(s);
    product_lower(s->sums[0], head->attention, s->update, STRIP);
    MARK(13);
    recurrence_write(state, keys->kt_left, s->weighted_update, depth, STRIP, head->decay);
    MARK(14);
    fetch_ahead(s);
    store_output(s, out);
    MARK(15);
}

static void advance_head(gdn_scratch *s, const tw_gdn_prefill_args *args, const head_part *part,
                         int token) {
    const tw_block g_column = tw_block_rows(part->g, token, CHUNK);
    const tw_block beta_column = tw_block_rows(part->beta, token, CHUNK);
    _Alignas(64) float g[CHUNK];
    load_gates(g, s->head.beta, args, part->head, &g_column, &beta_column);
    MARK(4);
    prepare_head(&s->head, &s->keys, g);

    for (int column = 0; column < part->v.columns; column += STRIP) {
        const tw_block v = tw_block_columns(tw_block_rows(part->v, token, CHUNK), column, STRIP);
        const tw_block out =
            tw_block_columns(tw_block_rows(part->out, token, CHUNK), column, STRIP);
        advance_strip(s, &part->strips[column * s->depth], &v, &out);
    }
}

/* Each chunk prefetches the whole of the next. */
static void plan_lookahead(gdn_scratch *s, const tw_gdn_job *job, const tw_block *k,
                           const tw_block *q, const head_part *parts, int count) {
    s->ahead.count = 0;
    lookahead_add(&s->ahead, k);
    lookahead_add(&s->ahead, q);
    lookahead_add(&s->ahead, &parts->g);
    lookahead_add(&s->ahead, &parts->beta);
    for (int i = 0; i < count; i++)
        lookahead_add(&s->ahead, &parts[i].v);
#ifndef X_NOOUTFETCH
    for (int i = 0; i < count; i++)
        lookahead_add(&s->ahead, &parts[i].out);
#endif
    s->fetch_lines = (int)tw_ceil_div(s->ahead.count * CHUNK, job->strips * FETCHES_PER_STRIP);
}

void gdn_prefill_kernel(const tw_gdn_job *job, void *scratch) {
    const tw_gdn_prefill_args *args = &job->problem->args;
    gdn_scratch *s = scratch;
    s->depth = (int)tw_round_up(job->problem->key_dim, BLOCK);
    head_part parts[TW_GDN_JOB_STRIPS];
    const int count = split_by_head(parts, job, s);
    if (job->slot < 0) {
        for (int i = 0; i < count; i++)
            copy_block(&parts[i].out, &(tw_block){.dtype = TW_FLOAT32});
        return;
    }

    const tw_block k = token_rows(job, &args->k, job->key_head);
    const tw_block q = token_rows(job, &args->q, job->key_head);
    plan_lookahead(s, job, &k, &q, parts, count);
    MARK(17);
    for (int i = 0; i < count; i++)
        move_state(&parts[i], s->depth, job->has_state ? LOAD_STATE : CLEAR_STATE);
    MARK(16);

    product_begin();
    for (int token = 0; token < job->tokens;) {
        const tw_block k_chunk = tw_block_rows(k, token, CHUNK);
        const tw_block q_chunk = tw_block_rows(q, token, CHUNK);
        const int next = token + k_chunk.rows;
        lookahead_aim(&s->ahead, next, (int)tw_min((int64_t)next + CHUNK, job->tokens));
        prepare_keys(&s->keys, args, &k_chunk, &q_chunk, s->depth);
        for (int i = 0; i < count; i++)
            advance_head(s, args, &parts[i], token);
        token = next;
    }
    product_end();

    for (int i = 0; i < count; i++)
        move_state(&parts[i], s->depth, STORE_STATE);
    MARK(16);
}
