/* The repair pass, which redoes an attention job whose output was not finite. That can happen to a
 * row that should be finite: a probability of zero does not cancel a NaN or infinity in a masked
 * value, and sums of huge values overflow before they are normalised.
 *
 * The same kernel runs again, with zeros in place of the values that are not finite and with huge
 * columns scaled down. Then each row gets back the infinities and NaNs among the values that it
 * sees. So all other rows have the bits that clean values would give, however the call was cut into
 * jobs. Later rows see later keys, so one scan keeps pace with the rows as they are stored. */
#include "cpu/kernels/attention/rows.h"

/* A row's unnormalised probabilities add up to less than 2^44, so values up to HUGE_VALUE cannot
 * overflow its accumulator. */
#define HUGE_VALUE 0x1p80f
#define HUGE_VALUE_SCALE 0x1p-48f

TW_INLINE vec finite_or_zero(vec x) {
    return vec_select((x < INFINITY) & (x > -INFINITY), x, (vec){0});
}

/* Lowers the scales of the columns in which the row is huge. Returns whether it is all finite. */
static bool scan_value_row(float *scales, const operand *row, int dim) {
    vec nan_check = {0};
    for (int i = 0; i < dim; i += LANES) {
        const vec x = vec_load_as(&row[i], OPERAND_DTYPE);
        const vec size = (vec)((uvec)finite_or_zero(x) & 0x7fffffff);
        vec_store(&scales[i],
                  vec_select(size > HUGE_VALUE, vec_splat(HUGE_VALUE_SCALE), vec_load(&scales[i])));
        nan_check = vec_fma(x, (vec){0}, nan_check);
    }
    return !isnan(vec_sum(nan_check));
}

/* Prepares the job's repair from the unmasked values of its first KV head. */
static void scan_values(const tw_attention_job *job, char *scratch) {
    const tw_cache *cache = &job->problem->cache;
    const int dim = padded_dim(cache->value_dim);
    tw_value_repair *repair = job->repair;
    key_list *list = &repair->list;
    operand *rows = take_scratch(&scratch, (int64_t)sizeof(operand) * TW_ATTENTION_PANEL * dim);
    for (int i = 0; i < dim; i++) {
        repair->last_infinite[0][i] = repair->last_infinite[1][i] = -1;
        repair->scales[i] = 1;
    }
    repair->next_key = job->end_key;
    repair->end_key = 0;
    int first = (int)tw_max(job->first_key, tw_first_visible_key(job, job->first_row));
    for (; first < job->end_key; first += TW_ATTENTION_PANEL) {
        list_keys(list, job, first, TW_ATTENTION_PANEL);
        if (list->unmasked)
            dequant_head_rows(rows, dim, list->count, &cache->v, cache->value_dim, job->first_head,
                              list->places, list->count);
        for (int i = 0; i < list->count; i++)
            if (list->positions[i] != MASKED_KEY &&
                !scan_value_row(repair->scales, &rows[i * dim], dim)) {
                repair->next_key = (int)tw_min(repair->next_key, first + i);
                repair->end_key = first + i + 1;
            }
    }
}

/* Enters a key's value in last_infinite. */
static void note_infinities(const tw_attention_job *job, int32_t key) {
    const tw_cache *cache = &job->problem->cache;
    const int dim = padded_dim(cache->value_dim);
    tw_value_repair *repair = job->repair;
    list_keys(&repair->list, job, key, 1);
    if (!repair->list.unmasked)
        return;
    dequant_head_rows(repair->row, dim, 1, &cache->v, cache->value_dim, job->first_head,
                      repair->list.places, 1);
    for (int i = 0; i < dim; i += LANES) {
        const vec x = vec_load_as(&repair->row[i], OPERAND_DTYPE);
        const ivec infinite[2] = {~(x < INFINITY), ~(x > -INFINITY)};
        for (int sign = 0; sign < 2; sign++) {
            int32_t *last = &repair->last_infinite[sign][i];
            vec_store(last, vec_select(infinite[sign], vec_broadcast(&key), vec_load(last)));
        }
    }
}

void clean_values(const float *scales, operand *rows, int count, int dim) {
    for (operand *row = rows; row < &rows[count * dim]; row += dim)
        for (int i = 0; i < dim; i += LANES)
            vec_store_as(&row[i], OPERAND_DTYPE,
                         finite_or_zero(vec_load_as(&row[i], OPERAND_DTYPE)) *
                             vec_load(&scales[i]));
}

void restore_output_row(const tw_attention_job *job, int row, float *result) {
    tw_value_repair *repair = job->repair;
    const int32_t first = tw_first_visible_key(job, row);
    while (repair->next_key < tw_min(repair->end_key, tw_visible_keys(job, row)))
        note_infinities(job, repair->next_key++);
    for (int i = 0; i < job->problem->cache.value_dim; i += LANES) {
        vec x = vec_load(&result[i]) / vec_load(&repair->scales[i]);
        for (int sign = 0; sign < 2; sign++)
            x = vec_select((ivec)vec_load(&repair->last_infinite[sign][i]) >= first,
                           x + (sign ? -INFINITY : INFINITY), x);
        vec_store(&result[i], x);
    }
}

void attend_and_repair(attention_pass *pass, const tw_attention_job *job, char *scratch) {
    if (!isnan(vec_sum(pass(job, scratch))))
        return;
    tw_attention_job again = *job;
    again.heads = 1;
    again.repair = take_scratch(&scratch, sizeof *again.repair);
    for (; again.first_head < job->first_head + job->heads; again.first_head++) {
        scan_values(&again, scratch);
        pass(&again, scratch);
    }
}
