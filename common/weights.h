/* What is behind a weights handle. */
#pragma once

#include "common/formats.h"

struct tw_weights {
    tw_weight_view view;
    int64_t experts;                      /* 0 for a single matrix. */
    tw_tensor data, scales, tensor_scale; /* As they were given. */
};
