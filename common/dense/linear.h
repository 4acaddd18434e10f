/* A checked call of tw_linear, tw_multi_linear or tw_glu, as a backend receives it. Also compiled
 * as CUDA. */
#pragma once

#include <stdio.h>

#include <tilewright/linear.h>

#include "common/formats/formats.h"
#include "common/matrix.h"

typedef struct tw_linear_problem {
    tw_matrix x, x_scales, out, bias;
    tw_weight_view weights, up; /* With `gated`, `weights` is the gate. */
    tw_gating gating;           /* As tw_read_gating gives it. */
    int64_t tokens;
    tw_product_kernel kernel;
    bool gated, precise, tf32;
    tw_kernel_choice *choice; /* If not NULL, the backend fills it in and runs nothing. */
    void *stream;
} tw_linear_problem;

/* The projections differ only in their weights, bias and output. They are not gated, and their
 * kernel is automatic. */
typedef struct tw_multi_linear_problem {
    int count;
    tw_linear_problem projections[TW_MAX_PROJECTIONS]; /* Their own streams are unset. */
    void *stream;
} tw_multi_linear_problem;

/* The dtype in which tokens are multiplied. 8-bit tokens become bfloat16, which holds them
 * exactly. */
TW_CONSTANT tw_dtype tw_widened(tw_dtype x) {
    return tw_dtype_bytes(x) == 1 ? TW_BFLOAT16 : x;
}

TW_PORTABLE float tw_token_scale(const tw_matrix *x_scales, int64_t token) {
    return x_scales->data ? tw_load_float(tw_matrix_at(x_scales, 0, token), TW_FLOAT32) : 1;
}

/* The token scales from `token` onwards. Absent scales stay absent. */
TW_CONSTANT tw_matrix tw_scales_from(tw_matrix x_scales, int64_t token) {
    if (x_scales.data)
        x_scales.data += token * x_scales.column_stride;
    return x_scales;
}

/* Checks that the handle holds one matrix, and not a stack. */
tw_status tw_check_matrix(const char *name, const tw_weights *weights);

/* Checks `given` and fills in its defaults. An absent limit becomes infinity. */
tw_status tw_read_gating(tw_gating given, tw_gating *gating);

tw_status tw_check_kernel(tw_device device, tw_product_kernel kernel);

/* Fills in `choice` unless it is NULL. The arguments after `units` give the reason, as for
 * printf. */
#define TW_EXPLAIN(choice, which, units, ...)                                                      \
    do {                                                                                           \
        if (choice) {                                                                              \
            (choice)->kernel = which;                                                              \
            (choice)->matrix_units = units;                                                        \
            snprintf((choice)->reason, sizeof((choice)->reason), __VA_ARGS__);                     \
        }                                                                                          \
    } while (0)

/* A tw_explain function starts from TW_NO_CHOICE, which stands if no backend is called, and copies
 * the result to the caller's struct with tw_write_choice. */
#define TW_NO_CHOICE {.reason = "there are no tokens"}
tw_status tw_write_choice(tw_kernel_choice *given, const tw_kernel_choice *ours);
