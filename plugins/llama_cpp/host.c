/* The plug-in's entry, and its only use of ggml's private interface.
 *
 * llama.cpp gives its thread pool and the CPU's share of a model to the first CPU device, and
 * ignores any other. So the plug-in registers no device. It replaces two functions of that one:
 *
 *     init_backend   wraps each backend, so that graphs come to runner.c
 *     supports_op    keeps the weights that we take out of ggml's repacked copies
 *
 * Nothing is replaced unless the host matches the headers and passes the self-test. */
#include "host.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#define GGML_COMMON_DECL_C
#define GGML_COMMON_IMPL_C
#include <ggml-common.h>

#include "runner.h"
#include "self_test.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Each op that a rule reads: its number of sources, and a bit for each parameter that may be set.
 * The products' first parameter asks for float32 sums, which ours are. Their fourth limits the
 * rounding of their input. */
/* clang-format off */
#define KNOWN_OPS(X) \
    X(NONE, 0, 0) X(RESHAPE, 1, ~0u) X(VIEW, 1, ~0u) X(PERMUTE, 1, ~0u) \
    X(TRANSPOSE, 1, ~0u) X(ADD, 2, 0) X(MUL, 2, 0) X(DIV, 2, 0) \
    X(SCALE, 1, 1) X(FILL, 1, 0) X(CLAMP, 1, 3) X(SUM_ROWS, 1, 0) \
    X(CONCAT, 2, 0) X(CPY, 2, 0) X(CONT, 1, 0) X(GET_ROWS, 2, 0) \
    X(SET_ROWS, 3, 0) X(RMS_NORM, 1, 1) X(L2_NORM, 1, 1) X(MUL_MAT, 2, 9) \
    X(MUL_MAT_ID, 3, 9) X(SOFT_MAX, 1, 1) X(ARGSORT, 1, 1) X(ROPE, 3, 0x7ff6) \
    X(FLASH_ATTN_EXT, 6, 0x1d) X(SSM_CONV, 2, 0) X(GATED_DELTA_NET, 6, 1) X(UNARY, 1, 1) \
    X(GLU, 2, 0xd) X(ADD_ID, 3, 0) X(SQR, 1, 0) X(SSM_SCAN, 7, 1) \
    X(CUSTOM, 0, 0)
/* clang-format on */

static const struct {
    const char *name;
    int sources;
    uint32_t parameters;
} ops[GGML_OP_COUNT] = {
#define ROW(op, sources, parameters) [GGML_OP_##op] = {#op, sources, parameters},
    KNOWN_OPS(ROW)
#undef ROW
};

#define PLAIN(type, format) [GGML_TYPE_##type] = {#type, TW_FORMAT_##format}
#define GRID(type, table)                                                                          \
    [GGML_TYPE_##type] = {#type, TW_FORMAT_##type, table, {COUNT(table), sizeof *(table)}}

static const struct {
    const char *name;
    tw_format format;
    const void *grid;
    int64_t grid_shape[2];
} types[GGML_TYPE_COUNT] = {
    PLAIN(F32, FP32),           PLAIN(F16, FP16),         PLAIN(BF16, BF16),
    PLAIN(Q4_0, Q4_0),          PLAIN(Q4_1, Q4_1),        PLAIN(Q5_0, Q5_0),
    PLAIN(Q5_1, Q5_1),          PLAIN(Q8_0, Q8_0),        PLAIN(Q2_K, Q2_K),
    PLAIN(Q3_K, Q3_K),          PLAIN(Q4_K, Q4_K),        PLAIN(Q5_K, Q5_K),
    PLAIN(Q6_K, Q6_K),          PLAIN(IQ4_NL, IQ4_NL),    PLAIN(IQ4_XS, IQ4_XS),
    PLAIN(MXFP4, GGUF_MXFP4),   PLAIN(NVFP4, GGUF_NVFP4), GRID(IQ1_S, iq1s_grid),
    GRID(IQ1_M, iq1s_grid),     GRID(IQ2_XS, iq2xs_grid), GRID(IQ2_S, iq2s_grid),
    GRID(IQ2_XXS, iq2xxs_grid), GRID(IQ3_S, iq3s_grid),   GRID(IQ3_XXS, iq3xxs_grid),
};

bool host_weight_format(enum ggml_type type, tw_weights_options *options) {
    if (type >= GGML_TYPE_COUNT || !types[type].name)
        return false;
    options->format = types[type].format;
    if (types[type].grid)
        options->grid = tw_dense_tensor(types[type].grid, TW_INT8, 2, types[type].grid_shape);
    return true;
}

bool host_knows_node(const tensor *node) {
    if (node->op >= GGML_OP_COUNT || !ops[node->op].name)
        return false;
    bool known = true;
    for (int i = ops[node->op].sources; i < GGML_MAX_SRC; i++)
        known &= !node->src[i];
    for (size_t i = 0; i < COUNT(node->op_params); i++)
        known &= !node->op_params[i] || ops[node->op].parameters >> i & 1;
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID)
        known &= node->op_params[3] != GGML_PREC_F32; /* Otherwise ggml's CPU rounds too. */
    if (node->op == GGML_OP_GLU && ggml_get_glu_op(node) != GGML_GLU_OP_SWIGLU_OAI)
        known &= !node->op_params[2] && !node->op_params[3];
    if (node->op == GGML_OP_SSM_SCAN) /* The number of states to keep, where there is one. */
        known &= node->op_params[0] <= 1;
    if (node->op == GGML_OP_GATED_DELTA_NET) { /* Further states are snapshots for a rollback. */
        const int64_t *v = node->src[2]->ne;
        known &= node->ne[1] == (v[2] + v[0]) * v[3];
    }
    return known;
}

float host_scalar_of(const tensor *node) {
    return ggml_get_op_params_f32(node, 0);
}

float host_upper_bound(const tensor *clamp) {
    return ggml_get_op_params_f32(clamp, 1);
}

bool host_sorts_descending(const tensor *argsort) {
    return argsort->op_params[0] == GGML_SORT_ORDER_DESC;
}

bool host_same_parameters(const tensor *a, const tensor *b) {
    return memcmp(a->op_params, b->op_params, sizeof a->op_params) == 0;
}

host_rope host_rope_of(const tensor *node) {
    const int32_t *p = node->op_params;
    host_rope rope = {p[1], p[2], p[4], {p[11], p[12], p[13], p[14]}};
    float *floats[] = {&rope.base,          &rope.frequency_scale,
                       &rope.extrapolation, &rope.attention_factor,
                       &rope.beta_fast,     &rope.beta_slow};
    for (size_t i = 0; i < COUNT(floats); i++)
        *floats[i] = ggml_get_op_params_f32(node, (uint32_t)i + 5);
    return rope;
}

bool host_gating_of(const tensor *glu, tw_gating *gating) {
    *gating = (tw_gating){TW_GLU_SILU};
    switch (ggml_get_glu_op(glu)) {
    case GGML_GLU_OP_SWIGLU:
        return true;
    case GGML_GLU_OP_GEGLU:
        gating->activation = TW_GLU_GELU_TANH;
        return true;
    case GGML_GLU_OP_GEGLU_ERF:
        gating->activation = TW_GLU_GELU;
        return true;
    case GGML_GLU_OP_SWIGLU_OAI: /* Tilewright would read a zero as its default. */
        gating->alpha = ggml_get_op_params_f32(glu, 2);
        gating->limit = ggml_get_op_params_f32(glu, 3);
        gating->up_offset = 1;
        return gating->alpha > 0 && gating->limit > 0;
    default:
        return false;
    }
}

float host_attention_softcap(const tensor *node) {
    return ggml_get_op_params_f32(node, 2);
}

const tensor *host_attention_sinks(const tensor *node) {
    return node->src[4];
}

const tensor *host_attention_rows(const tensor *node) {
    return node->src[5];
}

/* The number of states to keep was first an axis of the state, and then became an argument. */
tensor *host_gated_delta_net(struct ggml_context *context, tensor *q, tensor *k, tensor *v,
                             tensor *g, tensor *beta, tensor *state) {
    typedef tensor *by_axis(struct ggml_context *, tensor *, tensor *, tensor *, tensor *, tensor *,
                            tensor *);
    typedef tensor *by_argument(struct ggml_context *, tensor *, tensor *, tensor *, tensor *,
                                tensor *, tensor *, int64_t);
    by_axis *older =
        _Generic(&ggml_gated_delta_net, by_axis *: ggml_gated_delta_net, default: NULL);
    by_argument *newer =
        _Generic(&ggml_gated_delta_net, by_argument *: ggml_gated_delta_net, default: NULL);
    _Static_assert(_Generic(&ggml_gated_delta_net, by_axis *: 1, by_argument *: 1, default: 0),
                   "ggml_gated_delta_net has arguments that the plug-in does not know.");
    const int64_t *ne = v->ne;
    if (older)
        return older(context, q, k, v, g, beta,
                     ggml_reshape_3d(context, state, state->ne[0], 1, ne[3]));
    return newer(context, q, k, v, g, beta,
                 ggml_reshape_4d(context, state, ne[0], ne[0], ne[1], ne[3]), 1);
}

uint64_t host_graph_id(const graph *whole) {
    return whole->uid;
}

/* The scheduler cuts a piece after each node that an eval callback asks for. A piece is a view,
 * which has no size, and unlike a split it has no id. */
int host_use_count(const graph *whole, int node) {
    int uses = ggml_node_get_use_count(whole, node);
    for (int i = 0; !whole->size && !whole->uid && i < GGML_MAX_SRC; i++)
        uses += whole->nodes[whole->n_nodes - 1]->src[i] == whole->nodes[node];
    return uses;
}

/* `wrapper` is what llama.cpp holds. It has the original's context and GUID, so that ggml's own
 * setters work on it. */
struct host_backend {
    struct ggml_backend wrapper;
    ggml_backend_t original;
    runner *runner;
    int threads;
    ggml_abort_callback should_abort;
    void *abort_data;
    bool is_reference; /* test-backend-ops compares with a backend that has this set. */

    /* The executor is a graph of one custom node, which ggml runs on each of its threads. */
    struct ggml_context *memory;
    graph *on_threads;
    void (*work)(void *job, int32_t part);
    void *job;
    int32_t parts;
    enum ggml_status status;
};

enum ggml_status host_run_nodes(host_backend *host, const graph *whole, tensor **nodes, int count) {
    graph some = *whole;
    some.nodes = nodes, some.n_nodes = count, some.uid = 0;
    return ggml_backend_graph_compute(host->original, &some);
}

static void run_parts(tensor *node, int thread, int threads, void *data) {
    (void)node;
    const host_backend *host = data;
    for (int32_t part = thread; part < host->parts; part += threads)
        host->work(host->job, part);
}

/* ggml looks for an abort only after a node, so the work is always done. */
void host_executor(void *data, void (*work)(void *job, int32_t part), void *job, int32_t count) {
    host_backend *host = data;
    host->work = work, host->job = job, host->parts = count;
    const enum ggml_status status = ggml_backend_graph_compute(host->original, host->on_threads);
    if (status != GGML_STATUS_SUCCESS)
        host->status = status;
}

enum ggml_status host_take_status(host_backend *host) {
    const enum ggml_status status = host->status;
    host->status = GGML_STATUS_SUCCESS;
    if (status == GGML_STATUS_SUCCESS && host->should_abort && host->should_abort(host->abort_data))
        return GGML_STATUS_ABORTED;
    return status;
}

static struct ggml_backend_device_i cpu_device, blas_device;
static struct ggml_backend_reg_i cpu_registration;
static ggml_backend_set_n_threads_t cpu_set_threads;
static ggml_backend_set_abort_callback_t cpu_set_abort;
static void (*cpu_set_reference)(ggml_backend_t, bool);

static enum ggml_status compute_graph(ggml_backend_t backend, graph *whole) {
    host_backend *host = (host_backend *)backend;
    if (host->is_reference)
        return ggml_backend_graph_compute(host->original, whole);
    return runner_compute(host->runner, whole, host->threads);
}

typedef struct copy_job {
    char *to;
    const char *from;
    size_t bytes, part_bytes;
} copy_job;

static void copy_part(void *job, int32_t part) {
    const copy_job *copy = job;
    const size_t first = MIN(part * copy->part_bytes, copy->bytes);
    memcpy(copy->to + first, copy->from + first, MIN(copy->part_bytes, copy->bytes - first));
}

/* llama.cpp fetches the logits so, up to a megabyte for each sequence. ggml would copy them on one
 * thread, which takes a sixth of a small model's step. */
static void get_tensor(ggml_backend_t backend, const tensor *t, void *to, size_t offset,
                       size_t bytes) {
    enum { FEW_BYTES = 256 << 10 };
    host_backend *host = (host_backend *)backend;
    if (bytes <= FEW_BYTES || !t->buffer || !ggml_backend_buffer_is_host(t->buffer)) {
        ggml_backend_tensor_get(t, to, offset, bytes);
        return;
    }
    copy_job copy = {to, (const char *)t->data + offset, bytes,
                     GGML_PAD(bytes / host->threads + 1, 64)};
    host_executor(host, copy_part, &copy, host->threads);
    host->status = GGML_STATUS_SUCCESS; /* An abort does not concern the next graph. */
}

static void free_backend(ggml_backend_t backend) {
    host_backend *host = (host_backend *)backend;
    runner_free(host->runner);
    ggml_free(host->memory);
    ggml_backend_free(host->original);
    free(host);
}

/* Returns the original if there is no memory to wrap it. */
static ggml_backend_t wrap_backend(ggml_backend_t original, bool logs) {
    host_backend *host = original ? calloc(1, sizeof *host) : NULL;
    if (host)
        host->runner = runner_create(host, logs);
    if (!host || !host->runner) {
        free(host);
        return original;
    }
    host->original = original;
    host->wrapper = *original;
    host->wrapper.iface.graph_compute = compute_graph;
    host->wrapper.iface.get_tensor_async = get_tensor;
    host->wrapper.iface.free = free_backend;
    host->threads = GGML_DEFAULT_N_THREADS;
    const size_t bytes = 2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(1, false);
    host->memory = ggml_init((struct ggml_init_params){bytes});
    host->on_threads = ggml_new_graph_custom(host->memory, 1, false);
    ggml_build_forward_expand(host->on_threads,
                              ggml_custom_4d(host->memory, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0,
                                             run_parts, GGML_N_TASKS_MAX, host));
    return &host->wrapper;
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters) {
    return wrap_backend(cpu_device.init_backend(device, parameters), true);
}

static void set_threads(ggml_backend_t backend, int threads) {
    cpu_set_threads(backend, threads);
    if (backend->iface.graph_compute == compute_graph && threads > 0)
        ((host_backend *)backend)->threads = threads;
}

static void set_abort(ggml_backend_t backend, ggml_abort_callback callback, void *data) {
    cpu_set_abort(backend, callback, data);
    if (backend->iface.graph_compute == compute_graph) {
        ((host_backend *)backend)->should_abort = callback;
        ((host_backend *)backend)->abort_data = data;
    }
}

static void set_reference(ggml_backend_t backend, bool is_reference) {
    cpu_set_reference(backend, is_reference);
    if (backend->iface.graph_compute == compute_graph)
        ((host_backend *)backend)->is_reference = is_reference;
}

static void *find_function(ggml_backend_reg_t registration, const char *name) {
    void *found = cpu_registration.get_proc_address(registration, name);
    if (found && found == (void *)cpu_set_threads)
        return (void *)set_threads;
    if (found && found == (void *)cpu_set_abort)
        return (void *)set_abort;
    return found && found == (void *)cpu_set_reference ? (void *)set_reference : found;
}

/* This must hold for every type that ggml packs for AMX. Its kernels configure a thread's tiles
 * only once, and ours release them. */
static bool takes_weights_of(const tensor *node) {
    const bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    return is_product && node->src[0]->op == GGML_OP_NONE &&
           host_weight_format(node->src[0]->type, &(tw_weights_options){0});
}

static bool cpu_supports_op(ggml_backend_dev_t device, const tensor *node) {
    ggml_backend_buffer_t weights = takes_weights_of(node) ? node->src[0]->buffer : NULL;
    if (weights && !ggml_backend_buffer_is_host(weights) &&
        ggml_backend_buft_get_device(ggml_backend_buffer_get_type(weights)) == device)
        return false;
    return cpu_device.supports_op(device, node);
}

/* A BLAS backend would otherwise be given prefill's products first. */
static bool blas_supports_op(ggml_backend_dev_t device, const tensor *node) {
    return !takes_weights_of(node) && blas_device.supports_op(device, node);
}

/* Returns how the host differs from the headers, or NULL. ggml's version number changes far less
 * often than its enumerations and structs, so those are compared too. */
static const char *find_mismatch(ggml_backend_reg_t cpu) {
    if (strcmp(ggml_version(), GGML_SOURCE_VERSION) != 0)
        return "its ggml has another version";
    if (cpu->api_version != GGML_BACKEND_API_VERSION)
        return "its backend interface has another version";
    if (ggml_tensor_overhead() != GGML_TENSOR_SIZE + 32) /* An object's header comes first. */
        return "its tensors have another layout";
    for (int op = 0; op < GGML_OP_COUNT; op++)
        if (ops[op].name && strcmp(ggml_op_name(op), ops[op].name) != 0)
            return "its ops have other numbers";
    for (int type = 0; type < GGML_TYPE_COUNT; type++)
        if (types[type].name && strcasecmp(ggml_type_name(type), types[type].name) != 0)
            return "its types have other numbers";
    return NULL;
}

static const char *test_host(ggml_backend_dev_t cpu) {
    ggml_backend_t stock = cpu_device.init_backend(cpu, NULL);
    ggml_backend_t ours = wrap_backend(cpu_device.init_backend(cpu, NULL), false);
    const char *failure = "there is no memory for the self-test";
    if (stock && ours && ours->iface.graph_compute == compute_graph) {
        set_threads(stock, 1);
        set_threads(ours, 1);
        failure = self_test(stock, ours, ((host_backend *)ours)->runner);
    }
    ggml_backend_free(stock);
    ggml_backend_free(ours);
    return failure;
}

/* Returns why llama.cpp is left as it was, or NULL. */
static const char *attach(void) {
    const char *failure = runner_read_settings();
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (failure || !cpu)
        return failure ? failure : "it has no CPU backend yet";
    ggml_backend_reg_t registration = ggml_backend_dev_backend_reg(cpu);
    failure = find_mismatch(registration);
    if (failure)
        return failure;
    cpu_device = cpu->iface;
    cpu_registration = registration->iface;
    cpu_set_threads = ggml_backend_reg_get_proc_address(registration, "ggml_backend_set_n_threads");
    cpu_set_abort =
        ggml_backend_reg_get_proc_address(registration, "ggml_backend_set_abort_callback");
    cpu_set_reference =
        ggml_backend_reg_get_proc_address(registration, "ggml_backend_cpu_set_use_ref");
    if (!cpu_set_threads)
        return "its CPU backend has no thread count";
    failure = test_host(cpu);
    if (failure)
        return failure;

    cpu->iface.init_backend = init_backend;
    cpu->iface.supports_op = cpu_supports_op;
    registration->iface.get_proc_address = find_function;
    ggml_backend_dev_t blas = ggml_backend_dev_by_name("BLAS");
    if (blas) {
        blas_device = blas->iface;
        blas->iface.supports_op = blas_supports_op;
    }
    return NULL;
}

/* llama-bench takes a backend of any other name for a GPU's. */
static const char *registration_name(ggml_backend_reg_t registration) {
    (void)registration;
    return "CPU";
}

static size_t count_devices(ggml_backend_reg_t registration) {
    (void)registration;
    return 0;
}

__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void);

/* ggml may call this more than once. llama.cpp's programs silence its log, so we use stderr. */
ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registration = {
        GGML_BACKEND_API_VERSION,
        {.get_name = registration_name, .get_device_count = count_devices}};
    static bool has_run;
    if (has_run)
        return &registration;
    has_run = true;
    const char *failure = attach();
    if (failure)
        fprintf(stderr,
                "tilewright: leaving llama.cpp as it is, since %s (it has ggml %s, and the plug-in "
                "was built for %s)\n",
                failure, ggml_version(), GGML_SOURCE_VERSION);
    else
        fprintf(stderr, "tilewright: %s runs the CPU's graphs of ggml %s, %s\n", tw_version(),
                ggml_version(), runner_settings());
    return &registration;
}
