/* Attention decode: O = softmax(scale Q K^T) V with an online softmax, for sequences of at most
 * TW_ATTENTION_DECODE_ROWS query rows (tokens times the GQA group). Long sequences come as KV
 * splits, as in FlashDecoding, and cpu/ops/attention/attention.c merges their results. For each KV
 * tile:
 *
 *     S = Q K^T                                    [rows][KV_TILE]
 *     P = 2^(scale_log2 S - row_max)               row_sum += the sum of P over the keys
 *     O += P V                                     [rows][value_dim]
 *
 * Keys lie along the SIMD lanes. A KV tile is 32 to 256 keys with bfloat16 operands on AMX
 * (decode_tile_amx.h), and 64 keys in float32 elsewhere (decode_tile_vector.h). An ISA with
 * bfloat16 dot products but no matrix unit has no decode kernel of its own, and uses that of its
 * float32 ISA.
 *
 * The kernel should be bound by reading the KV cache. So a job has several KV heads that are
 * adjacent in memory, and they take each tile in turn. Meanwhile the next tile is prefetched for
 * all those heads, at an even pace and in address order (kv_tile.h). After a job's last tile comes
 * the first of the thread's next job.
 *
 * In MLA decode, V is the first columns of K, so only K is prefetched and V is then in L2. Its one
 * KV head may have up to TW_ATTENTION_LATENT_ROWS rows, whose groups take each tile in turn as
 * heads do. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"

#if TW_MATRIX_UNIT || !TW_BF16_DOT

#if TW_MATRIX_UNIT
#include "cpu/kernels/attention/decode_tile_amx.h"
#else
#include "cpu/kernels/attention/decode_tile_vector.h"
#endif

/* Stores a row of P = 2^(scale S - row_max), and returns its sum in each lane. */
TW_INLINE vec exponentiate_row(decode_state *s, int row, int length, float scale, float row_max) {
    const float *scores = &s->scores[row * MAX_KV_TILE];
    vec sum = {0};
    for (int first = 0; first < length; first += KEY_BLOCK) {
        TW_UNROLL
        for (int i = 0; i < KEY_BLOCK; i += LANES) {
            const vec x = vec_load(&scores[first + i]) * scale - row_max;
            const vec probs = vec_exp2_for(OPERAND_DTYPE, x);
            sum += probs;
            store_probs(s, row, first + i, probs);
        }
    }
    return sum;
}

/* Scales and masks a row of S in place, and raises its row_max if that is needed. */
TW_INLINE void update_row_max_as(bool windowed, decode_state *s, gqa_group *g, int row,
                                 const int32_t *positions, int length) {
    float *scores = &s->scores[row * MAX_KV_TILE];
    const float scale_log2 = g->scales.log2;
    const int32_t first = s->first_visible[g->first_row + row],
                  visible = s->visible[g->first_row + row];
    vec largest = vec_splat(INITIAL_ROW_MAX);
    for (int key = 0; key < length; key += LANES) {
        const ivec at = (ivec)vec_load(&positions[key]);
        vec masked =
            vec_select(at < visible, vec_load(&scores[key]) * scale_log2, vec_splat(-INFINITY));
        if (windowed)
            masked = vec_select(at < first, vec_splat(-INFINITY), masked);
        vec_store(&scores[key], masked);
        largest = vec_max(masked, largest);
    }
    const float top = vec_largest(largest);
    if (top - g->row_max[row] > RESCALE_THRESHOLD) {
        const vec rescale = vec_exp2(vec_splat(g->row_max[row] - top));
        g->row_max[row] = top;
        g->row_sum[row] *= rescale;
        for (int i = row * s->value_dim; i < (row + 1) * s->value_dim; i += LANES)
            vec_store(&g->acc[i], vec_load(&g->acc[i]) * rescale);
    }
}

static void update_row_max(decode_state *s, gqa_group *g, int row, const int32_t *positions,
                           int length) {
    if (s->first_visible[g->first_row + row])
        update_row_max_as(true, s, g, row, positions, length);
    else
        update_row_max_as(false, s, g, row, positions, length);
}

/* Turns a row of S into a row of P. A row that sees the whole tile first tries its old row_max,
 * which takes one pass, and keeps it unless a probability comes out too large. */
TW_INLINE void online_softmax_row(decode_state *s, gqa_group *g, int row, const key_list *list,
                                  int length) {
    if (list->unmasked == length && list->positions[length - 1] < s->visible[g->first_row + row] &&
        list->positions[0] >= s->first_visible[g->first_row + row] &&
        g->row_max[row] > INITIAL_ROW_MAX) {
        const vec sum = exponentiate_row(s, row, length, g->scales.log2, g->row_max[row]);
        if (vec_largest(sum) <= exp2f(RESCALE_THRESHOLD)) {
            g->row_sum[row] += sum;
            return;
        }
    }
    update_row_max(s, g, row, list->positions, length);
    g->row_sum[row] += exponentiate_row(s, row, length, 1, g->row_max[row]);
}

/* The tile's rows in `from`, for one of the job's KV heads. */
static kv_rows rows_of_head(const tw_attention_job *job, int head, const tw_head_rows *from,
                            int dim, const key_list *list, const row_addresses *addresses) {
    const int i = head - job->first_head;
    const bool dense =
        from->values.column_stride == tw_dtype_bytes(tw_layout_of(from->format).values) &&
        (from->format != TW_FORMAT_NVFP4 || from->block_scales.column_stride == 1);
    return (kv_rows){
        from,
        list,
        {addresses, 0, i * from->values.head_stride, i * from->block_scales.head_stride},
        (int)tw_round_up(list->count, KEY_BLOCK),
        dim,
        head,
        dense};
}

static void attend_kv_tile(decode_state *s, gqa_group *g, const tw_attention_job *job,
                           const kv_tile *tile) {
    const tw_cache *cache = &job->problem->cache;
    const kv_rows keys = rows_of_head(job, g->head, &cache->k, cache->dim, &tile->list, &tile->k);
    kv_rows values = rows_of_head(job, g->head, &cache->v, cache->value_dim, &tile->list,
                                  cache->values_in_keys ? &tile->k : &tile->v);
    values.repair = job->repair;
    values.in_place &= !job->repair;
    gemm_qk(s, g, &keys);
    for (int row = 0; g->scales.capped && row < g->rows; row++)
        cap_scores(&s->scores[row * MAX_KV_TILE], values.length, g->scales.before_tanh);
    for (int row = 0; row < g->rows; row++) {
        prefetch_some_lines(&s->ahead[row % 2]);
        online_softmax_row(s, g, row, &tile->list, values.length);
    }
    gemm_pv(s, g, &values);
}

static int groups_per_head(const tw_attention_job *job) {
    return (int)tw_ceil_div(job->rows, TW_ATTENTION_DECODE_ROWS);
}

/* Finds the job's KV tile `index`, and aims the prefetchers at it. */
static void open_kv_tile(kv_tile *tile, decode_state *s, const tw_attention_job *job, int index) {
    const tw_cache *cache = &job->problem->cache;
    const int keys = kv_tile_keys(job);
    const int calls =
        job->heads * (groups_per_head(job) * prefetch_calls_per_tile(s, keys) + job->rows / 2);
    list_keys(&tile->list, job, job->first_key + index * keys, keys);
    locate_rows(&tile->k, &s->ahead[0], &cache->k, cache->dim, job, &tile->list, calls);
    if (cache->values_in_keys)
        clear_prefetcher(&s->ahead[1]);
    else
        locate_rows(&tile->v, &s->ahead[1], &cache->v, cache->value_dim, job, &tile->list, calls);
}

_Static_assert(sizeof(decode_state) + 2 * sizeof(kv_tile) + sizeof(tw_value_repair) +
                       TW_ATTENTION_JOB_HEADS * sizeof(gqa_group) <=
                   TW_ATTENTION_FIXED_BYTES,
               "A job's state fits the scratch.");

/* Prepares the job's group `index`, of which each KV head has groups_per_head. */
static void open_group(gqa_group *g, decode_state *s, const tw_attention_job *job, int index,
                       char **scratch) {
    const int head = job->first_head + index / groups_per_head(job);
    const int first = index % groups_per_head(job) * TW_ATTENTION_DECODE_ROWS;
    *g = (gqa_group){.scales = score_scales_of(job, head),
                     .head = head,
                     .first_row = first,
                     .rows = (int)tw_min(job->rows - first, TW_ATTENTION_DECODE_ROWS)};
    for (int row = 0; row < s->rows; row++)
        g->row_max[row] = INITIAL_ROW_MAX;
    const int64_t column = (int64_t)sizeof(float) * s->rows, bytes = column * s->value_dim;
    g->acc = memset(take_scratch(scratch, bytes), 0, (size_t)bytes);
    g->queries = take_scratch(scratch, column * s->dim);
    load_queries(s, g, job);
}

static vec attention_decode_pass(const tw_attention_job *job, char *scratch) {
    const tw_cache *cache = &job->problem->cache;
    const int group_count = job->heads * groups_per_head(job);
    decode_state *s = take_scratch(&scratch, sizeof *s);
    kv_tile *tiles = take_scratch(&scratch, 2 * sizeof *tiles);
    gqa_group *groups = take_scratch(&scratch, group_count * (int64_t)sizeof *groups);
    s->rows = (int)tw_round_up(tw_min(job->rows, TW_ATTENTION_DECODE_ROWS), ROW_TILE);
    s->dim = padded_dim(cache->dim);
    s->value_dim = padded_dim(cache->value_dim);
    for (int row = 0; row < job->rows; row++) {
        s->first_visible[row] = tw_first_visible_key(job, job->first_row + row);
        s->visible[row] = tw_visible_keys(job, job->first_row + row);
    }
    open_kv_tile(&tiles[0], s, job, 0);
    for (int i = 0; i < group_count; i++)
        open_group(&groups[i], s, job, i, &scratch);

    const int count = (int)tw_ceil_div(job->end_key - job->first_key, kv_tile_keys(job));
    microkernel_begin();
    for (int index = 0; index < count; index++) {
        const kv_tile *tile = &tiles[index % 2];
        if (index + 1 == count && job->next)
            open_kv_tile(&tiles[(index + 1) % 2], s, job->next, 0);
        else
            open_kv_tile(&tiles[(index + 1) % 2], s, job, index + 1);
        for (int i = 0; i < group_count && tile->list.unmasked; i++)
            attend_kv_tile(s, &groups[i], job, tile);
    }
    microkernel_end();
    vec nan_check = {0};
    for (gqa_group *g = groups; g < &groups[group_count]; g++)
        for (int row = 0; row < g->rows; row++)
            nan_check +=
                store_output_row(job, g->head, g->first_row + row, acc_row(s, g, cache, row),
                                 g->row_max[row], vec_sum(g->row_sum[row]));
    return nan_check;
}

void TW_PER_ISA(tw_attention_decode)(const tw_attention_job *job, char *scratch) {
    attend_and_repair(attention_decode_pass, job, scratch);
}

#endif
