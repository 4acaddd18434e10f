/* A checked RMS norm or output gate, as a backend receives it. */
#pragma once

#include <tilewright/norm.h>

#include "common/matrix.h"

/* The norm's parameters, which the GDN layer uses too. */
typedef struct tw_norm {
    tw_matrix weight;
    float eps;
    tw_gate_activation activation; /* Only for the gated norm. */
    float weight_offset;           /* Only for the plain norm. */
    bool gate_first;               /* Only on the CPU: the norm is that of x * silu(gate). */
} tw_norm;

typedef struct tw_norm_problem {
    tw_norm norm;
    tw_tensor x, out;         /* Never empty. */
    tw_tensor gate, residual; /* At most one is given. */
    void *stream;
} tw_norm_problem;

typedef struct tw_output_gate_problem {
    tw_tensor x, gate, out; /* Never empty. */
    tw_gate_activation activation;
    void *stream;
} tw_output_gate_problem;

/* Checks `eps` and `activation`, and fills in `norm`. The caller has already checked `weight`. */
tw_status tw_read_norm(const tw_tensor *weight, float eps, tw_gate_activation activation,
                       tw_norm *norm);
