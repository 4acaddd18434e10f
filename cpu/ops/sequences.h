/* Reading a batch's index tensors into a checked list of sequences. */
#pragma once

#include "common/gdn.h"

typedef struct tw_sequence {
    int64_t slot; /* Negative for padding. */
    int32_t first_token, tokens;
    int32_t number; /* Its place in the batch. */
    bool has_state;
} tw_sequence;

/* Lists the sequences that have tokens, longest first. Tokens past the last sequence become one
 * more, of padding, so `list` needs room for batch->sequences + 1. */
tw_status tw_list_sequences(const tw_batch *batch, tw_sequence *list, int *count);
