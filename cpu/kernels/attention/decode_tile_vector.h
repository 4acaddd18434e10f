/* Decode attention's GEMMs in float32 vectors (see decode_tile.h), for 16 keys by MR query rows at
 * a time. Nothing is transposed: scores are dot products along rows, and O += P V reads V
 * row-major. K and V are dequantised in registers, beside the FMAs. If more than MR rows would
 * repeat that work, they are dequantised into L1 once instead, which gives the same bits. */
#pragma once

#include "cpu/kernels/attention/decode_tile.h"

enum {
    ROW_TILE = 4,
    MR = VEC_REGISTERS / 4, /* Half the registers are accumulators. */
    STEP_KEYS = 16,
    STEP_COLUMNS = 32,
    PREFETCHES_PER_STEP = 8 /* For each GEMM, 16 keys and MR rows. */
};

_Static_assert(!TW_BYTE_LOOKUP, "FP8 would be read 64 columns at a time.");

static int kv_tile_keys(const tw_attention_job *job) {
    (void)job;
    return 64;
}

static void load_queries(decode_state *s, gqa_group *g, const tw_attention_job *job) {
    load_q_rows(g->queries, s->dim, s->rows, job, g->head, g->first_row);
}

static int prefetch_calls_per_tile(const decode_state *s, int keys) {
    return keys / STEP_KEYS * (int)tw_ceil_div(s->rows, MR) * PREFETCHES_PER_STEP;
}

/* Points `rows` at 16 rows from key `first` on, in the cache or in s->staging. Returns their
 * format. */
static tw_format open_rows(tw_weight_row rows[STEP_KEYS], decode_state *s, const kv_rows *r,
                           int first) {
    const tw_format format = r->from->format;
    const int dim = padded_dim(r->dim);
    const bool cheap = format == TW_FORMAT_FP32 || format == TW_FORMAT_BF16 ||
                       (TW_NATIVE && format == TW_FORMAT_FP16);
    if (r->in_place && r->dim == dim && (cheap || s->rows <= MR)) {
        for (int i = 0; i < STEP_KEYS; i++)
            rows[i] = row_in(format, r->rows, first + i);
        return format;
    }
    const int count = (int)tw_min(STEP_KEYS, r->list->count - first);
    dequant_head_rows(s->staging, dim, STEP_KEYS, r->from, r->dim, r->head, &r->list->places[first],
                      count);
    if (r->repair)
        clean_values(r->repair->scales, s->staging, count, dim);
    for (int i = 0; i < STEP_KEYS; i++)
        rows[i] = (tw_weight_row){(const char *)&s->staging[i * dim]};
    return TW_FORMAT_FP32;
}

/* The vector pair at `column` of the STEP_COLUMNS that start at `first`. */
TW_INLINE vec_pair load_vec_pair(tw_format format, tw_weight_row row, int first, int column) {
    static const tw_weight_view dense = {.scales.column_stride = 1};
    static const group_factors no_groups;
    const weight_block block = open_block(format, &dense, row, first);
    return dequant_vec_pair(format, &block, &no_groups, column);
}

/* The dot products of `rows` queries with `count` keys, which make 2 MR in all. */
TW_INLINE void dot_rows(tw_format format, int rows, int count, float *scores, const float *queries,
                        const tw_weight_row *keys, int dim) {
    vec acc[2 * MR] = {{0}};
    for (int first = 0; first < dim; first += STEP_COLUMNS) {
        UNROLL_VEC_PAIRS
        for (int column = 0; column < STEP_COLUMNS; column += VEC_PAIR) {
            vec_pair k[2 * MR / ROW_TILE];
            TW_UNROLL
            for (int j = 0; j < count; j++)
                k[j] = load_vec_pair(format, keys[j], first, column);
            TW_UNROLL
            for (int i = 0; i < 2 * rows; i++) {
                const int half = i / rows, row = i % rows;
                vec query = vec_load(&queries[row * dim + first + column + half * LANES]);
#if TW_X86
                __asm__("" : "+v"(query)); /* gcc would load it again for each key. */
#endif
                TW_UNROLL
                for (int j = 0; j < count; j++)
                    acc[row * count + j] = vec_fma(query, k[j].half[half], acc[row * count + j]);
            }
        }
    }
    TW_UNROLL
    for (int i = 0; i < 2 * MR; i += 4) {
        const vec4 four = vec_sum_four(&acc[i]);
        TW_UNROLL
        for (int j = 0; j < 4; j += count)
            memcpy(&scores[(i + j) / count * MAX_KV_TILE], (const float *)&four + j,
                   count * sizeof(float));
    }
}

/* S = Q K^T for `rows` rows from `row` on, and the 16 keys from `key` on. */
TW_INLINE void score_keys(tw_format format, int rows, decode_state *s, const gqa_group *g,
                          const tw_weight_row *keys, int row, int key) {
    const int count = 2 * MR / rows;
#pragma GCC unroll 1
    for (int i = 0, calls = 0; i < STEP_KEYS; i += count) {
        for (; calls * STEP_KEYS < (i + count) * PREFETCHES_PER_STEP; calls++)
            prefetch_some_lines(&s->ahead[calls % 2]);
        dot_rows(format, rows, count, &s->scores[row * MAX_KV_TILE + key + i],
                 &g->queries[row * s->dim], &keys[i], s->dim);
    }
}

/* O += P V for the same, a vector pair of columns at a time. */
TW_INLINE void add_values(tw_format format, int rows, decode_state *s, const gqa_group *g,
                          const tw_weight_row *values, int row, int key) {
    const int dim = s->value_dim;
    for (int first = 0, calls = 0; first < dim; first += STEP_COLUMNS) {
        for (; calls * dim < (first + STEP_COLUMNS) * PREFETCHES_PER_STEP; calls++)
            prefetch_some_lines(&s->ahead[calls % 2]);
        UNROLL_VEC_PAIRS
        for (int column = 0; column < STEP_COLUMNS; column += VEC_PAIR) {
            float *out = &g->acc[row * dim + first + column];
            vec acc[2 * MR];
            TW_UNROLL
            for (int i = 0; i < 2 * rows; i++)
                acc[i] = vec_load(&out[i / 2 * dim + i % 2 * LANES]);
#pragma GCC unroll 2
            for (int j = 0; j < STEP_KEYS; j++) {
                const vec_pair v = load_vec_pair(format, values[j], first, column);
                TW_UNROLL
                for (int i = 0; i < 2 * rows; i++)
                    acc[i] = vec_fma(vec_broadcast(&s->probs[row + i / 2][key + j]), v.half[i % 2],
                                     acc[i]);
            }
            TW_UNROLL
            for (int i = 0; i < 2 * rows; i++)
                vec_store(&out[i / 2 * dim + i % 2 * LANES], acc[i]);
        }
    }
}

/* Calls score_keys or add_values over a KV tile, with the format and the rows as constants. */
#define FOR_EACH_STEP(function, s, g, r)                                                           \
    for (int key = 0; key < (r)->list->count; key += STEP_KEYS) {                                  \
        tw_weight_row rows[STEP_KEYS];                                                             \
        const tw_format format = open_rows(rows, s, r, key);                                       \
        int row = 0;                                                                               \
        for (; row + MR <= (s)->rows; row += MR)                                                   \
            WITH_FORMAT(CACHE_CASES, format, function, MR, s, g, rows, row, key)                   \
        if (MR > ROW_TILE && row < (s)->rows)                                                      \
            WITH_FORMAT(CACHE_CASES, format, function, ROW_TILE, s, g, rows, row, key)             \
    }

static __attribute__((noinline)) void gemm_qk(decode_state *s, const gqa_group *g,
                                              const kv_rows *keys){
    FOR_EACH_STEP(score_keys, s, g, keys)}

TW_INLINE void store_probs(decode_state *s, int row, int key, vec probs) {
    vec_store(&s->probs[row][key], probs);
}

static __attribute__((noinline)) void gemm_pv(decode_state *s, gqa_group *g,
                                              const kv_rows *values) {
    FOR_EACH_STEP(add_values, s, g, values)
}

static float *acc_row(decode_state *s, gqa_group *g, const tw_cache *cache, int row) {
    (void)cache;
    return &g->acc[row * s->value_dim];
}
