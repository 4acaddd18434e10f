/* Faults are bad values in index tensors, scales or new keys. Only the device that holds the values
 * can find them, so it fills in a record that the host turns into a message. */
#pragma once

#include <stdint.h>

#include <tilewright/status.h>

typedef enum tw_fault_kind {
    TW_NO_FAULT,
    TW_BAD_FIRST_BOUND,
    TW_BAD_BOUND, /* `other` is the bound before it. */
    TW_BAD_FIRST_KEY_BOUND,
    TW_BAD_KEY_BOUND,
    TW_BAD_LENGTH,
    TW_SHORT_LENGTH, /* `other` is the sequence's tokens. */
    TW_BAD_PAGE,     /* `other` is the column of the table. */
    TW_BAD_SCALE,    /* `value` is its bits, and `other` is 1 for that of the values. */
    /* In these three, `value` is the bits of a better scale, and `other` is the head. `limit` has 1
     * for the values, and 2 if the scale is for that head alone. */
    TW_SCALE_TOO_SMALL,
    TW_SCALE_TOO_LARGE,
    TW_NO_SCALE_FITS,
    TW_PAGE_NAMED_TWICE,
    TW_ROW_WRITTEN_TWICE, /* `index` and `other` are sequences, `value` a page, `limit` a row. */
    TW_BAD_ID,
    TW_BAD_LOGIT, /* In these two, `index` is a row. Here `value` is a column. */
    TW_NO_LOGIT,
    TW_BAD_ACCEPTED,
    TW_BAD_SLOT, /* In these three, `other` is the padding slot. */
    TW_BAD_INITIAL_SLOT,
    TW_BAD_CHECKPOINT,
    TW_SLOT_WRITTEN_TWICE, /* In these two, `index` and `other` are sequences. */
    TW_SLOT_READ_AND_WRITTEN
} tw_fault_kind;

/* In general, `value` was found at `index` and is outside `limit`. The kinds note exceptions. */
typedef struct tw_batch_fault {
    tw_fault_kind kind;
    int64_t index, value, other, limit;
} tw_batch_fault;

/* Sets the error message and returns the status for a fault, or TW_OK for TW_NO_FAULT. */
tw_status tw_report_fault(tw_batch_fault fault);

/* The op of a program in which a GPU found a fault. `name` is NULL for a separate call. */
typedef struct tw_fault_origin {
    int64_t number;
    const char *name;
} tw_fault_origin;

typedef struct tw_device_fault {
    tw_batch_fault fault;
    tw_fault_origin origin;
} tw_device_fault;

/* Like tw_report_fault. The message starts with the program's op, and ends with `note`. */
tw_status tw_report_device_fault(const tw_device_fault *found, const char *note);

typedef struct tw_fault_query {
    void *stream;
    tw_device_fault *found; /* Written */
} tw_fault_query;
