/* Reads each sequence's KV range, which is its tokens and keys, from a cache's index tensors on the
 * host. */
#pragma once

#include "common/attention/kv_rule.h"

/* Checks the values in all of a cache's index tensors, so that tw_read_kv_range finds no fault.
 * Only the pages that the call uses have to exist. */
tw_status tw_check_kv_ranges(const tw_kv_sequences *sequences, bool appending, int window);

/* Sequence i's range. tw_check_kv_ranges must have passed. */
static inline tw_kv_range tw_kv_range_of(const tw_kv_sequences *sequences, int64_t i) {
    tw_kv_range range = {0};
    tw_read_kv_range(sequences, i, &range);
    return range;
}
