/* A fused GLU for FP16 or BF16 weights on Hopper:
 *
 *     out [tokens, rows] = act(x W_gate^T) * (x W_up^T)
 *
 * It is a persistent, warp-specialised GEMM in which wgmma reads both operands from shared
 * memory. x and the weights are K-major and of one dtype, the accumulators are float32, and
 * `out` is 16-bit. Weights that need no dequantising can be the B operand, whose width N is any
 * multiple of 8. So a tile is 128 or 256 tokens by 88 rows of gate and the same 88 of up, in K
 * tiles of 64 columns. plan.c chooses this kernel where those 176 rows fill the last wave better
 * than the 128 of gemm_tiles.cuh.
 *
 * Two consumer warpgroups each multiply MMA_M times 64 tokens, and one producer thread issues
 * the TMA loads. The two blocks of a cluster have different tokens and the same weights: one
 * multicasts gate, and the other up. */
#include "cuda/device/hopper.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/wgmma.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/tma_operands.cuh"
#include "cuda/launch.cuh"

constexpr int CLUSTER = 2, WARPGROUPS = TW_TILE_WARPS / WARPGROUP_WARPS;
constexpr int OUTPUTS = TW_DENSE_ROWS / 2, MMA_N = TW_DENSE_ROWS / 8;
constexpr int WARP_TOKENS = 16, MMA_TOKENS = WARPGROUP_WARPS * WARP_TOKENS;
[[maybe_unused]] constexpr int MMA_A_BYTES = MMA_TOKENS * SWIZZLED_ROW_BYTES, PING_PONG_BARRIER = 1;
/* One token's outputs in a tile. An odd multiple of 16 bytes avoids bank conflicts in stmatrix. */
constexpr int OUTPUT_ROW_BYTES = OUTPUTS * sizeof(half);

struct dense_schedule {
    CUtensorMap tokens, weights[2], output;
    int token_tiles, tiles; /* A cluster's two tiles count as one. */
    int k_tiles;
};

/* Shared memory holds the stages, each warp's output buffer, and the barriers. A stage is one K
 * tile of the tokens, of gate and of up. */
template <int MMA_M> struct dense_block {
    static constexpr int TOKENS = WARPGROUPS * MMA_M * MMA_TOKENS;
    static constexpr int STAGE = (TOKENS + TW_DENSE_ROWS) * SWIZZLED_ROW_BYTES;
    static constexpr int STAGES = MMA_M == 1 ? 5 : 3, LEAD = MMA_M == 1 ? 3 : 2;
    static constexpr int BARRIERS_AT =
        STAGES * STAGE + TW_TILE_WARPS * WARP_TOKENS * OUTPUT_ROW_BYTES;
    static constexpr int BYTES = BARRIERS_AT + pipeline_state<STAGES>::BYTES;

    const gemm_args &p;
    const dense_schedule &s;
    const unsigned memory = shared_address(dynamic_shared()), warp = warp_index();
    pipeline_state<STAGES> pipeline = {memory + BARRIERS_AT};

    __device__ int first_token(int tile) const {
        return (tile % s.token_tiles * CLUSTER + blockIdx.x % CLUSTER) * TOKENS;
    }

    __device__ int first_output(int tile) const { return tile / s.token_tiles * OUTPUTS; }

    __device__ void produce(int tile) {
        const int token = first_token(tile), row = first_output(tile), own = blockIdx.x % CLUSTER;
#pragma unroll 1
        for (int k_tile = 0; k_tile < s.k_tiles; k_tile++, pipeline.advance()) {
            const unsigned to = memory + pipeline.stage * STAGE;
            const int byte = k_tile * SWIZZLED_ROW_BYTES;
            pipeline.producer_acquire();
            mbarrier_arrive_expect_tx(pipeline.full(), STAGE);
            tma_load(to + (TOKENS + own * OUTPUTS) * SWIZZLED_ROW_BYTES, &s.weights[own],
                     {byte, row, 0}, pipeline.full(), CLUSTER);
            tma_load(to, &s.tokens, {byte, token, 0}, pipeline.full(), 1);
        }
    }

    /* Releases a stage for the warpgroup, to the producers of both blocks. */
    static __device__ void release(unsigned empty) {
        if (const unsigned thread = threadIdx.x % (WARPGROUP_WARPS * WARP); thread < CLUSTER)
            mbarrier_arrive_in_cluster(empty, thread);
    }

    /* Ping-pong at the end of a tile: the second warpgroup pauses while the first runs its last
     * LEAD K tiles. Each then runs its epilogue while the other has the tensor cores. With no
     * more than LEAD K tiles, the first could reach the barrier twice before the second reaches
     * it once. */
    template <typename T> __device__ void mainloop(float4 (&acc)[MMA_M][MMA_N]) {
        const unsigned warpgroup = warp / WARPGROUP_WARPS;
        const bool ping_pong = s.k_tiles > LEAD;
        const int pause_at = ping_pong && warpgroup ? s.k_tiles - LEAD : -1;
        unsigned previous_empty = 0;
        __builtin_assume(s.k_tiles > 0); /* Without this, ptxas serialises the wgmma. */
#pragma unroll 1
        for (int k_tile = 0; k_tile < s.k_tiles; k_tile++, pipeline.advance()) {
            if (k_tile == pause_at)
                named_barrier_sync(PING_PONG_BARRIER, TW_TILE_WARPS);
            pipeline.consumer_wait();
            const unsigned stage = memory + pipeline.stage * STAGE;
            const uint64_t a = wgmma_descriptor(stage + warpgroup * MMA_M * MMA_A_BYTES),
                           b = wgmma_descriptor(stage + WARPGROUPS * MMA_M * MMA_A_BYTES);
            wgmma_fence();
#pragma unroll
            for (int byte = 0; byte < SWIZZLED_ROW_BYTES; byte += WGMMA_BYTES)
#pragma unroll
                for (int m = 0; m < MMA_M; m++)
                    wgmma<T>(acc[m], advance_descriptor(a, m * MMA_A_BYTES + byte),
                             advance_descriptor(b, byte), k_tile || byte);
            wgmma_commit();
            wgmma_wait_for_earlier();
            if (k_tile)
                release(previous_empty);
            previous_empty = pipeline.empty();
        }
        if (ping_pong && !warpgroup)
            named_barrier_arrive(PING_PONG_BARRIER, TW_TILE_WARPS);
#pragma unroll
        for (int m = 0; m < MMA_M; m++)
            wgmma_wait(acc[m]);
        release(previous_empty);
    }

    /* Applies the GLU to the warp's 16 tokens of the m-th MMA, and stores them by TMA. The first
     * half of `acc` is gate, and the second is up. */
    __device__ void epilogue(int tile, int m, float4 (&acc)[MMA_N]) const {
        with_gating_kind(p.gating, [&]<gating_kind KIND>() {
#pragma unroll
            for (int i = 0; i < 4 * MMA_N / 2; i++)
                (&acc[i / 4].x)[i % 4] = apply_glu<KIND>(p.gating, (&acc[i / 4].x)[i % 4],
                                                         (&acc[MMA_N / 2 + i / 4].x)[i % 4]);
        });
        const unsigned own = memory + STAGES * STAGE + warp * WARP_TOKENS * OUTPUT_ROW_BYTES,
                       lane = fresh_lane();
        const auto write = [&]<typename T>() {
#pragma unroll
            for (int i = 0; i < MMA_N / 2; i++)
                stmatrix(own + lane % WARP_TOKENS * OUTPUT_ROW_BYTES + 16 * i,
                         uint2{narrow<T>(acc[i].x, acc[i].y), narrow<T>(acc[i].z, acc[i].w)});
        };
        tma_store_wait();
        __syncwarp();
        if (p.out.dtype == TW_FLOAT16)
            write.template operator()<half>();
        else
            write.template operator()<nv_bfloat16>();
        fence_proxy_async();
        __syncwarp();
        const int token = first_token(tile) + (warp / WARPGROUP_WARPS * MMA_M + m) * MMA_TOKENS +
                          warp % WARPGROUP_WARPS * WARP_TOKENS;
        if (lane == 0)
            tma_store(&s.output, {2 * first_output(tile), token, 0}, own);
    }
};

template <typename T, int MMA_M>
static __global__ void __launch_bounds__((TW_TILE_WARPS + WARPGROUP_WARPS) * WARP, 1)
    glu_dense_kernel(const __grid_constant__ gemm_args p,
                     const __grid_constant__ dense_schedule s) {
    if constexpr (IS_HOPPER) {
        dense_block<MMA_M> block = {p, s};
        const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
        block.pipeline.init_barriers(1, WARPGROUPS * CLUSTER);
        if (threadIdx.x < 2)
            prefetch_tensor_map(threadIdx.x ? &s.weights[blockIdx.x % CLUSTER] : &s.tokens);
        fence_mbarrier_init();
        cluster_arrive();
        cluster_wait();
        pdl_wait_and_trigger();
        if (block.warp >= TW_TILE_WARPS) {
            setmaxnreg_dec<40>();
            if (threadIdx.x == TW_TILE_WARPS * WARP)
                for (int tile = first; tile < s.tiles; tile += stride)
                    block.produce(tile);
            __syncwarp();
        } else {
            setmaxnreg_inc<232>();
#pragma unroll 1
            for (int tile = first; tile < s.tiles; tile += stride) {
                float4 acc[MMA_M][MMA_N];
                block.template mainloop<T>(acc);
#pragma unroll
                for (int m = 0; m < MMA_M; m++)
                    block.epilogue(tile, m, acc[m]);
            }
            tma_store_wait();
        }
        /* A block must not exit while the other can still arrive at its barriers. */
        cluster_arrive();
        cluster_wait();
    }
}

bool tw_cuda_suits_glu_dense(const tw_gpu *gpu, const tw_linear_problem &p) {
    return gpu->wgmma && p.gated && tw_layout_of(p.weights.format).bits == 16 &&
           p.weights.format == p.up.format && !p.x_scales.data &&
           tw_can_map(weight_stack(p.weights, 1)) && tw_can_map(weight_stack(p.up, 1)) &&
           can_tma_store(p.out, (int)tw_min(p.tokens, 2), p.weights.rows);
}

template <int MMA_M> static tw_status launch(const tw_gpu *gpu, const gemm_args &p) {
    using block = dense_block<MMA_M>;
    const int rows = p.views[0].rows, columns = p.views[0].columns;
    dense_schedule s;
    TW_TRY(tw_map_tiles(&s.tokens, token_stack(p.x, p.tokens, columns), SWIZZLED_ROW_BYTES,
                        block::TOKENS, true));
    for (int i = 0; i < 2; i++)
        TW_TRY(tw_map_tiles(&s.weights[i], weight_stack(p.views[i], 1), SWIZZLED_ROW_BYTES, OUTPUTS,
                            true));
    TW_TRY(tw_map_tiles(&s.output, token_stack(p.out, p.tokens, rows), OUTPUT_ROW_BYTES,
                        WARP_TOKENS, false));
    s.token_tiles = (int)tw_ceil_div(p.tokens, CLUSTER * block::TOKENS);
    s.tiles = s.token_tiles * (int)tw_ceil_div(rows, OUTPUTS);
    s.k_tiles = (int)tw_ceil_div(2 * columns, SWIZZLED_ROW_BYTES);
    const auto kernel = tw_layout_of(p.views[0].format).values == TW_FLOAT16
                            ? glu_dense_kernel<half, MMA_M>
                            : glu_dense_kernel<nv_bfloat16, MMA_M>;
    const dim3 grid(CLUSTER * tw_min(s.tiles, gpu->multiprocessors / CLUSTER));
    TW_TRY(allow_shared_bytes(kernel, block::BYTES));
    return launch_pdl(gpu, p.stream, kernel,
                      {grid, TW_TILE_WARPS + WARPGROUP_WARPS, block::BYTES, CLUSTER}, p, s);
}

tw_status tw_cuda_glu_dense(const tw_gpu *gpu, const gemm_args &p, int tile_tokens) {
    return tile_tokens == dense_block<1>::TOKENS ? launch<1>(gpu, p) : launch<2>(gpu, p);
}
