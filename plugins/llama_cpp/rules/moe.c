/* The rules for a mixture of experts. With T tokens that each take k experts, llama.cpp builds
 *
 *     ids      = the first k of ARGSORT(SOFT_MAX(logits))
 *     weights  = GET_ROWS(probabilities, ids), over their CLAMPed SUM_ROWS, and SCALEd
 *     outputs  = MUL(the MLP of MUL_MAT_ID, weights)                      [T, k, H]
 *     result   = k - 1 ADDs of its slices, plus a shared expert's MLP times a SIGMOID
 *
 * gpt-oss sorts the logits themselves, and takes the SOFT_MAX of the k that it has chosen. That is
 * the same routing. Any other stays with ggml, and gives the experts their ids and weights. */
#include <string.h>

#include "rules.h"

/* Takes the ADDs that sum over the experts, from the last slice back, and returns the MUL. */
static const tensor *take_sum_of_slices(group *g, const tensor *t) {
    const tensor *sum = take(g, t, GGML_OP_ADD);
    const tensor *outputs = take_viewed(g, source(sum, 1), GGML_OP_MUL);
    for (int64_t j = outputs ? outputs->ne[1] - 1 : -1; j >= 0 && !g->refusal; j--) {
        sum = j ? take(g, t, GGML_OP_ADD) : NULL;
        const tensor *slice = j ? source(sum, 1) : t;
        require(g,
                take_viewed(g, slice, GGML_OP_MUL) == outputs && outputs->ne[3] == 1 &&
                    slice->data == (char *)outputs->data + j * outputs->nb[1] &&
                    slice->ne[0] == outputs->ne[0] && slice->nb[0] == outputs->nb[0] &&
                    slice->ne[1] == outputs->ne[2] && slice->nb[1] == outputs->nb[2] &&
                    ggml_nrows(slice) == slice->ne[1],
                other_pattern);
        t = source(sum, 0);
    }
    return g->refusal ? NULL : outputs;
}

/* Takes softmax routing with its logits, and puts the ids and weights in the arena. */
static void take_routing(group *g, const tensor *ids, const tensor *weights, tw_moe_args *moe) {
    tw_moe_route_args route = {sizeof route, .scale = 1};
    const int64_t top_k = ids->ne[0], tokens = ids->ne[1];
    float least_sum = 0;
    if (comes_from(weights, GGML_OP_SCALE)) {
        const tensor *scaled = take(g, weights, GGML_OP_SCALE);
        route.scale = scaled ? host_scalar_of(scaled) : 0;
        weights = source(scaled, 0);
    }
    route.renormalize = comes_from(weights, GGML_OP_DIV);
    if (route.renormalize) {
        const tensor *quotient = take(g, weights, GGML_OP_DIV);
        const tensor *clamp = take(g, source(quotient, 1), GGML_OP_CLAMP);
        const tensor *sums = take(g, source(clamp, 0), GGML_OP_SUM_ROWS);
        weights = source(quotient, 0);
        if (require(g,
                    sums && sums->src[0] == weights && weights->ne[0] == top_k &&
                        quotient->src[1] == clamp && clamp->src[0] == sums &&
                        host_upper_bound(clamp) > 1,
                    other_pattern))
            least_sum = host_scalar_of(clamp);
    }
    const bool chooses_first = !route.renormalize && comes_from(weights, GGML_OP_SOFT_MAX);
    const tensor *softmax = chooses_first ? take(g, weights, GGML_OP_SOFT_MAX) : NULL;
    const tensor *chosen = take(g, chooses_first ? source(softmax, 0) : weights, GGML_OP_GET_ROWS);
    if (!chooses_first)
        softmax = take(g, source(chosen, 0), GGML_OP_SOFT_MAX);
    const tensor *order = take_viewed(g, ids, GGML_OP_ARGSORT);
    if (!require(g, softmax && chosen && order, other_pattern))
        return;
    const tensor *scores = order->src[0], *logits = chooses_first ? scores : softmax->src[0];
    /* The k largest of E probabilities add up to k / E or more, so the clamp never acts. */
    require(g,
            chosen->src[1] == ids && chosen->ne[0] == 1 && is_all_of(chosen->src[0], scores) &&
                chosen->src[0]->ne[1] == scores->ne[0] &&
                (chooses_first ? softmax->ne[0] == top_k : scores == softmax) &&
                host_sorts_descending(order) && ids->data == order->data &&
                ids->nb[0] == order->nb[0] && ids->nb[1] == order->nb[1] &&
                host_scalar_of(softmax) == 1 && route.scale != 0 &&
                least_sum * (float)scores->ne[0] < (float)top_k,
            other_pattern);
    projections router = {0};
    project(g, &router, logits);
    add_projections(g, &router);
    if (chooses_first)
        address_of(g, chosen->src[0]); /* This view of the logits joins the group. */
    route.renormalize |= chooses_first;
    route.logits = rows_of(g, logits);
    route.ids = moe->ids = temporary(g, TW_INT32, SHAPE(tokens, top_k));
    route.weights = moe->weights = temporary(g, TW_FLOAT32, SHAPE(tokens, top_k));
    add_call(g, OP_moe_route, &route);
}

static tw_experts experts_of(group *g, const mlp *m) {
    return (tw_experts){m->gate ? weights_of(g, m->gate, true) : NULL,
                        m->up ? weights_of(g, m->up, true) : NULL, weights_of(g, m->down, true)};
}

static tw_tensor biases_of(group *g, const tensor *bias, const tensor *stack) {
    return bias ? shaped(g, bias, SHAPE(stack->ne[2], stack->ne[1])) : (tw_tensor){0};
}

static void set_experts(group *g, const mlp *m, tw_moe_args *moe) {
    moe->experts = experts_of(g, m);
    moe->gating = m->gating;
    moe->gate_bias = biases_of(g, m->gate_bias, m->gate);
    moe->up_bias = biases_of(g, m->up_bias, m->up);
    moe->down_bias = biases_of(g, m->down_bias, m->down);
}

/* Takes the experts whose weighted sum is `t`, and adds the calls. `moe` may have a shared expert,
 * and `shared_x` is then its input. */
static void take_routed(group *g, const tensor *t, const tensor *last, tw_moe_args *moe,
                        const tensor *shared_x) {
    const tensor *outputs = take_sum_of_slices(g, t), *weights = source(outputs, 1);
    const mlp m = take_mlp(g, source(outputs, 0), GGML_OP_MUL_MAT_ID);
    if (g->refusal)
        return;
    const int64_t top_k = m.ids->ne[0], tokens = m.ids->ne[1];
    if (!require(g,
                 m.x->ne[1] == 1 && !is_view(outputs->src[0]) && weights->ne[0] == 1 &&
                     weights->ne[1] == top_k && (!shared_x || is_all_of(shared_x, m.x)),
                 other_pattern))
        return;
    group with_routing = *g;
    take_routing(&with_routing, m.ids, weights, moe);
    if (!with_routing.refusal) {
        *g = with_routing;
    } else {
        moe->ids = rows_of(g, m.ids);
        moe->weights = shaped(g, weights, SHAPE(tokens, top_k));
        if (overlap(m.ids, last) || overlap(weights, last))
            moe->out = temporary(g, TW_FLOAT32, SHAPE(tokens, last->ne[0]));
    }
    const bool is_direct = !moe->out.data;
    moe->size = sizeof *moe;
    moe->x = is_direct ? rows_beside(g, m.x, last) : rows_of(g, m.x);
    moe->out = is_direct ? rows_of(g, last) : moe->out;
    set_experts(g, &m, moe);
    add_call(g, OP_moe, moe);
    if (!is_direct)
        copy_rows(g, rows_of(g, last), moe->out, 1);
}

void match_moe(group *g, const tensor *last) {
    take_routed(g, last, last, &(tw_moe_args){0}, NULL);
}

void match_moe_with_shared_expert(group *g, const tensor *last) {
    tw_moe_args moe = {0};
    const tensor *shared = last->src[1], *gate = NULL;
    if (shared->op == GGML_OP_MUL) {
        const tensor *logit =
            take_unary(g, source(take(g, shared, GGML_OP_MUL), 1), GGML_UNARY_OP_SIGMOID);
        gate = take(g, logit, GGML_OP_MUL_MAT);
        require(g, gate && gate->ne[0] == 1 && ggml_are_same_shape(gate, shared->src[1]),
                other_pattern);
        shared = shared->src[0];
    }
    const mlp m = take_mlp(g, shared, GGML_OP_MUL_MAT);
    if (g->refusal || !require(g, !gate || gate->src[1] == m.x, other_pattern))
        return;
    require(g, ggml_are_same_shape(shared, last) && m.down->ne[2] == 1, other_pattern);
    moe.shared = experts_of(g, &m);
    moe.shared_gating = m.gating;
    moe.shared_gate = vector_of(g, source(gate, 0), m.x->ne[0]);
    take_routed(g, last->src[0], last, &moe, m.x);
}

typedef struct id_copy {
    const tensor *from;
    int32_t *to;
} id_copy;

static bool copy_ids(void *data) {
    const id_copy *copy = data;
    const tensor *ids = copy->from;
    for (int64_t token = 0; token < ids->ne[1]; token++)
        memcpy(copy->to + token * ids->ne[0], (const char *)ids->data + token * ids->nb[1],
               ids->ne[0] * sizeof *copy->to);
    return true;
}

/* All tokens' ids as one column. Those from a GPU are the starts of longer rows, and are copied. */
static tw_tensor column_of_ids(group *g, const tensor *ids) {
    const int64_t count = ggml_nelements(ids);
    if (!is_input(g, ids) || ids->nb[0] != sizeof(int32_t))
        return shaped(g, ids, SHAPE(count, 1));
    const id_copy copy = {ids, allocate(g, (size_t)count * sizeof(int32_t), NULL)};
    add_hook(g, &g->guards, copy_ids, &copy, sizeof copy);
    return tw_dense_tensor(copy.to, TW_INT32, SHAPE(count, 1));
}

/* The experts' outputs without their sum, which is the CPU's share beside a GPU. Each of the T k
 * outputs is computed as a token that takes one expert, with weight 1. */
void match_experts(group *g, const tensor *last) {
    const mlp m = take_mlp(g, last, GGML_OP_MUL_MAT_ID);
    if (g->refusal)
        return;
    const int64_t top_k = m.ids->ne[0], rows = top_k * m.ids->ne[1];
    static const float one = 1;
    tw_moe_args moe = {
        sizeof moe,
        .x = temporary(g, TW_FLOAT32, SHAPE(rows, m.x->ne[0])),
        .ids = column_of_ids(g, m.ids),
        .weights = {(void *)&one, TW_FLOAT32, 2, .shape = {rows, 1}},
        .out = rows_of(g, last),
    };
    set_experts(g, &m, &moe);
    require(g, m.x->type == GGML_TYPE_F32 && (m.x->ne[1] == 1 || m.x->ne[1] == top_k),
            other_pattern);
    copy_rows(g, moe.x, rows_of(g, m.x), top_k / m.x->ne[1]);
    add_call(g, OP_moe, &moe);
}
