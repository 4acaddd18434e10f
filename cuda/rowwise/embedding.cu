/* The embedding lookup: out [..., K] = weights [ids [...]] [K] * row scale * scale, in float32.
 *
 * One block first checks all ids, since a refused call may write no row, and leaves its verdict in
 * scratch. In the second kernel a warp takes 32 columns of one row at a time, and the grid's y runs
 * along the row. Each weight is read through tw_weight_at, so any format and layout works. The
 * format is looked up once for each row. */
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
        const auto write = [&](auto value_at) {
#pragma unroll 1
            for (int column = blockIdx.y * WARP + threadIdx.x % WARP; column < out.length;
                 column += gridDim.y * WARP)
                store_float(out.data + column * out.stride, out.dtype, value_at(column));
        };
        if (action == verdict::FILL_WITH_NAN) {
            write([](int) { return NAN; });
            continue;
        }
        const int number = (int)tw_load_integer(id.data, id.dtype);
        const float row_scale = tw_row_scale(&weights, 0, number);
        with_constant_format(weights, [&]<tw_format FORMAT>(const tw_weight_view known) {
            const tw_weight_row stored = tw_weight_row_at(&known, FORMAT, 0, number);
            write([&](int column) {
                return tw_weight_at(FORMAT, &known, stored, column) * row_scale * scale;
            });
        });
    }
}

tw_status tw_cuda_embedding(const tw_gpu *gpu, const tw_embedding_problem *p) {
    const tensor_rows rows = rows_of(p->ids, p->ids, p->out);
    constexpr int RESIDENT = 6; /* Rows are cut only until their blocks fill the GPU once. */
    const dim3 grid(row_blocks(rows),
                    tw_min(tw_ceil_div(p->weights.columns, WARP),
                           tw_ceil_div(RESIDENT * gpu->multiprocessors, row_blocks(rows))));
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
