/* Describes ggml's tensors to Tilewright. ggml lists the fastest axis first and counts strides in
 * bytes, and Tilewright does neither. Whatever cannot be described refuses the group. */
#pragma once

#include "group.h"

#define SHAPE(...)                                                                                 \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (int64_t[]) {                       \
        __VA_ARGS__                                                                                \
    }

/* The tensor with its four axes reversed. Quantised rows are given as bytes. */
tw_tensor axes_of(group *g, const tensor *t);

/* The same elements in the same order, in another shape, without a copy. */
tw_tensor reshaped(group *g, tw_tensor t, int rank, const int64_t *shape);

static inline tw_tensor shaped(group *g, const tensor *t, int rank, const int64_t *shape) {
    return reshaped(g, axes_of(g, t), rank, shape);
}

/* Exchanges axis `axis` with the next. */
tw_tensor swapped(tw_tensor t, int axis);

/* [rows, ne[0]] */
tw_tensor rows_of(group *g, const tensor *t);

/* A tensor that is one row of `length`. NULL gives a tensor that is left out. */
tw_tensor vector_of(group *g, const tensor *t, int64_t length);

/* A dense tensor in the arena. */
tw_tensor temporary(group *g, tw_dtype dtype, int rank, const int64_t *shape);

/* The int32 vector whose element i is i / divisor * multiplier. */
tw_tensor counting(group *g, int64_t length, int64_t divisor, int64_t multiplier);

/* Borrows a matrix, or with `is_stack` a stack of them. */
const tw_weights *weights_of(group *g, const tensor *t, bool is_stack);

/* Adds a call that makes each row of `from` the next `repeats` rows of `to`. */
void copy_rows(group *g, tw_tensor to, tw_tensor from, int64_t repeats);

/* rows_of(x), for an op whose output may be x itself but no other part of it. x is first copied if
 * ggml has placed them so. */
tw_tensor rows_beside(group *g, const tensor *x, const tensor *out);
