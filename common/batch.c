#include "common/batch.h"

#include <inttypes.h>

#include "common/error.h"
#include "common/integers.h"

tw_sequences tw_describe_batch(const tw_batch *b, int64_t tokens, int64_t pool_slots,
                               bool token_each, tw_tensor_rule rules[TW_BATCH_RULES]) {
    const int64_t N = tw_given(&b->cu_seqlens) ? tw_max(b->cu_seqlens.shape[0], 1) - 1
                      : token_each             ? tokens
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
    return (tw_sequences){b, tokens, N, pool_slots, b->has_pad_slot ? b->pad_slot : -1, token_each};
}

tw_status tw_check_batch(const tw_sequences *s) {
    const tw_batch *b = s->batch;
    TW_TRY(tw_check_size(tw_given(&b->cu_seqlens) ? "cu_seqlens" : "batch", "N", s->count, 0,
                         TW_MAX_SEQUENCES));
    if (b->pad_slot != 0 && !b->has_pad_slot)
        return TW_FAIL(TW_INVALID_ARGUMENT, "pad_slot: needs has_pad_slot, which was not set");
    if (!tw_given(&b->slots) && s->pool_slots < s->count)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "state: expected a slot for each of %" PRId64 " sequences, got %" PRId64,
                       s->count, s->pool_slots);
    return TW_OK;
}
