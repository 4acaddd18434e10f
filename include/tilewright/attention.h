/* Softmax attention, and the cache of keys and values that it reads. */
#ifndef TILEWRIGHT_ATTENTION_H
#define TILEWRIGHT_ATTENTION_H

#include "batch.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_ATTENTION_MAX_DIM 256     /* Of D and Dv, on every device. */
#define TW_ATTENTION_MAX_CPU_DIM 576 /* A CPU goes further. */
#define TW_ATTENTION_MAX_HEADS 4096
#define TW_ATTENTION_MAX_ROWS (1 << 30) /* Of tokens times heads, and of one sequence's keys. */

/* Keys and values, packed as [S, Hkv, D] or in pages as [pages, P, Hkv, D]. A padded batch is one
 * page for each sequence. v is like k, but on a CPU may have Dv columns for D. The dtype is one of
 * - float32, float16 or bfloat16;
 * - FP8: float8_e4m3 or uint8;
 * - NVFP4, if block scales are given: D / 2 of float4_e2m1_x2 or uint8, the low half first;
 * - ggml's q8_0, if rows are 34 D / 32 of uint8: for each 32 columns, a float16 d and 32 int8.
 * Indices are int32 or int64. Nothing past a sequence's length is read.
 *
 * In tw_attention, v may be a view of k's first Dv columns, as in the latent cache of multi-head
 * latent attention (MLA). The rows are then fetched from memory once. */
typedef struct tw_kv_cache {
    tw_tensor k, v;
    tw_tensor k_block_scales, v_block_scales; /* [..., Hkv, D / 16], float8_e4m3 or uint8 */
    /* Optional if quantised: float32, one number or [Hkv]. It multiplies what is stored. */
    tw_tensor k_scale, v_scale;

    /* Packed: [N + 1], from 0 up to at most S. Default: one sequence, or if S = T cu_seqlens. */
    tw_tensor cu_seqlens_k;
    /* In pages: [N, M]. Key j of sequence i is row j % P of page page_table[i, j / P].
     * Default: sequence i has page i. */
    tw_tensor page_table;
    tw_tensor lengths; /* [N], the keys of each sequence. Default: all that it has room for. */
} tw_kv_cache;

/* out = softmax(scale q k^T) v for each sequence and head. Head h reads KV head h / (H / Hkv).
 * A row that sees no key is zero. Keys and values that a row does not see may hold any bits.
 *
 * Without cu_seqlens, the sequences share the tokens equally. Their number is then that of a q with
 * four axes, or else that of the cache.
 *
 * A GPU refuses `window`, `softcap` and `sinks` as TW_UNSUPPORTED.
 *
 * On a GPU, wrong indices are reported by tw_batch_status, here and in tw_kv_append. */
typedef struct tw_attention_args {
    size_t size; /* sizeof(tw_attention_args) */
    void *stream;

    tw_tensor q;          /* [T, H, D] or [N, T, H, D]; float32, float16, bfloat16 or float8_e4m3 */
    tw_tensor out;        /* [..., H, Dv]; float32, float16 or bfloat16; written */
    tw_tensor lse;        /* Optional: [..., H] float32, the log of the denominator; written */
    tw_tensor q_scale;    /* Optional for FP8: float32, one number or [Hkv] */
    tw_tensor cu_seqlens; /* Optional: [N + 1], from 0 up to at most T. Later rows see no key. */
    tw_tensor key_mask;   /* Optional: [S], or for pages [N, M P]; bool or integers; 0 hides. */
    tw_kv_cache cache;

    float scale; /* 0: 1 / sqrt(D) */
    bool causal; /* Of a sequence's n tokens and m keys, token i sees the keys j <= i + m - n. */

    /* Needs `causal`. A token sees only the last `window` of those keys, its own included. Keys
     * before every token's window are not read, nor are their pages' numbers. 0: no limit */
    int32_t window;
    float softcap; /* From 1e-9 to 1e9: a score s becomes softcap tanh(s / softcap). 0: no cap */
    /* Optional: [H] floats. exp(sinks[h]) joins the softmax's denominator, and so `lse`. A sink is
     * neither scaled nor capped, and has no value. */
    tw_tensor sinks;
} tw_attention_args;

TW_API tw_status tw_attention(tw_context *context, const tw_attention_args *args);

/* Makes each sequence's tokens its last keys and values, so `lengths` already counts them, as it
 * does in the attention that follows. A sequence of length 0 is padding, and writes nothing.
 *
 * FP8 and NVFP4 are rounded to nearest even, and q8_0 as by ggml's reference quantiser. In all
 * three, an infinity becomes NaN. The call is refused, with a better scale, if underflow and
 * saturation would cost a head of a sequence more than rounding does. It is also refused if it
 * would write a row twice, or start a page that holds earlier keys of the same sequence. */
typedef struct tw_kv_append_args {
    size_t size; /* sizeof(tw_kv_append_args) */
    void *stream;

    tw_tensor new_k, new_v; /* [T, Hkv, D] or [N, T, Hkv, D], with Dv in new_v; floats */
    tw_tensor cu_seqlens;   /* As in tw_attention. Later rows are left out. */
    tw_kv_cache cache;      /* Its k, v and block scales are written. */
} tw_kv_append_args;

TW_API tw_status tw_kv_append(tw_context *context, const tw_kv_append_args *args);

#endif
