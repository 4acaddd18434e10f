/* The GEMV of gemv.h on int8 tokens, for GGUF weights in dense rows. It is gemv_bytes.h's loop with
 * one plane of x, which halves its multiplications. Each block b of 32 columns has a scale r_b
 * (quantise_int8.h). A lane of the loop never spans two blocks, so r_b costs it one multiplication
 * for a vector of groups.
 *
 * It is chosen on 8 lanes or more, in a context that allows TW_ROUND_TO_INT8. */
#if TW_LANES >= 8
#define TW_INT8_TOKENS 1
#include "cpu/kernels/gemm/quantise_int8.h"
#include "cpu/kernels/gemv/gemv_gguf.h"
#include "cpu/kernels/kernels.h"

bool TW_PER_ISA(tw_gains_from_int8)(tw_format format) {
    return gains_from_int8(format);
}

static void gemv_pack_int8(char *packed, const tw_token_rows *x, int first) {
    int16_group *group = (int16_group *)packed + first / QUANT_GROUP;
    const tw_matrix_view from = tw_view_columns(tw_token_row(x, 0), first, QUANT_GROUP);
    _Alignas(64) float padded[2 * QUANT_GROUP];
    float *staged = padded + QUANT_GROUP;
    const quantiser q = find_quantiser(stage_row(staged, QUANT_GROUP, &from), QUANT_GROUP, staged);
    const float *values = at_end(q, padded, from.columns).values;
    group->scale = q.scale;
    _Alignas(64) float scaled[QUANT_GROUP];
    float scales[INT8_BLOCKS];
    scale_int8_blocks(scaled, scales, values, q.factor);
    pack_byte_planes(group->planes, (quantiser){scaled, .factor = 1});
    TW_UNROLL
    for (int order = GROUPS_OF_32; order <= GROUPS_OF_16; order++) {
        byte_planes *to = &group->planes[order];
        const int steps = steps_in_group(order);
        TW_UNROLL
        for (int g = 0; g < STEPS / steps; g++) {
            vec4 lanes = {0};
            TW_UNROLL
            for (int i = 0; i < 4; i++)
                lanes[i] = scales[LANE_COLUMN(order, g * steps, i) / INT8_BLOCK];
            to->scales[g] = lanes;
            to->scaled_sums[g] = lanes * to->sums[g];
        }
    }
}

static void gemv_int8_job(const tw_gemm_job *job, void *scratch) {
    gemv_run_job(job, scratch, gemv_gguf_rows, gguf_token_bytes(job->rows.views[0]->columns));
}

const tw_gemm_kernel TW_PER_ISA(tw_gemv_int8) = {1, gguf_token_bytes, gemv_pack_int8,
                                                 sizeof(gemv_scratch), gemv_int8_job};
#endif
