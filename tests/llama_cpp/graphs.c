/* Graphs that llama.cpp's programs do not give. The arguments name a case, which prints results,
 * and perhaps its variant. */
#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>
#include <string.h>

typedef struct ggml_tensor tensor;

enum { SIZE = 32 };

static ggml_backend_t cpu;
static struct ggml_context *c;
static struct ggml_cgraph *graph;
static const char *variant;

static bool is_variant(const char *name) {
    return strcmp(variant, name) == 0;
}

static void *cpu_function(const char *name) {
    ggml_backend_reg_t functions = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
    return ggml_backend_reg_get_proc_address(functions, name);
}

static tensor *filled(tensor *t, float value) {
    for (int64_t i = 0; i < ggml_nelements(t); i++)
        ((float *)t->data)[i] = value;
    return t;
}

/* Uniform in [-0.25, 0.25). */
static tensor *drawn(int64_t rows, int64_t streams) {
    static uint32_t seed;
    tensor *t = ggml_new_tensor_4d(c, GGML_TYPE_F32, SIZE, rows, 1, streams);
    for (int64_t i = 0; i < ggml_nelements(t); i++)
        ((float *)t->data)[i] =
            (float)((seed = seed * 1664525 + 1013904223) >> 16) / 131072 - 0.25f;
    return t;
}

static void print(const tensor *t) {
    for (int64_t i = 0; i < ggml_nelements(t); i++)
        printf("value %g\n", ((const float *)t->data)[i]);
}

static bool should_abort(void *calls) {
    return ++*(int *)calls >= 2;
}

/* A chain of products, with an abort callback that says stop when it is asked for the second time.
 */
static void run_abort(void) {
    enum { PRODUCTS = 8 };
    tensor *weights = filled(drawn(SIZE, 1), 1), *x = weights;
    for (int i = 0; i < PRODUCTS; i++)
        x = filled(ggml_mul_mat(c, weights, x), 0);
    ggml_build_forward_expand(graph, x);

    int calls = 0;
    ggml_backend_set_abort_callback_t set_callback =
        cpu_function("ggml_backend_set_abort_callback");
    set_callback(cpu, should_abort, &calls);
    for (int run = 0; run < 2; run++) {
        const enum ggml_status status = ggml_backend_graph_compute(cpu, graph);
        int made = 0;
        for (int i = 0; i < PRODUCTS; i++)
            made += *(float *)ggml_graph_node(graph, i)->data != 0;
        printf("status %d after %d products\n", status, made);
        set_callback(cpu, NULL, NULL);
    }
}

static bool print_input(tensor *node, bool is_asking, void *wanted) {
    if (!is_asking)
        print(node->src[1]);
    return node == wanted;
}

/* Two MLPs, with an eval callback that reads the input of the first one's last product. */
static void run_callback(void) {
    tensor *weights[] = {drawn(SIZE, 1), drawn(SIZE, 1), drawn(SIZE, 1)}, *x = drawn(2, 1);
    ggml_backend_buffer_t leaves =
        ggml_backend_cpu_buffer_from_ptr(ggml_get_mem_buffer(c), ggml_get_mem_size(c));
    x->buffer = weights[0]->buffer = weights[1]->buffer = weights[2]->buffer = leaves;
    ggml_set_no_alloc(c, true);
    tensor *outputs[2];
    for (int i = 0; i < 2; i++) {
        tensor *gate = ggml_mul_mat(c, weights[0], x), *up = ggml_mul_mat(c, weights[1], x);
        x = outputs[i] = ggml_mul_mat(c, weights[2], ggml_swiglu_split(c, gate, up));
    }
    ggml_build_forward_expand(graph, ggml_scale(c, x, 2));
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(&cpu, NULL, 1, 64, false, false);
    ggml_backend_sched_set_eval_callback(scheduler, print_input, outputs[0]);
    ggml_backend_sched_graph_compute(scheduler, graph);
}

/* Attention for four streams on two caches. ggml's kernel broadcasts them, though its builder does
 * not allow that. */
static void run_shared_caches(void) {
    enum { CELLS = 8 };
    tensor *mask = ggml_new_tensor_4d(c, GGML_TYPE_F16, CELLS, 1, 1, 4), *cache = drawn(CELLS, 4);
    memset(mask->data, 0, ggml_nbytes(mask));
    tensor *out = ggml_flash_attn_ext(c, drawn(1, 4), cache, cache, mask, 1, 0, 0);
    out->src[1] = out->src[2] = drawn(CELLS, 2);
    ggml_build_forward_expand(graph, out);
    if (ggml_backend_graph_compute(cpu, graph) == GGML_STATUS_SUCCESS)
        print(out);
}

/* Fetches all of a large tensor but its ends, on three threads, into the middle of another. */
static void run_fetch(void) {
    enum { ROWS = 2500, SKIPPED = 3 };
    tensor *from = drawn(ROWS, 1), *to = filled(drawn(ROWS, 1), 1);
    from->buffer = ggml_backend_cpu_buffer_from_ptr(ggml_get_mem_buffer(c), ggml_get_mem_size(c));
    ((ggml_backend_set_n_threads_t)cpu_function("ggml_backend_set_n_threads"))(cpu, 3);
    ggml_backend_tensor_get_async(cpu, from, (float *)to->data + 1, SKIPPED * sizeof(float),
                                  ggml_nbytes(from) - 2 * sizeof(float) * SKIPPED);
    print(to);
}

/* Another node stands inside an MLP, and ggml gives it the memory of the gate's product. */
static void run_between(void) {
    tensor *weights[] = {drawn(SIZE, 1), drawn(SIZE, 1), drawn(SIZE, 1)}, *x = drawn(20, 1);
    x->buffer = weights[0]->buffer = weights[1]->buffer = weights[2]->buffer =
        ggml_backend_cpu_buffer_from_ptr(ggml_get_mem_buffer(c), ggml_get_mem_size(c));
    ggml_set_no_alloc(c, true);
    tensor *gate = ggml_mul_mat(c, weights[0], x), *up = ggml_mul_mat(c, weights[1], x);
    tensor *inner = ggml_swiglu_split(c, gate, up);
    ggml_build_forward_expand(graph, inner);
    tensor *out = ggml_add(c, ggml_scale(c, x, 2), ggml_mul_mat(c, weights[2], inner));
    ggml_build_forward_expand(graph, out);
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(&cpu, NULL, 1, 64, false, false);
    ggml_backend_sched_graph_compute(scheduler, graph);
    print(out);
}

enum { HEADS = 2, TOKENS = 4 };

static tensor *as_heads(tensor *t) {
    return ggml_reshape_3d(c, t, SIZE, HEADS, TOKENS);
}

static tensor *heads_last(tensor *t) {
    return ggml_permute(c, as_heads(t), 0, 2, 1, 3);
}

static tensor *rotated(tensor *heads, tensor *positions, float eps) {
    tensor *normed = ggml_mul(c, ggml_rms_norm(c, heads, eps), filled(drawn(1, 1), 1));
    return ggml_rope(c, normed, positions, SIZE, 0);
}

/* An attention layer, which departs from the usual one as the variant says. */
static void run_layer(void) {
    tensor *x = drawn(TOKENS, 1), *positions = ggml_new_tensor_1d(c, GGML_TYPE_I32, TOKENS);
    tensor *cells = ggml_new_tensor_1d(c, GGML_TYPE_I64, TOKENS);
    tensor *mask = ggml_new_tensor_2d(c, GGML_TYPE_F16, TOKENS, TOKENS);
    for (int i = 0; i < TOKENS; i++) {
        ((int32_t *)positions->data)[i] = i;
        ((int64_t *)cells->data)[i] = i;
        for (int j = 0; j < TOKENS; j++)
            ((uint16_t *)mask->data)[i * TOKENS + j] = j <= i ? 0 : 0xfc00;
    }
    tensor *made[4], *caches[2];
    for (int i = 0; i < 4; i++)
        made[i] = as_heads(ggml_mul_mat(c, drawn(SIZE * HEADS, 1), x));
    tensor *given = is_variant("given") ? as_heads(drawn(HEADS * TOKENS, 1)) : made[0];
    tensor *q = rotated(given, positions, 1e-6f);
    tensor *written[] = {rotated(made[1], positions, is_variant("epsilons") ? 1e-2f : 1e-6f),
                         made[is_variant("keys_as_values") ? 1 : 2]};
    ggml_build_forward_expand(graph, q);
    for (int i = 0; i < 2; i++) {
        caches[i] = ggml_new_tensor_2d(c, GGML_TYPE_F16, SIZE * HEADS, TOKENS);
        tensor *rows = ggml_reshape_2d(c, written[i], SIZE * HEADS, TOKENS);
        ggml_build_forward_expand(graph, ggml_set_rows(c, caches[i], rows, cells));
    }
    q = is_variant("reshaped") ? ggml_reshape_3d(c, q, SIZE, TOKENS, HEADS) : heads_last(q);
    tensor *out =
        ggml_flash_attn_ext(c, q, heads_last(caches[0]), heads_last(caches[1]), mask, 0.25f, 0, 0);
    out = ggml_mul(c, out, ggml_sigmoid(c, made[is_variant("queries_as_gate") ? 0 : 3]));
    ggml_build_forward_expand(graph, out);
    if (ggml_backend_graph_compute(cpu, graph) == GGML_STATUS_SUCCESS)
        print(is_variant("given") ? given : out);
}

/* Attention under the masks in the variant, with "/" between two runs of one graph. Commas part the
 * tokens, each of which has the digits of the cells that it sees. */
static void run_masks(void) {
    enum { CELLS = 10, QUERIES = 6 };
    tensor *mask = ggml_new_tensor_2d(c, GGML_TYPE_F16, CELLS, QUERIES);
    tensor *inputs[] = {drawn(QUERIES, 1), drawn(CELLS, 1), drawn(CELLS, 1), mask};
    for (int i = 0; i < 4; i++)
        inputs[i]->buffer =
            ggml_backend_cpu_buffer_from_ptr(ggml_get_mem_buffer(c), ggml_get_mem_size(c));
    ggml_set_no_alloc(c, true);
    tensor *out = ggml_flash_attn_ext(c, inputs[0], inputs[1], inputs[2], mask, 1, 0, 0);
    ggml_build_forward_expand(graph, out);
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(&cpu, NULL, 1, 64, false, false);
    for (const char *at = variant; *at;) {
        for (uint16_t *row = mask->data; row < (uint16_t *)mask->data + QUERIES * CELLS;
             row += CELLS) {
            for (int j = 0; j < CELLS; j++)
                row[j] = 0xfc00;
            for (; *at >= '0'; at++)
                row[*at - '0'] = 0;
            at += *at != 0;
        }
        ggml_backend_sched_graph_compute(scheduler, graph);
        print(out);
    }
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"abort", run_abort}, {"callback", run_callback}, {"caches", run_shared_caches},
                 {"fetch", run_fetch}, {"between", run_between},   {"layer", run_layer},
                 {"masks", run_masks}};
    variant = arguments[count - 1];
    ggml_backend_load_all();
    cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ((ggml_backend_set_n_threads_t)cpu_function("ggml_backend_set_n_threads"))(cpu, 1);
    c = ggml_init((struct ggml_init_params){1 << 20});
    graph = ggml_new_graph(c);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        if (count >= 2 && strcmp(arguments[1], cases[i].name) == 0)
            cases[i].run();
    return 0;
}
