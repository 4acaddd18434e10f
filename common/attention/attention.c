/* The entry points tw_attention and tw_kv_append, which check the arguments once for every
 * backend. */
#include "common/attention/attention.h"

#include <math.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"

/* Gives the rule the shape of the first `rank` axes of `like`. */
static tw_tensor_rule shaped_like(const tw_tensor *like, int rank, tw_tensor_rule rule) {
    rule.rank = rank;
    memcpy(rule.shape, like->shape, sizeof rule.shape);
    return rule;
}

/* Within this range, the kernels' scale / softcap neither underflows nor overflows. */
#define LEAST_SOFTCAP 1e-9f
#define MOST_SOFTCAP 1e9f

static tw_status check_options(const tw_attention_args *a) {
    TW_TRY(tw_check_finite("scale", a->scale));
    if (a->window < 0)
        return TW_FAIL(TW_INVALID_ARGUMENT, "window: expected a positive number of keys, got %d",
                       a->window);
    if (a->window && !a->causal)
        return TW_FAIL(TW_INVALID_ARGUMENT, "window: needs causal");
    if (a->softcap != 0 && !(a->softcap >= LEAST_SOFTCAP && a->softcap <= MOST_SOFTCAP))
        return TW_FAIL(TW_INVALID_ARGUMENT, "softcap: expected a number from %g to %g, got %g",
                       LEAST_SOFTCAP, MOST_SOFTCAP, a->softcap);
    return TW_OK;
}

static tw_status check_attention(tw_device device, const tw_attention_args *a, tw_cache *cache) {
    const tw_kv_tokens tokens = {"q", &a->q, &a->cu_seqlens, "k", "v"};
    tw_tensor_rule rules[TW_CACHE_RULES + 6], *own = &rules[TW_CACHE_RULES];
    TW_TRY(tw_describe_cache(device, &a->cache, tokens, false, cache, rules));
    const tw_kv_sequences *s = &cache->sequences;
    const int rank = a->q.rank, heads = (int)a->q.shape[rank - 2];
    own[0] = shaped_like(&a->q, rank, (tw_tensor_rule){"q", &a->q, ~0u});
    own[1] = shaped_like(
        &a->q, rank, (tw_tensor_rule){"out", &a->out, TW_FLOATS, "[..., H, Dv]", .written = true});
    own[1].shape[rank - 1] = cache->value_dim;
    own[2] = shaped_like(&a->q, rank - 1,
                         (tw_tensor_rule){"lse", &a->lse, 1 << TW_FLOAT32, "[..., H]",
                                          .optional = true, .written = true});
    own[3] = tw_head_scale_rule("q_scale", &a->q_scale, cache->heads);
    own[4] = a->cache.k.rank == 4 ? (tw_tensor_rule){.axes = "[N, M P]", 2, {s->count, s->room}}
                                  : (tw_tensor_rule){.axes = "[S]", 1, {s->room}};
    own[4].name = "key_mask";
    own[4].tensor = &a->key_mask;
    own[4].dtypes = TW_FLAGS;
    own[4].optional = true;
    own[5] = (tw_tensor_rule){"sinks", &a->sinks, TW_FLOATS, "[H]", 1, {heads}, .optional = true};
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));

    if (heads % cache->heads)
        return TW_FAIL(TW_INVALID_ARGUMENT, "q: expected a multiple of Hkv = %d heads, got %d",
                       cache->heads, heads);
    if (tw_given(&a->q_scale) && a->q.dtype != TW_FLOAT8_E4M3)
        return TW_FAIL(TW_INVALID_ARGUMENT, "q_scale: needs q in FP8");
    TW_TRY(check_options(a));
    return tw_check_cache(&a->cache, tokens, cache);
}

tw_status tw_attention(tw_context *context, const tw_attention_args *args) {
    tw_attention_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_attention_args, causal), &a, sizeof a));
    tw_cache cache;
    TW_TRY(check_attention(context->device, &a, &cache));
    const tw_attention_problem problem = {
        .q = tw_head_rows_of(&a.q, &a.q_scale),
        .out = tw_head_plane_of(&a.out, a.q.rank),
        .lse = tw_head_plane_of(&a.lse, a.q.rank),
        .cache = cache,
        .key_mask = tw_matrix_of(&a.key_mask),
        .sinks = tw_matrix_of(&a.sinks),
        .window = a.window,
        .softcap = a.softcap,
        .group = (int)a.q.shape[a.q.rank - 2] / cache.heads,
        .scale = a.scale == 0 ? 1 / sqrtf((float)cache.dim) : a.scale,
        .causal = a.causal,
        .stream = a.stream,
    };
    return context->backend->attention(context->self, &problem);
}

tw_status tw_kv_append(tw_context *context, const tw_kv_append_args *args) {
    tw_kv_append_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_kv_append_args, cache), &a, sizeof a));
    const tw_kv_tokens tokens = {"new_k", &a.new_k, &a.cu_seqlens, "k", "v"};
    tw_append_problem problem = {.stream = a.stream};
    tw_tensor_rule rules[TW_CACHE_RULES + 2], *own = &rules[TW_CACHE_RULES];
    TW_TRY(tw_describe_cache(context->device, &a.cache, tokens, true, &problem.cache, rules));
    const int rank = a.new_k.rank;
    own[0] = shaped_like(&a.new_k, rank,
                         (tw_tensor_rule){"new_k", &a.new_k, TW_FLOATS, "[..., Hkv, D]"});
    own[0].shape[rank - 2] = problem.cache.heads;
    own[1] = shaped_like(&a.new_k, rank,
                         (tw_tensor_rule){"new_v", &a.new_v, TW_FLOATS, "[..., Hkv, Dv]"});
    own[1].shape[rank - 1] = problem.cache.value_dim;
    TW_TRY(tw_check_tensors(context->device, rules, TW_COUNT(rules)));
    TW_TRY(tw_check_cache(&a.cache, tokens, &problem.cache));
    problem.new_k = tw_head_plane_of(&a.new_k, rank);
    problem.new_v = tw_head_plane_of(&a.new_v, rank);
    return context->backend->kv_append(context->self, &problem);
}
