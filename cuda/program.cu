/* Replays a program as a CUDA graph. The first run captures the ops on a stream of its own, since
 * the caller's may be the default stream, which cannot be captured. A stream that is itself being
 * captured gets the ops directly, so that they join the caller's graph. */
#include "cuda/program.cuh"

extern "C" {
#include "common/program.h"
}

#include "cuda/fault.cuh"
#include "cuda/scratch.cuh"

template <typename Problem>
static tw_status enqueue_on(tw_status (*op)(const tw_gpu *, const Problem *), const tw_gpu *gpu,
                            const void *recorded, cudaStream_t stream) {
    Problem problem = *(const Problem *)recorded;
    problem.stream = stream;
    return op(gpu, &problem);
}

static tw_status enqueue_op(const tw_gpu *gpu, tw_replay *replay, int64_t i, cudaStream_t stream) {
    const tw_recorded_op &op = replay->ops[i];
    tw_status status = TW_OK;
    tw_enqueued_op = {i, op.name};
#define ENQUEUE(name, problem_type)                                                                \
    if (op.kind == TW_OP_##name)                                                                   \
        status = enqueue_on(tw_cuda_##name, gpu, op.problem, stream);
    TW_OP_LIST(ENQUEUE)
    tw_enqueued_op = {};
    if (status != TW_OK)
        replay->failed = i;
    return status;
}

static tw_status enqueue_all(const tw_gpu *gpu, tw_replay *replay, cudaStream_t stream) {
    for (int64_t i = 0; i < replay->count; i++)
        TW_TRY(enqueue_op(gpu, replay, i, stream));
    return TW_OK;
}

static tw_status capture_on(tw_gpu_program *program, tw_replay *replay, cudaStream_t stream) {
    TW_TRY_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    tw_status status = enqueue_all(program->gpu, replay, stream);
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream, &graph);
    if (status == TW_OK)
        status = tw_check_cuda(ended, "cudaStreamEndCapture");
    else
        cudaGetLastError(); /* The op's own message stands. */
    cudaGraphExec_t made = nullptr;
    if (status == TW_OK)
        status = tw_check_cuda(cudaGraphInstantiate(&made, graph, 0), "cudaGraphInstantiate");
    if (graph)
        cudaGraphDestroy(graph);
    if (status == TW_OK)
        *program = {program->gpu, made, replay->count};
    return status;
}

tw_status tw_cuda_drop_graph(tw_gpu_program *program) {
    const cudaGraphExec_t graph = program->graph;
    *program = {program->gpu};
    return tw_in_relaxed_mode([=] {
        if (graph)
            TW_TRY_CUDA(cudaGraphExecDestroy(graph));
        return TW_OK;
    });
}

static tw_status capture(tw_gpu_program *program, tw_replay *replay) {
    TW_TRY(tw_cuda_drop_graph(program));
    cudaStream_t stream;
    TW_TRY_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const tw_status status = capture_on(program, replay, stream);
    cudaStreamDestroy(stream);
    return status;
}

static tw_status time_ops(const tw_gpu *gpu, tw_replay *replay, cudaEvent_t start,
                          cudaEvent_t end) {
    const auto stream = (cudaStream_t)replay->stream;
    for (int64_t i = 0; i < replay->count; i++) {
        float milliseconds;
        TW_TRY_CUDA(cudaEventRecord(start, stream));
        TW_TRY(enqueue_op(gpu, replay, i, stream));
        TW_TRY_CUDA(cudaEventRecord(end, stream));
        TW_TRY_CUDA(cudaEventSynchronize(end));
        TW_TRY_CUDA(cudaEventElapsedTime(&milliseconds, start, end));
        replay->times[i].seconds = 1e-3 * milliseconds;
    }
    return TW_OK;
}

static tw_status profile(const tw_gpu *gpu, tw_replay *replay) {
    cudaEvent_t start, end;
    TW_TRY_CUDA(cudaEventCreate(&start));
    tw_status status = tw_check_cuda(cudaEventCreate(&end), "cudaEventCreate");
    if (status == TW_OK) {
        status = time_ops(gpu, replay, start, end);
        cudaEventDestroy(end);
    }
    cudaEventDestroy(start);
    return status;
}

tw_status tw_cuda_run_program(tw_gpu_program *program, tw_replay *replay) {
    const auto stream = (cudaStream_t)replay->stream;
    TW_TRY(tw_check_earlier_ops(program->gpu));
    cudaStreamCaptureStatus capturing;
    TW_TRY_CUDA(cudaStreamIsCapturing(stream, &capturing));
    if (capturing != cudaStreamCaptureStatusNone && replay->times)
        return TW_FAIL(TW_INVALID_ARGUMENT, "stream: cannot be waited for while it is captured");
    if (capturing != cudaStreamCaptureStatusNone)
        return enqueue_all(program->gpu, replay, stream);
    if (replay->times)
        return tw_in_relaxed_mode([=] { return profile(program->gpu, replay); });
    if (program->captured_ops != replay->count)
        TW_TRY(tw_in_relaxed_mode([=] { return capture(program, replay); }));
    TW_TRY_CUDA(cudaGraphLaunch(program->graph, stream));
    return TW_OK;
}
