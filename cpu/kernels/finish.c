/* The end of every product with weights: scale, gating, bias and the store. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/multiplier.h"
#include "cpu/kernels/runs.h"

TW_INLINE vec at_most(float limit, vec x) {
    return vec_select(x > limit, vec_splat(limit), x);
}

TW_INLINE vec gate(const tw_gating *gating, tw_dtype dtype, vec g, vec u) {
    g = at_most(gating->limit, g);
    u = -at_most(gating->limit, -at_most(gating->limit, u)) + gating->up_offset;
    if (gating->activation == TW_GLU_GELU)
        return g * vec_normal_cdf(g) * u;
    /* (1 + tanh y) / 2 is the sigmoid of 2 y. */
    const vec logit = gating->activation == TW_GLU_SILU
                          ? g * gating->alpha
                          : g * vec_fma(g * g, vec_splat(0.0713548163f), vec_splat(1.59576912f));
    return g * vec_sigmoid_for(dtype, logit) * u;
}

void finish_sums(const tw_product_job *job, int token, int first, int count, const float *sums,
                 const float *up_sums) {
    const tw_weight_rows *rows = &job->rows;
    const tw_block out = tw_block_columns(tw_token_row(&job->out, token), first, count);
    const tw_block bias = job->bias.data ? tw_block_columns(job->bias, first, count) : job->bias;
    const float scale = tw_tensor_scale(rows->views[0], rows->expert);
    const float up_scale = rows->views[1] ? tw_tensor_scale(rows->views[1], rows->expert) : 0;
    for (int column = 0; column < count; column += RUN) {
        const bool whole = column + RUN <= count, dense = whole && tw_block_has_dense_rows(&out);
        run y, base = {{{0}}};
        if (bias.data)
            base = run_load(&bias, bias.dtype, whole && tw_block_has_dense_rows(&bias), 0, column);
        else if (job->shares)
            base = run_load(&out, TW_FLOAT32, dense, 0, column);
        for (int i = 0; i < 2; i++) {
            vec sum = vec_load(&sums[column + i * LANES]) * scale;
            if (rows->views[1])
                sum = gate(job->gating, out.dtype, sum,
                           vec_load(&up_sums[column + i * LANES]) * up_scale);
            y.half[i] = vec_fma(sum, vec_splat(job->shares ? job->shares[token] : 1), base.half[i]);
        }
        run_store(&out, out.dtype, dense, 0, column, y);
    }
}
