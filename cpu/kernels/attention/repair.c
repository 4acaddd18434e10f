/* The repair pass, which redoes an attention job whose output was not finite. That can happen to a
 * row that should be finite: a probability of zero does not cancel a NaN or infinity in a masked
 * value, and sums of huge values overflow before they are normalised.
 *
 * The same kernel runs again, with zeros in place of the values that are not finite and with huge
 * columns scaled down. Then each row gets back the infinities and NaNs among the values that it
 * sees. So all other rows have the bits that clean values would give, however the call was cut into
 * jobs. */
#include "cpu/kernels/attention/rows.h"

/* A row's unnormalised probabilities add up to less than 2^44, so values up to HUGE_VALUE cannot
 * overflow its accumulator. */
#define HUGE_VALUE 0x1p80f
#define HUGE_VALUE_SCALE 0x1p-48f

TW_INLINE vec finite_or_zero(vec x) {
    return vec_select((x < INFINITY) & (x > -INFINITY), x, (vec){0});
}

static void scan_value_row(tw_value_repair *repair, const operand *row, int dim, int32_t key) {
    for (int i = 0; i < dim; i += LANES) {
        const vec x = vec_load_as(&row[i], OPERAND_DTYPE);
        const ivec infinite[2] = {~(x < INFINITY), ~(x > -INFINITY)};
        for (int sign = 0; sign < 2; sign++) {
            int32_t *first = &repair->first_infinite[sign][i];
            vec_store(first, vec_select(infinite[sign] & ((ivec)vec_load(first) > key),
                                        vec_broadcast(&key), vec_load(first)));
        }
        const vec size = (vec)((uvec)finite_or_zero(x) & 0x7fffffff);
        vec_store(&repair->scales[i], vec_select(size > HUGE_VALUE, vec_splat(HUGE_VALUE_SCALE),
                                                 vec_load(&repair->scales[i])));
    }
}

/* Fills `repair` from the unmasked values of the job's first KV head. */
static void scan_values(tw_value_repair *repair, const tw_attention_job *job, char *scratch) {
    const tw_cache *cache = &job->problem->cache;
    const int dim = padded_dim(job);
    key_list *list = take_scratch(&scratch, sizeof *list);
    operand *rows = take_scratch(&scratch, (int64_t)sizeof(operand) * TW_ATTENTION_PANEL * dim);
    for (int i = 0; i < dim; i++) {
        repair->first_infinite[0][i] = repair->first_infinite[1][i] = MASKED_KEY;
        repair->scales[i] = 1;
    }
    for (int first = job->first_key; first < job->end_key; first += TW_ATTENTION_PANEL) {
        list_keys(list, job, first, TW_ATTENTION_PANEL);
        if (list->unmasked)
            dequant_head_rows(rows, dim, list->count, &cache->v, cache->dim, job->first_head,
                              list->places, list->count);
        for (int i = 0; i < list->count; i++)
            if (list->positions[i] != MASKED_KEY)
                scan_value_row(repair, &rows[i * dim], dim, list->positions[i]);
    }
}

void clean_values(const float *scales, operand *rows, int count, int dim) {
    for (operand *row = rows; row < &rows[count * dim]; row += dim)
        for (int i = 0; i < dim; i += LANES)
            vec_store_as(&row[i], OPERAND_DTYPE,
                         finite_or_zero(vec_load_as(&row[i], OPERAND_DTYPE)) *
                             vec_load(&scales[i]));
}

void restore_output_row(const tw_value_repair *repair, float *result, int dim, int visible) {
    for (int i = 0; i < dim; i += LANES) {
        vec x = vec_load(&result[i]) / vec_load(&repair->scales[i]);
        for (int sign = 0; sign < 2; sign++)
            x = vec_select((ivec)vec_load(&repair->first_infinite[sign][i]) < visible,
                           x + (sign ? -INFINITY : INFINITY), x);
        vec_store(&result[i], x);
    }
}

void attend_and_repair(attention_pass *pass, const tw_attention_job *job, char *scratch) {
    if (!isnan(vec_sum(pass(job, scratch))))
        return;
    tw_value_repair *repair = take_scratch(&scratch, sizeof *repair);
    tw_attention_job again = *job;
    again.heads = 1;
    again.repair = repair;
    for (; again.first_head < job->first_head + job->heads; again.first_head++) {
        scan_values(repair, &again, scratch);
        pass(&again, scratch);
    }
}
