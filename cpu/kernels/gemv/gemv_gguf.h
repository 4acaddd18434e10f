/* What the int16 and the int8 GEMV on GGUF weights share: the choice of a format's loop, and rows
 * that are not whole quantisation groups. */
#pragma once

#include "cpu/kernels/gemv/gemv.h"

static int64_t gguf_token_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(int16_group);
}

/* The loop on bytes has a partial group after zeros. Its values must have been staged in the second
 * half of `padded`. */
TW_INLINE quantiser at_end(quantiser q, float padded[2 * QUANT_GROUP], int columns) {
    for (int i = columns; i < QUANT_GROUP; i += LANES)
        vec_store(&padded[i], (vec){0});
    return (quantiser){columns < QUANT_GROUP ? padded + columns : q.values, q.factor, q.scale};
}

TW_INLINE void gemv_for_format(tw_format format, const gemv_args *args) {
    if (!TW_INT8_TOKENS || gains_from_int8(format))
        gemv_for_tokens(format, true, args);
}

static __attribute__((noinline)) void gemv_whole_rows(const gemv_args *args) {
    WITH_FORMAT(INT16_CASES, args->view->format, gemv_for_format, args)
}

/* The loop on bytes needs a whole quantisation group, so shorter rows are copied after blocks of
 * zeros. */
static __attribute__((noinline)) void gemv_padded_rows(const gemv_args *args) {
    enum { PADDED_ROWS = 32, MOST_BYTES = 272 }; /* Q8_0 has the longest. */
    const tw_weight_view *view = args->view;
    const int64_t whole = tw_value_bytes(view->format, QUANT_GROUP),
                  bytes = tw_value_bytes(view->format, view->columns);
    const char *row =
        tw_weight_row_at(view, view->format, args->rows->expert, args->rows->first).values;
    _Alignas(64) char copy[PADDED_ROWS * MOST_BYTES];
    memset(copy, 0, (size_t)(tw_min(PADDED_ROWS, args->rows->count) * whole));
    const tw_weight_view padded = {
        {copy, 0, whole, 1}, .format = view->format, .rows = PADDED_ROWS, .columns = QUANT_GROUP};
    tw_weight_rows rows = {{&padded}};
    gemv_args own = *args;
    own.view = &padded, own.rows = &rows, own.next_offset = 0;
    for (int first = 0; first < args->rows->count; first += rows.count) {
        rows.count = (int)tw_min(PADDED_ROWS, args->rows->count - first);
        for (int r = 0; r < rows.count; r++)
            memcpy(&copy[(r + 1) * whole - bytes], row + (first + r) * view->values.row_stride,
                   (size_t)bytes);
        own.acc = (float(*)[TW_JOB_ROWS]) & args->acc[0][first];
        gemv_whole_rows(&own);
    }
}

static void gemv_gguf_rows(const gemv_args *args) {
    if (args->view->columns < QUANT_GROUP && multiplies_bytes(args->view->format))
        gemv_padded_rows(args);
    else
        gemv_whole_rows(args);
}
