/* Decode attention's GEMMs on AMX (see decode_tile.h), for 8 or 16 query rows.
 *
 * K is the A operand of S^T = K Q^T. V is the B operand of O += P V, but is not in VNNI order: each
 * of its pairs holds two adjacent columns of one key, where AMX expects one column of two adjacent
 * keys. So each row of P is stored twice, as pairs (p, 0) and as pairs (0, p), which yield the even
 * and the odd columns of O. The accumulators stay in tile registers through a whole KV tile.
 *
 * Both GEMMs take K or V in blocks of 32 keys by 64 columns, which are 2 x 2 tile registers. A
 * bfloat16 block is loaded straight from the cache. Other formats are software-pipelined:
 * between one block's tile instructions, the next is dequantised into the other of two buffers.
 * Those stay in L1, and no tile load waits for the stores just before it.
 *
 * FP8 is dequantised without the shuffle that would keep its order: of each whole 64 columns, the
 * even runs of 8 come first. Q's columns are permuted to match, and O's are put back at the end. */
#pragma once

#include "common/attention/kv_formats.h"
#include "cpu/kernels/attention/decode_tile.h"
#include "cpu/kernels/attention/kv_dequant.h"

enum {
    ROW_TILE = TILE / 2,
    BLOCK_COLUMNS = 2 * BLOCK,
    RUN = 8,   /* The columns that stay together in FP8. */
    PARTS = 4, /* A block is dequantised in this many parts, one for each of its tiles. */
    PART_KEYS = KEY_BLOCK / PARTS,
    /* The gap keeps loads from one buffer from 4K-aliasing recent stores to the other. */
    BUFFER_STRIDE = KEY_BLOCK * BLOCK_COLUMNS * 3 / 2
};

_Static_assert(BUFFER_STRIDE + KEY_BLOCK * BLOCK_COLUMNS <= STAGED_OPERANDS, "Both buffers fit.");

/* A float32 cache goes to the float32 ISA. */
#define AMX_CACHE_CASES(...)                                                                       \
    FORMAT_CASE(TW_FORMAT_FP16, __VA_ARGS__)                                                       \
    FORMAT_CASE(TW_FORMAT_BF16, __VA_ARGS__)                                                       \
    FORMAT_CASE(TW_FORMAT_FP8, __VA_ARGS__)                                                        \
    FORMAT_CASE(TW_FORMAT_NVFP4, __VA_ARGS__)                                                      \
    FORMAT_CASE(TW_FORMAT_Q8_0, __VA_ARGS__)

/* A longer tile saves instructions, which limit a quantised cache, so in a long job each format's
 * tile has the same bytes. A short job's is shorter, since it may have to wait for its first. */
static int kv_tile_keys(const tw_attention_job *job) {
    const tw_format format = job->problem->cache.k.format;
    if (job->end_key - job->first_key > 2 * MAX_KV_TILE)
        return MAX_KV_TILE * 4 / tw_layout_of(format).bits;
    return format == TW_FORMAT_BF16 ? KEY_BLOCK : 2 * KEY_BLOCK;
}

/* Where the operands hold a column of a row of `dim`. */
TW_INLINE int place_of(tw_format format, int dim, int column) {
    const bool is_permuted =
        format == TW_FORMAT_FP8 && column < dim / BLOCK_COLUMNS * BLOCK_COLUMNS;
    return is_permuted ? (column & ~56) | (column & 48) >> 1 | (column & 8) << 2 : column;
}

/* Moves the columns of `count` rows, `ld` apart, to their places. */
static void permute_columns(tw_format format, operand *rows, int ld, int count, int dim) {
    for (int row = 0; format == TW_FORMAT_FP8 && row < count; row++)
        for (int first = 0; first + BLOCK_COLUMNS <= dim; first += BLOCK_COLUMNS) {
            operand given[BLOCK_COLUMNS], *block = &rows[row * ld + first];
            memcpy(given, block, sizeof given);
            TW_UNROLL
            for (int i = 0; i < BLOCK_COLUMNS; i += RUN)
                memcpy(&block[place_of(format, BLOCK_COLUMNS, i)], &given[i], RUN * sizeof *given);
        }
}

/* Packs Q^T as a B operand [dim][TILE], which has room for all 16 rows. */
static void load_queries(decode_state *s, gqa_group *g, const tw_attention_job *job) {
    load_q_rows(s->staging, s->dim, TILE, job, g->head, g->first_row);
    const tw_cache *cache = &job->problem->cache;
    permute_columns(cache->k.format, s->staging, s->dim, g->rows, cache->dim);
    pack_b_transposed(g->queries, TILE, s->staging, s->dim, TILE, s->dim);
}

static int prefetch_calls_per_tile(const decode_state *s, int keys) {
    const int64_t blocks =
        tw_ceil_div(s->dim, BLOCK_COLUMNS) + tw_ceil_div(s->value_dim, BLOCK_COLUMNS);
    return PARTS / 2 * (keys / KEY_BLOCK * (int)blocks + 2);
}

typedef struct kv_block {
    const operand *halves[2]; /* Each has 16 keys, whose rows are `stride` bytes apart. */
    int64_t stride;
    operand *buffer; /* Where dequant_part must put the block, or NULL. */
    row_window rows;
} kv_block;

/* Fills `buffer` with a block that has other strides, lacks columns or needs repair. */
static __attribute__((noinline)) void dequant_any_block(operand *buffer, const kv_rows *r, int key,
                                                        int column) {
    const int count = (int)tw_min(KEY_BLOCK, r->list->count - key);
    tw_head_rows from = *r->from;
    from.values.data += tw_row_elements(from.format, column) * from.values.column_stride;
    if (from.format == TW_FORMAT_NVFP4)
        from.block_scales.data += column / 16 * from.block_scales.column_stride;
    dequant_head_rows(buffer, BLOCK_COLUMNS, KEY_BLOCK, &from,
                      (int)tw_min(BLOCK_COLUMNS, r->dim - column), r->head, &r->list->places[key],
                      count);
    for (int i = 0; r->repair && i < count; i++)
        clean_values(&r->repair->scales[column], &buffer[i * BLOCK_COLUMNS], 1,
                     r->dim - column > BLOCK ? BLOCK_COLUMNS : BLOCK);
    permute_columns(from.format, buffer, BLOCK_COLUMNS, count,
                    (int)tw_min(BLOCK_COLUMNS, r->dim - column));
}

/* Whether a block's halves each have 16 keys of one run. */
TW_INLINE bool has_consecutive_rows(const key_list *list, int key) {
    const tw_key_place *at = &list->places[key];
    return key + KEY_BLOCK <= list->count && at[TILE - 1].row - at[0].row == TILE - 1 &&
           at[2 * TILE - 1].row - at[TILE].row == TILE - 1;
}

/* The block at `key` and `column`. If it is not read in place, it will be in `buffer`. */
TW_INLINE kv_block open_kv_block(tw_format format, const kv_rows *r, int key, int column,
                                 operand *buffer) {
    const row_window rows = window_at(format, r->rows, key, column);
    if (format == TW_FORMAT_BF16 && r->in_place &&
        (column + BLOCK_COLUMNS <= r->dim || r->dim % BLOCK == 0) &&
        has_consecutive_rows(r->list, key))
        return (kv_block){{(const operand *)row_in(format, rows, 0).values,
                           (const operand *)row_in(format, rows, TILE).values},
                          r->from->values.row_stride};
    kv_block block = {
        {buffer, &buffer[TILE * BLOCK_COLUMNS]}, BLOCK_COLUMNS * sizeof *buffer, buffer, rows};
    if (__builtin_expect(!r->in_place || column + BLOCK_COLUMNS > r->dim, 0)) {
        dequant_any_block(buffer, r, key, column);
        block.buffer = NULL;
    }
    return block;
}

/* The side work for one of the current block's tiles: a part of the next block, and as many
 * prefetches as the cache lines that a part has. */
TW_INLINE void dequant_part(tw_format format, decode_state *s, kv_block next, int part) {
    if (next.buffer) {
        TW_UNROLL
        for (int key = part * PART_KEYS; key < (part + 1) * PART_KEYS; key++) {
            tw_weight_row row = row_in(format, next.rows, key);
            if (format == TW_FORMAT_NVFP4)
                __asm__("" : "+r"(row.scales)); /* gcc would add the offset twice. */
            if (format == TW_FORMAT_FP8) {
                const vec even = bf16x2_look_up_runs(tw_fp8_table, row.values, 0),
                          odd = bf16x2_look_up_runs(tw_fp8_table, row.values, 1);
                vec_store(&next.buffer[key * BLOCK_COLUMNS], even);
                vec_store(&next.buffer[key * BLOCK_COLUMNS + BLOCK], odd);
                continue;
            }
            TW_UNROLL
            for (int first = 0; first < BLOCK_COLUMNS; first += block_columns(format))
                dequant_row_block(format, &next.buffer[key * BLOCK_COLUMNS + first], row, 1, first);
        }
    }
    const int64_t lines =
        tw_ceil_div(tw_value_bytes(format, PART_KEYS * BLOCK_COLUMNS), CACHE_LINE);
    prefetch_unrolled(&s->ahead[part % 2], (int)lines + (format == TW_FORMAT_NVFP4));
}

/* The first block of a GEMM, which has nothing to overlap with. */
static __attribute__((noinline)) void dequant_first_block(tw_format format, decode_state *s,
                                                          kv_block block) {
#pragma GCC unroll 1
    for (int part = 0; part < PARTS; part++)
        WITH_FORMAT(AMX_CACHE_CASES, format, dequant_part, s, block, part)
}

/* Loads one of a block's 2 x 2 tiles. Rows of the cache are not read again, so they need not stay
 * in L1. */
#define LOAD_KV_TILE(tile, block, half, column)                                                    \
    do {                                                                                           \
        if (format == TW_FORMAT_BF16)                                                              \
            tile_load_nt(tile, &(block).halves[half][column], (block).stride);                     \
        else                                                                                       \
            tile_load(tile, &(block).halves[half][column], (block).stride);                        \
    } while (0)

/* Moves S^T [KEY_BLOCK][TILE] into s->scores. */
static __attribute__((noinline)) void transpose_scores(decode_state *s, const float *scores_t,
                                                       int key) {
    for (int row = 0; row < s->rows; row += ROW_TILE) {
        vec square[TILE]; /* ROW_TILE scores of key i, then those of key TILE + i. */
        TW_UNROLL
        for (int i = 0; i < TILE; i++)
            square[i] =
                vec_select(vec_lane_numbers() < ROW_TILE, vec_load(&scores_t[i * TILE + row]),
                           vec_load(&scores_t[(TILE + i) * TILE + row - ROW_TILE]));
        vec_transpose(square);
        float *to = &s->scores[row * MAX_KV_TILE + key];
        TW_UNROLL
        for (int i = 0; i < TILE; i++)
            vec_store(&to[i % ROW_TILE * MAX_KV_TILE + i / ROW_TILE * TILE], square[i]);
    }
}

/* Tiles 0 and 1 accumulate the scores of a block's halves. K is in 4 and 5, and Q in 6 and 7. */
#define SCORE_32_COLUMNS(q_tile, first)                                                            \
    do {                                                                                           \
        dequant_part(format, s, next, (first) / TILE);                                             \
        if (column + (first) < dim) {                                                              \
            tile_load(q_tile, &g->queries[(column + (first)) * TILE], row_bytes(TILE));            \
            LOAD_KV_TILE(4, block, 0, first);                                                      \
            tile_dot(0, 4, q_tile);                                                                \
            tile_zero(4);                                                                          \
        }                                                                                          \
        dequant_part(format, s, next, (first) / TILE + 1);                                         \
        if (column + (first) < dim) {                                                              \
            LOAD_KV_TILE(5, block, 1, first);                                                      \
            tile_dot(1, 5, q_tile);                                                                \
            tile_zero(5);                                                                          \
            tile_zero(q_tile);                                                                     \
        }                                                                                          \
    } while (0)

TW_INLINE void gemm_qk_as(tw_format format, decode_state *s, const gqa_group *g, const kv_rows *r) {
    _Alignas(64) float scores_t[KEY_BLOCK * TILE];
    const int dim = s->dim, length = r->length;
    int buffer = 0;
    kv_block next = open_kv_block(format, r, 0, 0, s->staging);
    dequant_first_block(format, s, next);
    for (int key = 0; key < length; key += KEY_BLOCK) {
        for (int column = 0; column < dim; column += BLOCK_COLUMNS) {
            const kv_block block = next;
            const bool wraps = column + BLOCK_COLUMNS >= dim;
            buffer ^= BUFFER_STRIDE;
            if (wraps && key + KEY_BLOCK == length)
                next.buffer = NULL;
            else
                next = open_kv_block(format, r, wraps ? key + KEY_BLOCK : key,
                                     wraps ? 0 : column + BLOCK_COLUMNS, &s->staging[buffer]);
            SCORE_32_COLUMNS(6, 0);
            SCORE_32_COLUMNS(7, BLOCK);
        }
        if (key > 0) /* By now the earlier tile stores have finished. */
            transpose_scores(s, scores_t, key - KEY_BLOCK);
        STORE_AND_ZERO(0, scores_t, row_bytes(TILE));
        STORE_AND_ZERO(1, &scores_t[TILE * TILE], row_bytes(TILE));
    }
    transpose_scores(s, scores_t, length - KEY_BLOCK);
}

static __attribute__((noinline)) void gemm_qk(decode_state *s, const gqa_group *g,
                                              const kv_rows *keys){
    WITH_FORMAT(AMX_CACHE_CASES, keys -> from->format, gemm_qk_as, s, g, keys)}

TW_INLINE void store_probs(decode_state *s, int row, int key, vec probs) {
    const vec high = bf16x2_interleave((vec){0}, probs);
    vec_store(&s->probs[2 * row][key], (vec)((uvec)high >> 16));
    vec_store(&s->probs[2 * row + 1][key], high);
}

/* Tiles 0 and 1 accumulate a block's 64 columns for the first 8 rows, and tiles 2 and 3 for any
 * others. P is in 4 and 5, and V in 6 and 7. */
#define ADD_16_KEYS(half)                                                                          \
    do {                                                                                           \
        dequant_part(format, s, next, 2 * (half));                                                 \
        tile_load(4, &s->probs[0][key + (half) * TILE], sizeof *s->probs);                         \
        LOAD_KV_TILE(6, block, half, 0);                                                           \
        tile_dot(0, 4, 6);                                                                         \
        if (tall) {                                                                                \
            tile_load(5, &s->probs[TILE][key + (half) * TILE], sizeof *s->probs);                  \
            tile_dot(2, 5, 6);                                                                     \
        }                                                                                          \
        tile_zero(6);                                                                              \
        dequant_part(format, s, next, 2 * (half) + 1);                                             \
        if (wide) {                                                                                \
            LOAD_KV_TILE(7, block, half, BLOCK);                                                   \
            tile_dot(1, 4, 7);                                                                     \
            if (tall)                                                                              \
                tile_dot(3, 5, 7);                                                                 \
            tile_zero(7);                                                                          \
        }                                                                                          \
        tile_zero(4);                                                                              \
        tile_zero(5);                                                                              \
    } while (0)

#define FOR_EACH_ACCUMULATOR(move)                                                                 \
    do {                                                                                           \
        move(0, acc, row_bytes(dim / 2));                                                          \
        if (wide)                                                                                  \
            move(1, &acc[TILE], row_bytes(dim / 2));                                               \
        if (tall)                                                                                  \
            move(2, &acc[ROW_TILE * dim], row_bytes(dim / 2));                                     \
        if (tall && wide)                                                                          \
            move(3, &acc[ROW_TILE * dim + TILE], row_bytes(dim / 2));                              \
    } while (0)

/* A row of g->acc holds its even columns first, and then its odd ones. */
TW_INLINE void gemm_pv_as(tw_format format, decode_state *s, gqa_group *g, const kv_rows *r) {
    const int dim = s->value_dim, length = r->length;
    const bool tall = s->rows > ROW_TILE;
    int buffer = 0;
    kv_block next = open_kv_block(format, r, 0, 0, s->staging);
    dequant_first_block(format, s, next);
    for (int column = 0; column < dim; column += BLOCK_COLUMNS) {
        const bool wide = column + BLOCK < dim;
        float *acc = &g->acc[column / 2];
        FOR_EACH_ACCUMULATOR(tile_load);
        for (int key = 0; key < length; key += KEY_BLOCK) {
            const kv_block block = next;
            const bool wraps = key + KEY_BLOCK == length;
            buffer ^= BUFFER_STRIDE;
            if (wraps && column + BLOCK_COLUMNS >= dim)
                next.buffer = NULL;
            else
                next = open_kv_block(format, r, wraps ? 0 : key + KEY_BLOCK,
                                     wraps ? column + BLOCK_COLUMNS : column, &s->staging[buffer]);
            ADD_16_KEYS(0);
            ADD_16_KEYS(1);
        }
        FOR_EACH_ACCUMULATOR(STORE_AND_ZERO);
    }
}

static __attribute__((noinline)) void gemm_pv(decode_state *s, gqa_group *g,
                                              const kv_rows *values) {
    WITH_FORMAT(AMX_CACHE_CASES, values->from->format, gemm_pv_as, s, g, values)
}

static float *acc_row(decode_state *s, gqa_group *g, const tw_cache *cache, int row) {
    const float *restrict even = &g->acc[row * s->value_dim], *restrict odd =
                                                                  &even[s->value_dim / 2];
    float *restrict to = s->scores;
    for (int64_t i = 0, pairs = s->value_dim / 2; i < pairs; i++) {
        to[2 * i] = even[i];
        to[2 * i + 1] = odd[i];
    }
    if (cache->v.format != TW_FORMAT_FP8)
        return to;
    float *in_order = &to[TW_ATTENTION_MAX_CPU_DIM];
    for (int first = 0, dim = cache->value_dim, end = s->value_dim; first < end; first += 2 * RUN)
        vec_store(&in_order[first],
                  vec_select(vec_lane_numbers() < RUN,
                             vec_load(&to[place_of(TW_FORMAT_FP8, dim, first)]),
                             vec_load(&to[place_of(TW_FORMAT_FP8, dim, first + RUN) - RUN])));
    return in_order;
}
