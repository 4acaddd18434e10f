#include "self_test.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 32, TOKENS = 3, HEAD = 16, HEADS = 4, KEY_HEADS = 2, CELLS = 8, EXPERTS = 4 };
enum { WIDTH = 4, CHANNELS = (HEADS + 2 * KEY_HEADS) * HEAD, MOST_RESULTS = 4 };

typedef struct builder {
    struct ggml_context *c;
    graph *graph;
    uint32_t seed;
    enum ggml_type type; /* Of `product`'s weights. */
    tensor *results[MOST_RESULTS];
    int count;
} builder;

static uint32_t next_random(builder *b) {
    return (b->seed = b->seed * 1664525 + 1013904223) >> 16;
}

/* Uniform in [low, low + 1). */
static tensor *floats(builder *b, float low, int64_t columns, int64_t rows, int64_t matrices) {
    tensor *t = ggml_new_tensor_3d(b->c, GGML_TYPE_F32, columns, rows, matrices);
    for (int64_t i = 0; i < ggml_nelements(t); i++)
        ((float *)t->data)[i] = low + (float)next_random(b) / 65536;
    return t;
}

static tensor *integers(builder *b, enum ggml_type type, int count, const int32_t *values) {
    tensor *t = ggml_new_tensor_1d(b->c, type, count);
    for (int i = 0; i < count; i++)
        if (type == GGML_TYPE_I64)
            ((int64_t *)t->data)[i] = values[i];
        else
            ((int32_t *)t->data)[i] = values[i];
    return t;
}

static tensor *linear(builder *b, tensor *x, int64_t outputs) {
    return ggml_mul_mat(b->c, floats(b, -0.5f, x->ne[0], outputs, 1), x);
}

static tensor *normalised(builder *b, tensor *x) {
    return ggml_mul(b->c, ggml_rms_norm(b->c, x, 0.01f), floats(b, 0.5f, x->ne[0], 1, 1));
}

static void finish(builder *b, tensor *node) {
    ggml_build_forward_expand(b->graph, b->results[b->count++] = node);
}

static tensor *tokens(builder *b) {
    return floats(b, -0.5f, HIDDEN, TOKENS, 1);
}

/* Bytes from 0x20 to 0x3f are small finite scales in every type. */
static void build_product(builder *b) {
    tensor *weights = ggml_new_tensor_2d(b->c, b->type, 256, 8);
    for (size_t i = 0; i < ggml_nbytes(weights); i++)
        ((uint8_t *)weights->data)[i] = 0x20 + next_random(b) % 0x20;
    finish(b, ggml_mul_mat(b->c, weights, floats(b, -0.5f, 256, TOKENS, 1)));
}

static void build_mlp(builder *b) {
    tensor *x = normalised(b, ggml_add(b->c, tokens(b), tokens(b)));
    tensor *gate = linear(b, x, HIDDEN);
    finish(b, linear(b, ggml_swiglu_split(b->c, gate, linear(b, x, HIDDEN)), HIDDEN));
}

static tensor *expert_product(builder *b, tensor *x, tensor *ids) {
    return ggml_mul_mat_id(b->c, floats(b, -0.5f, HIDDEN, HIDDEN, EXPERTS), x, ids);
}

static void build_expert_linear(builder *b) {
    tensor *ids = integers(b, GGML_TYPE_I32, 2 * TOKENS, (int32_t[]){3, 0, 1, 3, 0, 3});
    finish(b, expert_product(b, floats(b, -0.5f, HIDDEN, 2, TOKENS),
                             ggml_reshape_2d(b->c, ids, 2, TOKENS)));
}

static void build_moe(builder *b) {
    struct ggml_context *c = b->c;
    tensor *x = tokens(b), *scores = ggml_soft_max(c, linear(b, x, EXPERTS));
    tensor *ids = ggml_argsort_top_k(c, scores, 2);
    tensor *weights = ggml_get_rows(c, ggml_reshape_3d(c, scores, 1, EXPERTS, TOKENS), ids);
    x = ggml_reshape_3d(c, x, HIDDEN, 1, TOKENS);
    tensor *gate = expert_product(b, x, ids);
    tensor *inner = ggml_swiglu_split(c, gate, expert_product(b, x, ids));
    tensor *y = ggml_mul(c, expert_product(b, inner, ids), weights);
    finish(b, ggml_add(c, ggml_view_2d(c, y, HIDDEN, TOKENS, y->nb[2], 0),
                       ggml_view_2d(c, y, HIDDEN, TOKENS, y->nb[2], y->nb[1])));
}

static tensor *rotated_heads(builder *b, tensor *x, int heads, tensor *positions) {
    x = normalised(b, ggml_reshape_3d(b->c, linear(b, x, heads * HEAD), HEAD, heads, TOKENS));
    return ggml_rope_multi(b->c, x, positions, NULL, 12, (int[]){2, 2, 2, 0}, GGML_ROPE_TYPE_IMROPE,
                           64, 100, 0.25f, 1, 0.9f, 4, 1);
}

/* Writes rows to a new cache, and returns it as attention reads it. */
static tensor *cached(builder *b, tensor *rows, tensor *cells) {
    tensor *cache = ggml_new_tensor_2d(b->c, GGML_TYPE_F16, KEY_HEADS * HEAD, CELLS);
    ggml_fp32_to_fp16_row(floats(b, -0.5f, cache->ne[0], CELLS, 1)->data, cache->data,
                          ggml_nelements(cache));
    ggml_build_forward_expand(
        b->graph,
        ggml_set_rows(b->c, cache, ggml_reshape_2d(b->c, rows, cache->ne[0], TOKENS), cells));
    return ggml_permute(b->c, ggml_reshape_3d(b->c, cache, HEAD, KEY_HEADS, CELLS), 0, 2, 1, 3);
}

/* Two sequences interleave in the cache. `seen` has a bit for each cell that a token sees. */
static void build_attention(builder *b) {
    static const int32_t positions[] = {2, 3, 1, 5, 0, 7, 9, 4, 6, 0, 0, 0}, cells[] = {5, 1, 6};
    static const int seen[TOKENS] = {0x29, 0x2b, 0x44};
    tensor *x = tokens(b), *at = integers(b, GGML_TYPE_I32, 4 * TOKENS, positions);
    tensor *rows = integers(b, GGML_TYPE_I64, TOKENS, cells);
    tensor *mask = ggml_new_tensor_2d(b->c, GGML_TYPE_F16, CELLS, TOKENS);
    for (int i = 0; i < TOKENS * CELLS; i++)
        ((ggml_fp16_t *)mask->data)[i] =
            ggml_fp32_to_fp16(seen[i / CELLS] >> i % CELLS & 1 ? 0 : -INFINITY);
    tensor *q = ggml_permute(b->c, rotated_heads(b, x, HEADS, at), 0, 2, 1, 3);
    tensor *k = cached(b, rotated_heads(b, x, KEY_HEADS, at), rows);
    tensor *v = cached(b, linear(b, x, KEY_HEADS * HEAD), rows);
    finish(b, ggml_flash_attn_ext(b->c, q, k, v, mask, 0.3f, 0, 0));
}

static tensor *heads_from(builder *b, tensor *channels, int first, int heads) {
    return ggml_view_4d(b->c, channels, HEAD, heads, TOKENS, 1, HEAD * sizeof(float),
                        channels->nb[1], channels->nb[2], first * HEAD * sizeof(float));
}

static void store_state(builder *b, tensor *state, tensor *pool) {
    finish(b, ggml_cpy(b->c, state, ggml_view_1d(b->c, pool, pool->ne[0], 0)));
}

/* The sequence moves from row 1 of its pools to row 0. */
static void build_gdn(builder *b) {
    struct ggml_context *c = b->c;
    tensor *x = tokens(b), *row = integers(b, GGML_TYPE_I32, 1, (int32_t[]){1});
    tensor *windows = floats(b, -0.5f, (WIDTH - 1) * CHANNELS, 2, 1);
    tensor *states = floats(b, -0.5f, HEADS * HEAD * HEAD, 2, 1);
    tensor *window = ggml_reshape_2d(c, ggml_get_rows(c, windows, row), WIDTH - 1, CHANNELS);
    tensor *joined = ggml_concat(c, window, ggml_transpose(c, linear(b, x, CHANNELS)), 0);
    store_state(b,
                ggml_view_2d(c, joined, WIDTH - 1, CHANNELS, joined->nb[1], TOKENS * sizeof(float)),
                windows);
    tensor *mixed = ggml_silu(c, ggml_ssm_conv(c, joined, floats(b, -0.5f, WIDTH, CHANNELS, 1)));
    tensor *q = ggml_l2_norm(c, heads_from(b, mixed, 0, KEY_HEADS), 1e-6f);
    tensor *k = ggml_l2_norm(c, heads_from(b, mixed, KEY_HEADS, KEY_HEADS), 1e-6f);
    tensor *a = linear(b, x, HEADS);
    tensor *g = ggml_softplus(c, ggml_add(c, a, floats(b, -0.5f, HEADS, 1, 1)));
    g = ggml_reshape_3d(c, ggml_mul(c, g, floats(b, -1.1f, HEADS, 1, 1)), 1, HEADS, TOKENS);
    tensor *beta = ggml_sigmoid(c, ggml_reshape_3d(c, linear(b, x, HEADS), 1, HEADS, TOKENS));
    tensor *v = heads_from(b, mixed, 2 * KEY_HEADS, HEADS);
    tensor *rule = host_gated_delta_net(c, q, k, v, g, beta, ggml_get_rows(c, states, row));
    store_state(b, ggml_view_1d(c, rule, states->ne[0], TOKENS * rule->nb[1]), states);
    tensor *out =
        normalised(b, ggml_view_2d(c, rule, HEAD, HEADS * TOKENS, HEAD * sizeof(float), 0));
    tensor *z = ggml_reshape_2d(c, linear(b, x, HEADS * HEAD), HEAD, HEADS * TOKENS);
    finish(b, ggml_mul(c, out, ggml_silu(c, z)));
}

/* Builds and runs a graph in a context of its own. The rules read constants only from a buffer of
 * weights, so all its leaves are said to lie in one. */
static bool run(builder *b, void (*build)(builder *), ggml_backend_t backend,
                ggml_backend_buffer_t weights) {
    b->c = ggml_init((struct ggml_init_params){1 << 20});
    b->graph = ggml_new_graph_custom(b->c, 256, false);
    build(b);
    for (tensor *t = ggml_get_first_tensor(b->c); t; t = ggml_get_next_tensor(b->c, t))
        t->buffer = weights;
    return ggml_backend_graph_compute(backend, b->graph) == GGML_STATUS_SUCCESS;
}

/* Both sides may round activations to 8 bits. */
static bool agree(const tensor *ours, const tensor *stock) {
    double error = 0, norm = 0;
    for (int64_t i = 0; i < ggml_nelements(stock); i++) {
        const double expected = ((const float *)stock->data)[i];
        error += pow(((const float *)ours->data)[i] - expected, 2);
        norm += expected * expected;
    }
    return error < 0.03 * 0.03 * norm;
}

static bool passes(void (*build)(builder *), enum ggml_type type, ggml_backend_t stock,
                   ggml_backend_t ours, const runner *r) {
    ggml_backend_buffer_t weights =
        ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 1);
    if (!weights)
        return false;
    ggml_backend_buffer_set_usage(weights, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    builder theirs = {.type = type}, own = theirs;
    bool has_passed = run(&theirs, build, stock, weights) && run(&own, build, ours, weights) &&
                      runner_nodes_left(r) == 0;
    for (int i = 0; i < own.count; i++)
        has_passed &= agree(own.results[i], theirs.results[i]);
    ggml_free(theirs.c);
    ggml_free(own.c);
    ggml_backend_buffer_free(weights);
    return has_passed;
}

static const char *failure_on(const char *subject) {
    static char text[100];
    snprintf(text, sizeof text, "the self-test of %s failed", subject);
    return text;
}

const char *self_test(ggml_backend_t stock, ggml_backend_t ours, const runner *r) {
    static const struct {
        const char *name;
        void (*build)(builder *);
    } layers[] = {{"the MLP", build_mlp},
                  {"an expert's product", build_expert_linear},
                  {"MoE", build_moe},
                  {"attention", build_attention},
                  {"the GDN layer", build_gdn}};
    for (int type = 0; type < GGML_TYPE_COUNT; type++)
        if (host_weight_format(type, &(tw_weights_options){0}) &&
            !passes(build_product, type, stock, ours, r))
            return failure_on(ggml_type_name(type));
    for (size_t i = 0; i < sizeof layers / sizeof *layers; i++)
        if (!passes(layers[i].build, GGML_TYPE_F32, stock, ours, r))
            return failure_on(layers[i].name);
    return NULL;
}
