/* Attention prefill: O = softmax(scale Q K^T) V by FlashAttention's tiling and online softmax, on
 * the GEMM microkernel. It is chosen when a sequence has more than TW_ATTENTION_DECODE_ROWS query
 * rows (tokens times the GQA group), or with MLA's latent cache more than TW_ATTENTION_LATENT_ROWS.
 * A job is up to 512 rows of one KV head.
 *
 * For each KV tile and each panel of query rows it computes the transposes
 *
 *     S^T = K Q^T                                  [KV_TILE][PANEL]
 *     P^T = 2^(scale_log2 S^T - row_max)           row_sum += the sum of P^T over the keys
 *     O^T += V^T P^T                               [value_dim][PANEL]
 *
 * and at the end divides O by row_sum. A query row is thus a SIMD lane, so maxima and sums need no
 * horizontal reduction, and P^T is packed as a B operand while it is still in registers.
 *
 * A panel is two vectors of rows, which is 32 with AVX-512 and AMX. A KV tile is 256 keys with
 * bfloat16 operands, and 128 with float32. Scores and accumulators are float32. The KV tile is the
 * outer loop, so that K and V are dequantised, and V is transposed, once for all the job's panels.
 * Heads wider than 256 take half as many keys. If V is K's first columns, as in MLA decode, it is
 * transposed from the dequantised K. A panel skips the blocks of keys that the causal mask or the
 * sliding window hides from all its rows.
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

static int kv_tile_keys(const tw_cache *cache) {
    return KV_TILE >> tw_has_wide_heads(cache);
}

/* PANEL query rows, with the state of their online softmax. */
typedef struct q_panel {
    vec row_max[2], row_sum[2];
    int32_t visible[PANEL];       /* tw_visible_keys of each row, which never decreases. */
    int32_t first_visible[PANEL]; /* tw_first_visible_key, likewise. */
    operand *queries;             /* Q^T [dim][PANEL], packed as a B operand */
    float *acc;                   /* O^T [value_dim][PANEL] */
    bool started;                 /* Whether `acc` has been written. */
} q_panel;

/* The current KV tile, dequantised, and the buffers for S and P. */
typedef struct kv_tile {
    const key_list *list;
    int first_key, dim, value_dim; /* The dims are padded. */
    score_scales scales;
    const operand *keys; /* In the cache or in `staged_keys`, with rows `key_ld` apart. */
    int key_ld;
    operand *staged_keys; /* [KV_TILE][dim + PADDING] */
    operand *values;      /* V^T [value_dim][VT_LD] */
    float *scores[2];     /* S^T [KV_TILE][PANEL], for even and odd panels */
    operand *probs[2];    /* P^T, likewise */
} kv_tile;

/* An iterator that computes P^T for one panel and one KV tile, `burst` keys at a call. */
typedef struct exp_pass {
    const float *scores, *end;
    operand *probs;
    int burst;
    float scale_log2;
    vec shift[2], sum[2];
} exp_pass;

/* Exponentiates the scores of keys `key` and `key` + 1 from here on, for half of the panel. It sums
 * them, and packs them as a B operand. */
TW_INLINE void exponentiate_pair(exp_pass *e, int key, int half) {
    vec p[2];
    TW_UNROLL
    for (int i = 0; i < 2; i++)
        p[i] = vec_exp2_for(OPERAND_DTYPE,
                            vec_fma(vec_load(&e->scores[(key + i) * PANEL + half * LANES]),
                                    vec_splat(e->scale_log2), e->shift[half]));
    e->sum[half] += p[0] + p[1];
    pack_b_rows(e->probs, PANEL, key, half * LANES, p[0], p[1]);
}

TW_INLINE void skip_keys(exp_pass *e, int keys) {
    e->scores += keys * PANEL;
    e->probs += keys * PANEL;
}

/* Side work: the next `burst` keys. */
TW_INLINE bool exponentiate_some(void *context) {
    exp_pass *e = context;
    if (e->scores == e->end)
        return false;
    for (int key = 0; key < e->burst && e->scores != e->end; key += 2, skip_keys(e, 2)) {
        exponentiate_pair(e, 0, 0);
        exponentiate_pair(e, 0, 1);
    }
    return true;
}

/* Its quarters take the halves of the panel in turns. A burst of 2 fills only the first two. */
TW_INLINE void exponentiate_quarter(void *context, int which) {
    exp_pass *e = context;
    const int keys = e->burst == 8 ? 4 : 2, half = which % 2;
    if (e->scores == e->end || (e->burst == 2 && which >= 2))
        return;
    TW_UNROLL
    for (int key = 0; key < keys; key += 2)
        exponentiate_pair(e, key, half);
    skip_keys(e, half * keys);
}

/* The tile's keys that a panel multiplies: from the first that its first row sees to the last that
 * its last row sees, in whole BLOCKs. Its S^T and P^T start at key `first`. */
typedef struct key_range {
    int first, count;
} key_range;

static key_range keys_for_panel(const kv_tile *tile, const q_panel *p) {
    const int64_t start = tw_max(p->first_visible[0] - tile->first_key, 0);
    const int64_t end = tw_min(tile->list->count, (int64_t)p->visible[PANEL - 1] - tile->first_key);
    const int first = (int)start & -BLOCK;
    return (key_range){first, start < end ? (int)tw_round_up(end, BLOCK) - first : 0};
}

static bool is_cut_by_window(const kv_tile *tile, const q_panel *p, key_range keys) {
    return tile->first_key + keys.first < p->first_visible[PANEL - 1];
}

static bool needs_no_mask(const kv_tile *tile, const q_panel *p, key_range keys) {
    const int end = keys.first + keys.count;
    return end <= tile->list->first_masked && tile->first_key + end <= p->visible[0] &&
           !is_cut_by_window(tile, p, keys);
}

/* The online softmax's update: scales and masks the scores in place, raises each row_max that they
 * exceed by more than RESCALE_THRESHOLD, and rescales that row's sum and accumulator. */
TW_INLINE void mask_and_update_max_as(bool windowed, const kv_tile *tile, q_panel *p, float *scores,
                                      key_range keys) {
    const int32_t *positions = &tile->list->positions[keys.first];
    for (int half = 0; half < 2; half++) {
        const ivec visible = (ivec)vec_load(&p->visible[half * LANES]);
        const ivec first = (ivec)vec_load(&p->first_visible[half * LANES]);
        vec largest[2] = {p->row_max[half], p->row_max[half]};
        for (int key = 0; key < keys.count; key += 2) {
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                float *at = &scores[(key + i) * PANEL + half * LANES];
                vec score = vec_select(positions[key + i] < visible,
                                       vec_load(at) * tile->scales.log2, vec_splat(-INFINITY));
                if (windowed)
                    score = vec_select(positions[key + i] < first, vec_splat(-INFINITY), score);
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
        for (int i = half * LANES; i < tile->value_dim * PANEL; i += PANEL)
            vec_store(&p->acc[i], vec_load(&p->acc[i]) * rescale);
    }
}

static void mask_and_update_max(const kv_tile *tile, q_panel *p, float *scores, key_range keys) {
    if (is_cut_by_window(tile, p, keys))
        mask_and_update_max_as(true, tile, p, scores, keys);
    else
        mask_and_update_max_as(false, tile, p, scores, keys);
}

TW_INLINE exp_pass begin_exp_pass(const kv_tile *tile, q_panel *p, int parity, int burst,
                                  bool update_max) {
    const key_range keys = keys_for_panel(tile, p);
    update_max = update_max || !p->started || !needs_no_mask(tile, p, keys);
    if (update_max)
        mask_and_update_max(tile, p, tile->scores[parity], keys);
    return (exp_pass){tile->scores[parity],
                      tile->scores[parity] + keys.count * PANEL,
                      tile->probs[parity],
                      burst,
                      update_max ? 1 : tile->scales.log2,
                      {-p->row_max[0], -p->row_max[1]}};
}

/* Finishes the exponentials, and redoes them with an updated row_max if the old one was too low. */
TW_INLINE void end_exp_pass(const kv_tile *tile, q_panel *p, int parity, exp_pass *e) {
    drain_side_work((side_work){exponentiate_some, e});
    /* Comparing first keeps one row's NaN from hiding another's overflow. */
    const ivec too_large = (e->sum[0] > MAX_TILE_SUM) | (e->sum[1] > MAX_TILE_SUM);
    if (vec_largest(vec_select(too_large, vec_splat(1), (vec){0})) > 0) {
        *e = begin_exp_pass(tile, p, parity, e->burst, true);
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
                            (side_work){exponentiate_some, e, exponentiate_quarter});
    }
}

/* Runs every panel against the tile, of which each must see some keys. Iteration i computes S for
 * panel i and then O for panel i - 1, each overlapped with the other panel's exponentials. */
TW_INLINE void attend_kv_tile_as(int burst, const kv_tile *tile, q_panel *panels, int count,
                                 kv_prefetcher keys_ahead, kv_prefetcher values_ahead) {
    exp_pass e = {.burst = burst};
    for (int i = 0; i <= count; i++) {
        if (i < count) {
            const key_range keys = keys_for_panel(tile, &panels[i]);
            const int ld = tile->key_ld;
            panel_gemm(tile->scores[i % 2], &tile->keys[keys.first * ld], ld, panels[i].queries,
                       keys.count, tile->dim, false, &e, &keys_ahead);
            if (tile->scales.capped)
                cap_scores(tile->scores[i % 2], keys.count * PANEL, tile->scales.before_tanh);
        }
        if (i > 0)
            end_exp_pass(tile, &panels[i - 1], (i - 1) % 2, &e);
        if (i < count)
            e = begin_exp_pass(tile, &panels[i], i % 2, burst, false);
        if (i > 0) {
            q_panel *p = &panels[i - 1];
            const key_range keys = keys_for_panel(tile, p);
            panel_gemm(p->acc, &tile->values[keys.first], VT_LD, tile->probs[(i - 1) % 2],
                       tile->value_dim, keys.count, p->started, &e, &values_ahead);
            p->started = true;
        }
    }
}

/* The two GEMMs call their side work keys * dims / 1024 times, which should cover all the keys. The
 * burst matters only beside a matrix unit, and is then a constant. */
static void attend_kv_tile(const kv_tile *tile, q_panel *panels, int count,
                           kv_prefetcher keys_ahead, kv_prefetcher values_ahead) {
    const int dims = tile->dim + tile->value_dim;
    if (dims <= 128 || !TW_MATRIX_UNIT)
        attend_kv_tile_as(8, tile, panels, count, keys_ahead, values_ahead);
    else if (dims <= 256)
        attend_kv_tile_as(4, tile, panels, count, keys_ahead, values_ahead);
    else
        attend_kv_tile_as(2, tile, panels, count, keys_ahead, values_ahead);
}

/* The tile's rows where they lie in the cache, if they are whole blocks of operands there, evenly
 * spaced. Otherwise NULL. */
static const operand *rows_in_place(const tw_head_rows *from, int dim, const tw_attention_job *job,
                                    const key_list *list) {
    enum { MOST_STRIDE = 1 << 16 };
    if (!TW_BF16_DOT || job->repair)
        return NULL;
    const tw_head_plane *plane = &from->values;
    const char *first =
        tw_head_at(plane, list->places[0].page, list->places[0].row, job->first_head);
    const bool usable = from->format == TW_FORMAT_BF16 && plane->column_stride == sizeof(operand) &&
                        dim == padded_dim(dim) && list->run_ends[0] == list->count &&
                        list->count % BLOCK == 0 && plane->row_stride > 0 &&
                        plane->row_stride <= MOST_STRIDE &&
                        ((uintptr_t)first | (uintptr_t)plane->row_stride) % CACHE_LINE == 0;
    return usable ? (const operand *)first : NULL;
}

/* Dequantises the tile's K, and its V into V^T, from key `first` on. `staging` has room for 2 BLOCK
 * rows. The matrix unit reads K in place if it can. */
static void dequant_kv_tile(kv_tile *tile, const tw_attention_job *job, int first,
                            operand *staging) {
    const tw_cache *cache = &job->problem->cache;
    const tw_key_place *places = tile->list->places;
    const int count = tile->list->count, head = job->first_head;
    const int ld = tile->dim + PADDING, dim = tile->value_dim;
    const bool shared = cache->values_in_keys && cache->value_dim == dim && !job->repair;
    const operand *keys =
        TW_MATRIX_UNIT ? rows_in_place(&cache->k, cache->dim, job, tile->list) : NULL;
    const operand *values = rows_in_place(&cache->v, cache->value_dim, job, tile->list);
    tile->keys = keys ? keys : tile->staged_keys;
    tile->key_ld = keys ? (int)(cache->k.values.row_stride / sizeof(operand)) : ld;
    if (!keys && (values || !shared)) /* Otherwise the loop below stages K too. */
        dequant_head_rows(&tile->staged_keys[first * ld], ld,
                          (int)tw_round_up(count, BLOCK) - first, &cache->k, cache->dim, head,
                          &places[first], count - first);
    for (int key = first; key < count; key += BLOCK) {
        operand *rows = shared ? &tile->staged_keys[key * ld] : staging;
        const int stride = values   ? (int)(cache->v.values.row_stride / sizeof(operand))
                           : shared ? ld
                                    : dim;
        if (!values)
            dequant_head_rows(rows, stride, BLOCK, shared ? &cache->k : &cache->v,
                              shared ? cache->dim : cache->value_dim, head, &places[key],
                              (int)tw_min(BLOCK, count - key));
        if (job->repair)
            clean_values(job->repair->scales, rows, BLOCK, dim);
        transpose_operand(&tile->values[key], VT_LD, &staging[BLOCK * dim],
                          values ? &values[key * stride] : rows, stride, dim);
    }
}

static void load_q_panel(q_panel *p, const kv_tile *tile, const tw_attention_job *job, int first,
                         operand *staging, char **scratch) {
    const int dim = tile->dim;
    *p = (q_panel){{vec_splat(INITIAL_ROW_MAX), vec_splat(INITIAL_ROW_MAX)}};
    p->queries = take_scratch(scratch, (int64_t)sizeof(operand) * dim * PANEL);
    p->acc = take_scratch(scratch, (int64_t)sizeof(float) * tile->value_dim * PANEL);
    for (int i = 0; i < PANEL; i++) {
        const int row = job->first_row + (int)tw_min(first + i, job->rows - 1);
        p->visible[i] = tw_visible_keys(job, row);
        p->first_visible[i] = tw_first_visible_key(job, row);
    }
    load_q_rows(staging, dim, PANEL, job, job->first_head, first);
    pack_b_transposed(p->queries, PANEL, staging, dim, PANEL, dim);
}

/* Transposes a panel's O^T into `rows` and stores each row. Returns the sum of their NaN checks. */
static vec store_output_panel(const q_panel *p, const tw_attention_job *job, int first,
                              float *rows) {
    const int dim = padded_dim(job->problem->cache.value_dim);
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

/* Prefetches the queries or the outputs of a job, if those of a token lie together. `places` gets
 * its tokens, or as many as a KV tile has keys. */
static kv_prefetcher plan_row_prefetch(const tw_head_rows *rows, int dim,
                                       const tw_attention_job *job, tw_key_place origin,
                                       tw_key_place *places, int calls) {
    const int group = job->problem->group, first = job->first_row / group;
    const int64_t row_bytes = dim * tw_dtype_bytes(rows->values.dtype);
    const int64_t stride = rows->values.head_stride;
    const bool together = stride >= row_bytes && stride <= 2 * row_bytes;
    const int count = (int)tw_min(tw_ceil_div(job->rows, group), MAX_LISTED_KEYS) * together;
    for (int i = 0; i < count; i++)
        places[i] = (tw_key_place){origin.page, origin.row + first + i};
    return (kv_prefetcher){rows,
                           places,
                           places + count,
                           job->first_head * group,
                           (int)((group - 1) * stride + row_bytes),
                           .keys = count,
                           .calls = calls};
}

/* Runs the panels that see any of the tile, and meanwhile prefetches the `next` keys. The last tile
 * prefetches the job's outputs and the next job's queries instead. */
static void attend_and_prefetch(kv_tile *tile, const tw_attention_job *job, q_panel *panels,
                                int count, const key_list *next, operand *staging) {
    const tw_cache *cache = &job->problem->cache;
    while (count && !keys_for_panel(tile, &panels[count - 1]).count)
        count--;
    for (; count && !keys_for_panel(tile, panels).count; count--)
        panels++;
    if (!count || !tile->list->unmasked)
        return;
    dequant_kv_tile(tile, job, keys_for_panel(tile, panels).first, staging);
    const int k_calls = count * kv_tile_keys(cache) / BLOCK,
              v_calls = count * tile->value_dim / BLOCK;
    if (!next->count) {
        const tw_attention_job *then = job->next;
        const tw_head_rows out = {.values = job->out};
        tw_key_place tokens[2][MAX_LISTED_KEYS];
        attend_kv_tile(
            tile, panels, count,
            then ? plan_row_prefetch(&then->problem->q, cache->dim, then,
                                     (tw_key_place){then->range.number, then->range.first_token},
                                     tokens[0], k_calls)
                 : (kv_prefetcher){0},
            plan_row_prefetch(&out, cache->value_dim, job, (tw_key_place){0}, tokens[1], v_calls));
        return;
    }
    /* Rows that hold both K and V are fetched once, half during each GEMM. */
    const bool shared = cache->values_in_keys;
    const int half = shared ? next->count / 2 : 0;
    attend_kv_tile(tile, panels, count,
                   plan_prefetch(&cache->k, cache->dim, job, next->places,
                                 shared ? half : next->count, k_calls),
                   plan_prefetch(&cache->v, shared ? cache->dim : cache->value_dim, job,
                                 &next->places[half], next->count - half, v_calls));
}

static vec attention_prefill_pass(const tw_attention_job *job, char *scratch) {
    const tw_cache *cache = &job->problem->cache;
    const int dim = padded_dim(cache->dim), value_dim = padded_dim(cache->value_dim);
    const int count = (int)tw_ceil_div(job->rows, PANEL), length = kv_tile_keys(cache);
    kv_tile tile = {
        .dim = dim, .value_dim = value_dim, .scales = score_scales_of(job, job->first_head)};
    tile.staged_keys = take_scratch(&scratch, (int64_t)sizeof(operand) * length * (dim + PADDING));
    tile.values = take_scratch(&scratch, (int64_t)sizeof(operand) * value_dim * VT_LD);
    for (int i = 0; i < 2; i++) {
        tile.scores[i] = take_scratch(&scratch, (int64_t)sizeof(float) * KV_TILE * PANEL);
        tile.probs[i] = take_scratch(&scratch, (int64_t)sizeof(operand) * KV_TILE * PANEL);
    }
    void *staging = take_scratch(&scratch, (int64_t)sizeof(float) * TW_ATTENTION_PANEL *
                                               tw_max(dim, value_dim));
    key_list *lists = take_scratch(&scratch, 2 * sizeof *lists);
    q_panel *panels = take_scratch(&scratch, count * (int64_t)sizeof *panels);
    for (int i = 0; i < count; i++)
        load_q_panel(&panels[i], &tile, job, i * PANEL, staging, &scratch);

    microkernel_begin();
    list_keys(&lists[0], job, job->first_key, length);
    for (int index = 0; lists[index % 2].count; index++) {
        key_list *next = &lists[(index + 1) % 2];
        tile.list = &lists[index % 2];
        tile.first_key = job->first_key + index * length;
        list_keys(next, job, tile.first_key + length, length);
        attend_and_prefetch(&tile, job, panels, count, next, staging);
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
