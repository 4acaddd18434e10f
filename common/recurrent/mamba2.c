/* The entry points of Mamba-2, which check the arguments once for every backend. Its problem is
 * GDN's, with groups as key heads, q = c, k = b and v = x. Both gates come from dt. */
#include <tilewright/mamba2.h>

#include <inttypes.h>
#include <math.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/recurrent/gdn.h"

_Static_assert(TW_MAMBA2_MAX_HEAD_DIM <= TW_GDN_MAX_HEAD_DIM, "it shares GDN's buffers");

static tw_status check_heads(const char *name, int64_t H, int64_t P) {
    TW_TRY(tw_check_size(name, "H", H, 1, TW_MAMBA2_MAX_HEADS));
    return tw_check_size(name, "P", P, 1, TW_MAMBA2_MAX_HEAD_DIM);
}

/* Checks what is left once H, P and N have passed, and stores the sizes. */
static tw_status check_problem(tw_gdn_problem *p, const tw_batch *batch, tw_gdn_sizes s) {
    TW_TRY(tw_check_size(s.keys, "G", s.key_heads, 1, TW_MAMBA2_MAX_HEADS));
    if (s.value_heads % s.key_heads)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "%s: expected H to be a multiple of G = %" PRId64 ", got %" PRId64, s.values,
                       s.key_heads, s.value_heads);
    if (!(p->mamba2.dt_min >= 0 && isfinite(p->mamba2.dt_min)))
        return TW_FAIL(TW_INVALID_ARGUMENT, "dt_min: expected 0 or a positive number, got %g",
                       p->mamba2.dt_min);
    if (p->mamba2.dt_max == 0)
        p->mamba2.dt_max = INFINITY;
    if (!(p->mamba2.dt_max >= p->mamba2.dt_min))
        return TW_FAIL(TW_INVALID_ARGUMENT, "dt_max: expected at least dt_min = %g, got %g",
                       p->mamba2.dt_min, p->mamba2.dt_max);
    p->rule = TW_RULE_MAMBA2;
    p->scale = 1;
    return tw_gdn_check(p, batch, s);
}

static tw_status run_scan(tw_context *context, const tw_mamba2_args *args, tw_gdn_op op) {
    tw_mamba2_args a;
    TW_TRY(tw_check_cpu_context(context, "Mamba-2"));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_mamba2_args, precise), &a, sizeof a));
    const int64_t T = a.x.shape[0], H = a.x.shape[1], P = a.x.shape[2];
    const int64_t G = a.b.shape[1], N = a.b.shape[2], any = TW_ANY_SIZE;
    tw_tensor_rule rules[9 + TW_BATCH_RULES] = {
        {"x", &a.x, TW_FLOATS, "[T, H, P]", 3, .shape = {any, any, any}},
        {"dt", &a.dt, TW_FLOATS, "[T, H]", 2, .shape = {T, H}},
        {"b", &a.b, TW_FLOATS, "[T, G, N]", 3, .shape = {T, any, any}},
        {"c", &a.c, TW_FLOATS, "[T, G, N]", 3, .shape = {T, G, N}},
        {"state", &a.state, TW_FLOATS, "[slots, H, P, N]", 4, {any, H, P, N}, .written = true},
        {"out", &a.out, TW_FLOATS, "[T, H, P]", 3, {T, H, P}, .written = true, &a.x},
        {"a_log", &a.a_log, TW_FLOATS, "[H]", 1, .shape = {H}},
        {"dt_bias", &a.dt_bias, TW_FLOATS, "[H]", 1, {H}, .optional = true},
        {"d", &a.d, TW_FLOATS, "[H]", 1, {H}, .optional = true},
    };
    tw_gdn_problem p = {
        .op = op,
        .state = &a.state,
        .a_log = &a.a_log,
        .dt_bias = &a.dt_bias,
        .sequences =
            tw_describe_batch(&a.batch, T, a.state.shape[0], op == TW_GDN_DECODE, &rules[9]),
        .mamba2 = {.dt_min = a.dt_min, .dt_max = a.dt_max},
        .precise = a.precise,
        .stream = a.stream,
    };
    TW_TRY(tw_check_tensors(context->device, rules, TW_COUNT(rules)));
    TW_TRY(tw_check_size("x", "T", T, 0, TW_MAX_TOKENS));
    TW_TRY(check_heads("x", H, P));
    TW_TRY(tw_check_size("b", "N", N, 1, TW_MAMBA2_MAX_HEAD_DIM));
    TW_TRY(check_problem(&p, &a.batch, (tw_gdn_sizes){"b", "x", G, N, H, P}));
    p.mamba2.skip = tw_matrix_of(&a.d);
    p.q = tw_key_heads(&a.c, 0, tw_byte_stride(&a.c, 1));
    p.k = tw_key_heads(&a.b, 0, tw_byte_stride(&a.b, 1));
    p.v = tw_heads_on_axis_1(&p, &a.x);
    p.g = p.beta = tw_heads_on_axis_1(&p, &a.dt);
    p.out = tw_heads_on_axis_1(&p, &a.out);
    return context->backend->gdn(context->self, &p);
}

tw_status tw_mamba2_prefill(tw_context *context, const tw_mamba2_args *args) {
    return run_scan(context, args, TW_GDN_PREFILL);
}

tw_status tw_mamba2_decode(tw_context *context, const tw_mamba2_args *args) {
    return run_scan(context, args, TW_GDN_DECODE);
}

/* The state pools and conv_weight give the sizes, so they are checked first. */
static tw_status check_layer_tensors(tw_device device, const tw_mamba2_layer_args *a,
                                     tw_gdn_problem *p) {
    enum { OWN_RULES = 12 };
    const int64_t slots = a->state.shape[0], H = a->state.shape[1], any = TW_ANY_SIZE;
    const int64_t C = a->conv_weight.shape[0], T = a->xbc.shape[0];
    const int64_t inner = (int64_t)((uint64_t)H * (uint64_t)a->state.shape[2]);
    const tw_tensor *state = &a->state, *windows = &a->conv_state;
    tw_tensor_rule rules[OWN_RULES + TW_BATCH_RULES] = {
        {"state", state, TW_FLOATS, "[slots, H, P, N]", 4, {any, any, any, any}, .written = true},
        {"conv_weight", &a->conv_weight, TW_FLOATS, "[C, W]", 2, .shape = {any, any}},
        {"conv_state", windows, TW_FLOATS, "[slots, C, L]", 3, {slots, C, any}, .written = true},
        {"xbc", &a->xbc, TW_FLOATS, "[T, C]", 2, .shape = {any, C}},
        {"z", &a->z, TW_FLOATS, "[T, H P]", 2, .shape = {T, inner}},
        {"dt", &a->dt, TW_FLOATS, "[T, H]", 2, .shape = {T, H}},
        {"a_log", &a->a_log, TW_FLOATS, "[H]", 1, .shape = {H}},
        {"dt_bias", &a->dt_bias, TW_FLOATS, "[H]", 1, {H}, .optional = true},
        {"d", &a->d, TW_FLOATS, "[H]", 1, {H}, .optional = true},
        {"norm_weight", &a->norm_weight, TW_FLOATS, "[H P]", 1, {inner}, .optional = true},
        {"conv_bias", &a->conv_bias, TW_FLOATS, "[C]", 1, {C}, .optional = true},
        {"out", &a->out, TW_FLOATS, "[T, H P]", 2, {T, inner}, .written = true},
    };
    p->sequences = tw_describe_batch(&a->batch, T, slots, false, &rules[OWN_RULES]);
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    return tw_check_size("xbc", "T", T, 0, TW_MAX_TOKENS);
}

static tw_status check_layer_sizes(const tw_mamba2_layer_args *a, tw_gdn_problem *p) {
    const int64_t H = a->state.shape[1], P = a->state.shape[2], N = a->state.shape[3];
    TW_TRY(tw_check_conv(&p->conv, "conv_weight", "conv_state"));
    TW_TRY(check_heads("state", H, P));
    TW_TRY(tw_check_size("state", "N", N, 1, TW_MAMBA2_MAX_HEAD_DIM));
    const int64_t keys = a->conv_weight.shape[0] - H * P;
    if (keys <= 0 || keys % (2 * N))
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "conv_weight: expected C = H P + 2 G N = %" PRId64 " + %" PRId64
                       " G, got %" PRId64,
                       H * P, 2 * N, a->conv_weight.shape[0]);
    return check_problem(p, &a->batch,
                         (tw_gdn_sizes){"conv_weight", "state", keys / (2 * N), N, H, P});
}

static tw_status read_layer_norm(const tw_mamba2_layer_args *a, tw_gdn_problem *p) {
    const int inner = p->value_heads * p->value_dim;
    p->mamba2.norm_groups = a->norm_groups ? a->norm_groups : p->key_heads;
    p->mamba2.norm_before_gate = a->norm_before_gate;
    if (p->mamba2.norm_groups < 0 || inner % p->mamba2.norm_groups)
        return TW_FAIL(TW_INVALID_ARGUMENT, "norm_groups: expected a divisor of H P = %d, got %d",
                       inner, p->mamba2.norm_groups);
    return tw_read_norm(&a->norm_weight, a->eps, TW_GATE_SILU, &p->norm);
}

tw_status tw_mamba2_layer(tw_context *context, const tw_mamba2_layer_args *args) {
    tw_mamba2_layer_args a;
    TW_TRY(tw_check_cpu_context(context, "Mamba-2"));
    TW_TRY(
        tw_read_struct("args", args, TW_SIZE_THROUGH(tw_mamba2_layer_args, precise), &a, sizeof a));
    tw_gdn_problem p = {
        .op = TW_GDN_LAYER,
        .state = &a.state,
        .a_log = &a.a_log,
        .dt_bias = &a.dt_bias,
        .mamba2 = {.dt_min = a.dt_min, .dt_max = a.dt_max},
        .precise = a.precise,
        .stream = a.stream,
        .conv = {&a.conv_weight, &a.conv_bias, &a.conv_state, TW_CONV_SILU},
    };
    TW_TRY(check_layer_tensors(context->device, &a, &p));
    TW_TRY(check_layer_sizes(&a, &p));
    TW_TRY(read_layer_norm(&a, &p));
    p.mamba2.skip = tw_matrix_of(&a.d);
    const int64_t column = tw_byte_stride(&a.xbc, 1), group = p.key_dim * column;
    const int64_t first_group = column * p.value_heads * p.value_dim;
    p.v = tw_heads_side_by_side(&p, &a.xbc, 0, p.value_dim);
    p.k = tw_key_heads(&a.xbc, first_group, group);
    p.q = tw_key_heads(&a.xbc, first_group + p.key_heads * group, group);
    p.g = p.beta = tw_heads_on_axis_1(&p, &a.dt);
    p.z = tw_heads_side_by_side(&p, &a.z, 0, p.value_dim);
    p.out = tw_heads_side_by_side(&p, &a.out, 0, p.value_dim);
    return context->backend->gdn(context->self, &p);
}
