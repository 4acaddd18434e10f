#include "cpu/ops/sequences.h"

#include <inttypes.h>

#include "common/error.h"
#include "common/integers.h"

/* A sequence reads or writes a slot. */
typedef struct slot_use {
    int64_t slot;
    int32_t sequence;
    bool writes;
} slot_use;

/* Where the next of each goes in the scratch. */
typedef struct lists {
    tw_sequence *sequence;
    tw_checkpoint *checkpoint;
    slot_use *use;
} lists;

/* Shell's sort, because qsort allocates. */
#define SORT(type, list, count, key)                                                               \
    for (int64_t gap = (count); gap > 1;) {                                                        \
        gap = gap < 5 ? 1 : gap * 5 / 11;                                                          \
        for (int64_t i = gap, j; i < (count); i++) {                                               \
            const type moving = (list)[i];                                                         \
            for (j = i; j >= gap && key((list)[j - gap]) > key(moving); j -= gap)                  \
                (list)[j] = (list)[j - gap];                                                       \
            (list)[j] = moving;                                                                    \
        }                                                                                          \
    }

static int64_t writes_first(slot_use use) {
    return 2 * use.slot + !use.writes;
}

static int64_t heaviest_first(tw_sequence sequence) {
    const int64_t kind = sequence.slot < 0 ? 2 : tw_saves_every_state(&sequence);
    return (kind << 32) - sequence.tokens;
}

static int64_t index_or(const tw_tensor *tensor, int64_t i, int64_t otherwise) {
    return tw_given(tensor) ? tw_load_integer(tw_element(tensor, i), tensor->dtype) : otherwise;
}

/* -1 if the token has none. */
static int64_t checkpoint_of(const tw_sequences *s, int64_t token) {
    const int64_t slot = index_or(&s->batch->checkpoints, token, -1);
    return slot == s->pad_slot ? -1 : slot;
}

static int64_t count_checkpoints(const tw_sequences *s) {
    int64_t count = 0;
    for (int64_t t = 0; tw_given(&s->batch->checkpoints) && t < s->tokens; t++)
        count += checkpoint_of(s, t) != -1;
    return count;
}

tw_status tw_list_bytes(const tw_sequences *s, int64_t *bytes) {
    const int64_t checkpoints = count_checkpoints(s), writes = s->count + checkpoints;
    *bytes = (s->count + 1) * (int64_t)sizeof(tw_sequence) +
             writes * (int64_t)sizeof(tw_checkpoint) +
             (writes + s->count) * (int64_t)sizeof(slot_use);
    return tw_check_size("checkpoints", "a number", checkpoints, 0, TW_MAX_CHECKPOINTS);
}

static tw_status check_slot(const tw_sequences *s, const char *name, int64_t index, int64_t slot) {
    if (slot >= 0 && slot < s->pool_slots)
        return TW_OK;
    return TW_FAIL(TW_INVALID_ARGUMENT,
                   "%s: expected one of the %" PRId64 " slots of state, got %" PRId64
                   " at index %" PRId64 "; the padding slot is %" PRId64,
                   name, s->pool_slots, slot, index, s->pad_slot);
}

static tw_status read_initial_slot(const tw_sequences *s, int i, tw_sequence *sequence) {
    const tw_tensor *slots = &s->batch->initial_slots;
    sequence->initial_slot = -1;
    if (!index_or(&s->batch->has_state, i, 1))
        return TW_OK;
    sequence->initial_slot = sequence->slot;
    if (!tw_given(slots))
        return TW_OK;
    const char *entry = tw_element(slots, i);
    if (slots->rank == 2) {
        const int64_t accepted = index_or(&s->batch->accepted, i, 0);
        if (accepted < 1 || accepted > slots->shape[1])
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "accepted: expected 1 to D = %" PRId64 ", got %" PRId64 " at index %d",
                           slots->shape[1], accepted, i);
        entry += (accepted - 1) * tw_byte_stride(slots, 1);
    }
    sequence->initial_slot = tw_load_integer(entry, slots->dtype);
    return check_slot(s, "initial_slots", i, sequence->initial_slot);
}

static void add_write(lists *next, int i, int64_t slot, int32_t tokens) {
    *next->checkpoint++ = (tw_checkpoint){slot, tokens};
    *next->use++ = (slot_use){slot, i, true};
    next->sequence->checkpoint_count++;
}

static tw_status read_slots(const tw_sequences *s, int i, lists *next) {
    tw_sequence *own = next->sequence;
    TW_TRY(read_initial_slot(s, i, own));
    if (own->initial_slot >= 0 && tw_given(&s->batch->initial_slots))
        *next->use++ = (slot_use){own->initial_slot, i, false};
    for (int32_t t = 0; tw_given(&s->batch->checkpoints) && t < own->tokens; t++) {
        const int64_t slot = checkpoint_of(s, own->first_token + t);
        if (slot == -1 || (slot == own->slot && t + 1 == own->tokens))
            continue;
        TW_TRY(check_slot(s, "checkpoints", own->first_token + t, slot));
        add_write(next, i, slot, t + 1);
    }
    add_write(next, i, own->slot, own->tokens);
    return TW_OK;
}

static tw_status check_uses(slot_use *uses, int64_t count) {
    SORT(slot_use, uses, count, writes_first)
    for (const slot_use *use = uses + 1, *first = uses; use < uses + count; use++) {
        if (use->slot != first->slot)
            first = use;
        else if (use->writes)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "slots: expected distinct slots and checkpoints, got %" PRId64
                           " in sequences %d and %d",
                           use->slot, first->sequence, use->sequence);
        else if (first->writes && first->sequence != use->sequence)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "initial_slots: sequence %d reads slot %" PRId64 ", which %d writes",
                           use->sequence, use->slot, first->sequence);
    }
    return TW_OK;
}

tw_status tw_list_sequences(const tw_sequences *s, void *scratch, int *count) {
    const tw_batch *batch = s->batch;
    tw_sequence *list = scratch;
    lists next = {list, (tw_checkpoint *)(list + s->count + 1)};
    slot_use *uses = next.use = (slot_use *)(next.checkpoint + s->count + count_checkpoints(s));

    int64_t start = index_or(&batch->cu_seqlens, 0, 0);
    if (start != 0)
        return TW_FAIL(TW_INVALID_ARGUMENT, "cu_seqlens: expected 0 first, got %" PRId64, start);
    for (int i = 0; i < s->count; i++) {
        const int64_t end = index_or(&batch->cu_seqlens, i + 1, s->token_each ? i + 1 : s->tokens);
        if (end < start || end > s->tokens)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "cu_seqlens: expected %" PRId64 " to T = %" PRId64 " at index %d, got "
                           "%" PRId64,
                           start, s->tokens, i + 1, end);
        const int64_t slot = index_or(&batch->slots, i, i);
        const bool padding = tw_given(&batch->slots) && slot == s->pad_slot;
        if (!padding)
            TW_TRY(check_slot(s, "slots", i, slot));
        *next.sequence = (tw_sequence){
            padding ? -1 : slot, -1, next.checkpoint, 0, (int32_t)start, (int32_t)(end - start)};
        if (end > start && !padding)
            TW_TRY(read_slots(s, i, &next));
        next.sequence += end > start;
        start = end;
    }
    TW_TRY(check_uses(uses, next.use - uses));
    if (start < s->tokens)
        *next.sequence++ = (tw_sequence){
            .slot = -1, .first_token = (int32_t)start, .tokens = (int32_t)(s->tokens - start)};
    *count = (int)(next.sequence - list);
    SORT(tw_sequence, list, *count, heaviest_first)
    return TW_OK;
}
