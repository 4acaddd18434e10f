/* The GEMV of gemv.h on int16 tokens, for GGUF weights in dense rows (gemv_int16.h). */
#include "cpu/kernels/gemm/gemv.h"

static int64_t int16_token_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(int16_group);
}

#if HAS_WIDENED_LOOP
static void pack_widened(int16_group *group, quantiser q) {
    round_group(group->x, q, QUANT_GROUP);
#if !HAS_BYTE_LOOP
    for (int g = 0; g < 16; g++) {
        int sum = 0;
        for (int i = 0; i < 16; i++)
            sum += group->x[16 * g + i];
        group->sums_of_16[g] = (float)sum;
    }
    for (int g = 0; g < 8; g++)
        group->sums_of_32[8 + g] = group->sums_of_16[2 * g] + group->sums_of_16[2 * g + 1];
#endif
}
#endif

static void gemv_pack_int16(char *packed, const tw_token_rows *x, int first) {
    _Static_assert(TW_PACK_COLUMNS - QUANT_GROUP == 0, "A call packs one quantisation group.");
    int16_group *group = (int16_group *)packed + first / QUANT_GROUP;
    const tw_matrix_view from = tw_view_columns(tw_token_row(x, 0), first, QUANT_GROUP);
    _Alignas(64) float padded[2 * QUANT_GROUP];
    float *staged = padded + QUANT_GROUP;
    const quantiser q = find_quantiser(stage_row(staged, QUANT_GROUP, &from), QUANT_GROUP, staged);
    group->scale = q.scale;
#if HAS_BYTE_LOOP
    quantiser at_end = q;
    if (from.columns < QUANT_GROUP) { /* Its values are then in `staged`. */
        at_end.values = padded + from.columns;
        for (int i = from.columns; i < QUANT_GROUP; i += LANES)
            vec_store(&padded[i], (vec){0});
    }
    pack_byte_planes(group->planes, at_end);
#if !TW_INT16_DOT
    pack_word_planes(&group->planes[WORD_PLANES], &group->planes[GROUPS_OF_32]);
#endif
#endif
#if HAS_WIDENED_LOOP
    pack_widened(group, q);
#endif
}

static __attribute__((noinline)) void gemv_whole_rows(const gemv_args *args) {
    WITH_FORMAT(INT16_CASES, args->view->format, gemv_for_tokens, true, args)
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

void gemv_int16_rows(const gemv_args *args) {
    if (args->view->columns < QUANT_GROUP && multiplies_bytes(args->view->format))
        gemv_padded_rows(args);
    else
        gemv_whole_rows(args);
}

static void gemv_int16_job(const tw_gemm_job *job, void *scratch) {
    gemv_run_job(job, scratch, gemv_int16_rows, int16_token_bytes(job->rows.views[0]->columns));
}

const tw_gemm_kernel TW_PER_ISA(tw_gemv_int16) = {1, int16_token_bytes, gemv_pack_int16,
                                                  sizeof(gemv_scratch), gemv_int16_job};
