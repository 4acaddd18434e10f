/* Routing one token, compiled by both backends so that they choose alike.
 *
 * Experts are compared as integer keys: the bits of their rank in order, then their number
 * reversed. No two keys are equal, so the next best is the largest key below the last.
 *
 * ROUTE_LANES threads share a token. Before including this, a backend defines that constant and:
 *     route_max(key), route_sum(x)      over those threads
 *     route_sync()                      makes their stores visible to each other
 *     route_load(from, dtype), route_store(to, dtype, x)
 */
#pragma once

#include <math.h>
#include <string.h>

#include "common/portable.h"
#include "common/route.h"

typedef struct route_scratch {
    float ranks[TW_MOE_MAX_EXPERTS], group_ranks[TW_MOE_MAX_GROUPS];
    int chosen[TW_MOE_MAX_TOP_K];
} route_scratch;

/* Zeros and denormals of either sign are one value, since only one backend flushes them. */
TW_PORTABLE uint64_t route_key(float rank, int number) {
    uint32_t bits;
    memcpy(&bits, &rank, sizeof bits);
    const uint32_t size = bits & 0x7fffffff, zero = 0x80000000;
    const uint32_t order = size > 0x7f800000 ? UINT32_MAX - 1
                           : size < 0x800000 ? zero
                           : bits >> 31      ? zero - size
                                             : zero + size;
    return (uint64_t)order << 32 | (uint32_t)~number;
}

TW_PORTABLE int route_number(uint64_t key) {
    return (int)~(uint32_t)key;
}

/* Of ranks[first], ranks[first + step], ... before `end`; 0 if there is none. */
TW_PORTABLE uint64_t route_best_below(const float *ranks, int first, int end, int step,
                                      uint64_t limit) {
    uint64_t best = 0;
    for (int i = first; i < end; i += step) {
        const uint64_t key = route_key(ranks[i], i);
        best = key < limit && key > best ? key : best;
    }
    return best;
}

/* The two maths libraries round exp differently, which would break near ties differently. Each
 * step here is one correctly rounded operation: exp(-x) = 2^n exp(r), by Taylor's series. */
TW_PORTABLE float route_sigmoid(float x) {
    if (!(x > -80 && x < 80))
        return x < 0 ? 0 : x > 0 ? 1 : x;
    const float n = rintf(x * -1.44269504f);
    const float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, -x));
    float series = fmaf(fmaf(fmaf(1.f / 5040, r, 1.f / 720), r, 1.f / 120), r, 1.f / 24);
    series = fmaf(fmaf(fmaf(fmaf(series, r, 1.f / 6), r, 0.5f), r, 1), r, 1);
    const uint32_t bits = (uint32_t)((int)n + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return 1 / fmaf(series, power, 1);
}

TW_PORTABLE float route_logit(const tw_route_problem *p, int64_t token, int expert) {
    return route_load(tw_matrix_at(&p->logits, token, expert), p->logits.dtype);
}

/* Gives the experts of the groups that lose a rank of -inf. */
TW_PORTABLE void route_drop_groups(const tw_route_problem *p, route_scratch *s, int lane) {
    const int size = p->experts / p->groups;
    for (int group = lane; group < p->groups; group += ROUTE_LANES) {
        const int first = group * size;
        const uint64_t best = route_best_below(s->ranks, first, first + size, 1, UINT64_MAX);
        const uint64_t second = route_best_below(s->ranks, first, first + size, 1, best);
        s->group_ranks[group] =
            s->ranks[route_number(best)] + (second ? s->ranks[route_number(second)] : 0);
    }
    route_sync();
    uint64_t last = UINT64_MAX;
    for (int i = 0; i < p->top_groups; i++)
        last = route_max(route_best_below(s->group_ranks, lane, p->groups, ROUTE_LANES, last));
    for (int expert = lane; expert < p->experts; expert += ROUTE_LANES)
        if (route_key(s->group_ranks[expert / size], expert / size) < last)
            s->ranks[expert] = -INFINITY;
    route_sync();
}

/* The score, for softmax before dividing by the sum. `top` is then the largest logit. */
TW_PORTABLE float route_score(const tw_route_problem *p, float logit, float top) {
    return p->sigmoid ? route_sigmoid(logit) : expf(logit - (top == -INFINITY ? 0 : top));
}

TW_PORTABLE void route_token(const tw_route_problem *p, int64_t token, route_scratch *s, int lane) {
    for (int expert = lane; expert < p->experts; expert += ROUTE_LANES) {
        const float logit = route_logit(p, token, expert);
        const float bias =
            p->bias.data ? route_load(tw_matrix_at(&p->bias, 0, expert), p->bias.dtype) : 0;
        s->ranks[expert] = p->sigmoid ? route_sigmoid(logit) + bias : logit;
    }
    route_sync();
    if (p->top_groups < p->groups)
        route_drop_groups(p, s, lane);

    uint64_t last = UINT64_MAX;
    for (int i = 0; i < p->top_k; i++) {
        last = route_max(route_best_below(s->ranks, lane, p->experts, ROUTE_LANES, last));
        if (lane == 0)
            s->chosen[i] = route_number(last);
    }
    route_sync();

    const float top = s->ranks[s->chosen[0]];
    const int terms = p->renormalize ? p->top_k : p->sigmoid ? 0 : p->experts;
    float sum = 0;
    for (int i = lane; i < terms; i += ROUTE_LANES)
        sum += route_score(p, route_logit(p, token, p->renormalize ? s->chosen[i] : i), top);
    sum = route_sum(sum);
    for (int i = lane; i < p->top_k; i += ROUTE_LANES) {
        const float score = route_score(p, route_logit(p, token, s->chosen[i]), top);
        route_store(tw_matrix_at(&p->weights, token, i), p->weights.dtype,
                    (sum == 0 ? score : score / sum) * p->scale);
        const int64_t wide = s->chosen[i];
        if (p->ids.dtype == TW_INT64)
            memcpy(tw_matrix_at(&p->ids, token, i), &wide, sizeof wide);
        else
            memcpy(tw_matrix_at(&p->ids, token, i), &s->chosen[i], sizeof(int32_t));
    }
}
