/* The entry point tw_qk_rope, which checks the arguments once for every backend. */
#include "common/attention/rope.h"

#include <inttypes.h>

#include "common/backend.h"
#include "common/dense/norm.h"
#include "common/error.h"
#include "common/integers.h"

/* Checks the tensors from whose sizes the others' shapes are derived. */
static tw_status check_sizes(tw_device device, const tw_qk_rope_args *a) {
    const int64_t any = TW_ANY_SIZE, T = a->q.shape[0], D = a->q.shape[2];
    const tw_tensor_rule rules[] = {
        {"q", &a->q, TW_FLOATS, "[T, H, D]", 3, .shape = {any, any, any}},
        {"k", &a->k, TW_FLOATS, "[T, Hkv, D]", 3, .shape = {T, any, D}},
        {"inv_freq", &a->inv_freq, TW_FLOATS, "[R / 2]", 1, .shape = {any}},
    };
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    TW_TRY(tw_check_size("q", "D", D, 1, TW_ROPE_MAX_DIM));
    TW_TRY(tw_check_size("q", "H", a->q.shape[1], 1, TW_ATTENTION_MAX_HEADS));
    TW_TRY(tw_check_size("k", "Hkv", a->k.shape[1], 1, TW_ATTENTION_MAX_HEADS));
    TW_TRY(tw_check_size("q", "T", T, 0,
                         TW_ATTENTION_MAX_ROWS / tw_max(a->q.shape[1], a->k.shape[1])));
    if (a->inv_freq.shape[0] > D / 2)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "inv_freq: expected at most D / 2 = %" PRId64 " frequencies, got %" PRId64,
                       D / 2, a->inv_freq.shape[0]);
    return TW_OK;
}

static tw_status read_sections(const tw_qk_rope_args *a, tw_rope_problem *p) {
    const int count = a->section_count;
    TW_TRY(tw_check_size("sections", "section_count", count, 0, TW_ROPE_MAX_SECTIONS));
    if (!count && (a->interleaved_sections || a->positions.rank == 2))
        return TW_FAIL(TW_INVALID_ARGUMENT, "sections: is needed for %s",
                       a->interleaved_sections ? "interleaved_sections"
                                               : "positions with two axes");
    int64_t sum = 0;
    for (int s = 0; s < TW_ROPE_MAX_SECTIONS; sum += a->sections[s++])
        if (a->sections[s] < 0 || (s >= count && a->sections[s]))
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "sections: expected %d sizes that are not negative, got %d at index %d",
                           count, a->sections[s], s);
    if (a->interleaved_sections) {
        for (int s = 1; s < count; s++)
            for (int pair = s; pair < p->pairs && pair / count < a->sections[s]; pair += count)
                p->section_of[pair] = (uint8_t)s;
        return TW_OK;
    }
    if (count && sum != p->pairs)
        return TW_FAIL(TW_INVALID_ARGUMENT, "sections: expected a sum of R / 2 = %d, got %" PRId64,
                       p->pairs, sum);
    for (int s = 0, first = 0; s < count; first += a->sections[s++])
        memset(&p->section_of[first], s, (size_t)a->sections[s]);
    return TW_OK;
}

/* Refuses the arguments that mean nothing without a cache. */
static tw_status check_no_cache(const tw_qk_rope_args *a) {
    const tw_kv_cache *c = &a->cache;
    const tw_tensor_rule unused[] = {
        {"v", &a->v},
        {"cu_seqlens", &a->cu_seqlens},
        {"v_cache", &c->v},
        {"k_block_scales", &c->k_block_scales},
        {"v_block_scales", &c->v_block_scales},
        {"k_scale", &c->k_scale},
        {"v_scale", &c->v_scale},
        {"cu_seqlens_k", &c->cu_seqlens_k},
        {"page_table", &c->page_table},
        {"lengths", &c->lengths},
    };
    for (int i = 0; i < TW_COUNT(unused); i++)
        if (tw_is_present(unused[i].tensor))
            return TW_FAIL(TW_INVALID_ARGUMENT, "%s: needs k_cache", unused[i].name);
    return TW_OK;
}

static tw_status check_tensors(tw_device device, const tw_qk_rope_args *a, tw_rope_problem *p) {
    enum { OWN_RULES = 9 };
    const int64_t T = p->tokens, H = p->q.count, Hkv = p->k.count, D = p->dim;
    const bool by_section = a->positions.rank == 2;
    tw_tensor_rule rules[OWN_RULES + TW_CACHE_RULES] = {
        {"q", &a->q, TW_FLOATS, "[T, H, D]", 3, .shape = {T, H, D}},
        {"k", &a->k, TW_FLOATS, "[T, Hkv, D]", 3, .shape = {T, Hkv, D}},
        {"inv_freq", &a->inv_freq, TW_FLOATS, "[R / 2]", 1, .shape = {p->pairs}},
        {"positions", &a->positions, TW_INDICES, by_section ? "[sections, T]" : "[T]",
         1 + by_section, .shape = {by_section ? a->section_count : T, T}},
        {"q_out", &a->q_out, TW_FLOATS, "[T, H, D]", 3, .shape = {T, H, D}, .written = true,
         .in_place_of = &a->q},
        {"k_out", &a->k_out, TW_FLOATS, "[T, Hkv, D]", 3, .shape = {T, Hkv, D}, .written = true,
         .in_place_of = &a->k},
        {"q_weight", &a->q_weight, TW_FLOATS, "[D]", 1, .shape = {D}, .optional = true},
        {"k_weight", &a->k_weight, TW_FLOATS, "[D]", 1, .shape = {D}, .optional = true},
        {"v", &a->v, TW_FLOATS, "[T, Hkv, Dv]", 3, .shape = {T, Hkv, D}, .optional = !p->appends},
    };
    if (!p->appends) {
        TW_TRY(check_no_cache(a));
        return tw_check_tensors(device, rules, OWN_RULES);
    }
    const tw_kv_tokens tokens = {"k", &a->k, &a->cu_seqlens, "k_cache", "v_cache"};
    tw_cache *cache = &p->append.cache;
    TW_TRY(tw_describe_cache(device, &a->cache, tokens, true, cache, &rules[OWN_RULES]));
    if (cache->heads != Hkv)
        return TW_FAIL(TW_INVALID_ARGUMENT, "k_cache: expected Hkv = %" PRId64 " heads, got %d",
                       Hkv, cache->heads);
    rules[OWN_RULES - 1].shape[2] = cache->value_dim;
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    return tw_check_cache(&a->cache, tokens, cache);
}

static tw_rope_heads heads_of(const tw_tensor *x, const tw_tensor *out, const tw_tensor *weight) {
    return (tw_rope_heads){tw_head_plane_of(x, 3), tw_head_plane_of(out, 3), tw_matrix_of(weight),
                           (int)x->shape[1]};
}

tw_status tw_qk_rope(tw_context *context, const tw_qk_rope_args *args) {
    tw_qk_rope_args a;
    TW_TRY(tw_check_context(context));
    TW_TRY(
        tw_read_struct("args", args, TW_SIZE_THROUGH(tw_qk_rope_args, interleaved), &a, sizeof a));
    TW_TRY(check_sizes(context->device, &a));
    tw_rope_problem p = {
        .q.count = (int)a.q.shape[1],
        .k.count = (int)a.k.shape[1],
        .tokens = a.q.shape[0],
        .dim = (int)a.q.shape[2],
        .pairs = (int)a.inv_freq.shape[0],
        .weight_offset = a.weight_offset,
        .attention_factor = a.attention_factor == 0 ? 1 : a.attention_factor,
        .interleaved = a.interleaved,
        .appends = tw_is_present(&a.cache.k),
        .append.stream = a.stream,
        .stream = a.stream,
    };
    TW_TRY(read_sections(&a, &p));
    TW_TRY(check_tensors(context->device, &a, &p));
    tw_norm norm;
    TW_TRY(tw_read_norm(&a.q_weight, a.eps, TW_GATE_SILU, &norm));
    TW_TRY(tw_check_finite("weight_offset", a.weight_offset));
    TW_TRY(tw_check_finite("attention_factor", a.attention_factor));
    p.eps = norm.eps;
    p.q = heads_of(&a.q, &a.q_out, &a.q_weight);
    p.k = heads_of(&a.k, &a.k_out, &a.k_weight);
    p.positions = tw_matrix_of(&a.positions);
    p.inv_freq = tw_matrix_of(&a.inv_freq);
    p.append.new_k = p.k.out;
    p.append.new_v = tw_head_plane_of(&a.v, 3);
    if (p.tokens)
        return context->backend->qk_rope(context->self, &p);
    /* There is nothing to write, but the cache's indices are still checked. */
    return p.appends ? context->backend->kv_append(context->self, &p.append) : TW_OK;
}
