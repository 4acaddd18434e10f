/* Rotary position embedding (RoPE), fused with the norm before it and the cache write after it. */
#ifndef TILEWRIGHT_ROPE_H
#define TILEWRIGHT_ROPE_H

#include "attention.h"

/* Past these a call returns TW_UNSUPPORTED. With a cache, tw_kv_append's limits apply too. */
#define TW_ROPE_MAX_DIM 512
#define TW_ROPE_MAX_SECTIONS 4

/* For each head x of q and k, in float32 and with one rounding at the end:
 *
 * 1. If it has a weight, x = (weight + weight_offset) x / sqrt(mean(x^2) + eps).
 * 2. Pair i of the first R columns is rotated by the angle position inv_freq[i], and multiplied by
 *    attention_factor. The pair is columns i and i + R / 2, or if `interleaved` 2 i and 2 i + 1.
 * 3. If there is a cache, k_out and v are appended to it as by tw_kv_append. If that is refused,
 *    q_out and k_out are not written either.
 *
 * Floats are float32, float16 or bfloat16, in any mix. */
typedef struct tw_qk_rope_args {
    size_t size; /* sizeof(tw_qk_rope_args) */
    void *stream;

    tw_tensor q, k;               /* [T, H, D] and [T, Hkv, D] */
    tw_tensor positions;          /* [T] or [section_count, T]; int32 or int64 */
    tw_tensor inv_freq;           /* [R / 2], with R <= D */
    tw_tensor q_out, k_out;       /* Shaped like q and k; written. They may be q and k. */
    tw_tensor q_weight, k_weight; /* Optional: [D] */

    tw_tensor v;          /* With a cache: [T, Hkv, Dv] */
    tw_tensor cu_seqlens; /* With a cache, optional: as in tw_kv_append. All T rows are rotated. */
    tw_kv_cache cache;    /* Optional. Messages call its k and v k_cache and v_cache. */

    float eps;              /* 0: 1e-6 */
    float weight_offset;    /* 1 for Qwen3.5 and Gemma, whose weights are centred on zero. */
    float attention_factor; /* 0: 1 */

    /* Multi-section RoPE (M-RoPE) takes each pair's position from one row of `positions`. Row s
     * serves the next sections[s] pairs, as in Qwen2-VL, and the sections add up to R / 2. With
     * `interleaved_sections`, as in Qwen3-VL and Qwen3.5, pair i takes row s = i % section_count if
     * i / section_count < sections[s], and otherwise row 0. */
    int32_t section_count;
    int32_t sections[TW_ROPE_MAX_SECTIONS];
    bool interleaved_sections;
    bool interleaved;
} tw_qk_rope_args;

TW_API tw_status tw_qk_rope(tw_context *context, const tw_qk_rope_args *args);

typedef enum tw_rope_scaling {
    TW_ROPE_PLAIN = 0,
    TW_ROPE_LINEAR = 1,
    TW_ROPE_YARN = 2,
    TW_ROPE_LLAMA3 = 3
} tw_rope_scaling;

/* The plain frequencies are base^(-2 i / R). A scaling divides all or the lower ones by `factor`.
 * The fields mean what they do in transformers' rope_parameters, and those that the scaling does
 * not use must be zero. */
typedef struct tw_rope_frequencies_args {
    size_t size; /* sizeof(tw_rope_frequencies_args) */

    int32_t rotary_dim; /* R, which is even */
    tw_rope_scaling scaling;
    double base;
    double factor;                            /* For every scaling */
    int64_t original_max_position_embeddings; /* For YaRN and Llama 3 */
    double low_freq_factor, high_freq_factor; /* For Llama 3. 0: 1 and 4 */

    /* For YaRN. */
    double beta_fast, beta_slow;   /* 0: 32 and 1 */
    double mscale, mscale_all_dim; /* They count only if both are given. */
    bool no_truncate;              /* Do not round the ends of the ramp to whole pairs. */
} tw_rope_frequencies_args;

/* Computes in double on the host, and writes inv_freq [R / 2] and one attention factor. */
TW_API tw_status tw_rope_frequencies(const tw_rope_frequencies_args *args, float *inv_freq,
                                     float *attention_factor);

#endif
