/* Attention prefill: O = softmax(scale Q K^T) V by FlashAttention's tiling and online softmax, on
 * the GEMM microkernel. It is chosen when a sequence has more than TW_ATTENTION_DECODE_ROWS query
 * rows (tokens times the GQA group), and a job is up to 512 rows of one KV head.
 *
 * For each KV tile and each panel of query rows it computes the transposes
 *
 *     S^T = K Q^T                                  [KV_TILE][PANEL]
 *     P^T = 2^(scale_log2 S^T - row_max)           row_sum += the sum of P^T over the keys
 *     O^T += V^T P^T                               [dim][PANEL]
 *
 * and at the end divides O by row_sum. A query row is thus a SIMD lane, so maxima and sums need no
 * horizontal reduction, and P^T is packed as a B operand while it is still in registers.
 *
 * A panel is two vectors of rows, which is 32 with AVX-512 and AMX. A KV tile is 256 keys with
 * bfloat16 operands, and 128 with float32. Scores and accumulators are float32. The KV tile is the
 * outer loop, so that K and V are dequantised, and V is transposed, once for all the job's panels.
 *
 * Operands are bfloat16 if the ISA has bfloat16 dot products or AMX, unless q or the cache is
 * float32 or float16. A context with TW_ROUND_TO_BFLOAT16 excepts only a float32 cache.
 *
 * The panels are software-pipelined: one panel's exponentials are the side work of its neighbours'
 * GEMMs, so on AMX the vector and matrix units overlap. Where a tile needs no mask, the
 * exponentials use the old row_max without a search for the new one, and are redone only if their
 * sum shows that it was too low. */
#include "cpu/kernels/attention/rows.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"

enum {
    PANEL = 2 * LANES,
    KV_TILE = 8 * BLOCK,
    PADDING = CACHE_LINE / sizeof(operand), /* Avoids cache set conflicts between rows. */
    VT_LD = KV_TILE + PADDING
};

_Static_assert(MAX_LISTED_KEYS % KV_TILE == 0 &&
                   (KV_TILE + VT_LD) * sizeof(operand) / sizeof(float) + TW_ATTENTION_PANEL <=
                       TW_ATTENTION_STAGED_ROWS,
               "a KV tile and the staging rows must fit a thread's scratch");

#define MAX_TILE_SUM 0x1p20f /* Above KV_TILE * 2^RESCALE_THRESHOLD. */

/* PANEL query rows, with the state of their online softmax. */
typedef struct q_panel {
    vec row_max[2], row_sum[2];
    int32_t visible[PANEL]; /* tw_visible_keys of each row, which never decreases. */
    operand *queries;       /* Q^T [dim][PANEL], packed as a B operand */
    float *acc;             /* O^T [dim][PANEL] */
    bool started;           /* Whether `acc` has been written. */
} q_panel;

/* The current KV tile, dequantised, and the buffers for S and P. */
typedef struct kv_tile {
    const key_list *list;
    int first_key, dim; /* `dim` is padded. */
    float scale_log2;
    operand *keys;     /* [KV_TILE][dim + PADDING] */
    operand *values;   /* V^T [dim][VT_LD] */
    float *scores[2];  /* S^T [KV_TILE][PANEL], for even and odd panels */
    operand *probs[2]; /* P^T, likewise */
} kv_tile;

/* An iterator that computes P^T for one panel and one KV tile, `burst` keys at a call. */
typedef struct exp_pass {
    const float *scores;
    operand *probs;
    int next, keys, burst;
    float scale_log2;
    vec shift[2], sum[2];
} exp_pass;

/* Side work: exponentiates the next keys' scores, sums them and packs them as a B operand. */
TW_INLINE bool exponentiate_some(void *context) {
    exp_pass *e = context;
    if (e->next == e->keys)
        return false;
    for (const int end = e->next + e->burst; e->next < end; e->next += 2) {
        TW_UNROLL
        for (int half = 0; half < 2; half++) {
            vec p[2];
            TW_UNROLL
            for (int i = 0; i < 2; i++)
                p[i] =
                    vec_exp2_for(OPERAND_DTYPE,
                                 vec_fma(vec_load(&e->scores[(e->next + i) * PANEL + half * LANES]),
                                         vec_splat(e->scale_log2), e->shift[half]));
            e->sum[half] += p[0] + p[1];
            pack_b_rows(e->probs, PANEL, e->next, half * LANES, p[0], p[1]);
        }
    }
    return true;
}

/* How many of the tile's keys a panel multiplies: as many as its last row sees, rounded up to
 * BLOCK. */
static int keys_for_panel(const kv_tile *tile, const q_panel *p) {
    const int64_t seen =
        tw_min(tile->list->count, (int64_t)p->visible[PANEL - 1] - tile->first_key);
    return (int)tw_round_up(tw_max(seen, 0), BLOCK);
}

static bool needs_no_mask(const kv_tile *tile, const q_panel *p, int keys) {
    return keys <= tile->list->first_masked && tile->first_key + keys <= p->visible[0];
}

/* The online softmax's update: scales and masks the scores in place, raises each row_max that they
 * exceed by more than RESCALE_THRESHOLD, and rescales that row's sum and accumulator. */
static void mask_and_update_max(const kv_tile *tile, q_panel *p, float *scores, int keys) {
    for (int half = 0; half < 2; half++) {
        const ivec visible = (ivec)vec_load(&p->visible[half * LANES]);
        vec largest[2] = {p->row_max[half], p->row_max[half]};
        for (int key = 0; key < keys; key += 2) {
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                float *at = &scores[(key + i) * PANEL + half * LANES];
                const vec score = vec_select(tile->list->positions[key + i] < visible,
                                             vec_load(at) * tile->scale_log2, vec_splat(-INFINITY));
                vec_store(at, score);
                largest[i] = vec_max(score, largest[i]);
            }
        }
        const vec old = p->row_max[half], top = vec_max(largest[0], largest[1]);
        p->row_max[half] = vec_select(top - old > RESCALE_THRESHOLD, top, old);
        if (!p->started || !(vec_largest(p->row_max[half] - old) > 0))
            continue;
        const vec rescale = vec_exp2(old - p->row_max[half]);
        p->row_sum[half] *= rescale;
        for (int i = half * LANES; i < tile->dim * PANEL; i += PANEL)
            vec_store(&p->acc[i], vec_load(&p->acc[i]) * rescale);
    }
}

TW_INLINE exp_pass begin_exp_pass(const kv_tile *tile, q_panel *p, int parity, bool update_max) {
    const int keys = keys_for_panel(tile, p);
    update_max = update_max || !p->started || !needs_no_mask(tile, p, keys);
    if (update_max)
        mask_and_update_max(tile, p, tile->scores[parity], keys);
    /* The two GEMMs call their side work keys * dim / 512 times, which should cover all the
     * keys. */
    const int burst = tile->dim > 128 ? 2 : tile->dim > 64 ? 4 : 8;
    return (exp_pass){tile->scores[parity],
                      tile->probs[parity],
                      0,
                      keys,
                      burst,
                      update_max ? 1 : tile->scale_log2,
                      {-p->row_max[0], -p->row_max[1]}};
}

/* Finishes the exponentials, and redoes them with an updated row_max if the old one was too low. */
TW_INLINE void end_exp_pass(const kv_tile *tile, q_panel *p, int parity, exp_pass *e) {
    drain_side_work((side_work){exponentiate_some, e});
    /* Comparing first keeps one row's NaN from hiding another's overflow. */
    const ivec too_large = (e->sum[0] > MAX_TILE_SUM) | (e->sum[1] > MAX_TILE_SUM);
    if (vec_largest(vec_select(too_large, vec_splat(1), (vec){0})) > 0) {
        *e = begin_exp_pass(tile, p, parity, true);
        drain_side_work((side_work){exponentiate_some, e});
    }
    p->row_sum[0] += e->sum[0];
    p->row_sum[1] += e->sum[1];
}

/* C [rows][PANEL] = A B, or with `add` C += A B. */
TW_INLINE void panel_gemm(float *c, const operand *a, int lda, const operand *b, int rows,
                          int depth, bool add, exp_pass *e, kv_prefetcher *ahead) {
#pragma GCC unroll 1
    for (int row = 0; row < rows; row += BLOCK) {
        prefetch_some_rows(ahead);
        microkernel_k_block((k_block_args){&c[row * PANEL], &a[row * lda],
                                           &a[(row + BLOCK / 2) * lda], b, lda, depth, add},
                            (side_work){exponentiate_some, e});
    }
}

/* Runs every panel against the tile, of which each must see some keys. Iteration i computes S for
 * panel i and then O for panel i - 1, each overlapped with the other panel's exponentials. */
static void attend_kv_tile(const kv_tile *tile, q_panel *panels, int count,
                           kv_prefetcher keys_ahead, kv_prefetcher values_ahead) {
    exp_pass e = {0};
    for (int i = 0; i <= count; i++) {
        if (i < count)
            panel_gemm(tile->scores[i % 2], tile->keys, tile->dim + PADDING, panels[i].queries,
                       keys_for_panel(tile, &panels[i]), tile->dim, false, &e, &keys_ahead);
        if (i > 0)
            end_exp_pass(tile, &panels[i - 1], (i - 1) % 2, &e);
        if (i < count)
            e = begin_exp_pass(tile, &panels[i], i % 2, false);
        if (i > 0) {
            q_panel *p = &panels[i - 1];
            panel_gemm(p->acc, tile->values, VT_LD, tile->probs[(i - 1) % 2], tile->dim,
                       keys_for_panel(tile, p), p->started, &e, &values_ahead);
            p->started = true;
        }
    }
}

/* Dequantises the tile's K, and its V into V^T. `staging` has room for 2 BLOCK rows. */
static void dequant_kv_tile(const kv_tile *tile, const tw_attention_job *job, operand *staging) {
    const tw_cache *cache = &job->problem->cache;
    const int count = tile->list->count, head = job->first_head;
    dequant_head_rows(tile->keys, tile->dim + PADDING, (int)tw_round_up(count, BLOCK), &cache->k,
                      cache->dim, head, tile->list->places, count);
    for (int key = 0; key < count; key += BLOCK) {
        dequant_head_rows(staging, tile->dim, BLOCK, &cache->v, cache->dim, head,
                          &tile->list->places[key], (int)tw_min(BLOCK, count - key));
        if (job->repair)
            clean_values(job->repair->scales, staging, BLOCK, tile->dim);
        transpose_operand(&tile->values[key], VT_LD, &staging[BLOCK * tile->dim], staging,
                          tile->dim, tile->dim);
    }
}

static void load_q_panel(q_panel *p, const tw_attention_job *job, int first, operand *staging,
                         char **scratch) {
    const int dim = padded_dim(job);
    *p = (q_panel){{vec_splat(INITIAL_ROW_MAX), vec_splat(INITIAL_ROW_MAX)}};
    p->queries = take_scratch(scratch, (int64_t)sizeof(operand) * dim * PANEL);
    p->acc = take_scratch(scratch, (int64_t)sizeof(float) * dim * PANEL);
    for (int i = 0; i < PANEL; i++)
        p->visible[i] =
            tw_visible_keys(job, job->first_row + (int)tw_min(first + i, job->rows - 1));
    load_q_rows(staging, dim, PANEL, job, job->first_head, first);
    pack_b_transposed(p->queries, PANEL, staging, dim, PANEL, dim);
}

/* Transposes a panel's O^T into `rows` and stores each row. Returns the sum of their NaN checks. */
static vec store_output_panel(const q_panel *p, const tw_attention_job *job, int first,
                              float *rows) {
    const int dim = padded_dim(job);
    const tw_matrix_view to = tw_dense_view(rows, TW_FLOAT32, dim, PANEL, dim);
    const tw_matrix_view from =
        tw_view_transposed(tw_dense_view(p->acc, TW_FLOAT32, PANEL, dim, PANEL));
    copy_view(&to, p->started ? &from : &tw_empty_view);
    vec nan_check = {0};
    for (int i = 0; i < tw_min(PANEL, job->rows - first); i++)
        nan_check +=
            store_output_row(job, job->first_head, first + i, &rows[i * dim],
                             p->row_max[i / LANES][i % LANES], p->row_sum[i / LANES][i % LANES]);
    return nan_check;
}

static vec attention_prefill_pass(const tw_attention_job *job, char *scratch) {
    const tw_cache *cache = &job->problem->cache;
    const int dim = padded_dim(job), count = (int)tw_ceil_div(job->rows, PANEL);
    kv_tile tile = {.dim = dim, .scale_log2 = softmax_scale_log2(job, job->first_head)};
    tile.keys = take_scratch(&scratch, (int64_t)sizeof(operand) * KV_TILE * (dim + PADDING));
    tile.values = take_scratch(&scratch, (int64_t)sizeof(operand) * dim * VT_LD);
    for (int i = 0; i < 2; i++) {
        tile.scores[i] = take_scratch(&scratch, (int64_t)sizeof(float) * KV_TILE * PANEL);
        tile.probs[i] = take_scratch(&scratch, (int64_t)sizeof(operand) * KV_TILE * PANEL);
    }
    void *staging = take_scratch(&scratch, (int64_t)sizeof(float) * TW_ATTENTION_PANEL * dim);
    key_list *lists = take_scratch(&scratch, 2 * sizeof *lists);
    q_panel *panels = take_scratch(&scratch, count * (int64_t)sizeof *panels);
    for (int i = 0; i < count; i++)
        load_q_panel(&panels[i], job, i * PANEL, staging, &scratch);

    microkernel_begin();
    list_keys(&lists[0], job, job->first_key, KV_TILE);
    for (int index = 0, first = 0; lists[index % 2].count; index++) {
        key_list *next = &lists[(index + 1) % 2];
        tile.list = &lists[index % 2];
        tile.first_key = job->first_key + index * KV_TILE;
        list_keys(next, job, tile.first_key + KV_TILE, KV_TILE);
        while (first < count && !keys_for_panel(&tile, &panels[first]))
            first++;
        if (first == count || !tile.list->unmasked)
            continue;
        dequant_kv_tile(&tile, job, staging);
        const int left = count - first;
        attend_kv_tile(&tile, &panels[first], left,
                       plan_prefetch(&cache->k, job, next, left * KV_TILE / BLOCK),
                       plan_prefetch(&cache->v, job, next, left * dim / BLOCK));
    }
    microkernel_end();
    vec nan_check = {0};
    for (int i = 0; i < count; i++)
        nan_check += store_output_panel(&panels[i], job, i * PANEL, staging);
    return nan_check;
}

void TW_PER_ISA(tw_attention_prefill)(const tw_attention_job *job, char *scratch) {
    attend_and_repair(attention_prefill_pass, job, scratch);
}
