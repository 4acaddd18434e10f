/* The vtable that a backend implements. Problems arrive checked, except for the values in index
 * tensors, which only the device that holds them can read. */
#pragma once

#include <tilewright/context.h>

#include "common/doorbell.h"
#include "common/fault.h"
#include "common/op_list.h"

#define TW_DECLARE_PROBLEM(name, problem_type) typedef struct problem_type problem_type;
TW_OP_LIST(TW_DECLARE_PROBLEM)
#undef TW_DECLARE_PROBLEM

/* These are defined in common/moe/split.h. */
typedef struct tw_split_memory tw_split_memory;
typedef struct tw_upload tw_upload;
typedef struct tw_split_hold tw_split_hold;
typedef struct tw_split_pass tw_split_pass;

/* These are defined in common/program.h. */
typedef struct tw_recorded_op tw_recorded_op;
typedef struct tw_replay tw_replay;

typedef struct tw_backend {
    /* `self` is the backend's own part of a context. */
    tw_status (*create)(const tw_context_options *options, void **self);
    void (*destroy)(void *self);
    tw_status (*describe)(const void *self, tw_context_info *info);
    const char *(*bus_id)(const void *self); /* As in "0000:3b:00.0". NULL for the CPU. */
    tw_status (*release_scratch)(void *self, void *stream);

    /* Only the CPU has these. stop_listening also accepts a doorbell that was never listened to. */
    tw_status (*bind_memory)(const void *self, const void *data, size_t bytes);
    tw_status (*listen)(void *self, tw_doorbell *doorbell);
    void (*stop_listening)(void *self, tw_doorbell *doorbell);

    /* NULL if ops report bad indices themselves. */
    tw_status (*take_fault)(void *self, const tw_fault_query *query);

    /* Split experts. open_split allocates the device's memory and pins the host's. close_split is
     * called even if that failed, and waits for the queued passes. */
    tw_status (*open_split)(void *self, tw_split_memory *memory);
    tw_status (*close_split)(void *self, tw_split_memory *memory);
    tw_status (*check_pinned)(void *self, const char *address); /* NULL if it reads any memory. */
    tw_status (*upload)(void *self, const tw_upload *upload);
    tw_status (*hold_split)(void *self, const tw_split_hold *hold); /* NULL if nothing is queued. */
    tw_status (*split_pass)(void *self, const tw_split_pass *pass);

    /* Programs. `state` is the backend's own part of one. prepare_op is called for each op before
     * it is appended, and may refuse it. */
    tw_status (*create_program)(void *self, void **state);
    void (*destroy_program)(void *state);
    tw_status (*prepare_op)(void *state, const tw_recorded_op *op);
    tw_status (*run_program)(void *state, tw_replay *replay);
    tw_status (*place_weights)(void *state, tw_replay *replay); /* NULL on a GPU. */

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define TW_OP_FIELD(name, problem_type) tw_status (*name)(void *self, const problem_type *problem);
    TW_OP_LIST(TW_OP_FIELD)
#undef TW_OP_FIELD
} tw_backend;

struct tw_context {
    const tw_backend *backend;
    void *self;
    tw_device device;
    bool is_recorder; /* Of a program, which owns it. */
};

extern const tw_backend tw_cpu_backend;

/* tw_module_entry is the CUDA module's one export, to which the core passes these callbacks. It
 * returns NULL unless the module was built from the same sources as the core. */
typedef void tw_error_setter(const char *format, ...);
typedef tw_status tw_fault_reporter(tw_device_fault of_earlier_op);
typedef void tw_stack_provider(size_t bytes, void (*call)(void *argument), void *argument);
typedef const tw_backend *tw_module_entry(const char *fingerprint, tw_error_setter *set_error,
                                          tw_fault_reporter *report_fault,
                                          tw_stack_provider *provide_stack);

tw_status tw_load_cuda_backend(const tw_backend **backend);

tw_status tw_check_context(const tw_context *context);

/* For handles that run work on a context later, which a program's recorder cannot do. */
tw_status tw_refuse_recorder(const char *name, const tw_context *context);
