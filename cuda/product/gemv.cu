/* Products with up to 8 tokens at a time, at the speed of memory. A block has one warp's worth of
 * rows, so that blocks spread evenly. Its team of warps take the steps in turn. */
#include "cuda/launch.cuh"
#include "cuda/product/finish.cuh"

constexpr int STAGES = 3;
constexpr int BOUND_WARPS = 10; /* Twice that many leave a thread 96 registers. */
static_assert(TW_MOST_TEAM <= BOUND_WARPS);

/* The grid is [tokens / 8 * rows / 16], so that blocks with the same rows run together. */
static __global__ void __launch_bounds__(BOUND_WARPS *WARP, 2)
    gemv_kernel(const __grid_constant__ product p) {
    char *rings = dynamic_shared();
    const unsigned member = own_warp(), team = blockDim.x / WARP, lane = threadIdx.x % WARP;
    const unsigned passes = (p.tokens + TW_GPU_GEMV_TOKENS - 1) / TW_GPU_GEMV_TOKENS;
    const int first = blockIdx.x % passes * TW_GPU_GEMV_TOKENS;
    const token_tile tokens = {0, first, min(p.tokens - first, TW_GPU_GEMV_TOKENS)};
    const lane_rows own(p, blockIdx.x / passes);
    const uint4 *x = (const uint4 *)tw_matrix_at(&p.x, first, 0) +
                     min(lane / 4, tokens.count - 1) * 4 + lane % 4;

    float4 c[2] = {};
    with_streamed_format(p.views[0].format, [&]<tw_format FORMAT>() {
        constexpr step_layout LAYOUT = step_layout_of(FORMAT);
        constexpr int RUNS = LAYOUT.columns / 32;
        weight_stream weights(p, FORMAT, LAYOUT, 0, own,
                              rings + member * STAGES * stage_bytes(FORMAT), STAGES,
                              member * LAYOUT.columns, INT_MAX, team);
        weights.start(); /* The kernel before has waited for whatever wrote them. */
        take_turn();
#pragma unroll 1
        for (int step = weights.first; step < weights.end; step += team) {
            uint4 b[RUNS];
#pragma unroll
            for (int i = 0; i < RUNS; i++)
                b[i] = __ldca(x + (step * RUNS + i) * WARP);
            weights.take(step);
            const warp_step<FORMAT> a = weights.open<FORMAT>(step);
#pragma unroll
            for (int i = 0; i < RUNS; i++) {
                mma<operand_of<FORMAT>>(c[0], a.operand(32 * i), {b[i].x, b[i].y});
                mma<operand_of<FORMAT>>(c[1], a.operand(32 * i + 16), {b[i].z, b[i].w});
            }
        }
    });

    float4 *parts = (float4 *)rings, sum[1] = {};
    __syncthreads();
    parts[threadIdx.x] = {c[0].x + c[1].x, c[0].y + c[1].y, c[0].z + c[1].z, c[0].w + c[1].w};
    __syncthreads();
    if (member > 0)
        return;
    for (unsigned warp = 0; warp < team; warp++) {
        const float4 part = parts[warp * WARP + lane];
        sum[0] = {sum[0].x + part.x, sum[0].y + part.y, sum[0].z + part.z, sum[0].w + part.w};
    }
    finish_rows(p, tokens, own, 0, sum);
}

tw_status tw_cuda_gemv(const tw_gpu *gpu, const product &p, int team) {
    TW_TRY(allow_shared_bytes(gemv_kernel, TW_MOST_TEAM * STAGES * stage_bytes(TW_FORMAT_Q6_K)));
    const dim3 grid(tw_ceil_div(p.tokens, TW_GPU_GEMV_TOKENS) * warps_in(p));
    const size_t shared_bytes = team * STAGES * stage_bytes(p.views[0].format);
    return launch_early(gpu, p.stream, gemv_kernel, {grid, team, shared_bytes}, p);
}
