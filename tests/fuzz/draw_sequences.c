/* Valid calls of the ops that take a tw_batch. */
#include "tests/fuzz/draw.h"

enum { MOST_SEQUENCES = 4, MOST_LENGTH = 140, MOST_TAIL = 3, MOST_DRAFTS = 3, MOST_SAVED = 2 };

typedef struct batch_sizes {
    int64_t tokens, slots;
} batch_sizes;

/* Before they are rotated, the slots are one for each sequence, then perhaps one that many read,
 * and then those for checkpoints. */
static batch_sizes draw_batch(fuzz_call *c, tw_batch *a, bool token_each) {
    const bool bounded = one_in(2), has_slots = one_in(2);
    const int64_t N = bounded || token_each ? tokens_up_to(MOST_SEQUENCES) : 1;
    const int64_t longest = token_each ? 6 : one_in(6) ? MOST_LENGTH : 36;
    int64_t bounds[MOST_SEQUENCES + 1] = {0};
    for (int i = 0; i < N; i++)
        bounds[i + 1] = bounds[i] + (token_each && !bounded ? 1 : tokens_up_to(longest));
    const int64_t T = bounds[N] + (bounded && one_in(3) ? between(1, MOST_TAIL) : 0);
    INDICES(cu_seqlens, bounded, SHAPE(N + 1), bounds);

    const bool has_initial = one_in(3), drafts = has_initial && one_in(2);
    const int64_t saved = one_in(3) ? between(1, MOST_SAVED) : 0, pool = N + has_initial + saved;
    const int64_t turn = has_slots ? between(0, pool) : 0, D = drafts ? between(1, MOST_DRAFTS) : 1;
    FLAG(has_pad_slot, one_in(3));
    INTEGER(pad_slot, a->has_pad_slot ? pool + between(0, 2) : 0);
    const int64_t padding = a->has_pad_slot ? a->pad_slot : -1;

    int64_t slots[MOST_SEQUENCES], initial[MOST_SEQUENCES * MOST_DRAFTS], accepted[MOST_SEQUENCES];
    for (int i = 0; i < N; i++) {
        slots[i] = one_in(6) ? padding : (i + turn) % pool;
        accepted[i] = between(1, D);
        for (int draft = 0; draft < D; draft++)
            initial[i * D + draft] = ((one_in(2) ? i : N) + turn) % pool;
    }
    INDICES(slots, has_slots, SHAPE(N), slots);
    INPUT(has_state, maybe(one_in(2) ? or_bytes(TW_BOOL) : TW_INT32), SHAPE(N));
    INDICES(initial_slots, has_initial, drafts ? SHAPE(N, D) : SHAPE(N), initial);
    INDICES(accepted, drafts, SHAPE(N), accepted);

    int64_t checkpoints[MOST_SEQUENCES * MOST_LENGTH + MOST_TAIL];
    for (int t = 0; t < T; t++)
        checkpoints[t] = one_in(2) ? padding : -1;
    for (int64_t slot = pool - saved; T > 0 && slot < pool; slot++)
        checkpoints[between(0, T - 1)] = (slot + turn) % pool;
    INDICES(checkpoints, saved > 0, SHAPE(T), checkpoints);
    ENUM(phase, TW_PHASE_PREFILL);
    ALSO_NAMED("batch");
    return (batch_sizes){T, pool};
}

typedef struct head_sizes {
    int64_t key_heads, value_heads, key_dim, value_dim;
} head_sizes;

static head_sizes any_heads(void) {
    const int64_t key_heads = size_up_to(3), value_heads = key_heads * size_up_to(3);
    const int64_t key_dim = size_up_to(one_in(4) ? TW_GDN_MAX_HEAD_DIM : 40);
    const int64_t room = tw_min(8192 / value_heads / key_dim, TW_GDN_MAX_HEAD_DIM);
    return (head_sizes){key_heads, value_heads, key_dim, size_up_to(room)};
}

/* The fields that tw_gdn_args and tw_kda_args share. A head has so many `decays`, and the last
 * arguments are the shape of g. */
#define DRAW_RULE(type, decays, ...)                                                               \
    type *a = ARGS(type);                                                                          \
    const batch_sizes batch = draw_batch(c, &a->batch, token_each);                                \
    const head_sizes h = any_heads();                                                              \
    const int64_t T = batch.tokens, Hv = h.value_heads, K = h.key_dim, V = h.value_dim;            \
    INPUT(q, any_float(c), SHAPE(T, h.key_heads, K));                                              \
    INPUT(k, any_float(c), SHAPE(T, h.key_heads, K));                                              \
    operand *v = INPUT(v, any_float(c), SHAPE(T, Hv, V));                                          \
    INPUT(g, any_float(c), SHAPE(__VA_ARGS__));                                                    \
    INPUT(beta, any_float(c), SHAPE(T, Hv));                                                       \
    OUTPUT(state, one_in(2) ? TW_FLOAT32 : any_float(c), SHAPE(batch.slots, Hv, V, K));            \
    allow_in_place(OUTPUT(out, any_float(c), SHAPE(T, Hv, V)), v);                                 \
    INPUT(a_log, maybe(any_float(c)), SHAPE(Hv));                                                  \
    INPUT(dt_bias, only_if(tw_given(&a->a_log) && one_in(2), any_float(c)), SHAPE(Hv *(decays)));  \
    FLOAT(scale, 0.25f);                                                                           \
    ENUM(beta_activation, TW_BETA_DOUBLE_SIGMOID);                                                 \
    FLAG(l2norm, one_in(2));                                                                       \
    FLAG(precise, one_in(3))

static void draw_rule(fuzz_call *c, bool token_each) {
    DRAW_RULE(tw_gdn_args, 1, T, Hv);
    ENUM(pairing, TW_PAIRING_TILED);
}

static void draw_kda_rule(fuzz_call *c, bool token_each) {
    DRAW_RULE(tw_kda_args, K, T, Hv, K);
    FLOAT(lower_bound, tw_given(&a->a_log) ? -5.f : 0);
}

void draw_kda_prefill(fuzz_call *c) {
    draw_kda_rule(c, false);
}

void draw_kda_decode(fuzz_call *c) {
    draw_kda_rule(c, true);
}

void draw_gdn_prefill(fuzz_call *c) {
    draw_rule(c, false);
}

void draw_gdn_decode(fuzz_call *c) {
    draw_rule(c, true);
}

static int64_t window_for(int64_t width) {
    return one_in(2) ? width - 1 : between(width - 1, TW_CONV_MAX_STATE);
}

void draw_causal_conv1d(fuzz_call *c) {
    tw_causal_conv1d_args *a = ARGS(tw_causal_conv1d_args);
    const batch_sizes batch = draw_batch(c, &a->batch, false);
    const int64_t C = size_up_to(300), W = size_up_to(TW_CONV_MAX_WIDTH), L = window_for(W);
    INPUT(x, any_float(c), SHAPE(batch.tokens, C));
    INPUT(weight, any_float(c), SHAPE(C, W));
    OUTPUT(state, any_float(c), SHAPE(batch.slots, C, L));
    OUTPUT(out, any_float(c), SHAPE(batch.tokens, C));
    INPUT(bias, maybe(any_float(c)), SHAPE(C));
    ENUM(activation, TW_CONV_IDENTITY);
}

/* The fields that tw_gdn_layer_args and tw_kda_layer_args share, beside the projections. */
#define DRAW_LAYER(type, decays)                                                                   \
    type *a = ARGS(type);                                                                          \
    const batch_sizes batch = draw_batch(c, &a->batch, false);                                     \
    const head_sizes h = any_heads();                                                              \
    const int64_t T = batch.tokens, Hv = h.value_heads, values = Hv * h.value_dim;                 \
    const int64_t C = 2 * h.key_heads * h.key_dim + values;                                        \
    const int64_t W = size_up_to(TW_CONV_MAX_WIDTH), L = window_for(W);                            \
    OUTPUT(conv_state, any_float(c), SHAPE(batch.slots, C, L));                                    \
    OUTPUT(state, one_in(2) ? TW_FLOAT32 : any_float(c),                                           \
           SHAPE(batch.slots, Hv, h.value_dim, h.key_dim));                                        \
    OUTPUT(out, any_float(c), SHAPE(T, values));                                                   \
    INPUT(conv_weight, any_float(c), SHAPE(C, W));                                                 \
    INPUT(conv_bias, maybe(any_float(c)), SHAPE(C));                                               \
    INPUT(a_log, any_float(c), SHAPE(Hv));                                                         \
    INPUT(dt_bias, maybe(any_float(c)), SHAPE(Hv *(decays)));                                      \
    INPUT(norm_weight, any_float(c), SHAPE(h.value_dim));                                          \
    FLOAT(scale, 0.25f);                                                                           \
    FLOAT(eps, 1e-5f);                                                                             \
    FLAG(negative_eigenvalues, one_in(2));                                                         \
    FLAG(precise, one_in(3))

void draw_gdn_layer(fuzz_call *c) {
    DRAW_LAYER(tw_gdn_layer_args, 1);
    ENUM(pairing, TW_PAIRING_TILED);
    const bool has_z = a->pairing == TW_PAIRING_TILED || one_in(2);
    const bool has_a = a->pairing == TW_PAIRING_TILED || one_in(2);
    INPUT(qkv, any_float(c), SHAPE(T, has_z ? C : C + values));
    INPUT(z, only_if(has_z, any_float(c)), SHAPE(T, values));
    INPUT(b, any_float(c), SHAPE(T, has_a ? Hv : 2 * Hv));
    INPUT(a, only_if(has_a, any_float(c)), SHAPE(T, Hv));
    ENUM(activation, TW_GATE_SIGMOID);
}

void draw_kda_layer(fuzz_call *c) {
    DRAW_LAYER(tw_kda_layer_args, h.key_dim);
    INPUT(qkv, any_float(c), SHAPE(T, C));
    INPUT(z, any_float(c), SHAPE(T, values));
    INPUT(b, any_float(c), SHAPE(T, Hv));
    INPUT(f, any_float(c), SHAPE(T, Hv * h.key_dim));
    FLOAT(lower_bound, -5.f);
}

/* The fields that tw_mamba2_args and tw_mamba2_layer_args share. */
#define DRAW_SCAN(type, token_each)                                                                \
    type *a = ARGS(type);                                                                          \
    const batch_sizes batch = draw_batch(c, &a->batch, token_each);                                \
    const head_sizes h = any_heads();                                                              \
    const int64_t T = batch.tokens, H = h.value_heads, P = h.value_dim, G = h.key_heads,           \
                  N = h.key_dim;                                                                   \
    INPUT(dt, any_float(c), SHAPE(T, H));                                                          \
    OUTPUT(state, one_in(2) ? TW_FLOAT32 : any_float(c), SHAPE(batch.slots, H, P, N));             \
    INPUT(a_log, any_float(c), SHAPE(H));                                                          \
    INPUT(dt_bias, maybe(any_float(c)), SHAPE(H));                                                 \
    INPUT(d, maybe(any_float(c)), SHAPE(H));                                                       \
    FLOAT(dt_min, 0.25f);                                                                          \
    FLOAT(dt_max, 2.f);                                                                            \
    FLAG(precise, one_in(3))

static void draw_scan(fuzz_call *c, bool token_each) {
    DRAW_SCAN(tw_mamba2_args, token_each);
    operand *x = INPUT(x, any_float(c), SHAPE(T, H, P));
    INPUT(b, any_float(c), SHAPE(T, G, N));
    INPUT(c, any_float(c), SHAPE(T, G, N));
    allow_in_place(OUTPUT(out, any_float(c), SHAPE(T, H, P)), x);
}

void draw_mamba2_prefill(fuzz_call *c) {
    draw_scan(c, false);
}

void draw_mamba2_decode(fuzz_call *c) {
    draw_scan(c, true);
}

void draw_mamba2_layer(fuzz_call *c) {
    DRAW_SCAN(tw_mamba2_layer_args, false);
    const int64_t C = H * P + 2 * G * N, W = size_up_to(TW_CONV_MAX_WIDTH), L = window_for(W);
    INPUT(xbc, any_float(c), SHAPE(T, C));
    INPUT(z, any_float(c), SHAPE(T, H * P));
    OUTPUT(conv_state, any_float(c), SHAPE(batch.slots, C, L));
    OUTPUT(out, any_float(c), SHAPE(T, H * P));
    INPUT(conv_weight, any_float(c), SHAPE(C, W));
    INPUT(conv_bias, maybe(any_float(c)), SHAPE(C));
    INPUT(norm_weight, maybe(any_float(c)), SHAPE(H * P));
    FLOAT(eps, 1e-5f);
    INTEGER(norm_groups, one_in(2) ? between(0, 1) : one_in(2) ? H : P);
    FLAG(norm_before_gate, one_in(2));
}
