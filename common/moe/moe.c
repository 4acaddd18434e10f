/* The MoE layer's entry point: checks the arguments once, for every backend. */
#include "common/moe/moe.h"

#include <inttypes.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/formats/weights.h"
#include "common/integers.h"
#include "common/moe/split.h"
#include "common/tensor.h"

static tw_status read_bank(tw_device device, const tw_tensor *out, const char *prefix,
                           tw_experts given, tw_expert_bank *bank) {
    const bool lacks_gate = !given.gate, fused = !given.up;
    if ((lacks_gate && fused) || !given.down)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s%s: expected weights, got NULL", prefix,
                       lacks_gate && fused ? "gate" : "down");
    const int64_t H = out->shape[1], I = given.down->view.columns, E = given.down->experts;
    const tw_weights_rule rules[] = {
        {prefix, "down", "[H, I]", given.down, H, I},
        {prefix, "gate", fused ? "[2 I, H]" : "[I, H]", given.gate, fused ? 2 * I : I, H},
        {prefix, "up", "[I, H]", given.up, I, H},
    };
    for (int i = 0; i < TW_COUNT(rules); i++) {
        if (!rules[i].weights)
            continue;
        if (rules[i].weights->experts != E)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "%s%s: expected a stack of %" PRId64 " matrices like down, got %" PRId64,
                           prefix, rules[i].name, E, rules[i].weights->experts);
        TW_TRY(tw_check_weights(device, out, rules[i]));
    }
    *bank = (tw_expert_bank){.down = given.down->view,
                             .experts = (int)tw_max(E, 1),
                             .top_k = 1,
                             .lacks_gate = lacks_gate};
    tw_view_gate_up(lacks_gate ? given.up : given.gate, given.up, &bank->gate, &bank->up);
    return TW_OK;
}

tw_status tw_check_experts(tw_device device, tw_experts experts) {
    const tw_tensor no_out = {.shape = {0, experts.down ? experts.down->view.rows : 0}};
    tw_expert_bank bank;
    if (!experts.gate && experts.up)
        return TW_FAIL(TW_UNSUPPORTED, "experts.gate: experts without a gate cannot be split");
    TW_TRY(read_bank(device, &no_out, "experts.", experts, &bank));
    return tw_check_size("experts", "E", bank.experts, 1, TW_MOE_MAX_EXPERTS);
}

static tw_status check_tensors(tw_device device, const tw_moe_args *a) {
    const int64_t T = a->x.shape[0], H = a->x.shape[1], top_k = a->ids.shape[1];
    const bool as_linear = a->shared_gate.rank == 2;
    const tw_tensor_rule rules[] = {
        {"x", &a->x, TW_FLOATS, "[T, H]", 2, .shape = {TW_ANY_SIZE, TW_ANY_SIZE}},
        {"ids", &a->ids, TW_INDICES, "[T, top_k]", 2, .shape = {T, TW_ANY_SIZE}},
        {"weights", &a->weights, TW_FLOATS, "[T, top_k]", 2, .shape = {T, top_k}},
        {"out", &a->out, TW_FLOATS, "[T, H]", 2, {T, H}, .written = true, .in_place_of = &a->x},
        {"shared_gate", &a->shared_gate, TW_FLOATS, as_linear ? "[1, H]" : "[H]", 1 + as_linear,
         .shape = {as_linear ? 1 : H, H}, .optional = true},
    };
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    TW_TRY(tw_check_size("x", "T", T, 0, TW_MAX_TOKENS));
    return tw_check_size("ids", "top_k", top_k, 1, TW_MOE_MAX_TOP_K);
}

static tw_status read_banks(tw_device device, const tw_moe_args *a, tw_expert_bank banks[]) {
    if (a->split && (a->experts.gate || a->experts.up || a->experts.down))
        return TW_FAIL(TW_INVALID_ARGUMENT, "split: expected it or `experts`, got both");
    TW_TRY(read_bank(device, &a->out, "experts.", a->split ? a->split->copied : a->experts,
                     &banks[TW_ROUTED]));
    TW_TRY(tw_check_size("experts", "E", banks[TW_ROUTED].experts, 1, TW_MOE_MAX_EXPERTS));
    banks[TW_ROUTED].top_k = (int)a->ids.shape[1];
    if (!a->shared.gate && !a->shared.up && !a->shared.down)
        return tw_given(&a->shared_gate)
                   ? TW_FAIL(TW_INVALID_ARGUMENT, "shared_gate: needs a shared expert")
                   : TW_OK;
    TW_TRY(read_bank(device, &a->out, "shared.", a->shared, &banks[TW_SHARED]));
    if (banks[TW_SHARED].experts > 1)
        return TW_FAIL(TW_INVALID_ARGUMENT, "shared: expected one expert, got %d",
                       banks[TW_SHARED].experts);
    return TW_OK;
}

static tw_tensor_rule bias_rule(const char *name, const tw_tensor *bias,
                                const tw_weights *weights) {
    const int64_t E = weights ? weights->experts : 0, N = weights ? weights->view.rows : 0;
    return (tw_tensor_rule){name,
                            bias,
                            TW_FLOATS,
                            E ? "[E, rows]" : "[rows]",
                            E ? 2 : 1,
                            .shape = {E ? E : N, N},
                            .optional = true};
}

static tw_status read_biases(tw_device device, const tw_moe_args *a, tw_moe_problem *p) {
    const tw_experts *e = &a->experts;
    if (tw_given(&a->gate_bias) && !e->gate)
        return TW_FAIL(TW_INVALID_ARGUMENT, "gate_bias: needs a gate matrix");
    if (tw_given(&a->up_bias) && !e->up)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "up_bias: `gate` holds up's rows, so gate_bias holds its bias");
    const tw_tensor_rule rules[] = {
        bias_rule("gate_bias", &a->gate_bias, e->gate),
        bias_rule("up_bias", &a->up_bias, e->up),
        bias_rule("down_bias", &a->down_bias, e->down),
        {"out", &a->out, TW_FLOATS, "[T, H]", 2, {TW_ANY_SIZE, TW_ANY_SIZE}, .written = true},
    };
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    p->up_bias = tw_matrix_of(e->up ? &a->up_bias : &a->gate_bias);
    p->gate_bias = e->gate ? tw_matrix_of(&a->gate_bias) : p->up_bias;
    p->down_bias = tw_matrix_of(&a->down_bias);
    if (!e->up && p->up_bias.data)
        p->up_bias.data += p->banks[TW_ROUTED].gate.rows * p->up_bias.column_stride;
    return TW_OK;
}

/* `name` is the bank's argument. */
static tw_status read_activation(const char *name, tw_gating given, bool only_swiglu,
                                 tw_expert_bank *bank) {
    tw_gating *g = &bank->gating;
    TW_TRY(tw_read_gating(given, g));
    if (bank->lacks_gate && (given.up_offset != 0 || given.up_cap != 0))
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: needs a gate matrix",
                       given.up_cap != 0 ? "up_cap" : "up_offset");
    if (only_swiglu && (bank->lacks_gate || g->activation != TW_GLU_SILU || g->limit != INFINITY ||
                        g->alpha != 1 || g->up_offset != 0))
        return TW_FAIL(TW_UNSUPPORTED,
                       "%s: on a GPU and with split experts, only plain SwiGLU runs", name);
    return TW_OK;
}

static tw_status read_options(tw_device device, const tw_moe_args *a, tw_moe_problem *p) {
    const bool plain = a->split || device.type != TW_DEVICE_CPU;
    TW_TRY(read_activation("experts", a->gating, plain, &p->banks[TW_ROUTED]));
    TW_TRY(read_activation("shared", a->shared_gating, plain, &p->banks[TW_SHARED]));
    if (!tw_given(&a->gate_bias) && !tw_given(&a->up_bias) && !tw_given(&a->down_bias))
        return TW_OK;
    return plain ? TW_FAIL(TW_UNSUPPORTED,
                           "experts: on a GPU and with split experts, they take no biases")
                 : read_biases(device, a, p);
}

static tw_status moe(tw_context *context, const tw_moe_args *args, tw_kernel_choice *choice) {
    tw_moe_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_moe_args, precise), &a, sizeof a));
    TW_TRY(check_tensors(context->device, &a));
    TW_TRY(tw_check_kernel(context->device, a.kernel));
    if (a.kernel == TW_KERNEL_LIBRARY)
        return TW_FAIL(TW_UNSUPPORTED, "kernel: no library takes experts");
    if (a.kernel > TW_KERNEL_LIBRARY)
        return TW_FAIL(TW_UNSUPPORTED, "kernel: experts take GEMV or tiles");
    tw_moe_problem problem = {
        .x = tw_matrix_of(&a.x),
        .ids = tw_matrix_of(&a.ids),
        .weights = tw_matrix_of(&a.weights),
        .out = tw_matrix_of(&a.out),
        .shared_gate = tw_matrix_of(&a.shared_gate),
        .tokens = a.x.shape[0],
        .kernel = a.kernel,
        .precise = a.precise,
        .choice = choice,
        .stream = a.stream,
    };
    TW_TRY(read_banks(context->device, &a, problem.banks));
    TW_TRY(read_options(context->device, &a, &problem));
    if (a.split)
        TW_TRY(tw_check_split_sources(a.split, &a.out));
    problem.hidden = problem.banks[TW_ROUTED].down.rows;
    if (!problem.tokens)
        return TW_OK;
    return a.split ? tw_split_moe(context, a.split, &problem)
                   : context->backend->moe(context->self, &problem);
}

tw_status tw_moe(tw_context *context, const tw_moe_args *args) {
    return moe(context, args, NULL);
}

tw_status tw_explain_moe(tw_context *context, const tw_moe_args *args, tw_kernel_choice *choice) {
    tw_kernel_choice ours = TW_NO_CHOICE;
    TW_TRY(moe(context, args, &ours));
    return tw_write_choice(choice, &ours);
}
