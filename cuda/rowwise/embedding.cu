/* The embedding lookup: out [..., K] = weights [ids [...]] [K] * row scale * scale, in float32.
 *
 * One block first checks all ids, since a refused call may write no row, and leaves its verdict in
 * scratch. In the second kernel a warp takes 32 columns of one row at a time, and the grid's y runs
 * along the row. Each weight is read through tw_weight_at, so any format and layout works. */
#include "common/dense/embedding.h"
#include "cuda/dequant/scalar.cuh"
#include "cuda/fault.cuh"
#include "cuda/launch.cuh"
#include "cuda/rowwise/rows.cuh"
#include "cuda/scratch.cuh"

enum class verdict { GATHER, FILL_WITH_NAN, WRITE_NOTHING };

static __global__ void __launch_bounds__(ROW_WARPS *WARP)
    embedding_check_kernel(const __grid_constant__ tensor_rows rows,
                           const __grid_constant__ tw_weight_view weights,
                           const __grid_constant__ fault_target faults, verdict *found) {
    tw_batch_fault fault = {};
    pdl_wait_and_trigger();
    for (int64_t row = threadIdx.x; row < rows.count && !fault.kind; row += blockDim.x) {
        float_row own[] = {rows.first[0], rows.first[1], rows.first[2]};
        seek_row(rows, row, own);
        fault = tw_check_id(&weights, row, tw_load_integer(own[0].data, own[0].dtype));
    }
    const bool refused = __syncthreads_or(fault.kind);
    if (threadIdx.x == 0)
        *found = !refused                    ? verdict::GATHER
                 : faults.record->is_watched ? verdict::WRITE_NOTHING
                                             : verdict::FILL_WITH_NAN;
    if (refused)
        record_lowest(faults, fault);
}

static __global__ void __launch_bounds__(ROW_WARPS *WARP)
    embedding_kernel(const __grid_constant__ tensor_rows rows,
                     const __grid_constant__ tw_weight_view weights, float scale,
                     const volatile verdict *found) {
    pdl_wait_and_trigger();
    const verdict action = *found;
    if (action == verdict::WRITE_NOTHING)
        return;
    for (int64_t row = first_own_row(); row < rows.count; row += row_step()) {
        float_row own[] = {rows.first[0], rows.first[1], rows.first[2]};
        seek_row(rows, row, own);
        const float_row &id = own[0], &out = own[2];
#pragma unroll 1
        for (int column = blockIdx.y * WARP + threadIdx.x % WARP; column < out.length;
             column += gridDim.y * WARP) {
            float value = NAN;
            if (action == verdict::GATHER) {
                const int number = (int)tw_load_integer(id.data, id.dtype);
                with_constant_format(weights, [&]<tw_format FORMAT>(const tw_weight_view known) {
                    value = tw_weight_at(FORMAT, &known,
                                         tw_weight_row_at(&known, FORMAT, 0, number), column);
                });
                value = value * tw_row_scale(&weights, 0, number) * scale;
            }
            store_float(out.data + column * out.stride, out.dtype, value);
        }
    }
}

tw_status tw_cuda_embedding(const tw_gpu *gpu, const tw_embedding_problem *p) {
    constexpr int MOST_COLUMN_BLOCKS = 256;
    const tensor_rows rows = rows_of(p->ids, p->ids, p->out);
    const dim3 grid(row_blocks(rows),
                    tw_min(tw_ceil_div(p->weights.columns, WARP), MOST_COLUMN_BLOCKS));
    fault_target faults;
    TW_TRY(tw_find_fault_target(&faults));
    char *found;
    return tw_with_scratch(gpu, p->stream, {{&found, sizeof(verdict)}}, [&] {
        TW_TRY(launch_pdl(gpu, p->stream, embedding_check_kernel, {1, ROW_WARPS}, rows, p->weights,
                          faults, (verdict *)found));
        return launch_pdl(gpu, p->stream, embedding_kernel, {grid, ROW_WARPS}, rows, p->weights,
                          p->scale, (verdict *)found);
    });
}
