#include "cpu/ops/sequences.h"

#include <inttypes.h>

#include "common/error.h"
#include "common/tensor.h"

typedef int64_t sort_key(const tw_sequence *);

static int64_t by_slot(const tw_sequence *sequence) {
    return sequence->slot;
}

static int64_t longest_first(const tw_sequence *sequence) {
    return -(int64_t)sequence->tokens;
}

/* Shell's sort, because qsort allocates. */
static void sort(tw_sequence *list, int count, sort_key *key) {
    for (int gap = count; gap > 1;) {
        gap = gap < 5 ? 1 : gap * 5 / 11;
        for (int i = gap; i < count; i++) {
            const tw_sequence moving = list[i];
            int j = i;
            for (; j >= gap && key(&list[j - gap]) > key(&moving); j -= gap)
                list[j] = list[j - gap];
            list[j] = moving;
        }
    }
}

static int64_t index_or(const tw_tensor *tensor, int64_t i, int64_t otherwise) {
    return tw_given(tensor) ? tw_load_integer(tw_element(tensor, i), tensor->dtype) : otherwise;
}

static tw_status read_slot(const tw_batch *batch, int i, int64_t *slot) {
    *slot = index_or(batch->slots, i, i);
    if (tw_given(batch->slots) && *slot == batch->pad_slot)
        *slot = -1;
    else if (*slot < 0 || *slot >= batch->pool_slots)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "slots: expected one of the %" PRId64 " slots of state or the padding slot "
                       "%" PRId64 ", got %" PRId64 " at index %d",
                       batch->pool_slots, batch->pad_slot, *slot, i);
    return TW_OK;
}

static tw_status check_distinct_slots(tw_sequence *list, int count) {
    sort(list, count, by_slot);
    for (int i = 1; i < count; i++)
        if (list[i].slot >= 0 && list[i].slot == list[i - 1].slot)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "slots: expected distinct slots, got %" PRId64 " at indices %d and %d",
                           list[i].slot, list[i - 1].number, list[i].number);
    return TW_OK;
}

tw_status tw_list_sequences(const tw_batch *batch, tw_sequence *list, int *count) {
    int64_t start = index_or(batch->cu_seqlens, 0, 0);
    if (start != 0)
        return TW_FAIL(TW_INVALID_ARGUMENT, "cu_seqlens: expected 0 first, got %" PRId64, start);
    *count = 0;
    for (int i = 0; i < batch->sequences; i++) {
        const int64_t end = index_or(batch->cu_seqlens, i + 1, batch->tokens);
        if (end < start || end > batch->tokens)
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "cu_seqlens: expected %" PRId64 " to T = %" PRId64 " at index %d, got "
                           "%" PRId64,
                           start, batch->tokens, i + 1, end);
        int64_t slot;
        TW_TRY(read_slot(batch, i, &slot));
        if (end > start)
            list[(*count)++] = (tw_sequence){slot, (int32_t)start, (int32_t)(end - start), i,
                                             index_or(batch->has_state, i, 1) != 0};
        start = end;
    }
    TW_TRY(check_distinct_slots(list, *count));
    if (start < batch->tokens)
        list[(*count)++] = (tw_sequence){
            .slot = -1, .first_token = (int32_t)start, .tokens = (int32_t)(batch->tokens - start)};
    sort(list, *count, longest_first);
    return TW_OK;
}
