/* The GEMV of gemv.h on int16 tokens, for GGUF weights in dense rows (gemv_int16.h). */
#include "cpu/kernels/gemv/gemv_gguf.h"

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
    pack_byte_planes(group->planes, at_end(q, padded, from.columns));
#if !TW_INT16_DOT
    pack_word_planes(&group->planes[WORD_PLANES], &group->planes[GROUPS_OF_32]);
    pack_short_sums(group);
#endif
#endif
#if HAS_WIDENED_LOOP
    pack_widened(group, q);
#endif
}

void gemv_int16_rows(const gemv_args *args) {
    gemv_gguf_rows(args);
}

static void gemv_int16_job(const tw_gemm_job *job, void *scratch) {
    gemv_run_job(job, scratch, gemv_int16_rows, gguf_token_bytes(job->rows.views[0]->columns));
}

const tw_gemm_kernel TW_PER_ISA(tw_gemv_int16) = {1, gguf_token_bytes, gemv_pack_int16,
                                                  sizeof(gemv_scratch), gemv_int16_job};
