/* Gated DeltaNet decode: the recurrent form of the gated delta rule, token by token in float32,
 * with one pass over the state for each token.
 *
 * A row s of the state S [V][K] needs only its own element of v. With d = exp(g):
 *
 *     u = beta (v - d (s . k))      o = d (s . q) + u (k . q)      s = d s + u k
 *
 * Both dot products read the old row, so they do not wait for each other. KDA's d is a vector,
 * which multiplies k and q by element before the dot products, and s in the update. Mamba-2 has u =
 * beta v, with dt as beta, and adds its skip times v to o. The register tile is 4 rows of S. A
 * strip of 32 rows stays in L1 through all the tokens of a span, which are at most 16. Dense rows
 * are read and written in place in the state pool, and other layouts go through the job's carry.
 *
 * A 16-bit state is rounded stochastically (common/recurrent/stochastic.h). The noise for each 4
 * rows is seeded by a checksum of their old values, the token and the strip's counter, which is
 * known before the new values are stored.
 *
 * A single token on a bfloat16 state works on unzipped vector pairs, which widen and narrow without
 * shuffles. It does so in every layout, so that the bits are the same.
 *
 * tw_gdn_decode uses this kernel, and so does tw_gdn_layer for sequences of up to
 * TW_GDN_MOST_RECURRENT_TOKENS. It also takes sequences of several tokens that save the state after
 * each, such as drafts in speculative decoding. */
#include <limits.h>

#include "cpu/kernels/recurrent/kda_gate.h"
#include "cpu/kernels/recurrent/stochastic.h"

enum { TOKENS = RECURRENT_SPAN_TOKENS, BYTES_AHEAD = 8192 };

typedef struct token_keys {
    _Alignas(64) float q[TW_GDN_MAX_HEAD_DIM], k[TW_GDN_MAX_HEAD_DIM]; /* Normalised and scaled. */
    float k_dot_q;
    bool unzipped;
    bool is_mamba2;
    float skip; /* Of the head whose strips are being advanced. */
} token_keys;

/* KDA's d for one value head, with d k and d q. They are unzipped if the keys are. */
typedef struct channel_decays {
    _Alignas(64) float d[TW_GDN_MAX_HEAD_DIM], k[TW_GDN_MAX_HEAD_DIM], q[TW_GDN_MAX_HEAD_DIM];
} channel_decays;

typedef struct recurrent_scratch {
    token_keys keys[TOKENS];
    channel_decays channels[TOKENS];
    _Alignas(64) float values[TOKENS][STRIP]; /* v, and then o */
    uint16_t rounded[STRIP * TW_GDN_MAX_HEAD_DIM];
} recurrent_scratch;

_Static_assert(sizeof(recurrent_scratch) <= MIN_SCRATCH_BYTES, "both forms use the same scratch");

static float dot(const float *a, const float *b, int depth) {
    vec sum = {0};
    for (int i = 0; i < depth; i += LANES)
        sum = vec_fma(vec_load(&a[i]), vec_load(&b[i]), sum);
    return vec_sum(sum);
}

static void load_key(float *to, int depth, tw_matrix_view rows, int token, bool l2norm,
                     float scale) {
    const tw_matrix_view staged = tw_dense_view(to, TW_FLOAT32, depth, 1, depth);
    rows = tw_view_rows(rows, token, 1);
    copy_view(&staged, &rows);
    if (l2norm)
        scale /= sqrtf(dot(to, to, depth) + 1e-6f);
    for (int i = 0; i < depth; i += LANES)
        vec_store(&to[i], vec_load(&to[i]) * scale);
}

static void unzip_key(float *key, int depth) {
    for (int i = 0; i < depth; i += VEC_PAIR) {
        const vec_pair x =
            vec_pair_unzip((vec_pair){{vec_load(&key[i]), vec_load(&key[i + LANES])}});
        memcpy(&key[i], &x, sizeof x);
    }
}

TW_INLINE vec_pair load_state(const tw_matrix_view *from, tw_dtype dtype, bool unzipped, int row,
                              int column) {
    if (unzipped && dtype == TW_BFLOAT16) {
        const vec both = vec_load(tw_view_at(from, row, 0) + column * sizeof(uint16_t));
        return (vec_pair){{bf16x2_widen(0, both), bf16x2_widen(1, both)}};
    }
    const vec_pair s = vec_pair_load(from, dtype, true, row, column);
    return unzipped ? vec_pair_unzip(s) : s;
}

TW_INLINE void store_state(const tw_matrix_view *to, tw_dtype dtype, bool unzipped, int row,
                           int column, vec_pair s, dither *noise) {
    if (unzipped != (dtype == TW_BFLOAT16))
        s = unzipped ? vec_pair_zip(s) : vec_pair_unzip(s);
    if (dtype == TW_FLOAT32)
        vec_pair_store(to, dtype, true, row, column, s);
    else
        store_dithered(tw_view_at(to, row, 0) + column * sizeof(uint16_t), dtype, s, noise);
}

/* Takes a strip through one token. `values` holds v and receives o. `to` and `from` have dense rows
 * of `depth` columns, and may be the same. Four rows share the loads of k and q and the horizontal
 * sums. If `rounds` is set, `checksums` receives a seed of the rounding noise for each four
 * rows. Prefetches stop at `last_row`. With `per_channel`, `decay` only seeds the noise. */
TW_INLINE void recurrent_step_as(const tw_matrix_view to, tw_dtype to_dtype,
                                 const tw_matrix_view from, tw_dtype from_dtype, int depth,
                                 const token_keys *restrict keys, bool per_channel,
                                 const channel_decays *restrict channels, float decay, float beta,
                                 float *restrict values, bool rounds, bool unzipped,
                                 uint32_t counter, int last_row, uint32_t *restrict checksums) {
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a state has a dtype. */
    const int ahead = BYTES_AHEAD / (int)(depth * tw_dtype_bytes(from_dtype));
    const uint32_t token_checksum = counter + (tw_float_bits){keys->k_dot_q}.bits +
                                    (tw_float_bits){decay}.bits + (tw_float_bits){beta}.bits;
    const float *read_k = per_channel ? channels->k : keys->k;
    const float *read_q = per_channel ? channels->q : keys->q;
    decay = per_channel ? 1 : decay;
    for (int first = 0; first < to.rows; first += 4) {
        vec s_dot_k[4] = {{0}}, s_dot_q[4] = {{0}};
        uvec bits = {0};
        vec_pair widened[4][TW_GDN_MAX_HEAD_DIM / VEC_PAIR];
        for (int c = 0; c < depth; c += VEC_PAIR) {
            TW_UNROLL
            for (int r = 0; r < 4; r++) {
                const vec_pair s =
                    load_state(&from, from_dtype, unzipped, (int)tw_min(first + r, to.rows - 1), c);
                for (int i = 0; i < 2; i++) {
                    s_dot_k[r] = vec_fma(s.half[i], vec_load(&read_k[c + i * LANES]), s_dot_k[r]);
                    s_dot_q[r] = vec_fma(s.half[i], vec_load(&read_q[c + i * LANES]), s_dot_q[r]);
                }
                bits += (uvec)s.half[0] + (uvec)s.half[1];
                if (from_dtype != TW_FLOAT32)
                    widened[r][c / VEC_PAIR] = s;
                if (r < 2)
                    prefetch_to_l2(&from, from_dtype, (int)tw_min(first + r + ahead, last_row), c);
            }
        }
        vec4 v;
        memcpy(&v, &values[first], sizeof v);
        const vec4 u = beta * (keys->is_mamba2 ? v : v - decay * vec_sum_four(s_dot_k));
        vec4 o = decay * vec_sum_four(s_dot_q) + u * keys->k_dot_q;
        if (keys->is_mamba2)
            o += keys->skip * v;
        memcpy(&values[first], &o, sizeof o);
        dither noise = {0};
        if (rounds) {
            checksums[first / 4] =
                sum_lanes(bits) + token_checksum + (tw_float_bits){v[0] + v[1] + v[2] + v[3]}.bits;
            const vec4 read = keys->is_mamba2 ? o : u; /* It is a NaN if its row has one. */
            if (!isnan(read[0] + read[1] + read[2] + read[3]))
                noise = start_dither(checksums[first / 4]);
        }
        TW_UNROLL
        for (int r = 0; r < 4; r++) {
            for (int c = 0; c < depth && first + r < to.rows; c += VEC_PAIR) {
                vec_pair s = from_dtype == TW_FLOAT32
                                 ? load_state(&from, from_dtype, unzipped, first + r, c)
                                 : widened[r][c / VEC_PAIR];
                for (int i = 0; i < 2; i++)
                    s.half[i] =
                        vec_fma(vec_splat(u[r]), vec_load(&keys->k[c + i * LANES]),
                                s.half[i] * (per_channel ? vec_load(&channels->d[c + i * LANES])
                                                         : vec_splat(decay)));
                store_state(&to, to_dtype, unzipped, first + r, c, s, &noise);
                if (r >= 2)
                    prefetch_to_l2(&from, from_dtype, (int)tw_min(first + r + ahead, last_row), c);
            }
        }
    }
}

/* Specialises recurrent_step_as for the usual dtypes and K = 128. `checksums` is NULL unless the
 * new state will be rounded to 16 bits, and `channels` is NULL unless the rule is KDA. */
static void gdn_recurrent_step(const tw_matrix_view *to, const tw_matrix_view *from,
                               const token_keys *keys, const channel_decays *channels, float decay,
                               float beta, float *values, uint32_t counter, int last_row,
                               uint32_t *checksums) {
#define STEP_AS(to_dtype, from_dtype, depth, per_channel, rounds, unzipped)                        \
    recurrent_step_as(*to, to_dtype, *from, from_dtype, depth, keys, per_channel, channels, decay, \
                      beta, values, rounds, unzipped, counter, last_row, checksums)
    const int depth = from->columns;
    const tw_dtype dtype = to->dtype == from->dtype ? to->dtype : TW_DTYPE_NONE;
    const bool plain = dtype == TW_FLOAT32 && !checksums;
    const bool narrow = dtype == TW_BFLOAT16 && keys->unzipped;
    if (channels && plain && depth == 128)
        STEP_AS(TW_FLOAT32, TW_FLOAT32, 128, true, false, false);
    else if (channels && narrow && depth == 128)
        STEP_AS(TW_BFLOAT16, TW_BFLOAT16, 128, true, true, true);
    else if (channels)
        STEP_AS(to->dtype, from->dtype, depth, true, checksums != NULL, keys->unzipped);
    else if (plain && depth == 128)
        STEP_AS(TW_FLOAT32, TW_FLOAT32, 128, false, false, false);
    else if (plain)
        STEP_AS(TW_FLOAT32, TW_FLOAT32, depth, false, false, false);
    else if (narrow && depth == 128)
        STEP_AS(TW_BFLOAT16, TW_BFLOAT16, 128, false, true, true);
    else if (narrow)
        STEP_AS(TW_BFLOAT16, TW_BFLOAT16, depth, false, true, true);
    else
        STEP_AS(to->dtype, from->dtype, depth, false, checksums != NULL, keys->unzipped);
#undef STEP_AS
}

/* Takes a strip through the span. The first token reads the pool directly and the last writes it
 * directly, if the layout allows, so decoding one token copies no state. */
static void advance_strip_by_tokens(const gdn_span *span, const struct span_strip *strip,
                                    const tw_matrix_view *carry, recurrent_scratch *s,
                                    const float *decay, const float *beta) {
    const tw_gdn_job *job = span->job;
    const tw_sequence *sequence = job->sequence;
    tw_matrix_view from = *carry;
    if (job->tokens_done == 0) {
        const bool has_state = sequence->initial_slot >= 0;
        from = has_state ? strip_state(span, strip, sequence->initial_slot) : tw_empty_view;
        if (!has_state || !is_in_vec_pairs(&from)) {
            copy_view(carry, &from);
            from = *carry;
        }
    }
    const tw_matrix_view staged = tw_dense_view(s->values, TW_FLOAT32, STRIP, span->tokens, STRIP);
    copy_view(&staged, &strip->v);

    /* The counter is read first, since a checkpoint may overwrite the initial slot. */
    const bool is_16_bit = job->problem->state->dtype != TW_FLOAT32;
    uint32_t next_counter = TW_WEYL_STEP;
    if (is_16_bit && sequence->initial_slot >= 0 &&
        (span->tokens > 1 || tw_is_slow_step(decay[0], beta[0])))
        next_counter += read_counter(strip_state(span, strip, sequence->initial_slot));

    /* Prefetching past the job's last strip would take lines from the thread that writes them. */
    const int last_row = strip == &span->strips[job->strips - 1] ? carry->rows - 1 : INT_MAX;
    const tw_checkpoint *next = span->checkpoints;
    for (int t = 0; t < span->tokens; t++) {
        const int done = job->tokens_done + t + 1;
        tw_matrix_view to = *carry;
        if (done == sequence->tokens && next + 1 == span->checkpoints_end) {
            const tw_matrix_view last = strip_state(span, strip, next->slot);
            to = is_in_vec_pairs(&last) ? last : to;
        }
        const bool rounds = is_16_bit && next < span->checkpoints_end && next->tokens == done;
        uint32_t storage[STRIP / 4], *checksums = rounds ? storage : NULL;
        const bool counts = rounds && tw_is_slow_step(decay[t], beta[t]);
        const uint32_t counter = counts ? next_counter : 0;
        gdn_recurrent_step(&to, &from, &s->keys[t],
                           job->problem->rule == TW_RULE_KDA ? &s->channels[t] : NULL, decay[t],
                           beta[t], s->values[t], counter, last_row, checksums);
        if (counts && to.data != carry->data)
            write_counter(to, counter);
        from = to;
        for (; to.data == carry->data && next < span->checkpoints_end && next->tokens == done;
             next++) {
            const tw_matrix_view slot = strip_state(span, strip, next->slot);
            if (rounds)
                round_stochastically(&slot, carry, 4, checksums, s->rounded);
            else
                copy_view(&slot, carry);
            if (counts)
                write_counter(slot, counter);
        }
    }
    const tw_matrix_view out = tw_view_rows(strip->out, 0, span->tokens);
    copy_view(&out, &staged);
}

/* Loads a head's channel_decays and betas. `slowest` receives each token's largest decay that
 * changes the state, which stands for them all in tw_is_slow_step. */
static void load_channels(recurrent_scratch *s, float *slowest, float *beta, const gdn_span *span,
                          const struct span_head *head, int depth) {
    const tw_gdn_problem *p = span->job->problem;
    const tw_matrix_view g = tw_view_rows(head->g, 0, span->tokens);
    channel_gate gate;
    load_channel_gate(&gate, p, head->number, depth);
    load_decays(s->channels[0].d, sizeof(channel_decays) / sizeof(float), depth, &g, p, &gate,
                NULL);
    load_betas(beta, TOKENS, span, head, 0);
    for (int t = 0; t < span->tokens; t++) {
        channel_decays *own = &s->channels[t];
        vec largest = {0};
        for (int c = 0; c < depth; c += LANES) {
            const vec d = vec_load(&own->d[c]);
            const ivec counts =
                (vec_lane_numbers() + c < p->key_dim) & ((d != 1) | -(beta[t] != 0));
            largest = vec_max(vec_select(counts, d, (vec){0}), largest);
        }
        slowest[t] = vec_largest(largest);
        if (s->keys[t].unzipped)
            unzip_key(own->d, depth);
        for (int c = 0; c < depth; c += LANES) {
            vec_store(&own->k[c], vec_load(&own->d[c]) * vec_load(&s->keys[t].k[c]));
            vec_store(&own->q[c], vec_load(&own->d[c]) * vec_load(&s->keys[t].q[c]));
        }
    }
}

void TW_PER_ISA(tw_gdn_recurrent)(const gdn_span *span, void *scratch) {
    const tw_gdn_job *job = span->job;
    const tw_gdn_problem *p = job->problem;
    const int depth = (int)tw_round_up(p->key_dim, VEC_PAIR);
    recurrent_scratch *s = scratch;
    token_keys *keys = s->keys;
    for (int t = 0; t < span->tokens; t++) {
        load_key(keys[t].k, depth, span->k, t, p->l2norm, 1);
        load_key(keys[t].q, depth, span->q, t, p->l2norm, p->scale);
        keys[t].k_dot_q = dot(keys[t].k, keys[t].q, depth);
        keys[t].unzipped = job->sequence->tokens == 1 && p->state->dtype == TW_BFLOAT16;
        keys[t].is_mamba2 = p->rule == TW_RULE_MAMBA2;
        if (keys[t].unzipped) {
            unzip_key(keys[t].k, depth);
            unzip_key(keys[t].q, depth);
        }
    }
    float decay[TW_GDN_JOB_HEADS][TOKENS], beta[TW_GDN_JOB_HEADS][TOKENS];
    for (int h = 0; p->rule != TW_RULE_KDA && h < span->head_count; h++) {
        load_gates(decay[h], beta[h], TOKENS, span, &span->heads[h], 0);
        for (int t = 0; t < span->tokens; t += LANES)
            vec_store(&decay[h][t], vec_exp(vec_load(&decay[h][t])));
    }
    for (int i = 0; i < job->strips; i++) {
        const struct span_strip *strip = &span->strips[i];
        if (p->rule == TW_RULE_KDA && (i == 0 || strip->row == 0))
            load_channels(s, decay[strip->head], beta[strip->head], span, &span->heads[strip->head],
                          depth);
        for (int t = 0; p->rule == TW_RULE_MAMBA2 && t < span->tokens; t++)
            keys[t].skip = head_skip(p, span->heads[strip->head].number);
        const tw_matrix_view carry =
            tw_dense_view(strip_carry(span, i), TW_FLOAT32, depth, strip->v.columns, depth);
        advance_strip_by_tokens(span, strip, &carry, s, decay[strip->head], beta[strip->head]);
    }
}
