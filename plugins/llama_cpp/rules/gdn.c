/* The rules for the gated delta rule. Qwen3.5's layer, for S sequences of T tokens, is
 *
 *     qkv, z, b, a = MUL_MAT(x)
 *     q, k, v      = slices of SILU(SSM_CONV(CONCAT(conv states, qkv))), with q and k normalised
 *     g, beta      = MUL(SOFTPLUS(ADD(a, dt_bias)), -exp(a_log)), SIGMOID(b)
 *     o, states    = GATED_DELTA_NET(q, k, v, g, beta, states)
 *     out          = MUL(MUL(RMS_NORM(o), weight), SILU(z))
 *
 * which becomes tw_multi_linear and tw_gdn_layer. Where the layer differs, as with LoRA, only the
 * GATED_DELTA_NET node is taken. */
#include <math.h>

#include "rules.h"
#include "state_pool.h"

static bool is_near(float a, float b) {
    return fabsf(a - b) <= 1e-6f * fabsf(b);
}

/* Takes x / sqrt(sum(x^2) + 1e-6) and returns x. Older versions have L2_NORM there, which departs
 * from the model only for a row that is nearly zero. */
static const tensor *take_l2_norm(group *g, const tensor *t) {
    const tensor *scale = t->op == GGML_OP_SCALE ? take(g, t, GGML_OP_SCALE) : NULL;
    const tensor *node = scale ? take(g, t->src[0], GGML_OP_RMS_NORM) : take(g, t, GGML_OP_L2_NORM);
    const float length = scale ? (float)t->ne[0] : 1;
    if (!require(g, node && node == (scale ? t->src[0] : t), other_pattern))
        return NULL;
    require(g, !scale || is_near(host_scalar_of(scale), 1 / sqrtf(length)), other_pattern);
    require(g, is_near(host_scalar_of(node) * length, 1e-6f), "its L2 norm's epsilon is not 1e-6");
    return node->src[0];
}

/* Takes `heads`, which must be the channels of [C, T, S] from `first` on. Returns their end. */
static int64_t take_channels(group *g, const tensor *heads, const tensor *all, int64_t first) {
    if (!require(g, all && take_viewed(g, heads, GGML_OP_UNARY) == all, other_pattern))
        return 0;
    require(g,
            heads->data == (char *)all->data + first * all->nb[0] && heads->nb[0] == all->nb[0] &&
                heads->nb[1] == heads->ne[0] * all->nb[0] && heads->ne[2] == all->ne[1] &&
                heads->nb[2] == all->nb[1] && heads->ne[3] == all->ne[2] &&
                heads->nb[3] == all->nb[2],
            other_pattern);
    return first + heads->ne[0] * heads->ne[1];
}

/* Takes the convolution before `rule`, with its states, and returns its input as [T, C, S]. */
static const tensor *take_convolution(group *g, const tensor *rule, tw_gdn_layer_args *layer) {
    const tensor *all = under_views(rule->src[2]);
    const tensor *conv = take(g, take_unary(g, all, GGML_UNARY_OP_SILU), GGML_OP_SSM_CONV);
    const tensor *joined = take(g, source(conv, 0), GGML_OP_CONCAT);
    int64_t channels = take_channels(g, take_l2_norm(g, rule->src[0]), all, 0);
    channels = take_channels(g, take_l2_norm(g, rule->src[1]), all, channels);
    channels = take_channels(g, rule->src[2], all, channels);
    const tensor *store = take_state_pool(g, source(joined, 0)), *tail = source(store, 0);
    if (!require(g, store && take_viewed(g, tail, GGML_OP_CONCAT) == joined, other_pattern))
        return NULL;
    const tensor *before = joined->src[0], *x = joined->src[1];
    require(g,
            channels == all->ne[0] && all->src[0] == conv && conv->src[0] == joined &&
                before->ne[0] + 1 == conv->src[1]->ne[0] && ggml_are_same_shape(tail, before) &&
                tail->data == (char *)joined->data + x->ne[0] * joined->nb[0] &&
                tail->nb[0] == joined->nb[0] && tail->nb[1] == joined->nb[1] &&
                tail->nb[2] == joined->nb[2],
            other_pattern);
    layer->conv_weight = rows_of(g, conv->src[1]);
    layer->conv_state = shaped(g, store, SHAPE(before->ne[2], channels, before->ne[0]));
    return x;
}

/* Takes the decay's nodes and returns a. The file holds -exp(a_log). */
static const tensor *take_decay(group *g, const tensor *t, tw_gdn_layer_args *layer) {
    const tensor *product = take(g, t, GGML_OP_MUL), *rates = source(product, 1);
    const tensor *sum =
        take(g, take_unary(g, source(product, 0), GGML_UNARY_OP_SOFTPLUS), GGML_OP_ADD);
    const int64_t heads = t->ne[1];
    float *a_log = allocate(g, (size_t)heads * sizeof *a_log, NULL);
    if (!require(g,
                 sum && t->ne[0] == 1 && is_constant(rates) && rates->ne[0] == heads &&
                     ggml_nrows(rates) == 1 && product->ne[0] == heads && sum->ne[0] == heads,
                 other_pattern))
        return NULL;
    for (int64_t h = 0; h < heads; h++) {
        a_log[h] = logf(-((const float *)rates->data)[h]);
        require(g, isfinite(a_log[h]), "a decay rate is not negative");
    }
    layer->a_log = tw_dense_tensor(a_log, TW_FLOAT32, SHAPE(heads));
    layer->dt_bias = vector_of(g, sum->src[1], heads);
    return sum->src[0];
}

/* The node's result is the outputs, [V, H, T, S], and then the states. */
static bool is_part_of_result(const tensor *part, const tensor *rule, bool states) {
    const int64_t outputs = ggml_nelements(rule->src[2]);
    return ggml_is_contiguous(part) && part->data == (float *)rule->data + states * outputs &&
           ggml_nelements(part) == (states ? ggml_nelements(rule) - outputs : outputs);
}

void match_gdn_layer(group *g, const tensor *last) {
    if (last->op == GGML_OP_MUL_MAT) {
        match_before_linear(g, last, match_gdn_layer);
        return;
    }
    const tensor *z = take_unary(g, last->src[1], GGML_UNARY_OP_SILU);
    const norm n = take_norm(g, last->src[0]);
    const tensor *rule = take_viewed(g, n.x, GGML_OP_GATED_DELTA_NET);
    if (!rule)
        return;
    const tensor *v = rule->src[2];
    const int64_t size = v->ne[0], heads = v->ne[1], tokens = v->ne[2] * v->ne[3];
    tw_gdn_layer_args layer = {sizeof layer, .eps = n.eps, .pairing = TW_PAIRING_TILED};
    const tensor *qkv = take_convolution(g, rule, &layer), *a = take_decay(g, rule->src[3], &layer);
    const tensor *b = take_unary(g, rule->src[4], GGML_UNARY_OP_SIGMOID);
    const tensor *store = take_state_pool(g, rule->src[5]);
    if (!require(g, store && take_viewed(g, store->src[0], rule->op) == rule, other_pattern))
        return;
    require(g,
            is_part_of_result(n.x, rule, false) && is_part_of_result(store->src[0], rule, true) &&
                n.x->ne[0] == size && rule->src[0]->ne[0] == size &&
                ggml_are_same_shape(rule->src[0], rule->src[1]) &&
                ggml_are_same_shape(last, last->src[1]),
            other_pattern);

    projections inputs = {.prefers_bfloat16 = true};
    project(g, &inputs, qkv), project(g, &inputs, z);
    inputs.prefers_bfloat16 = false; /* The decays' errors would add up over the tokens. */
    project(g, &inputs, b), project(g, &inputs, a);
    add_projections(g, &inputs);
    layer.qkv = reshaped(g, swapped(axes_of(g, qkv), 2), SHAPE(tokens, qkv->ne[1]));
    layer.z = shaped(g, z, SHAPE(tokens, heads * size));
    layer.b = shaped(g, b, SHAPE(tokens, heads));
    layer.a = shaped(g, a, SHAPE(tokens, heads));
    layer.state = shaped(g, store, SHAPE(v->ne[3], heads, size, size));
    layer.out = shaped(g, last, SHAPE(tokens, heads * size));
    layer.norm_weight = vector_of(g, n.weight, size);
    layer.batch.cu_seqlens = counting(g, v->ne[3] + 1, 1, v->ne[2]);
    add_call(g, OP_gdn_layer, &layer);
}

/* Nothing says that this node's keys are normalised, which the bounds on rounding assume. */
void match_delta_rule(group *g, const tensor *last) {
    enum { FEW_TOKENS = 8 };
    const tensor *k = last->src[1], *v = last->src[2];
    const int64_t size = v->ne[0], heads = v->ne[1], sequences = v->ne[3];
    const int64_t tokens = v->ne[2] * sequences, rows = sequences * heads * size;
    require(g, last->src[3]->ne[0] == 1, "it has a decay for each key channel");
    float *states = (float *)last->data + ggml_nelements(v);
    const tw_gdn_args rule = {
        sizeof rule,
        .q = shaped(g, last->src[0], SHAPE(tokens, k->ne[1], size)),
        .k = shaped(g, k, SHAPE(tokens, k->ne[1], size)),
        .v = shaped(g, v, SHAPE(tokens, heads, size)),
        .g = shaped(g, last->src[3], SHAPE(tokens, heads)),
        .beta = shaped(g, last->src[4], SHAPE(tokens, heads)),
        .state = tw_dense_tensor(states, TW_FLOAT32, SHAPE(sequences, heads, size, size)),
        .out = tw_dense_tensor(last->data, TW_FLOAT32, SHAPE(tokens, heads, size)),
        .batch.cu_seqlens = counting(g, sequences + 1, 1, v->ne[2]),
        .pairing = TW_PAIRING_TILED,
        .precise = true,
    };
    copy_rows(g, tw_dense_tensor(states, TW_FLOAT32, SHAPE(rows, size)),
              shaped(g, last->src[5], SHAPE(rows, size)), 1);
    add_call(g, v->ne[2] <= FEW_TOKENS ? OP_gdn_decode : OP_gdn_prefill, &rule);
}
