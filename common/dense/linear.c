/* The entry points of tw_linear, tw_multi_linear and tw_glu, which check the arguments once for
 * every backend. */
#include "common/dense/linear.h"

#include <inttypes.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/formats/weights.h"
#include "common/integers.h"
#include "common/tensor.h"

tw_status tw_check_kernel(tw_device device, tw_product_kernel kernel) {
    TW_TRY(tw_check_enum("kernel", "tw_product_kernel", kernel, TW_KERNEL_GENERAL));
    if (kernel > TW_KERNEL_LIBRARY && device.type == TW_DEVICE_CPU)
        return TW_FAIL(TW_UNSUPPORTED, "kernel: split-K and the general kernel are a GPU's");
    return TW_OK;
}

tw_status tw_write_choice(tw_kernel_choice *given, const tw_kernel_choice *ours) {
    return tw_write_struct("choice", given, TW_SIZE_THROUGH(tw_kernel_choice, reason), ours,
                           sizeof *ours);
}

tw_status tw_check_matrix(const char *name, const tw_weights *weights) {
    if (!weights)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: expected weights, got NULL", name);
    if (weights->experts)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: expected one matrix, got a stack of %" PRId64,
                       name, weights->experts);
    return TW_OK;
}

static tw_tensor_rule x_rule(const tw_tensor *x, int64_t K) {
    return (tw_tensor_rule){"x",      x, TW_FLOATS | 1 << TW_FLOAT8_E4M3 | 1 << TW_INT8,
                            "[T, K]", 2, .shape = {TW_ANY_SIZE, K}};
}

static tw_tensor_rule x_scales_rule(const tw_tensor *x_scales, int64_t T) {
    return (tw_tensor_rule){"x_scales",          x_scales,     1 << TW_FLOAT32, "[T] or []",
                            x_scales->rank != 0, .shape = {T}, .optional = true};
}

static tw_tensor_rule out_rule(const char *name, const tw_tensor *out, int64_t T, int64_t N) {
    return (tw_tensor_rule){name, out, TW_FLOATS, "[T, N]", 2, {T, N}, .written = true};
}

static tw_tensor_rule bias_rule(const char *name, const tw_tensor *bias, int64_t N) {
    return (tw_tensor_rule){name, bias, TW_FLOATS, "[N]", 1, .shape = {N}, .optional = true};
}

/* Checks the tensors against the problem's weights, fills in the rest of it, and calls the
 * backend. */
static tw_status check_and_run(tw_context *context, const tw_linear_args *a,
                               const tw_weights_rule *matrices, int count, tw_linear_problem *p) {
    const int64_t T = a->x.shape[0], N = p->weights.rows, K = p->weights.columns;
    const tw_tensor_rule rules[] = {x_rule(&a->x, K), x_scales_rule(&a->x_scales, T),
                                    out_rule("out", &a->out, T, N), bias_rule("bias", &a->bias, N)};
    TW_TRY(tw_check_tensors(context->device, rules, TW_COUNT(rules)));
    TW_TRY(tw_check_size("x", "T", T, 0, TW_MAX_TOKENS));
    for (int i = 0; i < count; i++)
        TW_TRY(tw_check_weights(context->device, &a->out, matrices[i]));
    TW_TRY(tw_check_kernel(context->device, a->kernel));
    p->x = tw_matrix_of(&a->x);
    p->x_scales = tw_matrix_of(&a->x_scales);
    p->out = tw_matrix_of(&a->out);
    p->bias = tw_matrix_of(&a->bias);
    p->tokens = T;
    p->kernel = a->kernel;
    p->precise = a->precise;
    p->tf32 = a->tf32 && !a->precise;
    p->stream = a->stream;
    return T ? context->backend->linear(context->self, p) : TW_OK;
}

static tw_status linear(tw_context *context, const tw_linear_args *args, tw_kernel_choice *choice) {
    tw_linear_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_linear_args, precise), &a, sizeof a));
    TW_TRY(tw_check_matrix("weights", a.weights));
    tw_linear_problem p = {.weights = a.weights->view, .choice = choice};
    const tw_weights_rule rule = {"",        "weights",      "[N, K]",
                                  a.weights, p.weights.rows, p.weights.columns};
    return check_and_run(context, &a, &rule, 1, &p);
}

static tw_status glu(tw_context *context, const tw_glu_args *args, tw_kernel_choice *choice) {
    tw_glu_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_glu_args, precise), &a, sizeof a));
    TW_TRY(tw_check_matrix("gate", a.gate));
    if (a.up)
        TW_TRY(tw_check_matrix("up", a.up));
    else if (a.gate->view.rows % 2)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "gate: without up, expected an even number of rows, got %d",
                       a.gate->view.rows);
    tw_linear_problem p = {.gated = true, .choice = choice};
    const tw_gating gating = {a.activation, a.limit, a.alpha, a.up_offset, a.gate_cap, a.up_cap};
    TW_TRY(tw_read_gating(gating, &p.gating));
    if (a.activation > TW_GLU_GELU_TANH && context->device.type != TW_DEVICE_CPU)
        return TW_FAIL(TW_UNSUPPORTED, "activation: a GPU has only SiLU and the two GELUs");
    tw_view_gate_up(a.gate, a.up, &p.weights, &p.up);
    const tw_weight_view *gate = &a.gate->view;
    const tw_weights_rule rules[] = {
        {"", "gate", "[N, K]", a.gate, gate->rows, gate->columns},
        {"", "up", "[N, K]", a.up, gate->rows, gate->columns},
    };
    const tw_linear_args shared = {.stream = a.stream,
                                   .x = a.x,
                                   .x_scales = a.x_scales,
                                   .out = a.out,
                                   .kernel = a.kernel,
                                   .precise = a.precise,
                                   .tf32 = a.tf32};
    return check_and_run(context, &shared, rules, a.up ? 2 : 1, &p);
}

tw_status tw_linear(tw_context *context, const tw_linear_args *args) {
    return linear(context, args, NULL);
}

tw_status tw_explain_linear(tw_context *context, const tw_linear_args *args,
                            tw_kernel_choice *choice) {
    tw_kernel_choice ours = TW_NO_CHOICE;
    TW_TRY(linear(context, args, &ours));
    return tw_write_choice(choice, &ours);
}

/* The names of one projection's arguments, for messages. */
#define NAMES(i) {"weights[" #i "]", "out[" #i "]", "bias[" #i "]"}
static const struct {
    const char *weights, *out, *bias;
} names[] = {NAMES(0), NAMES(1), NAMES(2), NAMES(3), NAMES(4), NAMES(5), NAMES(6), NAMES(7)};
_Static_assert(TW_COUNT(names) == TW_MAX_PROJECTIONS, "each projection has names");

/* The last projection is the last that has any argument, so that a gap is refused. */
static int count_projections(const tw_multi_linear_args *a) {
    int count = 1;
    for (int i = 1; i < TW_MAX_PROJECTIONS; i++)
        if (a->weights[i] || tw_is_present(&a->out[i]) || tw_is_present(&a->bias[i]))
            count = i + 1;
    return count;
}

static tw_status check_projections(tw_device device, const tw_multi_linear_args *a, int count) {
    for (int i = 0; i < count; i++)
        TW_TRY(tw_check_matrix(names[i].weights, a->weights[i]));
    const int64_t T = a->x.shape[0], K = a->weights[0]->view.columns;
    tw_tensor_rule rules[2 + 2 * TW_MAX_PROJECTIONS] = {x_rule(&a->x, K),
                                                        x_scales_rule(&a->x_scales, T)};
    for (int i = 0; i < count; i++) {
        rules[2 + 2 * i] = out_rule(names[i].out, &a->out[i], T, a->weights[i]->view.rows);
        rules[3 + 2 * i] = bias_rule(names[i].bias, &a->bias[i], a->weights[i]->view.rows);
    }
    TW_TRY(tw_check_tensors(device, rules, 2 + 2 * count));
    TW_TRY(tw_check_size("x", "T", T, 0, TW_MAX_TOKENS));
    for (int i = 0; i < count; i++) {
        const tw_weights_rule rule = {
            "", names[i].weights, "[N, K]", a->weights[i], a->weights[i]->view.rows, K};
        for (int j = 0; j < count; j++)
            TW_TRY(tw_check_weights(device, &a->out[j], rule));
    }
    return TW_OK;
}

tw_status tw_multi_linear(tw_context *context, const tw_multi_linear_args *args) {
    tw_multi_linear_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_multi_linear_args, tf32), &a, sizeof a));
    tw_multi_linear_problem p = {count_projections(&a), .stream = a.stream};
    TW_TRY(check_projections(context->device, &a, p.count));
    for (int i = 0; i < p.count; i++)
        p.projections[i] = (tw_linear_problem){.x = tw_matrix_of(&a.x),
                                               .x_scales = tw_matrix_of(&a.x_scales),
                                               .out = tw_matrix_of(&a.out[i]),
                                               .bias = tw_matrix_of(&a.bias[i]),
                                               .weights = a.weights[i]->view,
                                               .tokens = a.x.shape[0],
                                               .precise = a.precise,
                                               .tf32 = a.tf32 && !a.precise};
    return a.x.shape[0] ? context->backend->multi_linear(context->self, &p) : TW_OK;
}

tw_status tw_glu(tw_context *context, const tw_glu_args *args) {
    return glu(context, args, NULL);
}

tw_status tw_explain_glu(tw_context *context, const tw_glu_args *args, tw_kernel_choice *choice) {
    tw_kernel_choice ours = TW_NO_CHOICE;
    TW_TRY(glu(context, args, &ours));
    return tw_write_choice(choice, &ours);
}
