#include "common/fault.h"

#include <inttypes.h>
#include <stdio.h>

#include <tilewright/batch.h>

#include "common/backend.h"
#include "common/dtype.h"
#include "common/error.h"
#include "common/integers.h"

#define REFUSE(...) TW_FAIL(TW_INVALID_ARGUMENT, __VA_ARGS__)
#define INT "%" PRId64

static tw_status report_range(tw_batch_fault f) {
    const char *name = f.limit & 1 ? "v_scale" : "k_scale", *what = f.limit & 1 ? "values" : "keys";
    const char *how = f.kind == TW_SCALE_TOO_SMALL ? "saturate" : "underflow";
    const float scale = (tw_float_bits){.bits = (uint32_t)f.value}.value;
#define CAUSE "%s: the new %s of sequence " INT ", head " INT ", would %s in the cache; "
    if (f.kind == TW_NO_SCALE_FITS)
        return REFUSE(CAUSE "no scale holds both them and the call's largest, so use 16 bits", name,
                      what, f.index, f.other, how);
    if (f.limit & 2)
        return REFUSE(CAUSE "fill it with %s[" INT "] = %.3g", name, what, f.index, f.other, how,
                      name, f.other, scale);
    return REFUSE(CAUSE "fill it with %s = %.3g", name, what, f.index, f.other, how, name, scale);
#undef CAUSE
}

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
    case TW_SCALE_TOO_SMALL:
    case TW_SCALE_TOO_LARGE:
    case TW_NO_SCALE_FITS:
        return report_range(f);
    case TW_PAGE_NAMED_TWICE:
        return REFUSE("page_table: sequence " INT " names page " INT
                      " twice, and would overwrite its own keys",
                      f.index, f.value);
    case TW_ROW_WRITTEN_TWICE:
        return REFUSE("page_table: sequences " INT " and " INT " both append to row " INT
                      " of page " INT,
                      tw_min(f.index, f.other), tw_max(f.index, f.other), f.limit, f.value);
    case TW_BAD_ID:
        return REFUSE("ids: expected one of the " INT " rows of weights, got " INT " at index " INT,
                      f.limit, f.value, f.index);
    case TW_BAD_LOGIT:
        return REFUSE("logits: expected finite numbers or -inf, got NaN or +inf at [" INT ", " INT
                      "]",
                      f.index, f.value);
    case TW_NO_LOGIT:
        return REFUSE("logits: row " INT " is all -inf, so no token is left", f.index);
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

tw_status tw_report_device_fault(const tw_device_fault *found, const char *note) {
    const tw_status status = tw_report_fault(found->fault);
    if (status == TW_OK)
        return TW_OK;
    char cause[TW_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", tw_last_error());
    const tw_fault_origin *op = &found->origin;
    return op->name ? TW_FAIL(status, "op " INT " (%s): %s%s", op->number, op->name, cause, note)
                    : TW_FAIL(status, "%s%s", cause, note);
}

tw_status tw_batch_status(tw_context *context, void *stream) {
    TW_TRY(tw_check_context(context));
    tw_device_fault found = {.fault = {TW_NO_FAULT}};
    if (context->backend->take_fault)
        TW_TRY(context->backend->take_fault(context->self, &(tw_fault_query){stream, &found}));
    return tw_report_device_fault(&found, "");
}
