/* The module's entry point: contexts, and running ops on their device. */
#include "cuda/backend.cuh"

#include <dlfcn.h>
#include <initializer_list>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "cuda/scratch.cuh"

tw_error_setter *tw_module_set_error;

tw_status tw_check_cuda(cudaError_t error, const char *call) {
    if (error == cudaSuccess)
        return TW_OK;
    cudaGetLastError(); /* Reported here, so it must not surface again in the next call. */
    const tw_status status = error == cudaErrorMemoryAllocation         ? TW_OUT_OF_MEMORY
                             : error == cudaErrorNoKernelImageForDevice ? TW_UNSUPPORTED
                                                                        : TW_DEVICE_ERROR;
    return TW_FAIL(status, "device: %.*s failed: %s", (int)strcspn(call, "("), call,
                   cudaGetErrorString(error));
}

/* A build has no PTX. Code runs on later GPUs of the same major version. */
static bool has_code_for(const cudaDeviceProp &device) {
    for (const int built : {__CUDA_ARCH_LIST__})
        if (built / 100 == device.major && built / 10 % 10 <= device.minor)
            return true;
    return false;
}

static tw_status find_device(int index, cudaDeviceProp *device) {
    int count;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess)
        return TW_FAIL(TW_UNSUPPORTED, "device: no CUDA driver or GPU is usable: %s",
                       cudaGetErrorString(error));
    count = (int)tw_min(count, MOST_GPUS);
    if (index < 0 || index >= count)
        return TW_FAIL(TW_INVALID_ARGUMENT, "device: expected a GPU from 0 to %d, got %d",
                       count - 1, index);
    TW_TRY_CUDA(cudaGetDeviceProperties(device, index));
    if (device->major < 8)
        return TW_FAIL(TW_UNSUPPORTED, "device: expected sm_80 or later, got sm_%d%d",
                       device->major, device->minor);
    if (!has_code_for(*device))
        return TW_FAIL(TW_UNSUPPORTED, "device: this build has no code for sm_%d%d", device->major,
                       device->minor);
    return TW_OK;
}

/* Other GPUs launch differently: sm_80 has no clusters and no early start, and sm_120 has smaller
 * clusters. Neither has wgmma. Naming one as the ISA makes the same choices
 * here, so that they can be tested. */
static tw_status choose_architecture(tw_gpu *gpu, const cudaDeviceProp &device, const char *name) {
    const int native = 10 * device.major + device.minor;
    bool found = !name;
    gpu->architecture = gpu->native_architecture = native;
    for (const int other :
         {native, native >= 90 && native != 120 ? 120 : 0, native > 80 ? 80 : 0}) {
        if (!other)
            continue;
        const size_t used = strlen(gpu->available);
        snprintf(gpu->available + used, sizeof gpu->available - used, used ? " sm_%d" : "sm_%d",
                 other);
        if (name && strcmp(name, gpu->available + used + (used > 0)) == 0) {
            gpu->architecture = other;
            found = true;
        }
    }
    if (!found)
        return TW_FAIL(TW_UNSUPPORTED, "isa: expected one of %s, got \"%.64s\"", gpu->available,
                       name);
    gpu->wgmma = TW_HAVE_SM90A && gpu->architecture == 90;
    snprintf(gpu->isa, sizeof gpu->isa, "sm_%d", gpu->architecture);
    snprintf(gpu->reason, sizeof gpu->reason, "%s %s", name ? "asked for by name, on" : "native to",
             device.name);
    return TW_OK;
}

static tw_status create(const tw_context_options *options, void **self) {
    const char *for_cpus = options->threads       ? "threads"
                           : options->executor    ? "executor"
                           : options->pin_threads ? "pin_threads"
                           : options->node_mask   ? "node_mask"
                           : options->near        ? "near"
                                                  : nullptr;
    if (for_cpus)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: is for CPU contexts only", for_cpus);
    cudaDeviceProp device;
    TW_TRY(find_device(options->device.index, &device));
    tw_gpu gpu = {options->device.index, device.multiProcessorCount};
    TW_TRY(choose_architecture(&gpu, device, options->isa));
    snprintf(gpu.bus_id, sizeof gpu.bus_id, "%04x:%02x:%02x.0", device.pciDomainID, device.pciBusID,
             device.pciDeviceID);
    *self = malloc(sizeof gpu);
    if (!*self)
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory");
    *(tw_gpu *)*self = gpu;
    return TW_OK;
}

static tw_status describe(const void *self, tw_context_info *info) {
    const tw_gpu *gpu = (const tw_gpu *)self;
    info->isa = gpu->isa;
    info->isa_reason = gpu->reason;
    info->available_isas = gpu->available;
    info->threads_reason = "ops run on the GPU";
    return tw_gpu_scratch_bytes(gpu, &info->scratch_bytes);
}

/* Whether the process has a context there. Only the driver, which is loaded by now, can say. */
static bool is_in_use(int device) {
    static const auto get_state = (int (*)(int, unsigned *, int *))dlsym(
        dlopen("libcuda.so.1", RTLD_LAZY), "cuDevicePrimaryCtxGetState");
    unsigned flags;
    int active;
    return get_state(device, &flags, &active) != 0 || active;
}

/* Runs an op with the context's device current, and puts the caller's back. A thread that has named
 * none seems to be on GPU 0, where going back would take memory for a context that nobody wants. */
template <auto op, typename Problem> static tw_status on_device(void *self, Problem *problem) {
    const tw_gpu *gpu = (const tw_gpu *)self;
    int callers;
    TW_TRY_CUDA(cudaGetDevice(&callers));
    if (callers == gpu->index)
        return op(gpu, problem);
    TW_TRY_CUDA(cudaSetDevice(gpu->index));
    const tw_status status = op(gpu, problem);
    if (is_in_use(callers))
        TW_TRY_CUDA(cudaSetDevice(callers));
    return status;
}

TW_API const tw_backend *tw_cuda_backend_v1(const char *version, tw_error_setter *set_error) {
    static const tw_backend backend = {
        .create = create,
        .destroy = free,
        .describe = describe,
        .bus_id = [](const void *self) -> const char * { return ((const tw_gpu *)self)->bus_id; },
        .take_fault = on_device<tw_cuda_take_fault>,
        .gdn = on_device<tw_cuda_gdn>,
        .causal_conv1d = on_device<tw_cuda_causal_conv1d>,
        .rmsnorm = on_device<tw_cuda_rmsnorm>,
        .softmax = on_device<tw_cuda_softmax>,
        .moe_route = on_device<tw_cuda_moe_route>,
        .moe = on_device<tw_cuda_moe>,
        .linear = on_device<tw_cuda_linear>,
        .attention = on_device<tw_cuda_attention>,
        .kv_append = on_device<tw_cuda_kv_append>,
        .open_split = on_device<tw_cuda_open_split>,
        .close_split = on_device<tw_cuda_close_split>,
        .check_pinned = on_device<tw_cuda_check_pinned>,
        .upload = on_device<tw_cuda_upload>,
        .split_pass = on_device<tw_cuda_split_pass>,
    };
    tw_module_set_error = set_error;
    return strcmp(version, TW_VERSION) == 0 ? &backend : nullptr;
}
