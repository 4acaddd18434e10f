/* Records and replays programs. The recorder is a context with a vtable of its own, whose ops copy
 * their checked problem into the program. The context's real backend replays them. */
#include "common/program.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/integers.h"

struct tw_program {
    tw_context recorder;
    tw_backend recorder_backend;
    tw_context *context;
    void *state; /* The backend's own part. */
    tw_recorded_op *ops;
    _Atomic int64_t count;
    int64_t capacity;
    _Atomic bool in_use;
};

/* Locks the program. It does not wait, since two runs would write the same tensors. */
static tw_status enter(tw_program *program) {
    if (!program)
        return TW_FAIL(TW_INVALID_ARGUMENT, "program: expected a program, got NULL");
    if (atomic_exchange(&program->in_use, true))
        return TW_FAIL(TW_INVALID_ARGUMENT, "program: is in use by another call");
    return TW_OK;
}

static tw_status leave(tw_program *program, tw_status status) {
    program->in_use = false;
    return status;
}

/* Problems hold their arguments by value, except for the tensors that the delta rule's and the
 * convolution's point to. The former is a parameter of CUDA kernels, which they would swell. */
enum { MAX_POINTED_TENSORS = 6 };

static void keep_tensor(const tw_tensor **pointer, tw_tensor *copy) {
    if (*pointer) {
        *copy = **pointer;
        *pointer = copy;
    }
}

static void keep_conv(tw_conv *conv, tw_tensor copies[3]) {
    keep_tensor(&conv->weight, &copies[0]);
    keep_tensor(&conv->bias, &copies[1]);
    keep_tensor(&conv->state, &copies[2]);
}

static void keep_tensors(const tw_recorded_op *op, tw_tensor copies[MAX_POINTED_TENSORS]) {
    if (op->kind == TW_OP_causal_conv1d) {
        keep_conv(&((tw_conv_problem *)op->problem)->conv, copies);
    } else if (op->kind == TW_OP_gdn) {
        tw_gdn_problem *p = op->problem;
        keep_conv(&p->conv, copies);
        keep_tensor(&p->state, &copies[3]);
        keep_tensor(&p->a_log, &copies[4]);
        keep_tensor(&p->dt_bias, &copies[5]);
    }
}

/* Several public functions may share a row of common/op_list.h. */
static const char *public_name(const tw_recorded_op *op) {
    static const char *const rule_names[][TW_RULES] = {
        [TW_GDN_PREFILL] = {"gdn_prefill", "kda_prefill", "mamba2_prefill"},
        [TW_GDN_DECODE] = {"gdn_decode", "kda_decode", "mamba2_decode"},
        [TW_GDN_LAYER] = {"gdn_layer", "kda_layer", "mamba2_layer"}};
    if (op->kind == TW_OP_gdn) {
        const tw_gdn_problem *p = op->problem;
        return rule_names[p->op][p->rule];
    }
    if (op->kind == TW_OP_linear && ((const tw_linear_problem *)op->problem)->gated)
        return "glu";
    if (op->kind == TW_OP_rmsnorm) {
        const tw_norm_problem *p = op->problem;
        return tw_given(&p->gate)       ? "gated_rmsnorm"
               : tw_given(&p->residual) ? "add_rmsnorm"
                                        : op->name;
    }
    return op->name;
}

static tw_status append(tw_program *program, tw_recorded_op op, const void *problem, size_t bytes) {
    if (program->count == program->capacity) {
        const int64_t capacity = tw_max(2 * program->capacity, 16);
        tw_recorded_op *ops = malloc((size_t)capacity * sizeof *ops);
        if (!ops)
            return TW_FAIL(TW_OUT_OF_MEMORY, "program: out of memory");
        for (int64_t i = 0; i < program->count; i++)
            ops[i] = program->ops[i];
        free(program->ops);
        program->ops = ops;
        program->capacity = capacity;
    }
    op.problem = malloc(bytes + MAX_POINTED_TENSORS * sizeof(tw_tensor));
    if (!op.problem)
        return TW_FAIL(TW_OUT_OF_MEMORY, "program: out of memory");
    memcpy(op.problem, problem, bytes);
    keep_tensors(&op, (tw_tensor *)((char *)op.problem + bytes));
    op.name = public_name(&op);
    const tw_status status = program->context->backend->prepare_op(program->state, &op);
    if (status == TW_OK)
        program->ops[program->count++] = op;
    else
        free(op.problem);
    return status;
}

/* Whether a call comes from tw_explain_*, which asks for the choice of kernel and runs nothing. */
static bool only_explains(tw_op_kind kind, const void *problem) {
    return (kind == TW_OP_linear && ((const tw_linear_problem *)problem)->choice) ||
           (kind == TW_OP_moe && ((const tw_moe_problem *)problem)->choice);
}

#define DEFINE_RECORD(name, problem_type)                                                          \
    static tw_status record_##name(void *self, const problem_type *problem) {                      \
        tw_program *program = self;                                                                \
        if (only_explains(TW_OP_##name, problem))                                                  \
            return program->context->backend->name(program->context->self, problem);               \
        TW_TRY(enter(program));                                                                    \
        const tw_recorded_op op = {TW_OP_##name, #name};                                           \
        return leave(program, append(program, op, problem, sizeof *problem));                      \
    }
TW_OP_LIST(DEFINE_RECORD)

static const tw_context *context_of(const void *self) {
    return ((const tw_program *)self)->context;
}

static tw_status describe(const void *self, tw_context_info *info) {
    return context_of(self)->backend->describe(context_of(self)->self, info);
}

static const char *bus_id(const void *self) {
    return context_of(self)->backend->bus_id(context_of(self)->self);
}

static tw_status release_scratch(void *self, void *stream) {
    return context_of(self)->backend->release_scratch(context_of(self)->self, stream);
}

static tw_status bind_memory(const void *self, const void *data, size_t bytes) {
    return tw_bind_memory(context_of(self), data, bytes);
}

static tw_status take_fault(void *self, const tw_fault_query *query) {
    return context_of(self)->backend->take_fault(context_of(self)->self, query);
}

static tw_status refuse_split(void *self, const tw_split_pass *pass) {
    (void)self, (void)pass;
    return TW_FAIL(TW_UNSUPPORTED, "split: a program cannot record split experts");
}

#define RECORD_ENTRY(name, problem_type) .name = record_##name,

static tw_backend recorder_backend_for(const tw_backend *real) {
    return (tw_backend){
        .describe = describe,
        .bus_id = real->bus_id ? bus_id : NULL,
        .release_scratch = release_scratch,
        .bind_memory = bind_memory,
        .take_fault = real->take_fault ? take_fault : NULL,
        .split_pass = refuse_split,
        TW_OP_LIST(RECORD_ENTRY) /* .gdn = record_gdn, and so on */
    };
}

tw_status tw_program_create(tw_context *context, tw_program **program) {
    if (!program)
        return TW_FAIL(TW_INVALID_ARGUMENT, "program: expected a pointer, got NULL");
    *program = NULL;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_refuse_recorder("context", context));
    tw_program *made = calloc(1, sizeof *made);
    if (!made)
        return TW_FAIL(TW_OUT_OF_MEMORY, "program: out of memory");
    made->context = context;
    made->recorder_backend = recorder_backend_for(context->backend);
    made->recorder = (tw_context){&made->recorder_backend, made, context->device, true};
    const tw_status status = context->backend->create_program(context->self, &made->state);
    if (status == TW_OK)
        *program = made;
    else
        free(made);
    return status;
}

void tw_program_destroy(tw_program *program) {
    if (!program)
        return;
    program->context->backend->destroy_program(program->state);
    for (int64_t i = 0; i < program->count; i++)
        free(program->ops[i].problem);
    free(program->ops);
    free(program);
}

tw_context *tw_program_recorder(tw_program *program) {
    return program ? &program->recorder : NULL;
}

int64_t tw_program_length(const tw_program *program) {
    return program ? program->count : 0;
}

/* Hands the ops to one of the backend's functions, and names the op that it fails on. */
static tw_status pass_ops(const tw_program *program, tw_status (*function)(void *, tw_replay *),
                          void *stream, tw_op_time *times) {
    tw_replay r = {program->ops, program->count, stream, times, .failed = -1};
    const tw_status status = r.count && function ? function(program->state, &r) : TW_OK;
    if (status == TW_OK || r.failed < 0)
        return status;
    char cause[TW_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", tw_last_error());
    return TW_FAIL(status, "op %" PRId64 " (%s): %s", r.failed, r.ops[r.failed].name, cause);
}

tw_status tw_program_run(tw_program *program, void *stream) {
    TW_TRY(enter(program));
    return leave(program, pass_ops(program, program->context->backend->run_program, stream, NULL));
}

static tw_status profile(const tw_program *program, void *stream, tw_op_time *times,
                         int64_t count) {
    if (count != program->count)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "count: expected the program's length, %" PRId64 ", got %" PRId64,
                       (int64_t)program->count, count);
    if (count && !times)
        return TW_FAIL(TW_INVALID_ARGUMENT, "times: expected a pointer, got NULL");
    for (int64_t i = 0; i < count; i++)
        times[i] = (tw_op_time){program->ops[i].name, 0};
    return pass_ops(program, program->context->backend->run_program, stream, times);
}

tw_status tw_program_profile(tw_program *program, void *stream, tw_op_time *times, int64_t count) {
    TW_TRY(enter(program));
    return leave(program, profile(program, stream, times, count));
}

tw_status tw_program_place_weights(tw_program *program) {
    TW_TRY(enter(program));
    return leave(program, pass_ops(program, program->context->backend->place_weights, NULL, NULL));
}
