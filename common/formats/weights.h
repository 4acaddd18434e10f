/* The contents of a tw_weights handle, and the checks that ops make on one. */
#pragma once

#include "common/formats/formats.h"

struct tw_weights {
    tw_weight_view view;
    int64_t experts; /* 0 for a single matrix. */
    /* The caller's, or their repacked copies in `copy`. */
    tw_tensor data, scales, tensor_scale, zeros, grid;
    void *copy;
    int64_t copy_bytes;
};

/* Points the view at the tensors. Its format must already be set. */
void tw_view_tensors(tw_weights *weights);

/* Copies a tensor of up to three axes into dense rows. */
void tw_gather(char *to, const tw_tensor *tensor);

/* Copies the checked tensors into a new `copy`, and points them at it. */
tw_status tw_repack(tw_weights *weights);

/* What an op expects of each matrix behind a handle. */
typedef struct tw_weights_rule {
    const char *prefix, *name, *axes;
    const tw_weights *weights;
    int64_t rows, columns;
} tw_weights_rule;

bool tw_overlaps_weights(const tw_tensor *tensor, const tw_weights *weights);

/* Checks the rule's shape, the device, and that `out` does not overlap the weights. */
tw_status tw_check_weights(tw_device device, const tw_tensor *out, tw_weights_rule rule);

/* Makes the views of a GLU's two matrices. If `up` is NULL, it is the second half of gate's rows.
 */
void tw_view_gate_up(const tw_weights *gate, const tw_weights *up, tw_weight_view *gate_view,
                     tw_weight_view *up_view);
