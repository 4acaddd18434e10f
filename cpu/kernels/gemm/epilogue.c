/* The fused epilogue of the GEMM and the GEMV, which runs while the accumulators are in cache:
 *
 *     y   = accumulator * row scale * token scale
 *     y   = activation(min(y_gate, limit)) (clamp(y_up, -limit, limit) + up_offset)   in a GLU
 *     out = y + bias,  or for MoE's down projection  out += routing weight * y
 *
 * It works in float32, a vector pair of one token at a time, and stores any float dtype and
 * layout. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/gemm/gemm_kernel.h"
#include "cpu/kernels/vec_pair.h"

/* min(limit, x), which keeps a NaN in x. */
TW_INLINE vec at_most(float limit, vec x) {
    return vec_select(x > limit, vec_splat(limit), x);
}

TW_INLINE vec glu(const tw_gating *gating, tw_dtype dtype, vec g, vec u) {
    g = at_most(gating->limit, g);
    u = -at_most(gating->limit, -at_most(gating->limit, u)) + gating->up_offset;
    if (gating->activation == TW_GLU_GELU)
        return g * vec_normal_cdf(g) * u;
    /* GELU's tanh form is a sigmoid too: (1 + tanh y) / 2 = sigmoid(2 y). */
    const vec logit = gating->activation == TW_GLU_SILU
                          ? g * gating->alpha
                          : g * vec_fma(g * g, vec_splat(0.0713548163f), vec_splat(1.59576912f));
    return g * vec_sigmoid_for(dtype, logit) * u;
}

/* The row scales of one matrix's accumulators. Usually all rows have the same scale. */
typedef struct row_scales {
    _Alignas(64) float each[TW_JOB_ROWS];
    int stride; /* 1, or 0 if the first vector serves all rows. */
} row_scales;

static void read_row_scales(row_scales *to, const tw_weight_rows *rows, const tw_accumulators *acc,
                            int matrix) {
    const tw_weight_view *view = rows->views[matrix];
    const int first = rows->first + acc->first_row;
    to->stride = view->row_scales.row_stride != 0;
    if (!to->stride)
        vec_store(to->each, vec_splat(tw_row_scale(view, rows->expert, 0)));
    for (int i = 0; i < to->stride * tw_round_up(acc->rows, VEC_PAIR); i++)
        to->each[i] = i < acc->rows ? tw_row_scale(view, rows->expert, first + i) : 0;
}

TW_INLINE vec load_scaled(const float *acc, const row_scales *scales, int column, float x_scale) {
    return vec_load(&acc[column]) * (vec_load(&scales->each[column * scales->stride]) * x_scale);
}

/* If `dtype` is not TW_DTYPE_NONE, the output has that dtype and dense rows of whole vectors. */
TW_INLINE void epilogue_as(const tw_gemm_job *job, const tw_accumulators acc, tw_dtype dtype) {
    const tw_weight_rows *rows = &job->rows;
    const tw_matrix_view out = tw_view_columns(job->out.view, acc.first_row, acc.rows);
    const tw_matrix_view bias =
        job->bias.data ? tw_view_columns(job->bias, acc.first_row, acc.rows) : job->bias;
    const bool gated = rows->views[1];
    const tw_gating gating = gated ? *job->gating : (tw_gating){0};
    row_scales scales[2];
    for (int matrix = 0; matrix <= gated; matrix++)
        read_row_scales(&scales[matrix], rows, &acc, matrix);
    const int32_t *indices = job->out.indices;
    const float *routing_weights = job->routing_weights;
    for (int t = 0; t < acc.tokens; t++) {
        const int token = acc.first_token + t, row = indices ? indices[token] : token;
        const float x_scale = tw_token_scale(&job->x_scales, token);
        for (int column = 0; column < acc.rows; column += VEC_PAIR) {
            const bool whole = column + VEC_PAIR <= acc.rows;
            const bool dense = dtype || (whole && tw_view_has_dense_rows(&out));
            /* A job of 16 rows ends in half a pair, which would otherwise be staged. */
            char *half = dtype && !whole ? tw_view_at(&out, row, column) : NULL;
            vec_pair y = {{{0}}};
            if (routing_weights && half)
                y.half[0] = vec_load(half);
            else if (routing_weights)
                y = vec_pair_load(&out, TW_FLOAT32, dense, row, column);
            else if (bias.data)
                y = vec_pair_load(&bias, bias.dtype, whole && tw_view_has_dense_rows(&bias), 0,
                                  column);
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                const int at = t * acc.ld, lane_column = column + i * LANES;
                vec result = load_scaled(&acc.matrices[0][at], &scales[0], lane_column, x_scale);
                if (gated)
                    result =
                        glu(&gating, dtype ? dtype : out.dtype, result,
                            load_scaled(&acc.matrices[1][at], &scales[1], lane_column, x_scale));
                y.half[i] = vec_fma(result, vec_splat(routing_weights ? routing_weights[token] : 1),
                                    y.half[i]);
            }
            if (half)
                vec_store_as(half, dtype, y.half[0]);
            else
                vec_pair_store(&out, dtype ? dtype : out.dtype, dense, row, column, y);
        }
    }
}

void gemm_epilogue(const tw_gemm_job *job, const tw_accumulators *acc) {
    const tw_matrix_view *out = &job->out.view;
    const bool in_vectors = tw_view_has_dense_rows(out) && acc->rows % LANES == 0;
    if (in_vectors && out->dtype == TW_BFLOAT16)
        epilogue_as(job, *acc, TW_BFLOAT16);
    else if (in_vectors && out->dtype == TW_FLOAT32)
        epilogue_as(job, *acc, TW_FLOAT32);
    else
        epilogue_as(job, *acc, TW_DTYPE_NONE);
}
