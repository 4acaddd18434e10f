/* The end of a product whose sums went through memory: after a split of K, gate and up in different
 * formats, a library or the general kernel. */
#include "cuda/product/finish.cuh"

#include "cuda/launch.cuh"

constexpr int WARPS = 4, THREAD_TOKENS = 4;
constexpr int FEW_REGISTERS = 16; /* Blocks, so that one fits beside a large tile. */

/* The grid is [rows, tokens]. Splits are added in order, so the bits do not vary. */
template <typename Sum>
static __global__ void __launch_bounds__(WARPS *WARP, FEW_REGISTERS)
    finish_kernel(const __grid_constant__ product p) {
    const int rows = p.views[0].rows, row = p.finished_rows + blockIdx.x * blockDim.x + threadIdx.x,
              first_token = blockIdx.y * THREAD_TOKENS;
    if (!finishes_meanwhile(p)) /* Or the tiles have let it start because the sums are there. */
        take_turn();
    if (row >= rows)
        return;
    const float scale = scale_at(p.views[0], 0, row), up_scale = scale_at(p.views[1], 0, row),
                bias = bias_at(p, row);
    float2 totals[THREAD_TOKENS] = {};
#pragma unroll 2
    for (int split = 0; split < p.splits; split++) {
#pragma unroll
        for (int i = 0; i < THREAD_TOKENS; i++) {
            const char *at =
                tw_matrix_at(&p.sums, min(first_token + i, p.tokens - 1), row - p.finished_rows);
            const Sum *own = (const Sum *)(at + split * p.split_stride);
            totals[i].x += (float)__ldcg(own);
            totals[i].y += p.paired ? (float)__ldcg(own + summed_rows(p)) : 0;
        }
    }
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++) {
        const float x_scale = x_scale_at(p, first_token + i);
        const float first = totals[i].x * x_scale * scale, up = totals[i].y * x_scale * up_scale;
        const float result = !p.paired ? first + bias
                             : p.gating.activation == TW_GLU_GELU
                                 ? gated<EXACT_GELU>(p.gating, first, up)
                                 : gated<SIGMOID>(p.gating, first, up);
        if (first_token + i < p.tokens)
            store_float(tw_matrix_at(&p.out, first_token + i, row), p.out.dtype, result);
    }
    /* Whoever waits for this kernel must have waited for the tiles. The other blocks make room. */
    if (row == rows - 1 && blockIdx.y == gridDim.y - 1)
        take_turn();
}

tw_status tw_cuda_finish(const tw_gpu *gpu, const product &p) {
    const dim3 grid(tw_ceil_div(summed_rows(p), WARPS * WARP),
                    tw_ceil_div(p.tokens, THREAD_TOKENS));
    const auto kernel = p.sums.dtype == TW_INT32 ? finish_kernel<int32_t> : finish_kernel<float>;
    return launch_early(gpu, p.stream, kernel, {grid, WARPS}, p);
}
