#include "common/batch.h"

#include <inttypes.h>

#include "common/backend.h"
#include "common/dtype.h"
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

tw_status tw_check_phase(tw_phase phase) {
    return (unsigned)phase <= TW_PHASE_PREFILL
               ? TW_OK
               : TW_FAIL(TW_INVALID_ARGUMENT, "phase: expected a tw_phase, got %d", (int)phase);
}

tw_status tw_check_batch(const tw_batch *b, tw_sequences *s) {
    TW_TRY(tw_check_size(tw_given(&b->cu_seqlens) ? "cu_seqlens" : "batch", "N", s->count, 0,
                         TW_MAX_SEQUENCES));
    TW_TRY(tw_check_phase(b->phase));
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

#define REFUSE(...) TW_FAIL(TW_INVALID_ARGUMENT, __VA_ARGS__)
#define INT "%" PRId64

tw_status tw_report_fault(tw_batch_fault f) {
    switch (f.kind) {
    case TW_NO_FAULT:
        return TW_OK;
    case TW_BAD_FIRST_BOUND:
        return REFUSE("cu_seqlens: expected 0 first, got " INT, f.value);
    case TW_BAD_BOUND:
        return REFUSE("cu_seqlens: expected " INT " to T = " INT " at index " INT ", got " INT,
                      f.other, f.limit, f.index, f.value);
    case TW_BAD_FIRST_KEY_BOUND:
        return REFUSE("cu_seqlens_k: expected 0 first, got " INT, f.value);
    case TW_BAD_KEY_BOUND:
        return REFUSE("cu_seqlens_k: expected " INT " to S = " INT " at index " INT ", got " INT,
                      f.other, f.limit, f.index, f.value);
    case TW_BAD_LENGTH:
        return REFUSE("lengths: expected 0 to the room for " INT " keys at index " INT ", got " INT,
                      f.limit, f.index, f.value);
    case TW_SHORT_LENGTH:
        return REFUSE("lengths: sequence " INT " appends " INT " tokens, but has " INT " keys",
                      f.index, f.other, f.value);
    case TW_BAD_PAGE:
        return REFUSE("page_table: expected one of the " INT " pages, got " INT " at [" INT ", " INT
                      "]",
                      f.limit, f.value, f.index, f.other);
    case TW_BAD_SCALE:
        return REFUSE("%s: expected finite, nonzero numbers, got %g",
                      f.other ? "v_scale" : "k_scale",
                      (tw_float_bits){.bits = (uint32_t)f.value}.value);
    case TW_BAD_ACCEPTED:
        return REFUSE("accepted: expected 1 to D = " INT ", got " INT " at index " INT, f.limit,
                      f.value, f.index);
    case TW_SLOT_WRITTEN_TWICE:
        return REFUSE("slots: expected distinct slots and checkpoints, got " INT
                      " in sequences " INT " and " INT,
                      f.value, tw_min(f.index, f.other), tw_max(f.index, f.other));
    case TW_SLOT_READ_AND_WRITTEN:
        return REFUSE("initial_slots: sequence " INT " reads slot " INT ", which " INT " writes",
                      f.index, f.value, f.other);
    default:
        return REFUSE("%s: expected one of the " INT " slots of state, got " INT " at index " INT
                      "; the padding slot is " INT,
                      f.kind == TW_BAD_SLOT         ? "slots"
                      : f.kind == TW_BAD_CHECKPOINT ? "checkpoints"
                                                    : "initial_slots",
                      f.limit, f.value, f.index, f.other);
    }
}

tw_status tw_batch_status(tw_context *context, void *stream) {
    TW_TRY(tw_check_context(context));
    tw_batch_fault fault = {TW_NO_FAULT};
    if (context->backend->take_fault)
        TW_TRY(context->backend->take_fault(context->self, &(tw_fault_query){stream, &fault}));
    return tw_report_fault(fault);
}
