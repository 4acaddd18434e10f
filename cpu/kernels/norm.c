/* RMSNorm of the rows of a matrix view, for tw_rmsnorm, tw_gated_rmsnorm and the GDN layer:
 *
 *     plain   out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset)
 *     gated   out = x / sqrt(mean(x^2) + eps) * weight * (silu(gate) or sigmoid(gate))
 *
 * With `gate_first`, as in Mamba-2, it is the plain norm of x * silu(gate). That product is never
 * stored, since it can overflow float16.
 *
 * It takes two passes in float32. The first sums the squares of four rows together, so that they
 * share one horizontal reduction, and the second reads each row again to scale it. Any float dtypes
 * and strides work, and dense rows that are all bfloat16 or all float32 have specialised code. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vec_pair.h"

enum { ROWS_AHEAD = 8 };

typedef enum gating { UNGATED, GATE_LAST, GATE_FIRST } gating;

TW_INLINE vec_pair read_input(const tw_matrix_view *x, const tw_matrix_view *gate, tw_dtype dtype,
                              gating how, int row, int column) {
    vec_pair y = vec_pair_read(x, dtype, row, column);
    if (how == GATE_FIRST) {
        const vec_pair z = vec_pair_read(gate, dtype, row, column);
        for (int i = 0; i < 2; i++)
            y.half[i] *= z.half[i] * vec_sigmoid_for(dtype_of(x, dtype), z.half[i]);
    }
    return y;
}

/* If `dtype` is not TW_DTYPE_NONE, x, gate and out all have that dtype, and they and the weight
 * have dense rows of whole vector pairs. `stream` asks for non-temporal stores. */
TW_INLINE void rmsnorm_as(const tw_norm *norm, const tw_matrix_view out, const tw_matrix_view x,
                          const tw_matrix_view gate, const tw_matrix_view weight, tw_dtype dtype,
                          gating how, bool stream) {
    const bool silu = norm->activation == TW_GATE_SILU, gated = how == GATE_LAST;
    const float eps = norm->eps, offset = norm->weight_offset;
    vec4 scales = {0};
    for (int row = 0; row < out.rows; row++) {
        if (row % 4 == 0) {
            vec squares[4] = {{0}};
            for (int column = 0; column < x.columns; column += VEC_PAIR) {
                TW_UNROLL
                for (int r = 0; r < 4; r++) {
                    const vec_pair y = read_input(&x, &gate, dtype, how,
                                                  (int)tw_min(row + r, out.rows - 1), column);
                    for (int i = 0; i < 2; i++)
                        squares[r] = vec_fma(y.half[i], y.half[i], squares[r]);
                }
            }
            scales = vec_sum_four(squares) / (float)x.columns + eps;
            for (int r = 0; r < 4; r++)
                scales[r] = 1 / sqrtf(scales[r]);
        }
        const float scale = scales[row % 4];
        for (int column = 0; column < x.columns; column += VEC_PAIR) {
            if (gated)
                prefetch_to_l2(&gate, dtype_of(&gate, dtype), row + ROWS_AHEAD, column);
            prefetch_to_l1(&x, dtype_of(&x, dtype), row + 4, column);
            if (gated)
                prefetch_to_l1(&gate, dtype_of(&gate, dtype), row + 2, column);
            if (!stream)
                prefetch_to_l2(&out, dtype_of(&out, dtype), row + ROWS_AHEAD, column);
            vec_pair y = read_input(&x, &gate, dtype, how, row, column);
            const vec_pair z = gated ? vec_pair_read(&gate, dtype, row, column) : y;
            const vec_pair w = vec_pair_load(&weight, weight.dtype,
                                             is_dense_pair(&weight, dtype, column), 0, column);
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                const vec sigmoid = vec_sigmoid_for(dtype_of(&out, dtype), z.half[i]);
                y.half[i] =
                    gated ? y.half[i] * scale * w.half[i] * (silu ? z.half[i] * sigmoid : sigmoid)
                          : y.half[i] * scale * (w.half[i] + offset);
            }
            if (stream)
                vec_store_two_as(tw_view_at(&out, row, column), dtype, y.half[0], y.half[1], true);
            else
                vec_pair_write(&out, dtype, row, column, y);
        }
    }
}

TW_INLINE void rmsnorm_by_dtype(const tw_norm *norm, const tw_matrix_view *out,
                                const tw_matrix_view *x, const tw_matrix_view *gate, gating how,
                                bool stream) {
    const tw_matrix_view weight = tw_view_of(&norm->weight, 1, x->columns);
    const bool alike = x->dtype == out->dtype && gate->dtype == out->dtype && is_in_vec_pairs(x) &&
                       is_in_vec_pairs(gate) && is_in_vec_pairs(out) && is_in_vec_pairs(&weight);
    if (alike && x->dtype == TW_BFLOAT16)
        rmsnorm_as(norm, *out, *x, *gate, weight, TW_BFLOAT16, how, stream);
    else if (alike && x->dtype == TW_FLOAT32)
        rmsnorm_as(norm, *out, *x, *gate, weight, TW_FLOAT32, how, stream);
    else
        rmsnorm_as(norm, *out, *x, *gate, weight, TW_DTYPE_NONE, how, false);
}

void TW_PER_ISA(tw_rmsnorm)(const tw_norm *norm, const tw_matrix_view *out, const tw_matrix_view *x,
                            const tw_matrix_view *gate, bool stream) {
    stream &= ((uintptr_t)out->data | (uintptr_t)out->row_stride) % 64 == 0;
    if (gate && norm->gate_first)
        rmsnorm_by_dtype(norm, out, x, gate, GATE_FIRST, stream);
    else if (gate)
        rmsnorm_by_dtype(norm, out, x, gate, GATE_LAST, stream);
    else
        rmsnorm_by_dtype(norm, out, x, x, UNGATED, stream);
    if (stream)
        vec_finish_streaming();
}
