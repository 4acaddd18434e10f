/* Valid calls of the ops that take a tw_kv_cache, and of tw_rope_frequencies. */
#include <math.h>

#include "tests/fuzz/draw.h"

enum { MOST_SEQUENCES = 3, MOST_PAGES = 32 };

typedef struct sequences {
    int64_t count, tokens; /* `tokens` is the size of the tensors' axis T. */
    int64_t bounds[MOST_SEQUENCES + 1], keys[MOST_SEQUENCES];
    bool four_axes, bounded, only_own_keys;
    int64_t cached_heads, dim, value_dim;
    shape key_mask;
} sequences;

static sequences any_sequences(void) {
    sequences s = {.count = size_up_to(MOST_SEQUENCES), .cached_heads = size_up_to(3)};
    s.four_axes = one_in(3);
    s.bounded = !s.four_axes && one_in(2);
    s.only_own_keys = one_in(4);
    s.dim = one_in(2) ? 16 * size_up_to(4) : size_up_to(TW_ATTENTION_MAX_DIM);
    if (one_in(16))
        s.dim = size_up_to(TW_ROPE_MAX_DIM);
    s.value_dim = !one_in(3)  ? s.dim
                  : one_in(2) ? 16 * size_up_to(4)
                              : size_up_to(TW_ATTENTION_MAX_CPU_DIM);
    const int64_t each = tokens_up_to(40), past = one_in(6) ? 600 : 40;
    for (int i = 0; i < s.count; i++) {
        const int64_t tokens = s.bounded ? tokens_up_to(40) : each;
        s.bounds[i + 1] = s.bounds[i] + tokens;
        s.keys[i] = tokens + (s.only_own_keys ? 0 : tokens_up_to(past));
    }
    s.tokens = s.four_axes ? each : s.bounds[s.count] + (s.bounded ? between(0, 2) : 0);
    return s;
}

/* These two draw the indices, and return the axes of k that come before the heads. */

static shape draw_packing(fuzz_call *c, tw_kv_cache *a, sequences *s) {
    int64_t bounds[MOST_SEQUENCES + 1] = {0};
    for (int i = 0; i < s->count; i++)
        bounds[i + 1] = bounds[i] + s->keys[i];
    const bool as_tokens = s->bounded && s->only_own_keys;
    const int64_t S = as_tokens ? s->tokens : bounds[s->count] + between(0, 1);
    const bool has_default = s->bounded && S == s->tokens ? as_tokens : s->count == 1;
    INDICES(cu_seqlens_k, !has_default || one_in(2), SHAPE(s->count + 1), bounds);
    INPUT(page_table, TW_DTYPE_NONE, SHAPE(0));
    return s->key_mask = SHAPE(S);
}

static shape draw_pages(fuzz_call *c, tw_kv_cache *a, sequences *s) {
    int64_t longest = 0, table[MOST_SEQUENCES * MOST_PAGES];
    for (int i = 0; i < s->count; i++)
        longest = tw_max(longest, s->keys[i]);
    const bool has_table = !one_in(3);
    const int64_t P = has_table ? tw_max(size_up_to(64), longest / MOST_PAGES + 1) : longest;
    CHECK(P > 0 || !has_table);
    const int64_t M = has_table ? tw_ceil_div(longest, P) : 1, pages = s->count * M;
    for (int64_t i = 0, turn = between(0, pages); i < pages; i++)
        table[i] = (pages - i + turn) % pages;
    for (int i = 1; has_table && i < s->count && one_in(2); i++) { /* Shared prefixes */
        const int64_t cached = s->keys[i] - (s->bounds[i + 1] - s->bounds[i]);
        memcpy(&table[i * M], table, (size_t)(cached / P) * sizeof *table);
    }
    INPUT(cu_seqlens_k, TW_DTYPE_NONE, SHAPE(0));
    INDICES(page_table, has_table, SHAPE(s->count, M), table);
    s->key_mask = SHAPE(s->count, M * P);
    return SHAPE(pages, P);
}

static shape with_axis(shape leading, int64_t size) {
    leading.sizes[leading.rank++] = size;
    return leading;
}

static shape any_head_scale(const sequences *s) {
    return one_in(3) ? (shape){0} : one_in(2) ? SHAPE(1) : SHAPE(s->cached_heads);
}

static void draw_cache(fuzz_call *c, tw_kv_cache *a, sequences *s, bool written) {
    const shape heads =
        with_axis(one_in(2) ? draw_packing(c, a, s) : draw_pages(c, a, s), s->cached_heads);
    for (int i = 0; i < s->count; i++)
        if (one_in(6)) /* Padding, or for attention fewer keys than tokens. */
            s->keys[i] = written ? 0 : between(0, s->keys[i]);
    INDICES(lengths, one_in(2), SHAPE(s->count), s->keys);

    const bool nvfp4 = (s->dim | s->value_dim) % 16 == 0 && one_in(3),
               q8_0 = !nvfp4 && (s->dim | s->value_dim) % 32 == 0 && one_in(2);
    const bool quantised = nvfp4 || q8_0 || one_in(3);
    const tw_dtype dtype = q8_0 ? TW_UINT8
                                : or_bytes(nvfp4       ? TW_FLOAT4_E2M1_X2
                                           : quantised ? TW_FLOAT8_E4M3
                                                       : any_float(c));
    const tw_dtype blocks = only_if(nvfp4, or_bytes(TW_FLOAT8_E4M3));
    const int64_t D = s->dim, Dv = s->value_dim;
    add_tensor(c, "k", &a->k, dtype, with_axis(heads, q8_0 ? D / 32 * 34 : D >> nvfp4), written);
    add_tensor(c, "v", &a->v, dtype, with_axis(heads, q8_0 ? Dv / 32 * 34 : Dv >> nvfp4), written);
    add_tensor(c, "k_block_scales", &a->k_block_scales, blocks, with_axis(heads, D / 16), written);
    add_tensor(c, "v_block_scales", &a->v_block_scales, blocks, with_axis(heads, Dv / 16), written);
    INPUT(k_scale, only_if(quantised && one_in(2), TW_FLOAT32), any_head_scale(s));
    INPUT(v_scale, only_if(quantised && one_in(2), TW_FLOAT32), any_head_scale(s));
}

static shape token_heads(const sequences *s, int64_t heads) {
    return s->four_axes ? SHAPE(s->count, s->tokens, heads) : SHAPE(s->tokens, heads);
}

void draw_attention(fuzz_call *c) {
    tw_attention_args *a = ARGS(tw_attention_args);
    sequences s = any_sequences();
    draw_cache(c, &a->cache, &s, false);
    const shape heads = token_heads(&s, s.cached_heads * size_up_to(4));
    const bool fp8 = one_in(5);
    INPUT(q, fp8 ? TW_FLOAT8_E4M3 : any_float(c), with_axis(heads, s.dim));
    OUTPUT(out, any_float(c), with_axis(heads, s.value_dim));
    OUTPUT(lse, maybe(TW_FLOAT32), heads);
    INPUT(q_scale, only_if(fp8 && one_in(2), TW_FLOAT32), any_head_scale(&s));
    INDICES(cu_seqlens, s.bounded, SHAPE(s.count + 1), s.bounds);
    INPUT(key_mask, maybe(one_in(2) ? or_bytes(TW_BOOL) : TW_INT64), s.key_mask);
    FLOAT(scale, 0.25f);
    FLAG(causal, one_in(2));
    INTEGER(window, a->causal && one_in(2) ? (int32_t)size_up_to(300) : 0);
    FLOAT(softcap, 2.5f);
    INPUT(sinks, maybe(any_float(c)), SHAPE(heads.sizes[heads.rank - 1]));
}

void draw_kv_append(fuzz_call *c) {
    tw_kv_append_args *a = ARGS(tw_kv_append_args);
    sequences s = any_sequences();
    draw_cache(c, &a->cache, &s, true);
    const shape heads = token_heads(&s, s.cached_heads);
    /* Under any scale that is drawn, these stay within the range of a quantised cache. */
    INPUT(new_k, any_float(c), with_axis(heads, s.dim))->from_half = true;
    INPUT(new_v, any_float(c), with_axis(heads, s.value_dim))->from_half = true;
    INDICES(cu_seqlens, s.bounded, SHAPE(s.count + 1), s.bounds);
}

static void draw_sections(fuzz_call *c, tw_qk_rope_args *a, int64_t pairs) {
    INTEGER(section_count, one_in(2) ? 0 : (int32_t)between(1, TW_ROPE_MAX_SECTIONS));
    for (int i = 0; i < TW_ROPE_MAX_SECTIONS; pairs -= a->sections[i++]) {
        add_scalar(c, (scalar){"sections", &a->sections[i], SCALAR_INT32});
        a->sections[i] = (int32_t)(i >= a->section_count      ? 0
                                   : i + 1 < a->section_count ? between(0, pairs)
                                                              : pairs);
    }
    FLAG(interleaved_sections, a->section_count && one_in(2));
}

void draw_qk_rope(fuzz_call *c) {
    tw_qk_rope_args *a = ARGS(tw_qk_rope_args);
    sequences s = any_sequences();
    while (s.four_axes)
        s = any_sequences();
    const bool appends = !one_in(3);
    if (appends)
        draw_cache(c, &a->cache, &s, true);
    else if (one_in(4))
        s.dim = size_up_to(TW_ROPE_MAX_DIM);
    const int64_t pairs = between(0, s.dim / 2);
    const shape keys = SHAPE(s.tokens, s.cached_heads, s.dim);
    const shape queries = SHAPE(s.tokens, size_up_to(9), s.dim);
    draw_sections(c, a, pairs);
    operand *q = INPUT(q, any_float(c), queries), *k = INPUT(k, any_float(c), keys);
    INPUT(positions, one_in(2) ? TW_INT32 : TW_INT64,
          a->section_count && !one_in(4) ? SHAPE(a->section_count, s.tokens) : SHAPE(s.tokens));
    INPUT(inv_freq, any_float(c), SHAPE(pairs));
    allow_in_place(OUTPUT(q_out, any_float(c), queries), q);
    allow_in_place(OUTPUT(k_out, any_float(c), keys), k);
    INPUT(q_weight, maybe(any_float(c)), SHAPE(s.dim));
    /* As in draw_kv_append, the keys and values stay within the range of a quantised cache. */
    k->from_half = true;
    INPUT(k_weight, maybe(any_float(c)), SHAPE(s.dim))->from_half = true;
    INPUT(v, only_if(appends, any_float(c)), SHAPE(s.tokens, s.cached_heads, s.value_dim))
        ->from_half = true;
    INDICES(cu_seqlens, appends && s.bounded, SHAPE(s.count + 1), s.bounds);
    FLOAT(eps, 1e-5f);
    FLOAT(weight_offset, 0.125f);
    FLOAT(attention_factor, 1.25f);
    FLAG(interleaved, one_in(2));
    ALSO_NAMED("k_cache");
    ALSO_NAMED("v_cache");
}

/* The mutations know no doubles, so these fields are mutated as 64-bit integers. */
#define DOUBLE(field, value) SCALAR(SCALAR_INT64, field, value, 0)

void draw_rope_frequencies(fuzz_call *c) {
    tw_rope_frequencies_args *a = ARGS(tw_rope_frequencies_args);
    c->ignores_context = true;
    INTEGER(rotary_dim, 2 * (int32_t)size_up_to(TW_ROPE_MAX_DIM / 2));
    ENUM(scaling, TW_ROPE_LLAMA3);
    const bool yarn = a->scaling == TW_ROPE_YARN, llama3 = a->scaling == TW_ROPE_LLAMA3;
    DOUBLE(base, 1 + (double)size_up_to(10000000));
    DOUBLE(factor, a->scaling ? (double)size_up_to(64) / 2 : 0);
    INTEGER(original_max_position_embeddings, yarn || llama3 ? size_up_to(1 << 20) : 0);
    DOUBLE(low_freq_factor, llama3 ? (double)between(0, 4) : 0);
    DOUBLE(high_freq_factor, llama3 ? 4 * (double)between(0, 2) : 0);
    DOUBLE(beta_fast, yarn ? 2 * (double)between(0, 16) : 0);
    DOUBLE(beta_slow, yarn ? (double)between(0, 2) : 0);
    DOUBLE(mscale, yarn ? (double)between(0, 2) : 0);
    DOUBLE(mscale_all_dim, yarn ? (double)between(0, 2) : 0);
    FLAG(no_truncate, yarn && one_in(2));
    ALSO_NAMED("truncate");
}

tw_status invoke_rope_frequencies(const invocation *i) {
    float inv_freq[TW_ROPE_MAX_DIM / 2] = {0}, factor = 0;
    const tw_status status = tw_rope_frequencies(i->args, inv_freq, &factor);
    CHECK(isfinite(factor) && (status == TW_OK) == (factor > 0));
    for (int pair = 0; pair < TW_COUNT(inv_freq); pair++) {
        const bool written =
            status == TW_OK && pair < ((const tw_rope_frequencies_args *)i->args)->rotary_dim / 2;
        CHECK(isfinite(inv_freq[pair]) && written == (inv_freq[pair] > 0));
    }
    return status;
}
