/* A checked tw_kv_cache, and the index tensors that map a call's tokens to their keys. */
#pragma once

#include <tilewright/attention.h>
#include <tilewright/weights.h>

#include "common/batch.h"

/* A strided view [pages, rows, heads, columns], with strides in bytes. A tensor without pages has a
 * page stride of 0, so sequence i may always use page i. */
typedef struct tw_head_plane {
    char *data; /* NULL if the tensor was not given. */
    int64_t page_stride, row_stride, head_stride, column_stride;
    tw_dtype dtype;
} tw_head_plane;

/* Queries, keys or values. Each head of a row is stored like a row of weights. */
typedef struct tw_head_rows {
    tw_head_plane values, block_scales;
    tw_matrix scales; /* Optional, one for each KV head. */
    tw_format format;
} tw_head_rows;

/* A call's sequences. The values in the index tensors are checked by the backend, on the device
 * that holds them (kv_rule.h). */
typedef struct tw_kv_sequences {
    tw_matrix cu_seqlens, cu_seqlens_k, page_table, lengths;
    int64_t count;
    int64_t tokens;           /* T */
    int64_t room;             /* Capacity in keys: S if packed, else M P for each sequence. */
    int64_t pages, page_keys; /* A packed cache is one page. */
    bool paged_tokens;        /* The tokens are [N, T, H, D], so T is per sequence. */
} tw_kv_sequences;

typedef struct tw_cache {
    tw_head_rows k, v;
    tw_kv_sequences sequences;
    int heads, dim, value_dim; /* Hkv, D and Dv */
    bool values_in_keys;       /* v is a view of k's first columns. */
} tw_cache;

/* `rank` counts the axis of columns, even for a tensor such as lse that lacks it. */
tw_head_plane tw_head_plane_of(const tw_tensor *tensor, int rank);

tw_head_rows tw_head_rows_of(const tw_tensor *tensor, const tw_tensor *scales);

/* The rule for an optional scale, which is one number or one for each of `heads`. */
tw_tensor_rule tw_head_scale_rule(const char *name, const tw_tensor *scale, int64_t heads);

/* The tensor that holds a call's tokens (q or new_k), with its name for error messages, and the
 * op's names for the cache's k and v. */
typedef struct tw_kv_tokens {
    const char *name;
    const tw_tensor *tensor, *cu_seqlens;
    const char *k_name, *v_name;
} tw_kv_tokens;

enum { TW_CACHE_RULES = 10 };

/* Stores the sizes in `cache`, and writes the rules for cu_seqlens and the cache's tensors. The op
 * passes those rules to tw_check_tensors together with its own. On success, the tokens' tensor has
 * three or four axes. */
tw_status tw_describe_cache(tw_device device, const tw_kv_cache *c, tw_kv_tokens tokens,
                            bool written, tw_cache *cache, tw_tensor_rule rules[TW_CACHE_RULES]);

/* Once those rules have passed, checks that the sequences are fully specified and stores the
 * tensors in `cache`. */
tw_status tw_check_cache(const tw_kv_cache *c, tw_kv_tokens tokens, tw_cache *cache);
