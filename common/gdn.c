/* The delta rule's entry point: checks the arguments once, for every backend. */
#include <inttypes.h>
#include <math.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/tensor.h"

static int64_t count_sequences(const tw_gdn_prefill_args *a) {
    return tw_given(&a->cu_seqlens) ? tw_max(a->cu_seqlens.shape[0], 1) - 1 : 1;
}

static tw_status check_tensors(tw_device device, const tw_gdn_prefill_args *a) {
    const int64_t T = a->q.shape[0], Hk = a->q.shape[1], K = a->q.shape[2];
    const int64_t Hv = a->v.shape[1], V = a->v.shape[2], N = count_sequences(a);
    const int64_t any = TW_ANY_SIZE;
    const tw_tensor_rule rules[] = {
        {"q", &a->q, TW_FLOATS, "[T, Hk, K]", 3, .shape = {any, any, any}},
        {"k", &a->k, TW_FLOATS, "[T, Hk, K]", 3, .shape = {T, Hk, K}},
        {"v", &a->v, TW_FLOATS, "[T, Hv, V]", 3, .shape = {T, any, any}},
        {"g", &a->g, TW_FLOATS, "[T, Hv]", 2, .shape = {T, Hv}},
        {"beta", &a->beta, TW_FLOATS, "[T, Hv]", 2, .shape = {T, Hv}},
        {"state", &a->state, TW_FLOATS, "[slots, Hv, V, K]", 4, {any, Hv, V, K}, .written = true},
        {"out", &a->out, TW_FLOATS, "[T, Hv, V]", 3, {T, Hv, V}, .written = true, &a->v},
        {"cu_seqlens", &a->cu_seqlens, TW_INDICES, "[N + 1]", 1, {N + 1}, .optional = true},
        {"slots", &a->slots, TW_INDICES, "[N]", 1, {N}, .optional = true},
        {"has_state", &a->has_state, TW_FLAGS, "[N]", 1, {N}, .optional = true},
        {"a_log", &a->a_log, TW_FLOATS, "[Hv]", 1, {Hv}, .optional = true},
        {"dt_bias", &a->dt_bias, TW_FLOATS, "[Hv]", 1, {Hv}, .optional = true},
    };
    return tw_check_tensors(device, rules, TW_COUNT(rules));
}

static tw_status check_sizes(const tw_gdn_prefill_args *a) {
    const int64_t Hk = a->q.shape[1], Hv = a->v.shape[1], N = count_sequences(a);
    TW_TRY(tw_check_size("q", "Hk", Hk, 1, TW_GDN_MAX_HEADS));
    TW_TRY(tw_check_size("q", "K", a->q.shape[2], 1, TW_GDN_MAX_HEAD_DIM));
    TW_TRY(tw_check_size("v", "Hv", Hv, 1, TW_GDN_MAX_HEADS));
    TW_TRY(tw_check_size("v", "V", a->v.shape[2], 1, TW_GDN_MAX_HEAD_DIM));
    TW_TRY(tw_check_size("cu_seqlens", "N", N, 0, TW_MAX_SEQUENCES));
    if (Hv % Hk)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "v: expected Hv to be a multiple of Hk = %" PRId64 ", got %" PRId64, Hk, Hv);
    if (!tw_given(&a->slots) && a->state.shape[0] < N)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "state: expected a slot for each of %" PRId64 " sequences, got %" PRId64, N,
                       a->state.shape[0]);
    return TW_OK;
}

static tw_status check_options(const tw_gdn_prefill_args *a) {
    if (tw_given(&a->dt_bias) && !tw_given(&a->a_log))
        return TW_FAIL(TW_INVALID_ARGUMENT, "dt_bias: needs a_log, which was not given");
    if (a->pad_slot != 0 && !a->has_pad_slot)
        return TW_FAIL(TW_INVALID_ARGUMENT, "pad_slot: needs has_pad_slot, which was not set");
    if (!isfinite(a->scale))
        return TW_FAIL(TW_INVALID_ARGUMENT, "scale: expected a finite number, got %g", a->scale);
    if ((unsigned)a->pairing > TW_PAIRING_TILED)
        return TW_FAIL(TW_INVALID_ARGUMENT, "pairing: expected a tw_head_pairing, got %d",
                       (int)a->pairing);
    if ((unsigned)a->beta_activation > TW_BETA_DOUBLE_SIGMOID)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "beta_activation: expected a tw_beta_activation, got %d",
                       (int)a->beta_activation);
    return TW_OK;
}

tw_status tw_gdn_prefill(tw_context *context, const tw_gdn_prefill_args *args) {
    tw_gdn_problem problem;
    tw_gdn_prefill_args *a = &problem.args;
    TW_TRY(tw_check_context(context));
    if (!context->backend->gdn_prefill)
        return TW_FAIL(TW_UNSUPPORTED, "context: gdn_prefill runs on the CPU only");
    TW_TRY(
        tw_read_struct("args", args, TW_SIZE_THROUGH(tw_gdn_prefill_args, precise), a, sizeof *a));
    if (a->q.rank == 3) /* First, since no memory could hold the other tensors of such a call. */
        TW_TRY(tw_check_size("q", "T", a->q.shape[0], 0, TW_MAX_TOKENS));
    TW_TRY(check_tensors(context->device, a));
    TW_TRY(check_sizes(a));
    TW_TRY(check_options(a));

    problem.key_heads = (int)a->q.shape[1];
    problem.key_dim = (int)a->q.shape[2];
    problem.value_heads = (int)a->v.shape[1];
    problem.value_dim = (int)a->v.shape[2];
    problem.batch = (tw_batch){
        .cu_seqlens = &a->cu_seqlens,
        .slots = &a->slots,
        .has_state = &a->has_state,
        .tokens = a->q.shape[0],
        .sequences = count_sequences(a),
        .pool_slots = a->state.shape[0],
        .pad_slot = a->has_pad_slot ? a->pad_slot : -1,
    };
    if (a->scale == 0)
        a->scale = (float)(1 / sqrt(problem.key_dim));
    return context->backend->gdn_prefill(context->self, &problem);
}
