/* The entry points tw_gdn_prefill and tw_gdn_decode, which check the arguments once for every
 * backend. */
#include "common/recurrent/gdn.h"

#include <inttypes.h>
#include <math.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"

tw_status tw_check_cpu_context(const tw_context *context, const char *rule) {
    TW_TRY(tw_check_context(context));
    return context->device.type == TW_DEVICE_CPU
               ? TW_OK
               : TW_FAIL(TW_UNSUPPORTED, "context: only the CPU has kernels for %s", rule);
}

static tw_status check_options(const tw_gdn_problem *p) {
    if (tw_given(p->dt_bias) && !tw_given(p->a_log))
        return TW_FAIL(TW_INVALID_ARGUMENT, "dt_bias: needs a_log, which was not given");
    TW_TRY(tw_check_finite("scale", p->scale));
    TW_TRY(tw_check_finite("lower_bound", p->lower_bound));
    if (p->lower_bound > 0)
        return TW_FAIL(TW_INVALID_ARGUMENT, "lower_bound: expected a negative number, got %g",
                       p->lower_bound);
    if (p->lower_bound != 0 && !tw_given(p->a_log))
        return TW_FAIL(TW_INVALID_ARGUMENT, "lower_bound: needs a_log, which was not given");
    TW_TRY(tw_check_enum("pairing", "tw_head_pairing", p->pairing, TW_PAIRING_TILED));
    TW_TRY(tw_check_enum("beta_activation", "tw_beta_activation", p->beta_activation,
                         TW_BETA_DOUBLE_SIGMOID));
    return TW_OK;
}

tw_status tw_gdn_check(tw_gdn_problem *p, const tw_batch *batch, tw_gdn_sizes s) {
    TW_TRY(tw_check_size(s.keys, "Hk", s.key_heads, 1, TW_GDN_MAX_HEADS));
    TW_TRY(tw_check_size(s.keys, "K", s.key_dim, 1, TW_GDN_MAX_HEAD_DIM));
    TW_TRY(tw_check_size(s.values, "Hv", s.value_heads, 1, TW_GDN_MAX_HEADS));
    TW_TRY(tw_check_size(s.values, "V", s.value_dim, 1, TW_GDN_MAX_HEAD_DIM));
    if (s.value_heads % s.key_heads)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "%s: expected Hv to be a multiple of Hk = %" PRId64 ", got %" PRId64,
                       s.values, s.key_heads, s.value_heads);
    TW_TRY(tw_check_batch(batch, &p->sequences));
    TW_TRY(check_options(p));
    p->key_heads = (int)s.key_heads;
    p->key_dim = (int)s.key_dim;
    p->value_heads = (int)s.value_heads;
    p->value_dim = (int)s.value_dim;
    if (p->scale == 0)
        p->scale = (float)(1 / sqrt(p->key_dim));
    return TW_OK;
}

tw_heads tw_key_heads(const tw_tensor *tensor, int64_t first, int64_t step) {
    return (tw_heads){
        .data = tensor->data ? (char *)tensor->data + first : NULL,
        .dtype = tensor->dtype,
        .token_stride = tw_byte_stride(tensor, 0),
        .key_head_stride = step,
        .column_stride = tw_byte_stride(tensor, tensor->rank - 1),
    };
}

tw_heads tw_value_heads(const tw_gdn_problem *p, const tw_tensor *tensor, int64_t first,
                        int64_t step) {
    tw_heads heads = tw_key_heads(tensor, first, tw_gdn_value_head(p, 1, 0) * step);
    heads.member_stride = tw_gdn_value_head(p, 0, 1) * step;
    return heads;
}

tw_heads tw_heads_side_by_side(const tw_gdn_problem *p, const tw_tensor *tensor, int64_t first,
                               int64_t width) {
    const int64_t column = tw_byte_stride(tensor, 1);
    return tw_value_heads(p, tensor, first * column, width * column);
}

tw_heads tw_heads_on_axis_1(const tw_gdn_problem *p, const tw_tensor *tensor) {
    return tw_value_heads(p, tensor, 0, tw_byte_stride(tensor, 1));
}

tw_status tw_run_delta_rule(tw_context *context, const tw_gdn_args *a, tw_gdn_op op, tw_rule rule,
                            float lower_bound) {
    /* Checked first: no memory could hold the other tensors if T is too large. */
    if (a->q.rank == 3)
        TW_TRY(tw_check_size("q", "T", a->q.shape[0], 0, TW_MAX_TOKENS));

    const int64_t T = a->q.shape[0], Hk = a->q.shape[1], K = a->q.shape[2];
    const int64_t Hv = a->v.shape[1], V = a->v.shape[2], any = TW_ANY_SIZE;
    const bool kda = rule == TW_RULE_KDA;
    const int64_t decays = kda ? (int64_t)((uint64_t)Hv * (uint64_t)K) : Hv;
    tw_tensor_rule rules[9 + TW_BATCH_RULES] = {
        {"q", &a->q, TW_FLOATS, "[T, Hk, K]", 3, .shape = {any, any, any}},
        {"k", &a->k, TW_FLOATS, "[T, Hk, K]", 3, .shape = {T, Hk, K}},
        {"v", &a->v, TW_FLOATS, "[T, Hv, V]", 3, .shape = {T, any, any}},
        {"g", &a->g, TW_FLOATS, kda ? "[T, Hv, K]" : "[T, Hv]", 2 + kda, .shape = {T, Hv, K}},
        {"beta", &a->beta, TW_FLOATS, "[T, Hv]", 2, .shape = {T, Hv}},
        {"state", &a->state, TW_FLOATS, "[slots, Hv, V, K]", 4, {any, Hv, V, K}, .written = true},
        {"out", &a->out, TW_FLOATS, "[T, Hv, V]", 3, {T, Hv, V}, .written = true, &a->v},
        {"a_log", &a->a_log, TW_FLOATS, "[Hv]", 1, {Hv}, .optional = true},
        {"dt_bias", &a->dt_bias, TW_FLOATS, kda ? "[Hv K]" : "[Hv]", 1, {decays}, .optional = true},
    };
    tw_gdn_problem p = {
        .op = op,
        .rule = rule,
        .lower_bound = lower_bound,
        .state = &a->state,
        .a_log = &a->a_log,
        .dt_bias = &a->dt_bias,
        .sequences =
            tw_describe_batch(&a->batch, T, a->state.shape[0], op == TW_GDN_DECODE, &rules[9]),
        .scale = a->scale,
        .pairing = a->pairing,
        .beta_activation = a->beta_activation,
        .l2norm = a->l2norm,
        .precise = a->precise,
        .stream = a->stream,
    };
    TW_TRY(tw_check_tensors(context->device, rules, TW_COUNT(rules)));
    TW_TRY(tw_gdn_check(&p, &a->batch, (tw_gdn_sizes){"q", "v", Hk, K, Hv, V}));
    p.q = tw_key_heads(&a->q, 0, tw_byte_stride(&a->q, 1));
    p.k = tw_key_heads(&a->k, 0, tw_byte_stride(&a->k, 1));
    p.v = tw_heads_on_axis_1(&p, &a->v);
    p.g = tw_heads_on_axis_1(&p, &a->g);
    p.beta = tw_heads_on_axis_1(&p, &a->beta);
    p.out = tw_heads_on_axis_1(&p, &a->out);
    return context->backend->gdn(context->self, &p);
}

static tw_status run_delta_rule(tw_context *context, const tw_gdn_args *args, tw_gdn_op op) {
    tw_gdn_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_gdn_args, precise), &a, sizeof a));
    return tw_run_delta_rule(context, &a, op, TW_RULE_GDN, 0);
}

tw_status tw_gdn_prefill(tw_context *context, const tw_gdn_args *args) {
    return run_delta_rule(context, args, TW_GDN_PREFILL);
}

tw_status tw_gdn_decode(tw_context *context, const tw_gdn_args *args) {
    return run_delta_rule(context, args, TW_GDN_DECODE);
}
