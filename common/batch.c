#include "common/batch.h"

#include <inttypes.h>

#include "common/error.h"
#include "common/integers.h"

tw_sequences tw_describe_batch(const tw_batch *b, int64_t tokens, int64_t pool_slots,
                               bool token_each, tw_tensor_rule rules[TW_BATCH_RULES]) {
    /* No size is checked yet, and N + 1 must not overflow. */
    const int64_t N = tw_given(&b->cu_seqlens) ? tw_max(b->cu_seqlens.shape[0], 1) - 1
                      : token_each             ? tw_min(tokens, TW_MAX_TOKENS)
                                               : 1;
    const bool drafts = tw_given(&b->accepted);
    const tw_tensor_rule own[TW_BATCH_RULES] = {
        {"cu_seqlens", &b->cu_seqlens, TW_INDICES, "[N + 1]", 1, {N + 1}, .optional = true},
        {"slots", &b->slots, TW_INDICES, "[N]", 1, {N}, .optional = true},
        {"has_state", &b->has_state, TW_FLAGS, "[N]", 1, {N}, .optional = true},
        {"initial_slots", &b->initial_slots, TW_INDICES, drafts ? "[N, D]" : "[N]", 1 + drafts,
         .shape = {N, TW_ANY_SIZE}, .optional = !drafts},
        {"accepted", &b->accepted, TW_INDICES, "[N]", 1, {N}, .optional = true},
        {"checkpoints", &b->checkpoints, TW_INDICES, "[T]", 1, {tokens}, .optional = true},
    };
    memcpy(rules, own, sizeof own);
    return (tw_sequences){.tokens = tokens,
                          .count = N,
                          .pool_slots = pool_slots,
                          .pad_slot = b->has_pad_slot ? b->pad_slot : -1,
                          .token_each = token_each,
                          .phase = b->phase};
}

tw_status tw_check_batch(const tw_batch *b, tw_sequences *s) {
    TW_TRY(tw_check_size(tw_given(&b->cu_seqlens) ? "cu_seqlens" : "batch", "N", s->count, 0,
                         TW_MAX_SEQUENCES));
    TW_TRY(tw_check_enum("phase", "tw_phase", b->phase, TW_PHASE_PREFILL));
    if (b->pad_slot != 0 && !b->has_pad_slot)
        return TW_FAIL(TW_INVALID_ARGUMENT, "pad_slot: needs has_pad_slot, which was not set");
    if (!tw_given(&b->slots) && s->pool_slots < s->count)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "state: expected a slot for each of %" PRId64 " sequences, got %" PRId64,
                       s->count, s->pool_slots);
    s->cu_seqlens = tw_matrix_of(&b->cu_seqlens);
    s->slots = tw_matrix_of(&b->slots);
    s->has_state = tw_matrix_of(&b->has_state);
    s->initial_slots = tw_matrix_of(&b->initial_slots);
    s->accepted = tw_matrix_of(&b->accepted);
    s->checkpoints = tw_matrix_of(&b->checkpoints);
    s->drafts = tw_given(&b->accepted) ? b->initial_slots.shape[1] : 0;
    return TW_OK;
}
