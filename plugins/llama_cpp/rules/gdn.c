/* The rules for the gated delta rule. Qwen3.5's layer, for S sequences of T tokens, is
 *
 *     qkv, z, b, a = MUL_MAT(x)
 *     q, k, v      = slices of SILU(SSM_CONV(CONCAT(conv states, qkv))), with q and k normalised
 *     g, beta      = MUL(SOFTPLUS(ADD(a, dt_bias)), -exp(a_log)), SIGMOID(b)
 *     o, states    = GATED_DELTA_NET(q, k, v, g, beta, states)
 *     out          = MUL(MUL(RMS_NORM(o), weight), SILU(z))
 *
 * which becomes tw_multi_linear and tw_gdn_layer. Where the layer differs, as with LoRA, only the
 * GATED_DELTA_NET node is taken, which may then have a decay for each key channel. */
#include "recurrent.h"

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
    const l2_norm q = take_l2_norm(g, rule->src[0]), k = take_l2_norm(g, rule->src[1]);
    const convolution conv = take_sliced_convolution(g, (const tensor *[]){q.x, k.x, v});
    /* A floored norm departs from the model only for a row that is nearly zero. */
    require(g, is_near(q.eps, 1e-6f) && is_near(k.eps, 1e-6f), "its L2 norm's epsilon is not 1e-6");
    require(g, rule->src[3]->ne[0] == 1, other_pattern);
    const decay d = take_decay(g, rule->src[3]);
    const tensor *b = take_unary(g, rule->src[4], GGML_UNARY_OP_SIGMOID);
    layer.state = take_delta_states(g, rule, n.x);
    if (!require(g, n.x->ne[0] == size && ggml_are_same_shape(last, last->src[1]), other_pattern))
        return;

    projections inputs = {.prefers_bfloat16 = true};
    project(g, &inputs, conv.x), project(g, &inputs, z);
    inputs.prefers_bfloat16 = false; /* The decays' errors would add up over the tokens. */
    project(g, &inputs, b), project(g, &inputs, d.x);
    add_projections(g, &inputs);
    layer.qkv = convolution_input(g, &conv, v);
    layer.conv_weight = conv.weight, layer.conv_bias = conv.bias, layer.conv_state = conv.state;
    layer.a_log = d.a_log, layer.dt_bias = d.dt_bias;
    layer.z = shaped(g, z, SHAPE(tokens, heads * size));
    layer.b = shaped(g, b, SHAPE(tokens, heads));
    layer.a = shaped(g, d.x, SHAPE(tokens, heads));
    layer.out = shaped(g, last, SHAPE(tokens, heads * size));
    layer.norm_weight = vector_of(g, n.weight, size);
    layer.batch.cu_seqlens = sequences_of(g, v);
    add_call(g, OP_gdn_layer, &layer);
}

/* Nothing says that this node's keys are normalised, which the bounds on rounding assume. */
void match_delta_rule(group *g, const tensor *last) {
    const tensor *k = last->src[1], *v = last->src[2];
    const int64_t size = v->ne[0], heads = v->ne[1], sequences = v->ne[3];
    const int64_t tokens = v->ne[2] * sequences, rows = sequences * heads * size;
    float *states = (float *)last->data + ggml_nelements(v);
    tw_gdn_args rule = {
        sizeof rule,
        .q = shaped(g, last->src[0], SHAPE(tokens, k->ne[1], size)),
        .k = shaped(g, k, SHAPE(tokens, k->ne[1], size)),
        .v = shaped(g, v, SHAPE(tokens, heads, size)),
        .g = shaped(g, last->src[3], SHAPE(tokens, heads, last->src[3]->ne[0])),
        .beta = shaped(g, last->src[4], SHAPE(tokens, heads)),
        .state = tw_dense_tensor(states, TW_FLOAT32, SHAPE(sequences, heads, size, size)),
        .out = tw_dense_tensor(last->data, TW_FLOAT32, SHAPE(tokens, heads, size)),
        .batch.cu_seqlens = sequences_of(g, v),
        .pairing = TW_PAIRING_TILED,
        .precise = true,
    };
    copy_rows(g, tw_dense_tensor(states, TW_FLOAT32, SHAPE(rows, size)),
              shaped(g, last->src[5], SHAPE(rows, size)), 1);
    if (last->src[3]->ne[0] == 1) {
        rule.g.rank = 2;
        add_call(g, is_stepwise(v) ? OP_gdn_decode : OP_gdn_prefill, &rule);
        return;
    }
    const tw_kda_args kda = {sizeof kda,          .q = rule.q,     .k = rule.k,
                             .v = rule.v,         .g = rule.g,     .beta = rule.beta,
                             .state = rule.state, .out = rule.out, .batch = rule.batch,
                             .precise = true};
    add_kda(g, last, &kda);
}
