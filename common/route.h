/* A checked call of tw_moe_route, as a backend receives it. */
#pragma once

#include <tilewright/moe.h>

typedef struct tw_route_matrix {
    char *data;
    int64_t row_stride, column_stride; /* In bytes. */
    tw_dtype dtype;
} tw_route_matrix;

typedef struct tw_route_problem {
    tw_route_matrix logits, ids, weights;
    tw_route_matrix bias; /* One row. */
    int64_t tokens;
    int experts, top_k, groups, top_groups;
    float scale;
    bool sigmoid, renormalize;
    void *stream;
} tw_route_problem;
