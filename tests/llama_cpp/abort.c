/* Runs a chain of products on one thread, with an abort callback that says stop when it is asked
 * for the second time. Prints the graph's status, and how many products were made. */
#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>

enum { SIZE = 32, PRODUCTS = 8 };

static bool should_abort(void *calls) {
    return ++*(int *)calls >= 2;
}

static struct ggml_tensor *filled(struct ggml_tensor *t, float value) {
    for (int64_t i = 0; i < ggml_nelements(t); i++)
        ((float *)t->data)[i] = value;
    return t;
}

int main(void) {
    ggml_backend_load_all();
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_reg_t functions = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
    ggml_backend_set_n_threads_t set_threads =
        ggml_backend_reg_get_proc_address(functions, "ggml_backend_set_n_threads");
    ggml_backend_set_abort_callback_t set_callback =
        ggml_backend_reg_get_proc_address(functions, "ggml_backend_set_abort_callback");
    struct ggml_context *c = ggml_init((struct ggml_init_params){1 << 20});
    struct ggml_tensor *weights = filled(ggml_new_tensor_2d(c, GGML_TYPE_F32, SIZE, SIZE), 1);
    struct ggml_tensor *x = weights;
    for (int i = 0; i < PRODUCTS; i++)
        x = filled(ggml_mul_mat(c, weights, x), 0);
    struct ggml_cgraph *graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, x);

    int calls = 0;
    set_threads(cpu, 1);
    set_callback(cpu, should_abort, &calls);
    for (int run = 0; run < 2; run++) {
        const enum ggml_status status = ggml_backend_graph_compute(cpu, graph);
        int made = 0;
        for (int i = 0; i < PRODUCTS; i++)
            made += *(float *)ggml_graph_node(graph, i)->data != 0;
        printf("status %d after %d products\n", status, made);
        set_callback(cpu, NULL, NULL);
    }
    return 0;
}
