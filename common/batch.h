/* A checked tw_batch. The values in its tensors are left to the device that holds them. */
#pragma once

#include <tilewright/batch.h>

#include "common/fault.h"
#include "common/tensor.h"

typedef struct tw_sequences {
    tw_matrix cu_seqlens, slots, has_state, initial_slots, accepted, checkpoints;
    int64_t tokens, count;
    int64_t pool_slots, pad_slot;
    int64_t drafts;  /* The columns of initial_slots, if it has `accepted`. */
    bool token_each; /* Without cu_seqlens: each token is a sequence, instead of all being one. */
    tw_phase phase;
} tw_sequences;

enum { TW_BATCH_RULES = 6 };

/* Gives a batch's sizes, and writes the rules for its tensors, which the op checks with its own. */
tw_sequences tw_describe_batch(const tw_batch *batch, int64_t tokens, int64_t pool_slots,
                               bool token_each, tw_tensor_rule rules[TW_BATCH_RULES]);

/* Follows the check of those rules, and enters the tensors. */
tw_status tw_check_batch(const tw_batch *batch, tw_sequences *sequences);
