/* The rules for attention. With T tokens in all, a layer is
 *
 *     q, k, v = MUL_MAT(x), perhaps with biases
 *     q, k    = ROPE of each, perhaps after a norm of each head
 *     SET_ROWS writes k and v to the cache
 *     out     = FLASH_ATTN_EXT(q, the cache, a mask), perhaps times the SIGMOID of a gate
 *
 * which becomes tw_multi_linear, tw_qk_rope, tw_attention and tw_output_gate. Where the layer
 * differs, only the FLASH_ATTN_EXT node is taken. So it is with MLA, whose values are a view of
 * the keys' first columns. */
#include <math.h>
#include <string.h>

#include "key_lists.h"
#include "rules.h"

/* A cache of [rows, heads, D] as pages of one row. */
static tw_tensor as_pages(tw_tensor t, int64_t rows) {
    return (tw_tensor){t.data, t.dtype, 4, .shape = {rows, 1, t.shape[1], t.shape[2]},
                       .strides = {t.strides[0], t.strides[0], t.strides[1], t.strides[2]}};
}

/* ggml's keys or values are [D, cells, heads, streams]. Streams lie whole rows apart. */
static tw_tensor cache_to_read(group *g, const tensor *t, int64_t stream_rows) {
    require(g, !ggml_is_quantized(t->type) || t->type == GGML_TYPE_Q8_0,
            "Tilewright lacks its cache's type");
    require(g, t->ne[3] == 1 || t->nb[3] == stream_rows * t->nb[1],
            "its streams are not whole rows apart");
    tw_tensor first = swapped(axes_of(g, t), 1);
    first.shape[0] = 1;
    return as_pages(reshaped(g, first, 3, &first.shape[1]),
                    (t->ne[3] - 1) * stream_rows + t->ne[1]);
}

static tw_tensor heads_of(group *g, const tensor *t, const tensor *node) {
    return shaped(g, t, SHAPE(node->ne[2] * node->ne[3], node->ne[1], node->ne[0]));
}

/* `queries` is [T, H, D], in place of the node's own. It may be left out. */
static void add_attention(group *g, const tensor *node, tw_tensor queries) {
    const tensor *k = node->src[1], *v = node->src[2];
    const int64_t stream_rows = k->ne[3] > 1 && k->nb[1] ? (int64_t)(k->nb[3] / k->nb[1]) : 0;
    require(g, k->ne[1] == v->ne[1] && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3],
            "its keys and values differ in number");
    require(g, k->ne[3] == 1 || k->ne[3] == node->ne[3], "several streams share each cache");
    require(g, host_scalar_of(node) != 0 && node->src[0]->type == GGML_TYPE_F32, other_pattern);
    tw_attention_args attention = {
        sizeof attention,
        .out = heads_of(g, node, node),
        .cache = {cache_to_read(g, k, stream_rows), cache_to_read(g, v, stream_rows)},
        .scale = host_scalar_of(node),
        .softcap = host_attention_softcap(node),
        .sinks = vector_of(g, host_attention_sinks(node), node->ne[1]),
    };
    attention.q = reshaped(g, queries.data ? queries : swapped(axes_of(g, node->src[0]), 1),
                           SHAPE(node->ne[2] * node->ne[3], node->ne[1], k->ne[0]));
    list_keys(g, node, stream_rows, &attention);
    add_call(g, OP_attention, &attention);
}

void match_attention(group *g, const tensor *last) {
    add_attention(g, last, (tw_tensor){0});
}

/* Interleaved sections cycle through the first three positions. ggml gives the fourth to a pair
 * that lies past its section's end, and Tilewright the first. */
static void set_sections(group *g, const host_rope *r, tw_qk_rope_args *rope) {
    memcpy(rope->sections, r->sections, sizeof rope->sections);
    rope->section_count = TW_ROPE_MAX_SECTIONS;
    while (rope->section_count > 1 && !r->sections[rope->section_count - 1])
        rope->section_count--;
    rope->interleaved_sections = r->mode == GGML_ROPE_TYPE_IMROPE;
    for (int pair = 0; rope->interleaved_sections && pair < r->dims / 2; pair++)
        require(g, rope->section_count == 3 && pair / 3 < r->sections[pair % 3],
                "its RoPE's sections are uneven");
}

static void set_rotation(group *g, const tensor *node, tw_qk_rope_args *rope) {
    const host_rope r = host_rope_of(node);
    const tensor *divisors = node->src[2];
    const bool has_sections = r.mode == GGML_ROPE_TYPE_MROPE || r.mode == GGML_ROPE_TYPE_IMROPE;
    const int64_t tokens = node->ne[2], pairs = r.dims / 2;
    rope->interleaved = r.mode == GGML_ROPE_TYPE_NORMAL;
    require(g,
            (has_sections || rope->interleaved || r.mode == GGML_ROPE_TYPE_NEOX) && pairs > 0 &&
                (r.extrapolation == 0 || r.extrapolation == 1) && r.attention_factor != 0 &&
                (!divisors || is_constant(divisors)),
            "Tilewright lacks its kind of RoPE");
    if (has_sections) {
        set_sections(g, &r, rope);
        rope->positions = shaped(g, node->src[1], SHAPE(TW_ROPE_MAX_SECTIONS, tokens));
        rope->positions.shape[0] = rope->section_count;
    } else {
        rope->positions = shaped(g, node->src[1], SHAPE(tokens));
    }

    tw_rope_frequencies_args scaling = {sizeof scaling, r.dims, TW_ROPE_PLAIN, r.base};
    if (r.frequency_scale != 1) {
        scaling.scaling = r.extrapolation ? TW_ROPE_YARN : TW_ROPE_LINEAR;
        scaling.factor = 1.0 / r.frequency_scale;
    }
    if (scaling.scaling == TW_ROPE_YARN) {
        scaling.original_max_position_embeddings = r.original_context;
        scaling.beta_fast = r.beta_fast, scaling.beta_slow = r.beta_slow;
    }
    float *inv_freq = allocate(g, (size_t)pairs * sizeof *inv_freq, NULL);
    if (!inv_freq)
        return;
    if (tw_rope_frequencies(&scaling, inv_freq, &(float){0}) != TW_OK)
        refuse_as_library(g);
    for (int64_t i = 0; divisors && i < pairs; i++)
        inv_freq[i] /= ((const float *)divisors->data)[i];
    rope->inv_freq = tw_dense_tensor(inv_freq, TW_FLOAT32, SHAPE(pairs));
    /* Unlike transformers, ggml also applies YaRN's factor to a context that is scaled down. */
    rope->attention_factor =
        r.attention_factor * (r.extrapolation ? 1 - 0.1f * logf(r.frequency_scale) : 1);
}

/* Takes the norm before a ROPE node if there is one, and returns the input. */
static const tensor *take_head_norm(group *g, const tensor *node, tw_tensor *weight, float *eps) {
    const tensor *x = node->src[0];
    if (x->op != GGML_OP_MUL || x->src[0]->op != GGML_OP_RMS_NORM)
        return x;
    const norm n = take_norm(g, x);
    require(g, !*eps || *eps == n.eps, other_pattern);
    *eps = n.eps;
    *weight = vector_of(g, n.weight, x->ne[0]);
    return n.x;
}

/* Takes the SET_ROWS that wrote a cache before `reader`. Tilewright refuses to write rows that
 * q8_0 cannot hold, whereas llama.cpp's users expect the graph to go on. */
static const tensor *take_cache_write(group *g, const tensor *cache, const tensor *reader) {
    const int number = find_writer(g, owner_of(cache), number_of(g, reader));
    const tensor *write =
        take_viewed(g, number < 0 ? NULL : g->plan->nodes[number], GGML_OP_SET_ROWS);
    keep(g, write);
    require(g, !ggml_is_quantized(cache->type), "ggml writes a quantised cache");
    require(g,
            write && ggml_is_matrix(write) && write->ne[0] == cache->ne[0] * cache->ne[2] &&
                is_input(g, write->src[1]) && ggml_is_contiguous(write->src[1]),
            other_pattern);
    return g->refusal ? NULL : write;
}

static tw_tensor cache_to_write(group *g, const tensor *write, int64_t heads) {
    const int64_t cells = write->ne[1];
    return as_pages(shaped(g, write, SHAPE(cells, heads, write->ne[0] / heads)), cells);
}

static bool have_same_cells(void *data) {
    const tensor *const *cells = (const tensor *const *)data;
    return cells[0]->type == cells[1]->type && ggml_are_same_shape(cells[0], cells[1]) &&
           memcmp(cells[0]->data, cells[1]->data, ggml_nbytes(cells[0])) == 0;
}

/* Whether `view` is all of `heads`, [D, H, T], as [D, a stream's tokens, H, streams]. */
static bool swaps_heads_and_tokens(const tensor *view, const tensor *heads) {
    return view->data == heads->data && ggml_nelements(view) == ggml_nelements(heads) &&
           view->ne[0] == heads->ne[0] && view->nb[0] == heads->nb[0] &&
           view->ne[2] == heads->ne[1] && view->nb[2] == heads->nb[1] &&
           (view->ne[1] == 1 || view->nb[1] == heads->nb[2]) &&
           (view->ne[3] == 1 || view->nb[3] == view->ne[1] * heads->nb[2]);
}

/* Whether the gate has none of the elements of some heads. In Qwen3.5 it alternates with q's. */
static bool spares_gate(const tensor *heads, const tensor *gate) {
    const size_t head_bytes = heads->ne[0] * heads->nb[0];
    return !gate || under_views(gate) != under_views(heads) ||
           (ggml_are_same_shape(gate, heads) && ggml_are_same_stride(gate, heads) &&
            gate->data == (char *)heads->data + head_bytes && heads->nb[1] == 2 * head_bytes &&
            heads->nb[2] % heads->nb[1] == 0);
}

/* Where RoPE writes the heads `x`: in place, if they are the group's own. */
static tw_tensor rotated(group *g, const tensor *x, tw_tensor heads, const tensor *gate) {
    return !g->refusal && is_in_arena(g, x) && spares_gate(x, gate)
               ? heads
               : temporary(g, TW_FLOAT32, 3, heads.shape);
}

/* Takes all that comes before FLASH_ATTN_EXT, and returns the queries. To write the cache, each
 * token is a sequence with one page, which is its cell. */
static tw_tensor take_front(group *g, const tensor *node, const tensor *gate) {
    const tensor *q_out = take_viewed(g, node->src[0], GGML_OP_ROPE);
    const tensor *k_write = take_cache_write(g, node->src[1], node);
    const tensor *v_write = take_cache_write(g, node->src[2], node);
    const tensor *k_out = take(g, source(k_write, 0), GGML_OP_ROPE);
    if (g->refusal)
        return (tw_tensor){0};
    const int64_t size = k_out->ne[0], heads = k_out->ne[1], tokens = k_out->ne[2];
    require(g,
            k_write != v_write && k_write->ne[0] == heads * size && q_out->type == GGML_TYPE_F32 &&
                host_same_parameters(q_out, k_out) && q_out->src[1] == k_out->src[1] &&
                q_out->src[2] == k_out->src[2],
            other_pattern);
    tw_qk_rope_args rope = {sizeof rope};
    const tensor *q = take_head_norm(g, q_out, &rope.q_weight, &rope.eps);
    const tensor *k = take_head_norm(g, k_out, &rope.k_weight, &rope.eps), *v = v_write->src[0];

    if (!require(g, swaps_heads_and_tokens(node->src[0], q_out), other_pattern))
        return (tw_tensor){0};

    /* The cache keeps more bits than bfloat16, so its inputs stay in float32. */
    const tensor *queries = under_views(q);
    projections inputs = {.prefers_bfloat16 =
                              queries != under_views(k) && queries != under_views(v)};
    project(g, &inputs, q);
    if (gate)
        project(g, &inputs, gate);
    inputs.prefers_bfloat16 = false;
    project(g, &inputs, k), project(g, &inputs, v);
    add_projections(g, &inputs);
    set_rotation(g, k_out, &rope);
    rope.q = shaped(g, q, SHAPE(tokens, q_out->ne[1], size));
    rope.k = shaped(g, k, SHAPE(tokens, heads, size));
    rope.v = shaped(g, v, SHAPE(tokens, heads, size));
    rope.q_out = rotated(g, q, rope.q, gate);
    rope.k_out = rotated(g, k, rope.k, gate);
    rope.cu_seqlens = counting(g, tokens + 1, 1, 1);
    rope.cache = (tw_kv_cache){cache_to_write(g, k_write, heads), cache_to_write(g, v_write, heads),
                               .page_table = shaped(g, k_write->src[1], SHAPE(tokens, 1))};
    const tensor *cells[] = {k_write->src[1], v_write->src[1]};
    add_hook(g, &g->guards, have_same_cells, (const void *)cells, sizeof cells);
    add_call(g, OP_qk_rope, &rope);
    return rope.q_out;
}

void match_attention_layer(group *g, const tensor *last) {
    if (last->op == GGML_OP_MUL_MAT) {
        match_before_linear(g, last, match_attention_layer);
        return;
    }
    if (last->op == GGML_OP_FLASH_ATTN_EXT) {
        add_attention(g, last, take_front(g, last, NULL));
        return;
    }
    const tensor *gate = take_unary(g, last->src[1], GGML_UNARY_OP_SIGMOID);
    const tensor *node = take(g, last->src[0], GGML_OP_FLASH_ATTN_EXT);
    if (comes_from(gate, GGML_OP_CONT))
        gate = source(take(g, gate, GGML_OP_CONT), 0);
    if (!require(g, ggml_are_same_shape(last, last->src[1]), other_pattern))
        return;
    const tw_tensor queries = take_front(g, node, gate);
    move_to_arena(g, node);
    if (!g->refusal && is_in_bfloat16(g, gate))
        keep_in_bfloat16(g, node);
    add_attention(g, node, queries);
    const tw_output_gate_args gating = {sizeof gating, .x = heads_of(g, node, node),
                                        .gate = heads_of(g, gate, node),
                                        .out = heads_of(g, last, node)};
    add_call(g, OP_output_gate, &gating);
}
