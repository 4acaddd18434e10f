/* A checked tw_batch. The values in its tensors are left to the device that holds them. */
#pragma once

#include <tilewright/batch.h>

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

tw_status tw_check_phase(tw_phase phase);

typedef enum tw_fault_kind {
    TW_NO_FAULT,
    TW_BAD_FIRST_BOUND,
    TW_BAD_BOUND, /* `other` is the bound before it. */
    TW_BAD_FIRST_KEY_BOUND,
    TW_BAD_KEY_BOUND,
    TW_BAD_LENGTH,
    TW_SHORT_LENGTH, /* `other` is the sequence's tokens. */
    TW_BAD_PAGE,     /* `other` is the column of the table. */
    TW_BAD_SCALE,    /* `value` is its bits, and `other` is 1 for that of the values. */
    TW_BAD_ACCEPTED,
    TW_BAD_SLOT, /* In these three, `other` is the padding slot. */
    TW_BAD_INITIAL_SLOT,
    TW_BAD_CHECKPOINT,
    TW_SLOT_WRITTEN_TWICE, /* In these two, `index` and `other` are sequences. */
    TW_SLOT_READ_AND_WRITTEN
} tw_fault_kind;

/* A wrong value in an index tensor. */
typedef struct tw_batch_fault {
    tw_fault_kind kind;
    int64_t index, value, other, limit;
} tw_batch_fault;

/* Sets the message, if there is a fault. */
tw_status tw_report_fault(tw_batch_fault fault);

typedef struct tw_fault_query {
    void *stream;
    tw_batch_fault *fault; /* Written */
} tw_fault_query;
