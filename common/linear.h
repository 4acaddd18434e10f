/* A checked call of tw_linear or tw_glu, as a backend receives it. Also compiled as CUDA. */
#pragma once

#include <tilewright/linear.h>

#include "common/formats.h"
#include "common/matrix.h"

/* The fields of tw_glu_args, with the defaults filled in. No limit is infinity. */
typedef struct tw_gating {
    tw_glu_activation activation;
    float limit, alpha, up_offset;
} tw_gating;

typedef struct tw_linear_problem {
    tw_matrix x, out, bias;
    tw_weight_view weights, up; /* With `gated`, `weights` is the gate. */
    tw_gating gating;
    int64_t tokens;
    tw_product_kernel kernel;
    bool gated, precise;
    void *stream;
} tw_linear_problem;

tw_status tw_check_kernel(tw_product_kernel kernel);
