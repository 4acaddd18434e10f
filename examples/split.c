/* One MoE layer on a mixed node. A budget leaves room on the GPU for two of eight experts, and the
 * host runs the others. The call is captured once. Then the two that are used move to the GPU, and
 * the same graph gives the same result.
 *
 *     nvcc split.c $(pkg-config --cflags --libs tilewright)
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <cuda_runtime_api.h>
#include <tilewright/tilewright.h>

enum { EXPERTS = 8, TOP_K = 2, HIDDEN = 64, INNER = 32 };

static float gate_up[EXPERTS][2 * INNER][HIDDEN], down[EXPERTS][HIDDEN][INNER];

typedef struct token {
    float x[HIDDEN], out[HIDDEN], weights[TOP_K];
    int32_t ids[TOP_K];
} token;

static void require(bool holds, const char *why) {
    if (!holds) {
        fprintf(stderr, "%s\n", why);
        exit(EXIT_FAILURE);
    }
}

static void check(tw_status status) {
    require(status == TW_OK, tw_last_error());
}

static void check_cuda(cudaError_t status) {
    require(status == cudaSuccess, cudaGetErrorString(status));
}

static tw_weights *random_stack(tw_context *host, float *data, int64_t rows, int64_t columns) {
    for (uint32_t i = 0; i < EXPERTS * rows * columns; i++)
        data[i] = (float)(i * i * 2654435761u >> 24) / 512 - 0.25f;
    const tw_weights_options options = {
        .size = sizeof options,
        .data = tw_dense_tensor(data, TW_FLOAT32, 3, (int64_t[]){EXPERTS, rows, columns})};
    tw_weights *weights;
    check(tw_weights_create(host, &options, &weights));
    return weights;
}

static tw_tensor row(void *data, tw_dtype dtype, int64_t columns, tw_device_type where) {
    tw_tensor tensor = tw_dense_tensor(data, dtype, 2, (int64_t[]){1, columns});
    tensor.device.type = where;
    return tensor;
}

static tw_moe_args arguments(token *t, tw_device_type where) {
    return (tw_moe_args){.size = sizeof(tw_moe_args),
                         .x = row(t->x, TW_FLOAT32, HIDDEN, where),
                         .ids = row(t->ids, TW_INT32, TOP_K, where),
                         .weights = row(t->weights, TW_FLOAT32, TOP_K, where),
                         .out = row(t->out, TW_FLOAT32, HIDDEN, where)};
}

static void replay(cudaGraphExec_t graph, cudaStream_t stream, token *on_gpu, const token *exact) {
    float out[HIDDEN];
    check_cuda(cudaMemsetAsync(on_gpu->out, 0, sizeof out, stream));
    check_cuda(cudaGraphLaunch(graph, stream));
    check_cuda(cudaMemcpyAsync(out, on_gpu->out, sizeof out, cudaMemcpyDeviceToHost, stream));
    check_cuda(cudaStreamSynchronize(stream));
    for (int i = 0; i < HIDDEN; i++)
        require(fabsf(out[i] - exact->out[i]) < 1e-4f, "the result is not the host's own");
}

int main(void) {
    tw_context *host, *gpu;
    const tw_context_options gpu_options = {.size = sizeof gpu_options, .device = {TW_DEVICE_CUDA}};
    check(tw_context_create(NULL, &host));
    check(tw_context_create(&gpu_options, &gpu));
    tw_weights *first = random_stack(host, (float *)gate_up, INNER + INNER, HIDDEN),
               *second = random_stack(host, (float *)down, HIDDEN, INNER);
    const tw_split_options options = {.size = sizeof options,
                                      .host = host,
                                      .experts = {.gate = first, .down = second},
                                      .budget = 2 * (sizeof gate_up[0] + sizeof down[0])};
    tw_split *split;
    check(tw_split_create(gpu, &options, &split));

    token on_host = {.x = {1, -2, 3, -4}, .weights = {0.75f, 0.25f}, .ids = {1, 5}}, *on_gpu;
    check_cuda(cudaMalloc((void **)&on_gpu, sizeof *on_gpu));
    check_cuda(cudaMemcpy(on_gpu, &on_host, sizeof on_host, cudaMemcpyHostToDevice));
    tw_moe_args args = arguments(&on_host, TW_DEVICE_CPU);
    args.experts = options.experts;
    check(tw_moe(host, &args));

    cudaStream_t stream;
    cudaGraph_t captured;
    cudaGraphExec_t graph;
    check_cuda(cudaStreamCreate(&stream));
    args = arguments(on_gpu, TW_DEVICE_CUDA);
    args.split = split;
    args.stream = stream;
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    check(tw_moe(gpu, &args));
    check_cuda(cudaStreamEndCapture(stream, &captured));
    check_cuda(cudaGraphInstantiate(&graph, captured, 0));

    replay(graph, stream, on_gpu, &on_host);
    const tw_split_place_args by_counts = {.size = sizeof by_counts, .stream = stream};
    check(tw_split_place(split, &by_counts));
    replay(graph, stream, on_gpu, &on_host);

    tw_split_info info = {.size = sizeof info};
    check(tw_split_get_info(split, stream, &info));
    for (int e = 0; e < EXPERTS; e++)
        if (info.slots[e] >= 0)
            printf("expert %d is on the GPU, and was chosen %d times\n", e, (int)info.counts[e]);

    cudaGraphExecDestroy(graph);
    cudaGraphDestroy(captured);
    cudaStreamDestroy(stream);
    cudaFree(on_gpu);
    tw_split_destroy(split);
    tw_weights_destroy(first);
    tw_weights_destroy(second);
    tw_context_destroy(gpu);
    tw_context_destroy(host);
    return EXIT_SUCCESS;
}
