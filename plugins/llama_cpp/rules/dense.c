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
    if (product->op != GGML_OP_MUL_MAT || (all->x && product->src[1] != all->x))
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
    projections one = {0};
    add_projection(g, &one, last, NULL, last);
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

mlp take_mlp(group *g, const tensor *t, enum ggml_op product) {
    const tensor *down = take(g, t, product), *glu = take(g, source(down, 1), GGML_OP_GLU);
    const tensor *gate = take_viewed(g, source(glu, 0), product);
    const tensor *up = source(glu, 1) ? take_viewed(g, glu->src[1], product) : gate;
    if (!require(g, up && gate && down->src[1] == glu, other_pattern))
        return (mlp){0};
    const bool is_one = up == gate;
    require(g,
            is_one && glu->src[1] ? is_half(glu->src[0], gate, 0) && is_half(glu->src[1], gate, 1)
                                  : glu->src[0] == gate && (is_one || glu->src[1] == up),
            other_pattern);
    require(g, up->src[1] == gate->src[1], other_pattern);
    require(g, up->src[2] == down->src[2] && gate->src[2] == down->src[2], other_pattern);
    return (mlp){gate->src[1], gate->src[0], is_one ? NULL : up->src[0], down->src[0],
                 glu,          down->src[2], ggml_get_glu_op(glu)};
}

void match_mlp(group *g, const tensor *last) {
    const mlp m = take_mlp(g, last, GGML_OP_MUL_MAT);
    const bool is_gelu = m.activation == GGML_GLU_OP_GEGLU_ERF;
    const bool is_tanh = m.activation == GGML_GLU_OP_GEGLU;
    if (!require(g, is_gelu || is_tanh || m.activation == GGML_GLU_OP_SWIGLU, other_pattern))
        return;
    move_to_arena(g, m.inner);
    prefer_bfloat16(g, m.inner, last);
    const tw_glu_args glu = {
        sizeof glu,
        .x = tokens_of(g, m.x),
        .out = rows_of(g, m.inner),
        .gate = weights_of(g, m.gate, false),
        .up = m.up ? weights_of(g, m.up, false) : NULL,
        .activation = is_gelu   ? TW_GLU_GELU
                      : is_tanh ? TW_GLU_GELU_TANH
                                : TW_GLU_SILU,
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
