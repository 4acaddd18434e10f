/* The fused epilogue of the GEMM and the GEMV, which runs while the accumulators are in cache:
 *
 *     y   = accumulator * row scale * token scale + bias
 *     y   = activation(min(y_gate, limit)) (clamp(y_up, -limit, limit) + up_offset)   in a GLU
 *     out = y,  or for MoE's down projection  out += routing weight * y
 *
 * It works in float32, and stores any float dtype and layout. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/gemm/gemm_kernel.h"
#include "cpu/kernels/gemm/microkernel.h"
#include "cpu/kernels/vec_pair.h"

/* min(limit, x), which keeps a NaN in x. */
TW_INLINE vec at_most(float limit, vec x) {
    return vec_select(x > limit, vec_splat(limit), x);
}

TW_INLINE vec clamp(float limit, vec x) {
    return -at_most(limit, -at_most(limit, x));
}

/* SiLU and the GELUs. */
TW_INLINE vec activate(const tw_gating *gating, tw_dtype dtype, vec g) {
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
        return activate(gating, TW_FLOAT32, at_most(gating->limit, g));
    u = clamp(gating->limit, u) + gating->up_offset;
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
    const int whole = view->row_scales.row_stride == sizeof(float) ? acc->rows & -LANES : 0;
    const char *scales = whole ? tw_row_scale_at(view, rows->expert, first) : NULL;
    for (int i = 0; i < whole; i += LANES)
        vec_store(&to->each[i], vec_load(scales + i * sizeof(float)));
    for (int i = whole; i < to->stride * tw_round_up(acc->rows, VEC_PAIR); i++)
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

/* What the loops need of a job. It is a copy, since a store might alias the job. */
typedef struct epilogue {
    tw_matrix_view out;
    const int32_t *indices;
    const float *routing_weights;
    tw_gating gating;
    bool gated, uncommon, clamps;
} epilogue;

TW_INLINE epilogue epilogue_of(const tw_gemm_job *job, const tw_accumulators *acc, tw_dtype known) {
    const bool gated = job->rows.views[1];
    return (epilogue){tw_view_columns(job->out.view, acc->first_row, acc->rows),
                      job->out.indices,
                      job->routing_weights,
                      gated ? *job->gating : (tw_gating){0},
                      gated,
                      !known && is_uncommon(job),
                      gated && job->gating->limit != INFINITY};
}

/* From the scaled results of the two matrices. With one matrix, both are its result. */
TW_INLINE vec apply_gating(const tw_gemm_job *job, const epilogue *e, tw_dtype known, vec g,
                           vec u) {
    if (e->uncommon)
        return uncommon_glu(job->gating, e->gated, g, u);
    if (!e->gated)
        return g;
    if (e->clamps) {
        g = at_most(e->gating.limit, g);
        u = clamp(e->gating.limit, u);
    }
    return activate(&e->gating, dtype_of(&e->out, known), g) * (u + e->gating.up_offset);
}

TW_INLINE int row_of(const epilogue *e, int token) {
    return e->indices ? e->indices[token] : token;
}

/* Stores a vector pair of a token's columns, or as many as there are. */
TW_INLINE void store_results(const epilogue *e, tw_dtype known, int token, int column, vec_pair y) {
    const int row = row_of(e, token);
    const tw_dtype dtype = dtype_of(&e->out, known);
    const bool whole = column + VEC_PAIR <= e->out.columns;
    const bool dense = known || (whole && tw_view_has_dense_rows(&e->out));
    /* A job of 16 rows ends in half a pair, which would otherwise be staged. */
    char *half = known && !whole ? tw_view_at(&e->out, row, column) : NULL;
    if (dtype == TW_FLOAT32 && e->routing_weights) {
        const vec_pair sum = half ? (vec_pair){{vec_load(half)}}
                                  : vec_pair_load(&e->out, TW_FLOAT32, dense, row, column);
        TW_UNROLL
        for (int i = 0; i < 2; i++)
            y.half[i] = vec_fma(y.half[i], vec_splat(e->routing_weights[token]), sum.half[i]);
    }
    if (half) {
        _Alignas(64) char converted[sizeof y];
        vec_store_two_as(converted, known, y.half[0], y.half[1], false);
        memcpy(half, converted, LANES * tw_dtype_bytes(known));
    } else {
        vec_pair_store(&e->out, dtype, dense, row, column, y);
    }
}

/* The lanes are rows of the weights. */
TW_INLINE void gemv_epilogue_as(const tw_gemm_job *job, const tw_accumulators acc, tw_dtype known) {
    row_scales scales[2];
    const epilogue e = epilogue_of(job, &acc, known);
    for (int m = 0; m <= e.gated; m++)
        read_row_scales(&scales[m], job, &acc, m);
    for (int t = 0; t < acc.tokens; t++) {
        const float x_scale = tw_token_scale(&job->x_scales, acc.first_token + t);
        for (int top = 0; top < acc.rows; top += VEC_PAIR) {
            vec_pair results;
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                const int row = top + i * LANES;
                vec y[2];
                TW_UNROLL
                for (int m = 0; m < 2; m++) {
                    const row_scales *own = &scales[m];
                    y[m] = m > e.gated ? y[0]
                                       : vec_fma(vec_load(&acc.matrices[m][t * TW_JOB_ROWS + row]),
                                                 vec_load(&own->each[row * own->stride]) * x_scale,
                                                 vec_load(&own->biases[row * own->bias_stride]));
                }
                results.half[i] = apply_gating(job, &e, known, y[0], y[1]);
            }
            store_results(&e, known, acc.first_token + t, top, results);
        }
    }
}

/* The GEMM's accumulators of a row, whose lanes are tokens. */
TW_INLINE float *gemm_row(const tw_accumulators *acc, bool gated, int matrix, int row) {
    return &acc->matrices[matrix][(row + gated * (row & -TW_PANEL_GROUP)) * VEC_PAIR];
}

/* Applies the scales and biases in place, to whole vectors of rows. Most calls have none. */
static void scale_gemm_rows(const tw_gemm_job *job, const tw_accumulators *acc, int matrix) {
    if (!job->rows.views[matrix]->row_scales.data && !job->biases[matrix].data &&
        !job->x_scales.data)
        return;
    row_scales own;
    read_row_scales(&own, job, acc, matrix);
    for (int first = 0; first < acc->tokens; first += LANES) {
        vec x_scales = vec_splat(1);
        for (int t = 0; job->x_scales.data && t < tw_min(LANES, acc->tokens - first); t++)
            x_scales[t] = tw_token_scale(&job->x_scales, acc->first_token + first + t);
        for (int top = 0; top < acc->rows; top += LANES) {
            float *at = gemm_row(acc, job->rows.views[1], matrix, top) + first;
            const float *scales = &own.each[top * own.stride],
                        *biases = &own.biases[top * own.bias_stride];
            TW_UNROLL
            for (int i = 0; i < LANES; i++, at += VEC_PAIR)
                vec_store(at, vec_fma(vec_load(at), scales[i] * x_scales, vec_splat(biases[i])));
        }
    }
}

TW_INLINE void gate_square(const tw_gemm_job *job, const epilogue *e, tw_dtype known, float *g,
                           const float *u) {
    for (int i = 0; i < LANES * VEC_PAIR; i += VEC_PAIR)
        vec_store(&g[i], apply_gating(job, e, known, vec_load(&g[i]), vec_load(&u[i])));
}

/* Each square of LANES rows by LANES tokens is transposed. That comes after the activation, when a
 * GLU has half as many. */
TW_INLINE void gemm_epilogue_as(const tw_gemm_job *job, const tw_accumulators acc, tw_dtype known) {
    const epilogue e = epilogue_of(job, &acc, known);
    /* Plain SwiGLU has a loop without branches. */
    const epilogue swiglu = {.gating = {.activation = TW_GLU_SILU,
                                        .alpha = e.gating.alpha,
                                        .up_offset = e.gating.up_offset},
                             .gated = true};
    for (int m = 0; m <= e.gated; m++)
        scale_gemm_rows(job, &acc, m);
    for (int first = 0; first < acc.tokens; first += LANES) {
        const int tokens = (int)tw_min(LANES, acc.tokens - first);
        for (int top = 0; top < acc.rows; top += VEC_PAIR) {
            vec_pair results[LANES]; /* The last pair may have one half. */
            for (int t = 0; TW_MATRIX_UNIT && known && t < tokens; t++)
                prefetch_to_l1(&e.out, known, row_of(&e, acc.first_token + first + t), top);
            for (int half = 0; half < 2 && top + half * LANES < acc.rows; half++) {
                float *g = gemm_row(&acc, e.gated, 0, top + half * LANES) + first;
                const float *u = e.gated ? gemm_row(&acc, true, 1, top + half * LANES) + first : g;
                if (known && e.gated && !e.clamps && e.gating.activation == TW_GLU_SILU)
                    gate_square(job, &swiglu, known, g, u);
                else if (job->gating)
                    gate_square(job, &e, known, g, u);
                microkernel_keep_awake();
                vec square[LANES];
                TW_UNROLL
                for (int i = 0; i < LANES; i++)
                    square[i] = vec_load(&g[i * VEC_PAIR]);
                vec_transpose(square);
                TW_UNROLL
                for (int i = 0; i < LANES; i++)
                    results[i].half[half] = square[i];
            }
            for (int t = 0; t < tokens; t++)
                store_results(&e, known, acc.first_token + first + t, top, results[t]);
        }
    }
}

/* The usual outputs have code of their own. `known` is then their dtype, and their rows are dense
 * and whole vectors. */
#define WITH_KNOWN_OUTPUT(epilogue_as, job, acc)                                                   \
    const bool usual =                                                                             \
        tw_view_has_dense_rows(&(job)->out.view) && (acc)->rows % LANES == 0 && !is_uncommon(job); \
    if (usual && (job)->out.view.dtype == TW_BFLOAT16)                                             \
        epilogue_as(job, *(acc), TW_BFLOAT16);                                                     \
    else if (usual && (job)->out.view.dtype == TW_FLOAT32)                                         \
        epilogue_as(job, *(acc), TW_FLOAT32);                                                      \
    else                                                                                           \
        epilogue_as(job, *(acc), TW_DTYPE_NONE);

void gemv_epilogue(const tw_gemm_job *job, const tw_accumulators *acc) {
    WITH_KNOWN_OUTPUT(gemv_epilogue_as, job, acc)
}

void gemm_epilogue(const tw_gemm_job *job, const tw_accumulators *acc) {
    WITH_KNOWN_OUTPUT(gemm_epilogue_as, job, acc)
}
