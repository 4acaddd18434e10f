/* How packed sequences map to tokens and to the slots of a pool of states. */
#ifndef TILEWRIGHT_BATCH_H
#define TILEWRIGHT_BATCH_H

#include <stdbool.h>

#include "context.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_MAX_SEQUENCES 65536
#define TW_MAX_CHECKPOINTS 65536 /* On the CPU. */

/* The host cannot see the lengths on a GPU, so this says which kernels suit them. Any batch is
 * right with any of these, and the CPU has no use for them. */
typedef enum tw_phase {
    TW_PHASE_FROM_SIZES = 0,
    TW_PHASE_DECODE = 1, /* Every sequence has a few tokens. */
    TW_PHASE_PREFILL = 2 /* Some may have many. */
} tw_phase;

/* Every tensor is optional, and holds int32 or int64. A sequence that is empty touches no slot.
 * A slot that one sequence writes may be neither read nor written by another. */
typedef struct tw_batch {
    tw_tensor cu_seqlens; /* [N + 1], from 0 up to at most T; later rows of the output are zeroed.
                             Default: one sequence, or for a decode op one for each token. */
    tw_tensor slots;      /* [N], where each leaves its last state. Default: 0 to N - 1. */
    tw_tensor has_state;  /* [N], may be bool; 0 starts from a zero state. Default: all 1. */

    /* [N], where each reads its first state. Default: `slots`. Or [N, D] with `accepted` [N]:
     * sequence i starts from initial_slots[i, accepted[i] - 1], its last accepted draft token's. */
    tw_tensor initial_slots, accepted;

    /* [T], a slot for the state just after each token, or -1 or the padding slot for none. */
    tw_tensor checkpoints;

    /* A sequence whose entry in `slots` is the padding slot has no state and gets zero rows.
     * That slot is -1 unless has_pad_slot is set. */
    int64_t pad_slot;
    bool has_pad_slot;

    tw_phase phase;
} tw_batch;

/* An op on a GPU returns before its indices are read. If they are wrong it changes no state or
 * cache, and the GPU keeps the first such error from any context, stream or graph. This waits for
 * `stream`, and then returns that error and forgets it. On the CPU the op returns it, and this
 * TW_OK.
 *
 * Until a process first calls this for a GPU, the error does not wait to be asked for: the op fills
 * its output with NaN, and the first op to be called once the GPU has found the error is refused
 * with it. Afterwards, outputs stay unwritten and other ops run. */
TW_API tw_status tw_batch_status(tw_context *context, void *stream);

#endif
