#include "cpu/kernels/attention/rows.h"

#include <float.h>

#include "common/attention/kv_formats.h"
#include "cpu/kernels/attention/kv_dequant.h"
#include "cpu/kernels/dequant/tail.h"
#include "cpu/kernels/elementary.h"

/* Fills in the keys from `first` up to `end`, which are run `run` and start at `place`. */
TW_INLINE void add_run(key_list *list, int run, int first, int end, tw_key_place place) {
    for (int i = first; i < end; i++, place.row++)
        list->places[i] = place;
    list->run_ends[run] = (int16_t)end;
}

/* These two list the keys after the first `skipped`, which have taken a run each. */
static void list_pages(key_list *list, const tw_attention_job *job, int first, int skipped,
                       int count) {
    const tw_kv_sequences *s = &job->problem->cache.sequences;
    const int page_keys = tw_has(&s->page_table) ? (int)s->page_keys : INT32_MAX;
    for (int i = skipped, run = skipped, end; i < count; i = end) {
        const tw_key_place place = tw_place_key(s, &job->range, first + i);
        end = i + (int)tw_min(count - i, page_keys - place.row);
        add_run(list, run++, i, end, place);
    }
}

/* For pages of one row, whose row stride the scheduler has set to their page stride. So consecutive
 * pages make a run, as further rows of the first. `dtype` is that of the page table. */
TW_INLINE void list_single_rows(key_list *list, const tw_attention_job *job, int first, int skipped,
                                int count, tw_dtype dtype) {
    const tw_matrix table = job->problem->cache.sequences.page_table;
    for (int i = skipped, run = skipped, end; i < count; i = end) {
        const char *entry = tw_matrix_at(&table, job->range.number, first + i);
        const int64_t page = tw_load_integer(entry, dtype);
        for (end = i + 1; end < count; end++) {
            entry += table.column_stride;
            if (tw_load_integer(entry, dtype) != page + (end - i))
                break;
        }
        add_run(list, run++, i, end, (tw_key_place){(int32_t)page, 0});
    }
}

void list_keys(key_list *list, const tw_attention_job *job, int first, int length) {
    const tw_attention_problem *p = job->problem;
    const tw_kv_sequences *s = &p->cache.sequences;
    const int count = (int)tw_max(tw_min(length, job->end_key - first), 0);
    const int start = tw_first_visible_key(job, 0),
              skipped = (int)tw_min(tw_max(start - first, 0), count);
    for (int i = 0; i < skipped; i++)
        add_run(list, i, i, i + 1, i ? list->places[0] : tw_place_key(s, &job->range, start));
    if (!tw_has(&s->page_table) || s->page_keys > 1)
        list_pages(list, job, first, skipped, count);
    else if (s->page_table.dtype == TW_INT32)
        list_single_rows(list, job, first, skipped, count, TW_INT32);
    else
        list_single_rows(list, job, first, skipped, count, TW_INT64);
    for (int i = 0; i < length; i++)
        list->positions[i] = i < count ? first + i : MASKED_KEY;
    list->count = list->unmasked = list->first_masked = count;
    for (int i = 0; tw_has(&p->key_mask) && i < count; i++) {
        const char *flag =
            tw_matrix_at(&p->key_mask, job->range.number, job->range.first_key + first + i);
        if (!tw_load_integer(flag, p->key_mask.dtype)) {
            list->positions[i] = MASKED_KEY;
            list->unmasked--;
            list->first_masked = (int)tw_min(list->first_masked, i);
        }
    }
}

/* dequant_tail for FLOAT_CACHE_CASES alone. It is out of line, since few rows have a tail. */
static __attribute__((noinline)) void dequant_head_tail(float to[TAIL_COLUMNS],
                                                        const tw_weight_view *view,
                                                        tw_weight_row row, int first) {
    const int count = (int)tw_min(TAIL_COLUMNS, view->columns - first);
    WITH_FORMAT(FLOAT_CACHE_CASES, view->format, dequant_tail_as, to, view, row, first, count)
}

TW_INLINE void dequant_head_rows_as(tw_format format, operand *to, int ld, const tw_head_rows *from,
                                    int dim, int head, const tw_key_place *places, int count) {
    const tw_head_plane values = from->values,
                        scales = format == TW_FORMAT_NVFP4 ? from->block_scales : values;
    const tw_weight_view view = {.values.column_stride = values.column_stride,
                                 .scales.column_stride = scales.column_stride,
                                 .format = format,
                                 .columns = dim};
    const int whole = vector_columns(&view), padded = (int)tw_round_up(dim, 32);
    for (int i = 0; i < count; i++, to += ld) {
        const tw_key_place at = places[i];
        tw_weight_row row = {tw_head_at(&values, at.page, at.row, head),
                             tw_head_at(&scales, at.page, at.row, head)};
        __asm__("" : "+r"(row.values)); /* gcc would multiply the two addresses in a vector. */
        for (int first = 0; first < whole; first += block_columns(format))
            dequant_row_block(format, &to[first], row, scales.column_stride, first);
        if (format == TW_FORMAT_Q8_0) { /* A row has no tail, but may be strided. */
            for (int first = whole; first < dim; first += TW_Q8_0_COLUMNS) {
                char block[TW_Q8_0_BYTES];
                gather(block, row.values + tw_value_bytes(format, first) * values.column_stride,
                       values.column_stride, TW_UINT8, TW_Q8_0_BYTES);
                dequant_row_block(format, &to[first], (tw_weight_row){block, row.scales}, 0, 0);
            }
            continue;
        }
        for (int first = whole; first < dim; first += TAIL_COLUMNS) {
            float x[TAIL_COLUMNS];
            dequant_head_tail(x, &view, row, first);
            for (int column = 0; column < tw_min(TAIL_COLUMNS, padded - first); column += LANES)
                vec_store_as(&to[first + column], OPERAND_DTYPE, vec_load(&x[column]));
        }
    }
}

void dequant_head_rows(operand *to, int ld, int length, const tw_head_rows *from, int dim, int head,
                       const tw_key_place *places, int count) {
    WITH_FORMAT(CACHE_CASES, from->format, dequant_head_rows_as, to, ld, from, dim, head, places,
                count)
    if (count < length)
        memset(&to[count * ld], 0, (size_t)(length - count) * (size_t)ld * sizeof *to);
}

void load_q_rows(operand *to, int ld, int length, const tw_attention_job *job, int head,
                 int first) {
    const tw_attention_problem *p = job->problem;
    const int count = (int)tw_max(tw_min(length, job->rows - first), 0);
    /* The tokens serve as pages, and the heads of the group as their rows. */
    tw_head_rows q = p->q;
    q.values.data =
        tw_head_at(&p->q.values, job->range.number, job->range.first_token, head * p->group);
    q.values.page_stride = p->q.values.row_stride;
    q.values.row_stride = p->q.values.head_stride;
    tw_key_place places[TW_ATTENTION_LATENT_ROWS],
        at = {(job->first_row + first) / p->group, (job->first_row + first) % p->group};
    for (int i = 0; i < count; i++) {
        places[i] = at;
        at = at.row + 1 < p->group ? (tw_key_place){at.page, at.row + 1}
                                   : (tw_key_place){at.page + 1, 0};
    }
    dequant_head_rows(to, ld, length, &q, p->cache.dim, 0, places, count);
}

void cap_scores(float *scores, int count, float factor) {
    vec largest[2] = {{0}};
    for (int i = 0; i < count; i += 2 * LANES) {
        TW_UNROLL
        for (int j = 0; j < 2; j++)
            largest[j] =
                vec_max((vec)((uvec)vec_load(&scores[i + j * LANES]) & 0x7fffffff), largest[j]);
    }
    /* Scores are mostly far below the cap, where the series alone gives the same bits. */
    if (vec_largest(vec_max(largest[0], largest[1])) * fabsf(factor) < TANH_SERIES_LIMIT)
        for (int i = 0; i < count; i += LANES)
            vec_store(&scores[i], vec_tanh_series(vec_load(&scores[i]) * factor));
    else
        for (int i = 0; i < count; i += LANES)
            vec_store(&scores[i], vec_tanh(vec_load(&scores[i]) * factor));
}

/* Adds a sink to a row's online softmax, and returns the factor that rescales the accumulator. A
 * finite sink saturates where it would overflow in base 2. */
static float add_sink(float sink, float *row_max, float *row_sum) {
    const float score = isfinite(sink) ? fminf(sink * LOG2_E, FLT_MAX) : sink;
    const float top = fmaxf(*row_max, score), rescale = exp2f(*row_max - top);
    *row_sum = *row_sum * rescale + exp2f(score - top);
    *row_max = top;
    return rescale;
}

vec store_output_row(const tw_attention_job *job, int head, int row, float *acc, float row_max,
                     float row_sum) {
    const tw_attention_problem *p = job->problem;
    const int dim = p->cache.value_dim, token = (job->first_row + row) / p->group;
    const int q_head = head * p->group + (job->first_row + row) % p->group;
    const float sink = job->has_sinks
                           ? tw_load_float(tw_matrix_at(&p->sinks, 0, q_head), p->sinks.dtype)
                           : -INFINITY;
    const float rescale = job->has_sinks ? add_sink(sink, &row_max, &row_sum) : 1;
    const float factor = tw_head_scale(&p->cache.v, head) / row_sum * rescale;
    const tw_matrix_view to = {
        tw_head_at(&job->out, 0, token, q_head), job->out.dtype, 0, job->out.column_stride, 1, dim};
    const bool direct = !job->repair && to.dtype == TW_BFLOAT16 && is_in_vec_pairs(&to);
    vec nan_check = {0};
    for (int i = 0; i < dim; i += LANES) {
        const vec result = row_sum == 0 ? (vec){0} : vec_load(&acc[i]) * factor;
        if (direct)
            vec_store_as(to.data + i * sizeof(uint16_t), TW_BFLOAT16, result);
        else
            vec_store(&acc[i], result);
        nan_check = vec_fma(result, (vec){0}, nan_check);
    }
    if (job->repair)
        restore_output_row(job, job->first_row + row, acc);
    const tw_matrix_view from = tw_dense_view(acc, TW_FLOAT32, dim, 1, dim);
    if (!direct)
        copy_view(&to, &from);
    if (job->lse.data) {
        const float lse = (row_max + log2f(row_sum)) * 0.693147181f;
        tw_store_float(tw_head_at(&job->lse, 0, token, q_head), TW_FLOAT32,
                       lse < sink ? sink : lse);
    }
    return isnan(row_sum) ? (vec){0} : nan_check; /* A NaN score cannot be repaired. */
}
