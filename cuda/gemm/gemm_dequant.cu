/* The tiled GEMM (gemm_tiles.cuh) for TW_CUDA_FUSED formats. Each has a main loop of its own, in
 * which a lane dequantises just the weights of its A fragments (dequant/k_tile.cuh). */
#include "cuda/gemm/gemm_tiles.cuh"

struct fused_formats {
    static constexpr int SHARED_BYTES = 0;
    static constexpr tw_cuda_support SUPPORT = TW_CUDA_FUSED;
};

template <bool WGMMA, int TOKENS>
static __device__ __forceinline__ void
mainloop(fused_formats, float4 (&acc)[TOKENS / 8], const gemm_args &p, const gemm_schedule &s,
         const work_tile &t, unsigned warp, weight_pipeline &weights,
         token_pipeline<WGMMA, TOKENS> &tokens) {
    const auto start_of = [&](const tw_weight_view &view, int row) {
        return (unsigned)(uintptr_t)row_values(view, t.tokens.expert, row);
    };
    const row_pair own = lane_rows(t, warp);
    const uint2 starts = {start_of(p.views[0], own.top), start_of(p.views[1], own.bottom)};
    with_format(p.views[0].format, [&]<tw_format FORMAT>() {
        constexpr int COLUMNS = k_tile_layout_of(FORMAT).columns;
        constexpr bool DOUBLE_BUFFERED = TOKENS == 256 && tw_layout_of(FORMAT).bits == 16;
        /* Ping-pong at the end of a tile: the second warpgroup pauses while the first runs its
         * last LEAD K tiles, as many as the pipelines hold. Each then runs its epilogue while
         * the other has the tensor cores. This is only for 16-bit weights, since dequantising
         * needs both warpgroups to keep the tensor cores busy. In a tile of no more than LEAD K
         * tiles, the first warpgroup could reach the barrier twice before the second reaches it
         * once. */
        constexpr int LEAD = 3;
        const bool ping_pong = DOUBLE_BUFFERED && t.end_k_tile - t.first_k_tile > LEAD;
        const int pause_at = ping_pong && warp >= WARPGROUP_WARPS ? t.end_k_tile - LEAD : -1;
        uint4 held[CHUNK_FRAGMENTS] = {};
        int k_tile = t.first_k_tile;
        const auto consume_k_tile = [&]() __attribute__((always_inline)) {
            if (DOUBLE_BUFFERED && k_tile == pause_at)
                named_barrier_sync(PING_PONG_BARRIER, TW_TILE_WARPS);
            const staged_k_tile<FORMAT> operands = weights.wait<FORMAT>(k_tile, warp, starts);
#pragma unroll
            for (int column = 0; column < COLUMNS; column += CHUNK) {
                uint4 a[CHUNK_FRAGMENTS];
/* `opaque` keeps the dequantisation ahead of the waits in `multiply`. */
#pragma unroll
                for (int k = 0; k < CHUNK_FRAGMENTS; k++)
                    a[k] = DOUBLE_BUFFERED ? operands.fragment(column + 16 * k)
                                           : opaque(operands.fragment(column + 16 * k));
                tokens.template multiply<operand_of<FORMAT>, DOUBLE_BUFFERED>(
                    acc, a, held, column > 0 || k_tile > t.first_k_tile);
            }
            weights.release(s.weights);
            return ++k_tile < t.end_k_tile;
        };
#pragma unroll 1
        while (consume_k_tile() && (!DOUBLE_BUFFERED || consume_k_tile())) {
        }
        if (ping_pong && warp < WARPGROUP_WARPS)
            named_barrier_arrive(PING_PONG_BARRIER, TW_TILE_WARPS);
        tokens.drain(acc, true);
    });
}

int tw_cuda_partial_blocks(const tw_gpu *gpu, const gemm_args &p, int tile_tokens) {
    const int cluster = tw_tile_cluster(tile_tokens, gpu->wgmma);
    return blocks_for(gpu, partial_tiles(p, tile_tokens, cluster), tile_tokens);
}

tw_status tw_cuda_gemm(const tw_gpu *gpu, const gemm_args &p, int tile_tokens) {
    if (tw_is_unpacked_on_cuda(p.views[0].format))
        return tw_cuda_gemm_unpacked(gpu, p, tile_tokens);
    return launch_tiles<fused_formats>(gpu, p, tile_tokens);
}
