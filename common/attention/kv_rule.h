/* Reads and checks the values in a KV cache's index tensors, and finds keys in their pages, for
 * both backends. Also compiled as CUDA. */
#pragma once

#include "common/attention/kv_cache.h"
#include "common/batch_rule.h"

/* A KV range: one sequence's query tokens and keys. If a tensor has pages, the offset into it
 * counts from the start of the sequence's own pages. */
typedef struct tw_kv_range {
    int32_t number; /* The sequence's index. */
    int32_t first_token, tokens;
    int32_t first_key, keys;
} tw_kv_range;

/* Where a key and its value lie in the cache. */
typedef struct tw_key_place {
    int32_t page, row;
} tw_key_place;

TW_PORTABLE char *tw_head_at(const tw_head_plane *plane, int64_t page, int64_t row, int64_t head) {
    return plane->data + page * plane->page_stride + row * plane->row_stride +
           head * plane->head_stride;
}

TW_PORTABLE float tw_head_scale(const tw_head_rows *rows, int kv_head) {
    return tw_has(&rows->scales)
               ? tw_load_float(tw_matrix_at(&rows->scales, 0, kv_head), TW_FLOAT32)
               : 1;
}

/* Reads and checks sequence i alone. Index `count` stands for the tokens past the last sequence,
 * which have no keys. If neither this nor tw_page_fault finds a fault, every token and key in
 * `range` exists, whatever the other sequences hold. */
TW_PORTABLE tw_batch_fault tw_read_kv_range(const tw_kv_sequences *s, int64_t i,
                                            tw_kv_range *range) {
    const bool tail = i == s->count;
    int64_t start = 0, end = tail ? 0 : s->tokens;
    tw_batch_fault fault = {TW_NO_FAULT};
    if (!s->paged_tokens) {
        const int64_t each = s->count ? s->tokens / s->count : 0;
        start = tw_index_or(&s->cu_seqlens, i, i * each);
        end = tail ? s->tokens : tw_index_or(&s->cu_seqlens, i + 1, (i + 1) * each);
        fault = tw_bounds_fault(TW_BAD_FIRST_BOUND, i, start, end, s->tokens);
    }
    if (fault.kind)
        return fault;
    *range = (tw_kv_range){tail ? 0 : (int32_t)i, (int32_t)start, (int32_t)(end - start)};
    if (tail)
        return fault;

    start = tw_index_or(&s->cu_seqlens_k, i, 0);
    end = tw_index_or(&s->cu_seqlens_k, i + 1, s->room);
    fault = tw_bounds_fault(TW_BAD_FIRST_KEY_BOUND, i, start, end, s->room);
    if (fault.kind)
        return fault;
    const int64_t length = tw_index_or(&s->lengths, i, end - start);
    if (length < 0 || length > end - start)
        return (tw_batch_fault){TW_BAD_LENGTH, i, length, 0, end - start};
    range->first_key = (int32_t)start;
    range->keys = (int32_t)length;
    return fault;
}

/* The first key in the sliding window of a sequence's token. A window of 0 has no limit. */
TW_PORTABLE int tw_window_start(const tw_kv_range *range, int token, int window) {
    const int end = range->keys - range->tokens + token + 1;
    return window && end > window ? end - window : 0;
}

/* In kv_append, a sequence's length must include its new tokens, or be 0 for padding. */
TW_PORTABLE tw_batch_fault tw_append_fault(const tw_kv_range *range) {
    const bool fits = range->keys == 0 || range->keys >= range->tokens;
    return (tw_batch_fault){fits ? TW_NO_FAULT : TW_SHORT_LENGTH, range->number, range->keys,
                            range->tokens};
}

/* kv_append divides by a head's scales, so they must be normal numbers. */
TW_PORTABLE tw_batch_fault tw_scale_fault(const tw_cache *cache, int head) {
    for (int is_value = 0; is_value < 2; is_value++) {
        const tw_float_bits scale = {tw_head_scale(is_value ? &cache->v : &cache->k, head)};
        const uint32_t exponent = scale.bits >> 23 & 255;
        if (exponent == 0 || exponent == 255)
            return (tw_batch_fault){TW_BAD_SCALE, head, scale.bits, is_value};
    }
    return (tw_batch_fault){TW_NO_FAULT};
}

TW_PORTABLE int64_t tw_page_of(const tw_kv_sequences *s, int64_t i, int64_t column) {
    return tw_load_integer(tw_matrix_at(&s->page_table, i, column), s->page_table.dtype);
}

TW_PORTABLE tw_batch_fault tw_page_fault(const tw_kv_sequences *s, int64_t i, int64_t column) {
    const int64_t page = tw_page_of(s, i, column);
    return (tw_batch_fault){page >= 0 && page < s->pages ? TW_NO_FAULT : TW_BAD_PAGE, i, page,
                            column, s->pages};
}

TW_PORTABLE tw_key_place tw_place_key(const tw_kv_sequences *s, const tw_kv_range *range, int key) {
    if (!tw_has(&s->page_table))
        return (tw_key_place){range->number, range->first_key + key};
    const uint32_t size = (uint32_t)s->page_keys;
    return (tw_key_place){(int32_t)tw_page_of(s, range->number, (uint32_t)key / size),
                          (int32_t)((uint32_t)key % size)};
}
