/* A checked call of the delta rule, as a backend receives it. */
#pragma once

#include <tilewright/gdn.h>

/* How packed sequences map to tokens and state slots. Tensors may be absent; see tilewright/gdn.h.
 */
typedef struct tw_batch {
    const tw_tensor *cu_seqlens, *slots, *has_state;
    int64_t tokens, sequences, pool_slots, pad_slot;
} tw_batch;

typedef struct tw_gdn_problem {
    tw_gdn_prefill_args args; /* With the default scale filled in. */
    tw_batch batch;
    int key_heads, value_heads, key_dim, value_dim;
} tw_gdn_problem;

/* The value head that is number `member` among those which read `key_head`. */
static inline int tw_gdn_value_head(const tw_gdn_problem *problem, int key_head, int member) {
    return problem->args.pairing == TW_PAIRING_TILED
               ? member * problem->key_heads + key_head
               : key_head * (problem->value_heads / problem->key_heads) + member;
}
