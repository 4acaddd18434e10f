/* The rule for Kimi Linear's layer, whose delta rule has a decay for each key channel:
 *
 *     q, k, v   = SILU(SSM_CONV(CONCAT(conv states, MUL_MAT(x)))) each, with q and k normalised
 *     f, z      = MUL_MAT(MUL_MAT(x)) each
 *     g, beta   = MUL(SOFTPLUS(ADD(f, dt_bias)), -exp(a_log)), SIGMOID(MUL_MAT(x))
 *     o, states = GATED_DELTA_NET(q, k, v, g, beta, states)
 *     out       = MUL(MUL(RMS_NORM(o), weight), SIGMOID(z))
 *
 * llama.cpp gives the L2 norms the model's epsilon, which tw_kda_layer cannot take. So the
 * convolutions and the norms are calls of their own. */
#include "recurrent.h"

/* Takes the product `t` into `second` if its input is one of `first`'s products, which is then
 * taken too. Otherwise it may join `first` itself. */
static void project_twice(group *g, projections *first, projections *second, const tensor *t) {
    const tensor *inner = comes_from(t, GGML_OP_MUL_MAT) ? under_views(t)->src[1] : NULL;
    if (comes_from(inner, GGML_OP_MUL_MAT))
        project(g, first, inner);
    project(g, inner && is_in_arena(g, inner) ? second : first, t);
}

/* Returns its result, as [S T, H, D]. */
static tw_tensor add_convolution(group *g, const convolution *conv, const tensor *heads) {
    const int64_t tokens = heads->ne[2] * heads->ne[3];
    const tw_causal_conv1d_args arguments = {
        sizeof arguments,
        .x = convolution_input(g, conv, heads),
        .weight = conv->weight,
        .state = conv->state,
        .out = temporary(g, TW_FLOAT32, SHAPE(tokens, heads->ne[1] * heads->ne[0])),
        .bias = conv->bias,
        .batch.cu_seqlens = sequences_of(g, heads),
    };
    add_call(g, OP_causal_conv1d, &arguments);
    return reshaped(g, arguments.out, SHAPE(tokens, heads->ne[1], heads->ne[0]));
}

/* In place, as an RMS norm with the weight D^-1/2. A floor of eps becomes eps^2 under the root,
 * which differs only for a row that is nearly zero. */
static void add_l2_norm(group *g, const l2_norm *n, tw_tensor heads) {
    const int64_t size = heads.shape[2];
    float *weight = allocate(g, (size_t)size * sizeof *weight, NULL);
    for (int64_t i = 0; weight && i < size; i++)
        weight[i] = 1 / sqrtf((float)size);
    const tw_rmsnorm_args arguments = {
        sizeof arguments, .x = heads, .weight = tw_dense_tensor(weight, TW_FLOAT32, SHAPE(size)),
        .out = heads, .eps = n->eps * (n->is_floored ? n->eps : 1) / (float)size};
    require(g, arguments.eps > 0, "its norm has no epsilon");
    add_call(g, OP_rmsnorm, &arguments);
}

void match_kda_layer(group *g, const tensor *last) {
    const tensor *gated = take(g, skip_copy(g, last), GGML_OP_MUL);
    const tensor *z = take_unary(g, source(gated, 1), GGML_UNARY_OP_SIGMOID);
    const norm n = take_norm(g, source(gated, 0));
    const tensor *outputs = skip_copy(g, n.x);
    const tensor *rule = take_viewed(g, outputs, GGML_OP_GATED_DELTA_NET);
    if (!rule)
        return;
    const tensor *v = rule->src[2];
    const int64_t size = v->ne[0], heads = v->ne[1], tokens = v->ne[2] * v->ne[3];
    require(g,
            rule->src[3]->ne[0] == size && n.x->ne[0] == size &&
                ggml_are_same_shape(gated, gated->src[1]),
            other_pattern);
    const l2_norm q = take_l2_norm(g, rule->src[0]), k = take_l2_norm(g, rule->src[1]);
    convolution convs[3];
    take_convolutions(g, (const tensor *[]){q.x, k.x, v}, 3, convs);
    const decay d = take_decay(g, rule->src[3]);
    const tensor *b = take_unary(g, rule->src[4], GGML_UNARY_OP_SIGMOID);
    tw_kda_args kda = {sizeof kda, .state = take_delta_states(g, rule, outputs), .a_log = d.a_log,
                       .dt_bias = d.dt_bias, .beta_activation = TW_BETA_SIGMOID};
    if (g->refusal)
        return;

    projections inputs = {.prefers_bfloat16 = true}, decays = {0}, gates = inputs;
    for (int i = 0; i < 3; i++)
        project(g, &inputs, convs[i].x);
    inputs.prefers_bfloat16 = false; /* The decays' errors would add up over the tokens. */
    project(g, &inputs, b);
    project_twice(g, &inputs, &decays, d.x), project_twice(g, &inputs, &gates, z);
    add_projections(g, &inputs), add_projections(g, &decays), add_projections(g, &gates);
    kda.q = add_convolution(g, &convs[0], v);
    kda.k = add_convolution(g, &convs[1], v);
    kda.v = kda.out = add_convolution(g, &convs[2], v);
    add_l2_norm(g, &q, kda.q), add_l2_norm(g, &k, kda.k);
    kda.g = shaped(g, d.x, SHAPE(tokens, heads, size));
    kda.beta = shaped(g, b, SHAPE(tokens, heads));
    kda.batch.cu_seqlens = sequences_of(g, v);
    add_kda(g, rule, &kda);
    const tw_gated_rmsnorm_args gating = {
        sizeof gating,
        .x = kda.out,
        .gate = shaped(g, z, SHAPE(tokens, heads, size)),
        .weight = vector_of(g, n.weight, size),
        .out = shaped(g, last, SHAPE(tokens, heads, size)),
        .eps = n.eps,
        .activation = TW_GATE_SIGMOID,
    };
    add_call(g, OP_gated_rmsnorm, &gating);
}
