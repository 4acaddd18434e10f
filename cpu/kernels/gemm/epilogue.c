/* The fused epilogue of the GEMM and the GEMV, which runs while the accumulators are in cache:
 *
 *     y   = accumulator * row scale * token scale + bias
 *     y   = activation(min(y_gate, limit)) (clamp(y_up, -limit, limit) + up_offset)   in a GLU
 *     out = y,  or for MoE's down projection  out += routing weight * y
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

TW_INLINE vec clamp_up(const tw_gating *gating, vec u) {
    return -at_most(gating->limit, -at_most(gating->limit, u)) + gating->up_offset;
}

/* SiLU and the GELUs. */
TW_INLINE vec activate(const tw_gating *gating, tw_dtype dtype, vec g) {
    g = at_most(gating->limit, g);
    if (gating->activation == TW_GLU_GELU)
        return g * vec_normal_cdf(g);
    /* GELU's tanh form is a sigmoid too: (1 + tanh y) / 2 = sigmoid(2 y). */
    const vec logit = gating->activation == TW_GLU_SILU
                          ? g * gating->alpha
                          : g * vec_fma(g * g, vec_splat(0.0713548163f), vec_splat(1.59576912f));
    return g * vec_sigmoid_for(dtype, logit);
}

/* The other activations, and any without a gate matrix, where `g` is up's result. */
static __attribute__((noinline)) vec uncommon_glu(const tw_gating *gating, bool gated, vec g,
                                                  vec u) {
    if (gating->activation <= TW_GLU_GELU_TANH)
        return activate(gating, TW_FLOAT32, g);
    u = clamp_up(gating, u);
    if (gating->activation == TW_GLU_SILU_LATE_CLAMP) {
        g = at_most(gating->limit, g * vec_quick_sigmoid(g));
    } else if (gating->activation == TW_GLU_SITU) {
        g = at_most(gating->limit, g);
        g = vec_tanh(g / gating->gate_cap) * gating->gate_cap * vec_quick_sigmoid(g);
        u = vec_tanh(u / gating->up_cap) * gating->up_cap;
    } else {
        g = vec_select(g < 0.f, (vec){0}, at_most(gating->limit, g));
        g *= g;
    }
    return gated ? g * u : g;
}

static bool is_uncommon(const tw_gemm_job *job) {
    return job->gating && (job->gating->activation > TW_GLU_GELU_TANH || !job->rows.views[1]);
}

/* The row scales and biases of one matrix's accumulators. Usually all rows have the same scale, and
 * no bias. */
typedef struct row_scales {
    _Alignas(64) float each[TW_JOB_ROWS], biases[TW_JOB_ROWS];
    int stride, bias_stride; /* 1, or 0 if the first vector serves all rows. */
} row_scales;

static void read_row_scales(row_scales *to, const tw_gemm_job *job, const tw_accumulators *acc,
                            int matrix) {
    const tw_weight_rows *rows = &job->rows;
    const tw_weight_view *view = rows->views[matrix];
    const int first = rows->first + acc->first_row;
    to->stride = view->row_scales.row_stride != 0;
    if (!to->stride)
        vec_store(to->each, vec_splat(tw_row_scale(view, rows->expert, 0)));
    for (int i = 0; i < to->stride * tw_round_up(acc->rows, VEC_PAIR); i++)
        to->each[i] = i < acc->rows ? tw_row_scale(view, rows->expert, first + i) : 0;
    const tw_matrix *bias = &job->biases[matrix];
    to->bias_stride = bias->data != NULL;
    vec_store(to->biases, vec_splat(-0.f));
    if (bias->data) {
        tw_matrix_view from = tw_view_of(bias, 1, acc->rows);
        const tw_matrix_view padded =
            tw_dense_view(to->biases, TW_FLOAT32, 0, 1, (int)tw_round_up(acc->rows, VEC_PAIR));
        from.data = tw_matrix_at(bias, rows->expert, first);
        copy_view(&padded, &from);
    }
}

TW_INLINE vec load_scaled(const float *acc, const row_scales *scales, int column, float x_scale) {
    return vec_fma(vec_load(&acc[column]),
                   vec_load(&scales->each[column * scales->stride]) * x_scale,
                   vec_load(&scales->biases[column * scales->bias_stride]));
}

/* If `dtype` is not TW_DTYPE_NONE, the output has that dtype and dense rows of whole vectors. */
TW_INLINE void epilogue_as(const tw_gemm_job *job, const tw_accumulators acc, tw_dtype dtype) {
    const tw_weight_rows *rows = &job->rows;
    const tw_matrix_view out = tw_view_columns(job->out.view, acc.first_row, acc.rows);
    const bool gated = rows->views[1], uncommon = !dtype && is_uncommon(job);
    const tw_gating gating = gated ? *job->gating : (tw_gating){0};
    row_scales scales[2];
    for (int matrix = 0; matrix <= gated; matrix++)
        read_row_scales(&scales[matrix], job, &acc, matrix);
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
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                const int at = t * acc.ld, lane_column = column + i * LANES;
                vec result = load_scaled(&acc.matrices[0][at], &scales[0], lane_column, x_scale);
                const vec up =
                    gated ? load_scaled(&acc.matrices[1][at], &scales[1], lane_column, x_scale)
                          : result;
                if (uncommon)
                    result = uncommon_glu(job->gating, gated, result, up);
                else if (gated)
                    result = activate(&gating, dtype ? dtype : out.dtype, result) *
                             clamp_up(&gating, up);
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
    const bool in_vectors =
        tw_view_has_dense_rows(out) && acc->rows % LANES == 0 && !is_uncommon(job);
    if (in_vectors && out->dtype == TW_BFLOAT16)
        epilogue_as(job, *acc, TW_BFLOAT16);
    else if (in_vectors && out->dtype == TW_FLOAT32)
        epilogue_as(job, *acc, TW_FLOAT32);
    else
        epilogue_as(job, *acc, TW_DTYPE_NONE);
}
