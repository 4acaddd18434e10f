/* The end of a product whose sums went through memory: after a split of K, gate and up in different
 * formats, a library or the general kernel. */
#include "cuda/product/finish.cuh"

#include "cuda/launch.cuh"

constexpr int WARPS = 4, THREAD_ROWS = 4;
constexpr int RESIDENT =
    16; /* Then it has so few registers that a block fits beside a large tile. */

template <typename Four>
static __device__ __forceinline__ void add_sums(float4 &total, const char *from) {
    const Four more = __ldcg((const Four *)from);
    total = {total.x + (float)more.x, total.y + (float)more.y, total.z + (float)more.z,
             total.w + (float)more.w};
}

static __device__ __forceinline__ float finished(const product &p, int token, int row, float first,
                                                 float up) {
    const float x_scale = x_scale_at(p, token);
    first = first * x_scale * scale_at(p.views[0], 0, row);
    up = up * x_scale * scale_at(p.views[1], 0, row);
    return !p.paired                            ? first + bias_at(p, row)
           : p.gating.activation == TW_GLU_GELU ? gated<EXACT_GELU>(p.gating, first, up)
                                                : gated<SIGMOID>(p.gating, first, up);
}

/* The grid is [rows, tokens]. Splits are added in order, so the bits do not vary. */
template <typename Four>
static __global__ void __launch_bounds__(WARPS *WARP, RESIDENT)
    finish_kernel(const __grid_constant__ product p) {
    const int own = (blockIdx.x * blockDim.x + threadIdx.x) * THREAD_ROWS, token = blockIdx.y;
    const int row = p.finished_rows + own, left = p.views[0].rows - row;
    if (!finishes_meanwhile(p)) /* Or the tiles have let it start because the sums are there. */
        take_turn();
    if (left <= 0)
        return;
    float4 first = {}, up = {};
    const char *from = tw_matrix_at(&p.sums, token, own);
#pragma unroll 2
    for (int split = 0; split < p.splits; split++, from += p.split_stride) {
        add_sums<Four>(first, from);
        if (p.paired)
            add_sums<Four>(up, from + summed_width(p) * sizeof(float));
    }
    float results[OCTET] = {};
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
        results[i] = finished(p, token, row + i, (&first.x)[i], (&up.x)[i]);
    char *to = tw_matrix_at(&p.out, token, row);
    if (p.out.dtype != TW_FLOAT32 && p.out.column_stride == sizeof(half) &&
        (uintptr_t)to % sizeof(uint2) == 0 && left >= THREAD_ROWS) {
        const uint4 packed = octet_from_floats(results, p.out.dtype == TW_FLOAT16);
        *(uint2 *)to = {packed.x, packed.y};
    } else {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            if (i < left)
                store_float(to + i * p.out.column_stride, p.out.dtype, results[i]);
    }
    /* Whoever waits for this kernel must have waited for the tiles. The other blocks make room. */
    if (left <= THREAD_ROWS && token == p.tokens - 1)
        take_turn();
}

tw_status tw_cuda_finish(const tw_gpu *gpu, const product &p) {
    const dim3 grid(tw_ceil_div(summed_rows(p), WARPS * WARP * THREAD_ROWS), p.tokens);
    const auto kernel = p.sums.dtype == TW_INT32 ? finish_kernel<int4> : finish_kernel<float4>;
    return launch_early(gpu, p.stream, kernel, {grid, WARPS}, p);
}
