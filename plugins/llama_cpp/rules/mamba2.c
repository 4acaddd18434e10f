/* The rule for Mamba-2's layer. For S sequences of T tokens it is
 *
 *     z, xbc, dt = slices of MUL_MAT(input)
 *     x, b, c    = slices of SILU(ADD(SSM_CONV(CONCAT(conv states, xbc)), bias))
 *     y, states  = SSM_SCAN(the pool, x, ADD(dt, dt_bias), -exp(a_log), b, c, the batch's rows)
 *     out        = MUL(RMS_NORM(GLU(z, ADD(y, MUL(x, d)))), weight), in groups of heads
 *
 * which becomes tw_multi_linear and tw_mamba2_layer. */
#include "recurrent.h"
#include "state_pool.h"

/* Takes the norm that ends in `last`, whose weight has a row for each group. Returns its input. */
static const tensor *take_grouped_norm(group *g, const tensor *last, tw_mamba2_layer_args *layer) {
    const tensor *scaled = take(g, last->src[0], GGML_OP_RMS_NORM), *weight = last->src[1];
    if (!require(g,
                 scaled == last->src[0] && comes_from(source(scaled, 0), GGML_OP_GLU) &&
                     ggml_is_matrix(weight) && weight->ne[0] == last->ne[0] &&
                     weight->ne[1] == last->ne[1],
                 other_pattern))
        return NULL;
    layer->eps = host_scalar_of(scaled);
    layer->norm_groups = (int32_t)weight->ne[1];
    layer->norm_weight = shaped(g, weight, SHAPE(ggml_nelements(weight)));
    require(g, layer->eps > 0, "its norm has no epsilon");
    return scaled->src[0];
}

/* Whether a weight is [1, H]. */
static bool is_per_head(const tensor *weight, int64_t heads) {
    return weight->ne[0] == 1 && weight->ne[1] == heads && ggml_is_matrix(weight);
}

void match_mamba2_layer(group *g, const tensor *last) {
    if (last->op == GGML_OP_MUL_MAT) {
        match_before_linear(g, last, match_mamba2_layer);
        return;
    }
    tw_mamba2_layer_args layer = {sizeof layer};
    const tensor *glu = take(g, take_grouped_norm(g, last, &layer), GGML_OP_GLU);
    const tensor *sum = take(g, source(glu, 1), GGML_OP_ADD);
    const tensor *skip = take(g, source(sum, 1), GGML_OP_MUL);
    const tensor *scan = take_viewed(g, source(sum, 0), GGML_OP_SSM_SCAN);
    const tensor *steps = take(g, source(scan, 2), GGML_OP_ADD);
    if (!steps)
        return;
    const tensor *x = scan->src[1], *rates = scan->src[3], *b = scan->src[4];
    const int64_t size = x->ne[0], heads = x->ne[1], tokens = x->ne[2] * x->ne[3];
    require(g,
            ggml_get_glu_op(glu) == GGML_GLU_OP_SWIGLU && skip->src[0] == x &&
                ggml_are_same_shape(sum, x) && ggml_are_same_shape(sum->src[1], x) &&
                is_per_head(skip->src[1], heads) && is_per_head(rates, heads) &&
                steps->ne[0] == heads && ggml_nelements(last->src[1]) == heads * size,
            other_pattern);
    const tensor *z = skip_copy(g, glu->src[0]), *dt = skip_copy(g, steps->src[0]);
    const convolution conv = take_sliced_convolution(g, (const tensor *[]){x, b, scan->src[5]});
    const tensor *store = take_scanned_pool(g, scan);
    take_results(g, scan, x, sum->src[0], store);

    /* One product holds dt too, so it stays in float32. */
    projections inputs = {0};
    project(g, &inputs, conv.x), project(g, &inputs, z), project(g, &inputs, dt);
    add_projections(g, &inputs);
    layer.xbc = convolution_input(g, &conv, x);
    layer.z = shaped(g, z, SHAPE(tokens, heads * size));
    layer.dt = shaped(g, dt, SHAPE(tokens, heads));
    layer.conv_weight = conv.weight, layer.conv_bias = conv.bias, layer.conv_state = conv.state;
    layer.state = shaped(g, store, SHAPE(x->ne[3], heads, size, b->ne[0]));
    layer.a_log = log_rates(g, rates, heads);
    layer.dt_bias = vector_of(g, steps->src[1], heads);
    layer.d = shaped(g, skip->src[1], SHAPE(heads));
    layer.batch.cu_seqlens = sequences_of(g, x);
    /* A product that LoRA or a scale follows is not the group's, and the result may lie on it. */
    const tw_tensor out = shaped(g, last, SHAPE(tokens, heads * size));
    const bool is_direct = g->refusal || is_in_arena(g, last) || is_in_arena(g, conv.x) ||
                           !overlap(owner_of(conv.x), last);
    layer.out = is_direct ? out : temporary(g, TW_FLOAT32, 2, out.shape);
    add_call(g, OP_mamba2_layer, &layer);
    if (!is_direct)
        copy_rows(g, out, layer.out, 1);
}
