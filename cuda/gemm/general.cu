/* The fallback GEMM, which the API calls "general":
 *
 *     partials [tokens, rows] = x [tokens, K] W^T
 *
 * It takes any format, layout and dtype, reads each weight through tw_weight_at, and multiplies
 * in float32 without tensor cores. It is a plain shared-memory tiling: a block has 32 rows by 32
 * tokens, in K tiles of 32, and a thread has 2 by 2 outputs. epilogue.cu follows it. linear.cu
 * chooses it when neither our tensor-core kernels nor cuBLASLt can take the call. */
#include "cuda/dequant/scalar.cuh"
#include "cuda/device/elements.cuh"
#include "cuda/device/ptx.cuh"
#include "cuda/gemm/gemm.cuh"
#include "cuda/launch.cuh"

constexpr int SIDE = 32, HALF = SIDE / 2, WARPS = HALF * HALF / WARP, LOADS = SIDE / WARPS;

static __global__ void __launch_bounds__(WARPS *WARP)
    gemm_general_kernel(const __grid_constant__ gemm_args p) {
    __shared__ float weights[SIDE][SIDE + 1], tokens[SIDE][SIDE + 1];
    const tw_weight_view *view = &p.views[0];
    const int first_row = blockIdx.x * SIDE, first_token = blockIdx.y * SIDE;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int r = threadIdx.x % HALF, t = threadIdx.x / HALF;
    float acc[2][2] = {};
    pdl_wait_and_trigger();
    for (int column = lane; column - lane < view->columns; column += SIDE) {
        float w[LOADS] = {}, x[LOADS] = {};
        if (column < view->columns) {
            with_constant_format(*view, [&]<tw_format FORMAT>(const tw_weight_view known) {
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    const int row = min(first_row + i * WARPS + warp, known.rows - 1);
                    w[i] = tw_weight_at(FORMAT, &known, tw_weight_row_at(&known, FORMAT, 0, row),
                                        column);
                }
            });
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                const int token = min(first_token + i * WARPS + warp, p.tokens - 1);
                x[i] = tw_load_number(tw_matrix_at(&p.x, token, column), p.x.dtype, 0);
            }
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            weights[i * WARPS + warp][lane] = w[i];
            tokens[i * WARPS + warp][lane] = x[i];
        }
        __syncthreads();
#pragma unroll
        for (int k = 0; k < 4 * SIDE; k++) {
            const int i = k % 2, j = k / 2 % 2;
            acc[i][j] = fmaf(weights[r + i * HALF][k / 4], tokens[t + j * HALF][k / 4], acc[i][j]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const int i = k % 2, j = k / 2, row = first_row + r + i * HALF,
                  token = first_token + t + j * HALF;
        if (row < view->rows && token < p.tokens)
            *(float *)tw_matrix_at(&p.partials, token, row) = acc[i][j];
    }
}

tw_status tw_cuda_general(const tw_gpu *gpu, const gemm_args &p) {
    const dim3 grid(tw_ceil_div(p.views[0].rows, SIDE), tw_ceil_div(p.tokens, SIDE));
    return launch_pdl(gpu, p.stream, gemm_general_kernel, {grid, WARPS}, p);
}
