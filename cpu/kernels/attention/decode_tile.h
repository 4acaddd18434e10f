/* The state that decode.c shares with its two GEMMs, which multiply one KV tile of one KV head with
 * the rows of its GQA group. decode_tile_amx.h and decode_tile_vector.h each define:
 *
 *     ROW_TILE                          the multiple to which query rows are padded
 *     kv_tile_keys(job)                 the keys in a tile, a multiple of KEY_BLOCK
 *     load_queries(s, g, job)           fills g->queries
 *     gemm_qk(s, g, keys)               s->scores = Q K^T
 *     store_probs(s, row, key, probs)   stores one vector of P for gemm_pv
 *     gemm_pv(s, g, values)             g->acc += P V, perhaps with permuted columns
 *     acc_row(s, g, cache, row)         returns a row of g->acc in order, free to overwrite
 *     prefetch_calls_per_tile(s, keys)  how often the two GEMMs call each prefetcher
 */
#pragma once

#include "cpu/kernels/attention/kv_tile.h"
#include "cpu/kernels/dequant/dequant.h"

enum { STAGED_OPERANDS = TW_ATTENTION_DECODE_ROWS * TW_ATTENTION_MAX_CPU_DIM };

/* Up to TW_ATTENTION_DECODE_ROWS query rows of one KV head, with the state of their online softmax.
 */
typedef struct gqa_group {
    vec row_sum[TW_ATTENTION_DECODE_ROWS]; /* Still to be summed across lanes. */
    float row_max[TW_ATTENTION_DECODE_ROWS];
    operand *queries;
    float *acc; /* [rows][value_dim] */
    score_scales scales;
    int head, first_row, rows; /* `first_row` counts from the job's, and `rows` is not padded. */
} gqa_group;

/* What all the KV heads of a job share. */
typedef struct decode_state {
    int rows, dim, value_dim; /* Of a group. All are padded. */
    int32_t first_visible[TW_ATTENTION_LATENT_ROWS], visible[TW_ATTENTION_LATENT_ROWS];
    tile_prefetcher ahead[2]; /* The next tile's K and V. */
    _Alignas(64) operand staging[STAGED_OPERANDS];
    _Alignas(64) float scores[TW_ATTENTION_DECODE_ROWS * MAX_KV_TILE]; /* [rows][MAX_KV_TILE] */
    /* P's padding rows are not written. They reach only the padding rows of O. */
#if TW_MATRIX_UNIT
    _Alignas(64) uint32_t probs[2 * TW_ATTENTION_DECODE_ROWS][MAX_KV_TILE];
#else
    _Alignas(64) float probs[TW_ATTENTION_DECODE_ROWS][MAX_KV_TILE];
#endif
} decode_state;

/* One KV head's keys or values in a KV tile. */
typedef struct kv_rows {
    const tw_head_rows *from;
    const key_list *list;
    row_window rows;
    int length, dim, head;         /* `length` is padded, and `dim` is not. */
    bool in_place;                 /* Whether the rows are dense and need no repair. */
    const tw_value_repair *repair; /* Set only for values, in the repair pass. */
} kv_rows;
