/* Attention for the few rows of decoding, in float32. Its time is that of reading the cache, so
 * nothing is transposed: scores are dot products along rows, and O += P V takes values as they lie.
 *
 * A job's heads take each stretch of keys in turn, so that memory is read nearly in order. While
 * one is worked on, the same keys of the next stretch are fetched. A step of it is decoded into L1
 * once for the whole group. */
#include "cpu/kernels/attention_rows.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"

#if !TW_PAIRS

enum {
    STEP = 16,
    STRETCH = 2 * STEP,
    BAND = 4, /* Rows are padded to a multiple of this. */
    DOT_KEYS = 4,
    DOT_ROWS = VEC_REGISTERS / 8
};

/* One cached head's rows. */
typedef struct group {
    vec total[TW_ATTENTION_FEW_ROWS]; /* Still to be summed across lanes. */
    float reference[TW_ATTENTION_FEW_ROWS];
    float *queries, *sums; /* [rows][dim] */
    float factor;
} group;

typedef struct step {
    int rows, dim; /* Both are padded. */
    int32_t sight[TW_ATTENTION_FEW_ROWS];
    float *decoded;                                          /* [STEP][dim] */
    _Alignas(64) float scores[TW_ATTENTION_FEW_ROWS * STEP]; /* And then the weights. */
} step;

TW_INLINE void dot_rows(float *scores, const float *queries, const float *keys, int dim) {
    vec sums[DOT_ROWS][DOT_KEYS] = {{{0}}};
    for (int column = 0; column < dim; column += LANES) {
        TW_UNROLL
        for (int i = 0; i < DOT_ROWS; i++) {
            const vec query = vec_load(&queries[i * dim + column]);
            TW_UNROLL
            for (int j = 0; j < DOT_KEYS; j++)
                sums[i][j] = vec_fma(query, vec_load(&keys[j * dim + column]), sums[i][j]);
        }
    }
    TW_UNROLL
    for (int i = 0; i < DOT_ROWS; i++) {
        const quad four = vec_sum_four(sums[i]);
        memcpy(&scores[i * STEP], &four, sizeof four);
    }
}

TW_INLINE void weigh_row(step *s, group *g, int row, const int32_t *numbers) {
    float *scores = &s->scores[row * STEP];
    vec masked[STEP / LANES], largest = vec_splat(NO_REFERENCE);
    TW_UNROLL
    for (int i = 0; i < STEP / LANES; i++) {
        masked[i] = vec_select((ivec)vec_load(&numbers[i * LANES]) < s->sight[row],
                               vec_load(&scores[i * LANES]) * g->factor, vec_splat(-INFINITY));
        largest = vec_max(masked[i], largest);
    }
    const float top = vec_largest(largest);
    if (top - g->reference[row] > REFERENCE_SLACK) {
        const vec shrink = vec_exp2(vec_splat(g->reference[row] - top));
        g->reference[row] = top;
        g->total[row] *= shrink;
        for (int i = row * s->dim; i < (row + 1) * s->dim; i += LANES)
            vec_store(&g->sums[i], vec_load(&g->sums[i]) * shrink);
    }
    TW_UNROLL
    for (int i = 0; i < STEP / LANES; i++) {
        const vec weights = vec_exp2(masked[i] - g->reference[row]);
        g->total[row] += weights;
        vec_store(&scores[i * LANES], weights);
    }
}

/* The keys from number `first` of the list. */
static void take_step(step *s, group *g, const tw_cache *cache, int head, const key_list *list,
                      const key_list *next, int first) {
    const int count = (int)tw_min(STEP, list->count - first), rows = s->rows, dim = s->dim;
    key_fetcher ahead = plan_fetches(&cache->k, cache->dim, head, next, first, STEP,
                                     STEP / DOT_KEYS * rows / DOT_ROWS);
    decode_keys(s->decoded, dim, STEP, &cache->k, cache->dim, head, &list->places[first], count);
    for (int key = 0; key < STEP; key += DOT_KEYS)
        for (int row = 0; row < rows; row += DOT_ROWS) {
            fetch_keys(&ahead);
            dot_rows(&s->scores[row * STEP + key], &g->queries[row * dim], &s->decoded[key * dim],
                     dim);
        }
    for (int row = 0; row < rows; row++)
        weigh_row(s, g, row, &list->numbers[first]);

    ahead = plan_fetches(&cache->v, cache->dim, head, next, first, STEP,
                         dim / (2 * LANES) * rows / BAND);
    decode_keys(s->decoded, dim, STEP, &cache->v, cache->dim, head, &list->places[first], count);
    for (int column = 0; column < dim; column += 2 * LANES)
        for (int row = 0; row < rows; row += BAND) {
            fetch_keys(&ahead);
            microkernel(BAND, 2, &g->sums[row * dim + column], &s->scores[row * STEP], STEP,
                        &s->decoded[column], dim, STEP, true, 1);
        }
}

void TW_PER_ISA(tw_attend_few)(const tw_attention_job *job, char *scratch) {
    step s = {(int)tw_round_up(job->rows, BAND), padded_dim(job)};
    for (int row = 0; row < job->rows; row++)
        s.sight[row] = tw_keys_in_sight(job, job->first_row + row);
    s.decoded = carve(&scratch, (int64_t)sizeof(float) * STEP * s.dim);
    key_list *lists = carve(&scratch, 2 * sizeof *lists);
    group *groups = carve(&scratch, job->heads * (int64_t)sizeof *groups);
    for (int i = 0; i < job->heads; i++) {
        const int64_t bytes = (int64_t)sizeof(float) * s.rows * s.dim;
        group *g = &groups[i];
        *g = (group){.factor = score_factor(job, job->first_head + i)};
        for (int row = 0; row < s.rows; row++)
            g->reference[row] = NO_REFERENCE;
        g->sums = memset(carve(&scratch, bytes), 0, (size_t)bytes);
        g->queries = carve(&scratch, bytes);
        decode_queries(g->queries, s.dim, s.rows, job, job->first_head + i, 0);
    }

    list_keys(&lists[0], job, job->first_key, STRETCH);
    for (int turn = 0; lists[turn % 2].count; turn++) {
        key_list *list = &lists[turn % 2], *next = &lists[(turn + 1) % 2];
        list_keys(next, job, job->first_key + (turn + 1) * STRETCH, STRETCH);
        for (int i = 0; i < job->heads && list->shown; i++)
            for (int first = 0; first < list->count; first += STEP)
                take_step(&s, &groups[i], &job->problem->cache, job->first_head + i, list, next,
                          first);
    }
    for (int i = 0; i < job->heads; i++)
        for (int row = 0; row < job->rows; row++)
            write_result(job, job->first_head + i, row, &groups[i].sums[row * s.dim],
                         groups[i].reference[row], vec_sum(groups[i].total[row]));
}

#endif
