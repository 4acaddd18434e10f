/* A checked call of tw_moe, as a backend receives it. Also compiled as CUDA. */
#pragma once

#include <tilewright/moe.h>

#include "common/dense/linear.h"

/* Experts of one shape. The shared expert is a bank of one, which every token takes once. */
typedef struct tw_expert_bank {
    tw_weight_view gate, up, down;
    int experts, top_k; /* Both 0 for a bank that is absent. */
    bool lacks_gate;    /* `gate` is then the same as `up`. */
    tw_gating gating;
} tw_expert_bank;

enum { TW_ROUTED, TW_SHARED, TW_BANKS };

typedef struct tw_moe_problem {
    tw_matrix x, ids, weights, out, shared_gate;
    tw_matrix gate_bias, up_bias, down_bias; /* Optional, for the routed bank: [E, rows] */
    tw_expert_bank banks[TW_BANKS];
    int64_t tokens;
    int hidden;
    tw_product_kernel kernel;
    bool precise;
    bool across_bus;          /* A GPU reads the weights from the host's memory. */
    tw_kernel_choice *choice; /* As in tw_linear_problem. */
    void *stream;
} tw_moe_problem;

/* Checks that the matrices' shapes agree and are within the limits, and that they are on
 * `device`. */
tw_status tw_check_experts(tw_device device, tw_experts experts);

/* The routed expert that an id names, or -1 if it is out of range. */
TW_PORTABLE int tw_expert_named(const tw_moe_problem *p, int64_t id) {
    return id >= 0 && id < p->banks[TW_ROUTED].experts ? (int)id : -1;
}
