#include "common/attention/kv_cache.h"

#include <inttypes.h>

#include "common/attention/kv_formats.h"
#include "common/error.h"
#include "common/formats/formats.h"
#include "common/integers.h"

enum {
    FP8_BYTES = 1 << TW_FLOAT8_E4M3 | 1 << TW_UINT8,
    FP4_BYTES = 1 << TW_FLOAT4_E2M1_X2 | 1 << TW_UINT8,
    NVFP4_BLOCK = 16
};

tw_head_plane tw_head_plane_of(const tw_tensor *tensor, int rank) {
    if (!tw_given(tensor))
        return (tw_head_plane){0};
    return (tw_head_plane){tensor->data,
                           rank == 4 ? tw_byte_stride(tensor, 0) : 0,
                           tw_byte_stride(tensor, rank - 3),
                           tw_byte_stride(tensor, rank - 2),
                           tensor->rank == rank ? tw_byte_stride(tensor, rank - 1) : 0,
                           tensor->dtype};
}

tw_head_rows tw_head_rows_of(const tw_tensor *tensor, const tw_tensor *scales) {
    return (tw_head_rows){.values = tw_head_plane_of(tensor, tensor->rank),
                          .scales = tw_matrix_of(scales),
                          .format = tw_plain_format(tensor->dtype)};
}

tw_tensor_rule tw_head_scale_rule(const char *name, const tw_tensor *scale, int64_t heads) {
    return (tw_tensor_rule){name,
                            scale,
                            1 << TW_FLOAT32,
                            "[Hkv]",
                            scale->rank != 0,
                            {scale->shape[0] == 1 ? 1 : heads},
                            .optional = true};
}

static bool is_nvfp4(const tw_kv_cache *c) {
    return tw_given(&c->k_block_scales) || tw_given(&c->v_block_scales);
}

/* Rows of uint8 are q8_0 if they hold whole blocks, and not a byte for each of the D columns. */
static tw_format format_of(const tw_kv_cache *c, int64_t D) {
    const int64_t width = c->k.shape[c->k.rank - 1];
    const bool has_blocks =
        c->k.dtype == TW_UINT8 && width != D && width > 0 && width % TW_Q8_0_BYTES == 0;
    return is_nvfp4(c)  ? TW_FORMAT_NVFP4
           : has_blocks ? TW_FORMAT_Q8_0
                        : tw_plain_format(c->k.dtype);
}

/* Checks the tokens and k, from whose sizes the other tensors' shapes are derived. */
static tw_status check_sizes(const tw_kv_cache *c, tw_kv_tokens tokens, tw_device device) {
    const int64_t any = TW_ANY_SIZE;
    const tw_tensor *x = tokens.tensor, *k = &c->k;
    const tw_tensor_rule rules[] = {
        {tokens.name, x, TW_FLOATS | 1 << TW_FLOAT8_E4M3, "[T, H, D] or [N, T, H, D]",
         x->rank == 4 ? 4 : 3, .shape = {any, any, any, any}},
        {tokens.k_name, k, is_nvfp4(c) ? FP4_BYTES : TW_FLOATS | FP8_BYTES,
         "[S, Hkv, D] or [pages, P, Hkv, D]", k->rank == 4 ? 4 : 3, .shape = {any, any, any, any}},
    };
    TW_TRY(tw_check_tensors(device, rules, TW_COUNT(rules)));
    const int64_t H = x->shape[x->rank - 2], D = x->shape[x->rank - 1];
    TW_TRY(tw_check_size(tokens.name, "D", D, 1, TW_ATTENTION_MAX_CPU_DIM));
    TW_TRY(tw_check_size(tokens.name, "H", H, 1, TW_ATTENTION_MAX_HEADS));
    const int64_t pages = x->rank == 4 ? x->shape[0] : 1;
    TW_TRY(tw_check_size(tokens.name, "N", pages, 0, TW_MAX_SEQUENCES));
    TW_TRY(tw_check_size(tokens.name, "T", x->shape[x->rank - 3], 0,
                         TW_ATTENTION_MAX_ROWS / H / tw_max(pages, 1)));
    TW_TRY(tw_check_size(tokens.k_name, "Hkv", k->shape[k->rank - 2], 1, TW_ATTENTION_MAX_HEADS));
    TW_TRY(tw_check_size(tokens.k_name, k->rank == 4 ? "P" : "S", k->shape[k->rank - 3], 0,
                         TW_ATTENTION_MAX_ROWS));
    if (k->rank == 4)
        TW_TRY(tw_check_size(tokens.k_name, "pages", k->shape[0], 0, TW_ATTENTION_MAX_ROWS));
    const int block = tw_layout_of(format_of(c, D)).block_columns;
    if (D % block)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: %s needs D in multiples of %d, got %" PRId64,
                       tokens.name, is_nvfp4(c) ? "NVFP4" : "q8_0", block, D);
    return TW_OK;
}

/* Finds Dv from the length of v's rows. If v has the wrong rank, its rule will say so. */
static tw_status read_value_dim(const tw_kv_cache *c, const char *name, tw_cache *cache) {
    const tw_format format = format_of(c, cache->dim);
    const int block = tw_layout_of(format).block_columns;
    const int64_t elements = tw_row_elements(format, block);
    const int64_t width = tw_given(&c->v) && c->v.rank == c->k.rank
                              ? c->v.shape[c->v.rank - 1]
                              : tw_row_elements(format, cache->dim);
    if (width % elements)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "%s: expected rows of whole blocks of %" PRId64 " bytes, got %" PRId64, name,
                       elements, width);
    const int64_t columns = tw_max(tw_min(width, INT32_MAX), INT32_MIN) / elements * block;
    TW_TRY(tw_check_size(name, "Dv", columns, 1, TW_ATTENTION_MAX_CPU_DIM));
    cache->value_dim = (int)columns;
    return TW_OK;
}

static tw_status check_combination(const tw_kv_cache *c, tw_kv_tokens tokens) {
    if (tw_given(tokens.cu_seqlens) && tokens.tensor->rank == 4)
        return TW_FAIL(TW_INVALID_ARGUMENT, "cu_seqlens: needs %s with three axes", tokens.name);
    if (tw_given(&c->cu_seqlens_k) && c->k.rank == 4)
        return TW_FAIL(TW_INVALID_ARGUMENT, "cu_seqlens_k: needs %s with three axes",
                       tokens.k_name);
    if (tw_given(&c->page_table) && c->k.rank == 3)
        return TW_FAIL(TW_INVALID_ARGUMENT, "page_table: needs %s with four axes", tokens.k_name);
    if ((tw_given(&c->k_scale) || tw_given(&c->v_scale)) && TW_FLOATS >> c->k.dtype & 1)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: needs a cache in FP8, NVFP4 or q8_0",
                       tw_given(&c->k_scale) ? "k_scale" : "v_scale");
    return TW_OK;
}

static int64_t count_sequences(const tw_kv_cache *c, tw_kv_tokens tokens) {
    return tw_given(tokens.cu_seqlens)  ? tw_max(tokens.cu_seqlens->shape[0], 1) - 1
           : tokens.tensor->rank == 4   ? tokens.tensor->shape[0]
           : tw_given(&c->page_table)   ? tw_max(c->page_table.shape[0], 0)
           : tw_given(&c->cu_seqlens_k) ? tw_max(c->cu_seqlens_k.shape[0], 1) - 1
           : tw_given(&c->lengths)      ? tw_max(c->lengths.shape[0], 0)
           : c->k.rank == 4             ? c->k.shape[0]
                                        : 1;
}

/* Gives the rule k's shape, but with `columns` in the last axis. */
static tw_tensor_rule rule_beside(const tw_tensor *k, tw_tensor_rule rule, int64_t columns) {
    rule.rank = k->rank;
    memcpy(rule.shape, k->shape, sizeof rule.shape);
    rule.shape[k->rank - 1] = columns;
    return rule;
}

tw_status tw_describe_cache(tw_device device, const tw_kv_cache *c, tw_kv_tokens tokens,
                            bool written, tw_cache *cache, tw_tensor_rule rules[TW_CACHE_RULES]) {
    TW_TRY(check_sizes(c, tokens, device));
    TW_TRY(check_combination(c, tokens));
    const tw_tensor *x = tokens.tensor, *k = &c->k;
    const int64_t N = count_sequences(c, tokens), D = x->shape[x->rank - 1];
    TW_TRY(tw_check_size(tw_given(tokens.cu_seqlens) ? "cu_seqlens" : tokens.name, "N", N, 0,
                         TW_MAX_SEQUENCES));
    const int64_t Hkv = k->shape[k->rank - 2], P = k->shape[k->rank - 3];
    const int64_t M = tw_given(&c->page_table) ? tw_max(c->page_table.shape[1], 0) : 1;
    TW_TRY(tw_check_size("page_table", "M", M, 0, TW_ATTENTION_MAX_ROWS / tw_max(P, 1)));
    *cache = (tw_cache){.sequences = {.count = N,
                                      .tokens = x->shape[x->rank - 3],
                                      .room = M * P,
                                      .pages = k->shape[0],
                                      .page_keys = P,
                                      .paged_tokens = x->rank == 4},
                        .heads = (int)Hkv,
                        .dim = (int)D};
    TW_TRY(read_value_dim(c, tokens.v_name, cache));

    const bool nvfp4 = is_nvfp4(c);
    const tw_format format = format_of(c, D);
    static const char *const axes[][2] = {{"[..., Hkv, D]", "[..., Hkv, Dv]"},
                                          {"[..., Hkv, D / 2]", "[..., Hkv, Dv / 2]"},
                                          {"[..., Hkv, 34 D / 32]", "[..., Hkv, 34 Dv / 32]"}};
    const int kind = nvfp4 ? 1 : format == TW_FORMAT_Q8_0 ? 2 : 0;
    const tw_tensor *blocks[2] = {&c->k_block_scales, &c->v_block_scales};
    for (int i = 0; i < 2; i++) {
        const int64_t columns = i ? cache->value_dim : D;
        rules[i] = rule_beside(k,
                               (tw_tensor_rule){i ? tokens.v_name : tokens.k_name, i ? &c->v : k,
                                                1u << k->dtype, axes[kind][i], .written = written},
                               tw_row_elements(format, columns));
        rules[2 + i] = rule_beside(
            k,
            (tw_tensor_rule){i ? "v_block_scales" : "k_block_scales", blocks[i], FP8_BYTES,
                             i ? "[..., Hkv, Dv / 16]" : "[..., Hkv, D / 16]", .optional = !nvfp4,
                             .written = written},
            columns / NVFP4_BLOCK);
    }
    const tw_tensor_rule others[TW_CACHE_RULES - 4] = {
        tw_head_scale_rule("k_scale", &c->k_scale, Hkv),
        tw_head_scale_rule("v_scale", &c->v_scale, Hkv),
        {"cu_seqlens", tokens.cu_seqlens, TW_INDICES, "[N + 1]", 1, {N + 1}, .optional = true},
        {"cu_seqlens_k", &c->cu_seqlens_k, TW_INDICES, "[N + 1]", 1, {N + 1}, .optional = true},
        {"page_table", &c->page_table, TW_INDICES, "[N, M]", 2, {N, M}, .optional = true},
        {"lengths", &c->lengths, TW_INDICES, "[N]", 1, {N}, .optional = true},
    };
    memcpy(&rules[4], others, sizeof others);
    return TW_OK;
}

static tw_head_rows cached_rows(tw_format format, const tw_tensor *values,
                                const tw_tensor *block_scales, const tw_tensor *scales) {
    tw_head_rows rows = tw_head_rows_of(values, scales);
    rows.block_scales = tw_head_plane_of(block_scales, values->rank);
    rows.format = format;
    return rows;
}

static bool same_plane(const tw_head_plane *a, const tw_head_plane *b) {
    return a->data == b->data && a->page_stride == b->page_stride &&
           a->row_stride == b->row_stride && a->head_stride == b->head_stride &&
           a->column_stride == b->column_stride;
}

tw_status tw_check_cache(const tw_kv_cache *c, tw_kv_tokens tokens, tw_cache *cache) {
    tw_kv_sequences *s = &cache->sequences;
    const int64_t N = s->count;
    const bool bounded = tw_given(tokens.cu_seqlens);
    if (!bounded && !s->paged_tokens && (N ? s->tokens % N : s->tokens))
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "cu_seqlens: is needed for %" PRId64 " tokens in %" PRId64 " sequences",
                       s->tokens, N);
    if (c->k.rank == 4 && !tw_given(&c->page_table) && s->pages < N)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "%s: expected a page for each of %" PRId64 " sequences, got %" PRId64,
                       tokens.k_name, N, s->pages);
    const tw_tensor *key_bounds = &c->cu_seqlens_k;
    if (c->k.rank == 3 && !tw_given(key_bounds)) {
        if (bounded && s->room == s->tokens)
            key_bounds = tokens.cu_seqlens;
        else if (N > 1)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "cu_seqlens_k: is needed for %" PRId64 " packed keys in %" PRId64
                           " sequences",
                           s->room, N);
    }
    s->cu_seqlens = tw_matrix_of(tokens.cu_seqlens);
    s->cu_seqlens_k = tw_matrix_of(key_bounds);
    s->page_table = tw_matrix_of(&c->page_table);
    s->lengths = tw_matrix_of(&c->lengths);
    const tw_format format = format_of(c, cache->dim);
    cache->k = cached_rows(format, &c->k, &c->k_block_scales, &c->k_scale);
    cache->v = cached_rows(format, &c->v, &c->v_block_scales, &c->v_scale);
    cache->values_in_keys = cache->value_dim <= cache->dim &&
                            same_plane(&cache->k.values, &cache->v.values) &&
                            same_plane(&cache->k.block_scales, &cache->v.block_scales);
    return TW_OK;
}
