/* The RMS norm of a block's rows, gated or not. They are measured four at a time, and then read
 * again. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/runs.h"

enum { ROWS_AHEAD = 8 };

/* With a `dtype`, x, gate and out all have it and all four blocks are in runs. */
TW_INLINE void norm_as(const tw_norm *norm, const tw_block out, const tw_block x,
                       const tw_block gate, const tw_block weight, tw_dtype dtype, bool gated,
                       bool stream) {
    const bool silu = norm->activation == TW_GATE_SILU;
    const float eps = norm->eps, offset = norm->weight_offset;
#define AS(block) &(block), dtype ? dtype : (block).dtype, dtype || is_in_runs(&(block))
    quad scales = {0};
    for (int row = 0; row < out.rows; row++) {
        if (row % 4 == 0) {
            vec squares[4] = {{0}};
            for (int column = 0; column < x.columns; column += RUN) {
                TW_UNROLL
                for (int r = 0; r < 4; r++) {
                    const run own = run_load(AS(x), (int)tw_min(row + r, out.rows - 1), column);
                    for (int i = 0; i < 2; i++)
                        squares[r] = vec_fma(own.half[i], own.half[i], squares[r]);
                }
            }
            scales = vec_sum_four(squares) / (float)x.columns + eps;
            for (int r = 0; r < 4; r++)
                scales[r] = 1 / sqrtf(scales[r]);
        }
        const float scale = scales[row % 4];
        for (int column = 0; column < x.columns; column += RUN) {
            if (gated)
                prefetch_run(&gate, dtype ? dtype : gate.dtype, row + ROWS_AHEAD, column);
            fetch_run(&x, dtype ? dtype : x.dtype, row + 4, column);
            if (gated)
                fetch_run(&gate, dtype ? dtype : gate.dtype, row + 2, column);
            if (!stream)
                prefetch_run(&out, dtype ? dtype : out.dtype, row + ROWS_AHEAD, column);
            run own = run_load(AS(x), row, column);
            const run z = gated ? run_load(AS(gate), row, column) : own;
            const run w = run_load(&weight, weight.dtype, dtype || is_in_runs(&weight), 0, column);
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                const vec open = vec_sigmoid_for(dtype ? dtype : out.dtype, z.half[i]);
                own.half[i] =
                    gated ? own.half[i] * scale * w.half[i] * (silu ? z.half[i] * open : open)
                          : own.half[i] * scale * (w.half[i] + offset);
            }
            if (stream)
                vec_store_two_as(tw_block_at(&out, row, column), dtype, own.half[0], own.half[1],
                                 true);
            else
                run_store(AS(out), row, column, own);
        }
    }
#undef AS
}

TW_INLINE void norm_by_dtype(const tw_norm *norm, const tw_block *out, const tw_block *x,
                             const tw_block *gate, bool gated, bool stream) {
    const tw_block weight = tw_matrix_block(&norm->weight, 1, x->columns);
    const bool alike = x->dtype == out->dtype && gate->dtype == out->dtype && is_in_runs(x) &&
                       is_in_runs(gate) && is_in_runs(out) && is_in_runs(&weight);
    if (alike && x->dtype == TW_BFLOAT16)
        norm_as(norm, *out, *x, *gate, weight, TW_BFLOAT16, gated, stream);
    else if (alike && x->dtype == TW_FLOAT32)
        norm_as(norm, *out, *x, *gate, weight, TW_FLOAT32, gated, stream);
    else
        norm_as(norm, *out, *x, *gate, weight, TW_DTYPE_NONE, gated, false);
}

void TW_PER_ISA(tw_rmsnorm)(const tw_norm *norm, const tw_block *out, const tw_block *x,
                            const tw_block *gate, bool stream) {
    stream &= ((uintptr_t)out->data | (uintptr_t)out->row_stride) % 64 == 0;
    if (gate)
        norm_by_dtype(norm, out, x, gate, true, stream);
    else
        norm_by_dtype(norm, out, x, x, false, stream);
    if (stream)
        vec_finish_streaming();
}
