#include "recurrent.h"

#include "state_pool.h"

const tensor *skip_copy(group *g, const tensor *t) {
    return comes_from(t, GGML_OP_CONT) ? source(take(g, t, GGML_OP_CONT), 0) : t;
}

/* Takes all but the states. */
static convolution take_convolution(group *g, const tensor *result) {
    const tensor *t = take_unary(g, result, GGML_UNARY_OP_SILU);
    const tensor *sum = comes_from(t, GGML_OP_ADD) ? take(g, t, GGML_OP_ADD) : NULL;
    const tensor *conv = take(g, sum ? sum->src[0] : t, GGML_OP_SSM_CONV);
    const tensor *joined = take(g, source(conv, 0), GGML_OP_CONCAT);
    if (!require(g,
                 joined && conv->src[0] == joined && (!sum || sum->ne[0] == conv->ne[0]) &&
                     joined->src[0]->ne[0] + 1 == conv->src[1]->ne[0],
                 other_pattern))
        return (convolution){0};
    return (convolution){joined->src[1], joined, rows_of(g, conv->src[1]),
                         vector_of(g, source(sum, 1), conv->ne[0])};
}

/* `store` must copy the last columns of what was joined. */
static tw_tensor take_tail(group *g, const tensor *joined, const tensor *store) {
    const tensor *tail = source(store, 0), *before = joined->src[0];
    if (!require(g, take_viewed(g, tail, GGML_OP_CONCAT) == joined && tail, other_pattern))
        return (tw_tensor){0};
    require(g,
            ggml_are_same_shape(tail, before) &&
                tail->data == (char *)joined->data + joined->src[1]->ne[0] * joined->nb[0] &&
                tail->nb[0] == joined->nb[0] && tail->nb[1] == joined->nb[1] &&
                tail->nb[2] == joined->nb[2],
            other_pattern);
    return shaped(g, store, SHAPE(before->ne[2], before->ne[1], before->ne[0]));
}

void take_convolutions(group *g, const tensor *const *results, int count, convolution *all) {
    const tensor *states[MAX_STATE_PARTS] = {NULL}, *stores[MAX_STATE_PARTS] = {NULL};
    for (int i = 0; i < count; i++) {
        all[i] = take_convolution(g, results[i]);
        states[i] = source(all[i].joined, 0);
    }
    take_state_parts(g, states, count, stores);
    for (int i = 0; i < count && all[i].joined; i++)
        all[i].state = take_tail(g, all[i].joined, stores[i]);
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

convolution take_sliced_convolution(group *g, const tensor *const slices[3]) {
    const tensor *all = slices[0] ? under_views(slices[0]) : NULL;
    int64_t channels = 0;
    for (int i = 0; i < 3; i++)
        channels = take_channels(g, slices[i], all, channels);
    convolution conv;
    take_convolutions(g, &all, 1, &conv);
    require(g, all && conv.x && channels == all->ne[0] && channels == conv.x->ne[1], other_pattern);
    return conv;
}

tw_tensor convolution_input(group *g, const convolution *conv, const tensor *heads) {
    const tensor *x = conv->x;
    if (!require(g, x && x->ne[0] == heads->ne[2] && x->ne[2] == heads->ne[3], other_pattern))
        return (tw_tensor){0};
    return reshaped(g, swapped(axes_of(g, x), 2), SHAPE(x->ne[0] * x->ne[2], x->ne[1]));
}

/* Newer versions SCALE an RMS_NORM, and older ones have L2_NORM. */
l2_norm take_l2_norm(group *g, const tensor *t) {
    const tensor *scale = t->op == GGML_OP_SCALE ? take(g, t, GGML_OP_SCALE) : NULL;
    const tensor *node = scale ? take(g, t->src[0], GGML_OP_RMS_NORM) : take(g, t, GGML_OP_L2_NORM);
    const float length = scale ? (float)t->ne[0] : 1;
    if (!require(g, node && node == (scale ? t->src[0] : t), other_pattern))
        return (l2_norm){0};
    require(g, !scale || is_near(host_scalar_of(scale), 1 / sqrtf(length)), other_pattern);
    return (l2_norm){node->src[0], host_scalar_of(node) * length, !scale};
}

tw_tensor log_rates(group *g, const tensor *rates, int64_t heads) {
    const tensor *weight = under_views(rates);
    if (!require(g,
                 is_constant(weight) && is_all_of(rates, weight) && ggml_nelements(rates) == heads,
                 other_pattern))
        return (tw_tensor){0};
    float *a_log = allocate(g, (size_t)heads * sizeof *a_log, NULL);
    for (int64_t h = 0; a_log && h < heads; h++) {
        a_log[h] = logf(-((const float *)weight->data)[h]);
        require(g, isfinite(a_log[h]), "a decay rate is not negative");
    }
    return tw_dense_tensor(a_log, TW_FLOAT32, SHAPE(heads));
}

decay take_decay(group *g, const tensor *t) {
    const tensor *product = take(g, t, GGML_OP_MUL), *rates = source(product, 1);
    const tensor *sum =
        take(g, take_unary(g, source(product, 0), GGML_UNARY_OP_SOFTPLUS), GGML_OP_ADD);
    const int64_t width = t->ne[0], heads = t->ne[1];
    const int axis = width > 1; /* Of the heads, in the product. */
    if (!require(g,
                 sum && sum->ne[0] == width * heads && (!axis || product->ne[0] == width) &&
                     product->ne[axis] == heads && rates->ne[axis] == heads,
                 other_pattern))
        return (decay){0};
    return (decay){sum->src[0], log_rates(g, rates, heads),
                   vector_of(g, sum->src[1], width * heads)};
}

static void take_part(group *g, const tensor *part, const tensor *node, int64_t first,
                      int64_t end) {
    require(g,
            take_viewed(g, part, node->op) == node && part && ggml_is_contiguous(part) &&
                part->data == (float *)node->data + first && ggml_nelements(part) == end - first,
            other_pattern);
}

void take_results(group *g, const tensor *node, const tensor *heads, const tensor *outputs,
                  const tensor *store) {
    take_part(g, outputs, node, 0, ggml_nelements(heads));
    take_part(g, source(store, 0), node, ggml_nelements(heads), ggml_nelements(node));
}

tw_tensor take_delta_states(group *g, const tensor *rule, const tensor *outputs) {
    const tensor *v = rule->src[2], *store = take_state_pool(g, rule->src[5]);
    take_results(g, rule, v, outputs, store);
    require(g, rule->src[0]->ne[0] == v->ne[0] && ggml_are_same_shape(rule->src[0], rule->src[1]),
            other_pattern);
    return shaped(g, store, SHAPE(v->ne[3], v->ne[1], v->ne[0], v->ne[0]));
}

/* ggml pairs value head h with key head h % Hk, and Tilewright's KDA with h / (Hv / Hk). */
void add_kda(group *g, const tensor *rule, const tw_kda_args *kda) {
    const tensor *v = rule->src[2];
    require(g, ggml_are_same_shape(rule->src[0], v) && ggml_are_same_shape(rule->src[1], v),
            "it has a decay for each channel, and its heads share keys");
    add_call(g, is_stepwise(v) ? OP_kda_decode : OP_kda_prefill, kda);
}
