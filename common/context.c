/* The public functions that create, describe and destroy a context. Each forwards to the backend of
 * the context's device. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/stack.h"
#include "config.h"

const char *tw_version(void) {
    return TW_VERSION;
}

tw_status tw_check_context(const tw_context *context) {
    return context ? TW_OK : TW_FAIL(TW_INVALID_ARGUMENT, "context: expected a context, got NULL");
}

tw_status tw_refuse_recorder(const char *name, const tw_context *context) {
    if (context->is_recorder)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: expected a context, got a program's recorder",
                       name);
    return TW_OK;
}

static tw_status find_backend(tw_device device, const tw_backend **backend) {
    if (device.type == TW_DEVICE_CUDA)
        return tw_load_cuda_backend(backend);
    if (device.type != TW_DEVICE_CPU || device.index != 0)
        return TW_FAIL(TW_INVALID_ARGUMENT, "device: expected the CPU, got type %d, index %d",
                       (int)device.type, device.index);
    *backend = &tw_cpu_backend;
    return TW_OK;
}

typedef struct creation {
    const tw_context_options *options;
    tw_context made;
    tw_status status;
} creation;

static void create_backend(void *own) {
    creation *c = own;
    c->status = find_backend(c->options->device, &c->made.backend);
    if (c->status == TW_OK)
        c->status = c->made.backend->create(c->options, &c->made.self);
}

static void destroy_backend(const tw_context *context) {
    tw_call_with_stack(TW_LIBRARY_STACK, context->backend->destroy, context->self);
}

tw_status tw_context_create(const tw_context_options *given, tw_context **context) {
    if (!context)
        return TW_FAIL(TW_INVALID_ARGUMENT, "context: expected a pointer, got NULL");
    *context = NULL;
    tw_context_options options = {0};
    if (given)
        TW_TRY(tw_read_struct("options", given, TW_SIZE_THROUGH(tw_context_options, pin_threads),
                              &options, sizeof options));
    if (options.round_activations & ~(uint64_t)(TW_ROUND_TO_INT8 | TW_ROUND_TO_BFLOAT16))
        return TW_FAIL(TW_UNSUPPORTED,
                       "round_activations: expected bits of tw_rounding, got %#" PRIx64,
                       options.round_activations);

    creation c = {&options, {.device = options.device}};
    tw_call_with_stack(TW_LIBRARY_STACK, create_backend, &c);
    TW_TRY(c.status);
    *context = malloc(sizeof c.made);
    if (!*context) {
        destroy_backend(&c.made);
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory");
    }
    **context = c.made;
    return TW_OK;
}

void tw_context_destroy(tw_context *context) {
    if (!context || context->is_recorder)
        return;
    destroy_backend(context);
    free(context);
}

tw_status tw_context_get_info(const tw_context *context, tw_context_info *info) {
    TW_TRY(tw_check_context(context));
    tw_context_info ours = {.built_with = TW_BUILT_WITH, .built_without = TW_BUILT_WITHOUT};
    TW_TRY(context->backend->describe(context->self, &ours));
    return tw_write_struct("info", info, TW_SIZE_THROUGH(tw_context_info, pin_threads), &ours,
                           sizeof ours);
}

tw_status tw_release_scratch(tw_context *context, void *stream) {
    TW_TRY(tw_check_context(context));
    return context->backend->release_scratch(context->self, stream);
}

tw_status tw_bind_memory(const tw_context *context, const void *data, size_t bytes) {
    TW_TRY(tw_check_context(context));
    if (!context->backend->bind_memory)
        return TW_FAIL(TW_INVALID_ARGUMENT, "context: expected a CPU's, got a GPU's");
    if (bytes && (!data || bytes > UINTPTR_MAX - (uintptr_t)data))
        return TW_FAIL(TW_INVALID_ARGUMENT, "data: expected memory, got %zu bytes at %p", bytes,
                       data);
    return context->backend->bind_memory(context->self, data, bytes);
}
