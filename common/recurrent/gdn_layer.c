/* The GDN layer's entry point: checks the arguments, and finds the heads in the projections. */
#include <inttypes.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/recurrent/gdn.h"

enum { OWN_RULES = 12 };

/* The state pools and conv_weight give the sizes, so they are checked first. */
static tw_status check_tensors(tw_device device, const tw_gdn_layer_args *a, tw_gdn_problem *p) {
    const int64_t slots = a->state.shape[0], Hv = a->state.shape[1], V = a->state.shape[2];
    const int64_t C = a->conv_weight.shape[0], T = a->qkv.shape[0], any = TW_ANY_SIZE;
    const int64_t values = (int64_t)((uint64_t)Hv * (uint64_t)V);
    const bool kda = p->rule == TW_RULE_KDA; /* Its `a` is called f. It has no packed forms. */
    const bool has_z = kda || tw_given(&a->z), has_a = kda || tw_given(&a->a);
    const int64_t decays = kda ? (int64_t)((uint64_t)Hv * (uint64_t)a->state.shape[3]) : Hv;
    tw_tensor_rule rules[OWN_RULES + TW_BATCH_RULES] = {
        {"state",
         &a->state,
         TW_FLOATS,
         "[slots, Hv, V, K]",
         4,
         {any, any, any, any},
         .written = true},
        {"conv_weight", &a->conv_weight, TW_FLOATS, "[C, W]", 2, .shape = {any, any}},
        {"conv_state",
         &a->conv_state,
         TW_FLOATS,
         "[slots, C, L]",
         3,
         {slots, C, any},
         .written = true},
        {"qkv", &a->qkv, TW_FLOATS, has_z ? "[T, C]" : "[T, C + Hv V] without z", 2,
         .shape = {any, (int64_t)((uint64_t)C + (has_z ? 0 : (uint64_t)values))}},
        {"z", &a->z, TW_FLOATS, "[T, Hv V]", 2, {T, values}, .optional = !kda},
        {"b", &a->b, TW_FLOATS, has_a ? "[T, Hv]" : "[T, 2 Hv] without a", 2,
         .shape = {T, (int64_t)((uint64_t)Hv << !has_a)}},
        {kda ? "f" : "a",
         &a->a,
         TW_FLOATS,
         kda ? "[T, Hv K]" : "[T, Hv]",
         2,
         {T, decays},
         .optional = !kda},
        {"a_log", &a->a_log, TW_FLOATS, "[Hv]", 1, .shape = {Hv}},
        {"dt_bias", &a->dt_bias, TW_FLOATS, kda ? "[Hv K]" : "[Hv]", 1, {decays}, .optional = true},
        {"norm_weight", &a->norm_weight, TW_FLOATS, "[V]", 1, .shape = {V}},
        {"conv_bias", &a->conv_bias, TW_FLOATS, "[C]", 1, {C}, .optional = true},
        {"out", &a->out, TW_FLOATS, "[T, Hv V]", 2, {T, values}, .written = true},
    };
    if (a->out.rank == 4)
        rules[OWN_RULES - 1] = (tw_tensor_rule){
            "out", &a->out, TW_FLOATS, "[T, Hk, Hv / Hk, V]", 4, {T, any, any, V}, .written = true};
    p->sequences = tw_describe_batch(&a->batch, T, slots, false, &rules[OWN_RULES]);
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    return tw_check_size("qkv", "T", T, 0, TW_MAX_TOKENS);
}

static tw_status check_sizes(const tw_gdn_layer_args *a, tw_gdn_problem *p) {
    const int64_t Hv = a->state.shape[1], V = a->state.shape[2], K = a->state.shape[3];
    TW_TRY(tw_check_conv(&p->conv, "conv_weight", "conv_state"));
    TW_TRY(tw_check_size("state", "Hv", Hv, 1, TW_GDN_MAX_HEADS));
    TW_TRY(tw_check_size("state", "V", V, 1, TW_GDN_MAX_HEAD_DIM));
    TW_TRY(tw_check_size("state", "K", K, 1, TW_GDN_MAX_HEAD_DIM));
    const int64_t keys = a->conv_weight.shape[0] - Hv * V;
    if (keys <= 0 || keys % (2 * K))
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "conv_weight: expected C = 2 Hk K + Hv V = %" PRId64 " Hk + %" PRId64
                       ", got %" PRId64,
                       2 * K, Hv * V, a->conv_weight.shape[0]);
    if (a->pairing != TW_PAIRING_GROUPED && !(tw_given(&a->z) && tw_given(&a->a)))
        return TW_FAIL(TW_INVALID_ARGUMENT, "pairing: must be grouped without z or a");
    const int64_t Hk = keys / (2 * K);
    TW_TRY(tw_gdn_check(p, &a->batch, (tw_gdn_sizes){"conv_weight", "state", Hk, K, Hv, V}));
    if (a->out.rank == 4 && (a->out.shape[1] != Hk || a->out.shape[2] != Hv / Hk))
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "out: expected [T, Hk, Hv / Hk, V] with %" PRId64 " x %" PRId64
                       " heads, got %" PRId64 " x %" PRId64,
                       Hk, Hv / Hk, a->out.shape[1], a->out.shape[2]);
    return TW_OK;
}

/* Heads that start at column `first`, with `group` columns from one key head to the next and
 * `width` from one member to the next. */
static tw_heads interleaved(const tw_tensor *tensor, int64_t first, int64_t group, int64_t width) {
    const int64_t column = tw_byte_stride(tensor, 1);
    tw_heads heads = tw_key_heads(tensor, first * column, group * column);
    heads.member_stride = width * column;
    return heads;
}

/* Without z or a, the projections are packed as in Qwen3-Next, one key head after another. */
static void find_heads(const tw_gdn_layer_args *a, tw_gdn_problem *p) {
    const int64_t K = p->key_dim, V = p->value_dim, members = p->value_heads / p->key_heads;
    const bool packed = !tw_given(&a->z);
    const int64_t group = packed ? 2 * K + 2 * members * V : K, keys = p->key_heads * K;
    p->q = interleaved(&a->qkv, 0, group, 0);
    p->k = interleaved(&a->qkv, packed ? K : keys, group, 0);
    p->v = packed ? interleaved(&a->qkv, 2 * K, group, V)
                  : tw_heads_side_by_side(p, &a->qkv, 2 * keys, V);
    p->z = packed ? interleaved(&a->qkv, 2 * K + members * V, group, V)
                  : tw_heads_side_by_side(p, &a->z, 0, V);
    const bool has_a = tw_given(&a->a);
    p->beta = has_a ? tw_heads_side_by_side(p, &a->b, 0, 1) : interleaved(&a->b, 0, 2 * members, 1);
    p->g = has_a ? tw_heads_side_by_side(p, &a->a, 0, p->rule == TW_RULE_KDA ? K : 1)
                 : interleaved(&a->b, members, 2 * members, 1);
    if (a->out.rank == 4) {
        p->out = tw_key_heads(&a->out, 0, tw_byte_stride(&a->out, 1));
        p->out.member_stride = tw_byte_stride(&a->out, 2);
    } else {
        p->out = tw_heads_side_by_side(p, &a->out, 0, V);
    }
}

tw_status tw_run_delta_layer(tw_context *context, const tw_gdn_layer_args *a, tw_rule rule,
                             float lower_bound) {
    tw_gdn_problem p = {
        .op = TW_GDN_LAYER,
        .rule = rule,
        .lower_bound = lower_bound,
        .state = &a->state,
        .a_log = &a->a_log,
        .dt_bias = &a->dt_bias,
        .scale = a->scale,
        .pairing = a->pairing,
        .beta_activation = a->negative_eigenvalues ? TW_BETA_DOUBLE_SIGMOID : TW_BETA_SIGMOID,
        .l2norm = true,
        .precise = a->precise,
        .stream = a->stream,
        .conv = {&a->conv_weight, &a->conv_bias, &a->conv_state, TW_CONV_SILU},
    };
    TW_TRY(check_tensors(context->device, a, &p));
    TW_TRY(check_sizes(a, &p));
    TW_TRY(tw_read_norm(&a->norm_weight, a->eps, a->activation, &p.norm));
    find_heads(a, &p);
    return context->backend->gdn(context->self, &p);
}

tw_status tw_gdn_layer(tw_context *context, const tw_gdn_layer_args *args) {
    tw_gdn_layer_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_gdn_layer_args, precise), &a, sizeof a));
    return tw_run_delta_layer(context, &a, TW_RULE_GDN, 0);
}
