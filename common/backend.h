/* What a backend implements. Problems arrive checked, except for the values in index tensors,
 * which only the device that holds them can read. */
#pragma once

#include <tilewright/context.h>

#include "common/gdn.h"

typedef struct tw_backend {
    /* `self` is the backend's own part of a context. */
    tw_status (*create)(const tw_context_options *options, void **self);
    void (*destroy)(void *self);
    void (*describe)(const void *self, tw_context_info *info);

    tw_status (*gdn_prefill)(void *self, const tw_gdn_problem *problem);
} tw_backend;

struct tw_context {
    const tw_backend *backend;
    void *self;
    tw_device device;
};

extern const tw_backend tw_cpu_backend;

tw_status tw_check_context(const tw_context *context);
