/* The end of a product whose sums went through memory: after a split of K, gate and up in different
 * formats, a library or the general kernel. */
#include "cuda/product/finish.cuh"

#include "cuda/launch.cuh"

constexpr int WARPS = 8;

/* The grid is [rows, tokens]. Splits are added in order, so the bits do not vary. */
static __global__ void __launch_bounds__(WARPS *WARP)
    finish_kernel(const __grid_constant__ product p, const tw_matrix sums) {
    const int rows = p.views[0].rows, row = blockIdx.x * blockDim.x + threadIdx.x,
              token = blockIdx.y;
    take_turn();
    if (row >= rows)
        return;
    float first = 0, up = 0;
    for (int split = 0; split < p.splits; split++) {
        const float *own =
            (const float *)(tw_matrix_at(&sums, token, row) + split * p.split_stride);
        first += own[0];
        up += p.paired ? own[rows] : 0;
    }
    const float result = !p.paired                            ? first + bias_at(p, row)
                         : p.gating.activation == TW_GLU_GELU ? gated<true>(p.gating, first, up)
                                                              : gated<false>(p.gating, first, up);
    store_float(tw_matrix_at(&p.out, token, row), p.out.dtype, result);
}

tw_status tw_cuda_finish(const tw_gpu *gpu, const product &p, const tw_matrix &sums) {
    const dim3 grid(tw_ceil_div(p.views[0].rows, WARPS * WARP), p.tokens);
    return launch_early(gpu, p.stream, finish_kernel, {grid, WARPS}, p, sums);
}
