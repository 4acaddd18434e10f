/* The rules for products with weights, MLPs, embeddings and norms. */
#include "rules.h"

/* The tokens of a product. */
static tw_tensor tokens_of(group *g, const tensor *x) {
    require(g, x && x->type == GGML_TYPE_F32, "its input is not float32");
    return rows_of(g, x);
}

static void add_projection(group *g, projections *all, const tensor *product, const tensor *bias,
                           const tensor *result) {
    if (!require(g, product && all->count < TW_MAX_PROJECTIONS, other_pattern))
        return;
    all->x = product->src[1];
    all->results[all->count] = result;
    all->arguments.weights[all->count] = weights_of(g, product->src[0], false);
    all->arguments.bias[all->count] = vector_of(g, bias, product->ne[0]);
    all->arguments.out[all->count++] = rows_of(g, result);
}

void project(group *g, projections *all, const tensor *t) {
    if (!require(g, t, other_pattern))
        return;
    const tensor *result = under_views(t);
    const bool has_bias = result->op == GGML_OP_ADD && result->src[1]->op == GGML_OP_NONE;
    const tensor *product = has_bias ? result->src[0] : result;
    for (int i = 0; i < all->count; i++)
        if (all->results[i] == result)
            return;
    if (product->op != GGML_OP_MUL_MAT || (all->x && !(is_all_of(product->src[1], all->x) &&
                                                       product->src[1]->ne[0] == all->x->ne[0])))
        return;
    move_to_arena(g, take(g, result, result->op));
    if (all->prefers_bfloat16)
        prefer_bfloat16(g, result, product);
    add_projection(g, all, take(g, product, GGML_OP_MUL_MAT), has_bias ? result->src[1] : NULL,
                   result);
}

void add_projections(group *g, projections *all) {
    if (!all->count)
        return;
    all->arguments.size = sizeof all->arguments;
    all->arguments.x = tokens_of(g, all->x);
    add_call(g, OP_multi_linear, &all->arguments);
}

void match_linear(group *g, const tensor *last) {
    const bool has_bias = last->op == GGML_OP_ADD;
    const tensor *product = has_bias ? take(g, last->src[0], GGML_OP_MUL_MAT) : last;
    require(g, !has_bias || (product == last->src[0] && is_constant(last->src[1])), other_pattern);
    projections one = {0};
    add_projection(g, &one, product, has_bias ? last->src[1] : NULL, last);
    add_projections(g, &one);
}

void match_before_linear(group *g, const tensor *last, rule_match *layer) {
    const tensor *inner = under_views(last->src[1]);
    if (!require(g, inner->op == GGML_OP_MUL || inner->op == GGML_OP_FLASH_ATTN_EXT, other_pattern))
        return;
    move_to_arena(g, take(g, last->src[1], inner->op));
    prefer_bfloat16(g, inner, last);
    if (require(g, is_in_bfloat16(g, inner), other_pattern)) {
        layer(g, inner);
        match_linear(g, last);
    }
}

/* Whether `half` is the first or the second half of each row of `whole`. */
static bool is_half(const tensor *half, const tensor *whole, int which) {
    bool is = under_views(half) == whole && 2 * half->ne[0] == whole->ne[0] &&
              half->data == (char *)whole->data + which * whole->nb[1] / 2;
    for (int i = 0; i < GGML_MAX_DIMS; i++)
        is &= i && half->ne[i] == 1
                  ? whole->ne[i] == 1
                  : half->nb[i] == whole->nb[i] && (!i || half->ne[i] == whole->ne[i]);
    return is;
}

/* A product, and the ADD_ID of its experts' biases if there is one. */
typedef struct biased_product {
    const tensor *product, *bias, *result;
} biased_product;

/* `t` may be any view of the result. */
static biased_product take_product(group *g, const tensor *t, enum ggml_op op) {
    if (op != GGML_OP_MUL_MAT_ID || !comes_from(t, GGML_OP_ADD_ID)) {
        const tensor *product = take_viewed(g, t, op);
        return (biased_product){product, NULL, product};
    }
    const tensor *sum = take_viewed(g, t, GGML_OP_ADD_ID), *product = take(g, source(sum, 0), op);
    if (!require(g, product && product == sum->src[0] && product->src[2] == sum->src[2],
                 other_pattern))
        return (biased_product){0};
    return (biased_product){product, sum->src[1], sum};
}

/* Takes a GLU node's inputs. Both are the same if they are the halves of one product. */
static void take_glu_inputs(group *g, const tensor *glu, enum ggml_op op, biased_product *gate,
                            biased_product *up) {
    *gate = take_product(g, glu->src[0], op);
    *up = glu->src[1] ? take_product(g, glu->src[1], op) : *gate;
    if (!require(g, gate->product && up->product, other_pattern))
        return;
    const tensor *whole = gate->result;
    const bool is_one = up->product == gate->product;
    require(g,
            is_one && glu->src[1] ? is_half(glu->src[0], whole, 0) && is_half(glu->src[1], whole, 1)
                                  : glu->src[0] == whole && (is_one || glu->src[1] == up->result),
            other_pattern);
    require(g, up->product->src[1] == gate->product->src[1], other_pattern);
    require(g, up->product->src[2] == gate->product->src[2], other_pattern);
}

mlp take_mlp(group *g, const tensor *t, enum ggml_op product) {
    const biased_product down = take_product(g, t, product);
    const tensor *inner = source(down.product, 1);
    if (!require(g, inner && is_all_of(t, down.result), other_pattern))
        return (mlp){0};
    biased_product gate = {0}, up = {0};
    tw_gating gating = {TW_GLU_RELU2};
    if (inner->op == GGML_OP_SQR) {
        const tensor *relu = source(take(g, inner, GGML_OP_SQR), 0);
        const tensor *input = take_unary(g, relu, GGML_UNARY_OP_RELU);
        up = take_product(g, input, product);
        require(g, up.result && input == up.result && !is_view(relu), other_pattern);
    } else if (require(g, take(g, inner, GGML_OP_GLU) == inner, other_pattern)) {
        take_glu_inputs(g, inner, product, &gate, &up);
        require(g, host_gating_of(inner, &gating), "Tilewright lacks its activation");
    }
    if (!require(g, up.product && up.product->src[2] == down.product->src[2], other_pattern))
        return (mlp){0};
    const bool is_one = up.product == gate.product;
    return (mlp){
        .x = up.product->src[1],
        .gate = source(gate.product, 0),
        .up = is_one ? NULL : up.product->src[0],
        .down = down.product->src[0],
        .inner = inner,
        .ids = down.product->src[2],
        .gate_bias = gate.bias,
        .up_bias = is_one ? NULL : up.bias,
        .down_bias = down.bias,
        .gating = gating,
    };
}

void match_mlp(group *g, const tensor *last) {
    const mlp m = take_mlp(g, last, GGML_OP_MUL_MAT);
    if (!require(g, m.gate, other_pattern))
        return;
    move_to_arena(g, m.inner);
    prefer_bfloat16(g, m.inner, last);
    const tw_glu_args glu = {
        sizeof glu,
        .x = tokens_of(g, m.x),
        .out = rows_of(g, m.inner),
        .gate = weights_of(g, m.gate, false),
        .up = m.up ? weights_of(g, m.up, false) : NULL,
        .activation = m.gating.activation,
        .limit = m.gating.limit,
        .alpha = m.gating.alpha,
        .up_offset = m.gating.up_offset,
    };
    add_call(g, OP_glu, &glu);
    match_linear(g, last);
}

/* ggml dequantises a prompt's embeddings on one thread. A float32 table may be a state or an
 * activation instead. */
void match_embedding(group *g, const tensor *last) {
    const tensor *table = last->src[0], *ids = last->src[1];
    if (!require(g,
                 (table->type != GGML_TYPE_F32 || is_constant(table)) &&
                     last->type == GGML_TYPE_F32 && ggml_is_vector(ids),
                 other_pattern))
        return;
    const tw_embedding_args lookup = {sizeof lookup, .ids = shaped(g, ids, SHAPE(ids->ne[0])),
                                      .out = shaped(g, last, SHAPE(ids->ne[0], last->ne[0])),
                                      .weights = weights_of(g, table, false)};
    add_call(g, OP_embedding, &lookup);
}

norm take_norm(group *g, const tensor *t) {
    const tensor *product = take(g, t, GGML_OP_MUL);
    const tensor *scaled = take(g, source(product, 0), GGML_OP_RMS_NORM);
    if (!require(g,
                 scaled && scaled == product->src[0] && t->ne[0] == scaled->ne[0] &&
                     product->src[1]->ne[0] == scaled->ne[0] && ggml_nrows(product->src[1]) == 1,
                 other_pattern) ||
        !require(g, host_scalar_of(scaled) > 0, "its norm has no epsilon"))
        return (norm){0};
    return (norm){scaled->src[0], product->src[1], host_scalar_of(scaled)};
}

void match_norm(group *g, const tensor *last) {
    const norm n = take_norm(g, last);
    const tw_rmsnorm_args arguments = {sizeof arguments, .x = rows_beside(g, n.x, last),
                                       .weight = vector_of(g, n.weight, last->ne[0]),
                                       .out = rows_of(g, last), .eps = n.eps};
    add_call(g, OP_rmsnorm, &arguments);
}

/* The op adds in place. ggml has usually put the sum on one of its terms, and otherwise one is
 * copied there. */
void match_residual_norm(group *g, const tensor *last) {
    const norm n = take_norm(g, last);
    const tensor *sum = take(g, n.x, GGML_OP_ADD);
    if (!require(g, sum && sum == n.x && ggml_are_same_shape(sum, sum->src[1]), other_pattern))
        return;
    const bool on_second = sum->src[1]->data == sum->data;
    const tensor *residual = sum->src[on_second], *x = sum->src[!on_second];
    const bool in_place = residual->data == sum->data;
    require(g, residual->type == GGML_TYPE_F32 && ggml_is_contiguous(residual) && !overlap(x, sum),
            other_pattern);
    /* Nothing else reads a sum that the norm overwrites. */
    if (overlap(sum, last))
        move_to_arena(g, sum);
    else
        keep(g, sum);
    if (!in_place || overlap(sum, last))
        copy_rows(g, rows_of(g, sum), rows_of(g, residual), 1);
    const tw_add_rmsnorm_args arguments = {
        sizeof arguments,
        .x = rows_beside(g, x, last),
        .residual = rows_of(g, sum),
        .weight = vector_of(g, n.weight, last->ne[0]),
        .out = rows_of(g, last),
        .eps = n.eps,
    };
    add_call(g, OP_add_rmsnorm, &arguments);
}
