/* The tiled GEMM (gemm_tiles.cuh) for TW_CUDA_UNPACKED formats, which all share one main loop.
 *
 * A consumer warp's 16 rows of a chunk of 64 columns are 32 sub-blocks, so each lane unpacks one
 * (dequant/sub_block.cuh) and rounds it to bfloat16. A fragments spread a row over four lanes, so
 * the weights are then transposed through shared memory: each lane stores 8 of them as one row of
 * an 8 x 8 matrix, and ldmatrix reads the four matrices back. */
#include "cuda/dequant/sub_block.cuh"
#include "cuda/gemm/gemm_tiles.cuh"

struct unpacked_formats {
    static constexpr int SHARED_BYTES = TW_TILE_WARPS * WARP * sizeof(uint4);
    static constexpr tw_cuda_support SUPPORT = TW_CUDA_UNPACKED;
};

constexpr int CHUNK_SUB_BLOCKS = CHUNK / SUB_BLOCK;
static_assert(TW_WARP_ROWS * CHUNK_SUB_BLOCKS == WARP);

/* `slot` is the lane's 16 bytes of shared memory. */
static __device__ __forceinline__ void make_fragments(uint4 (&a)[CHUNK_FRAGMENTS],
                                                      const sub_block &own,
                                                      const sub_block_rounder &rounder,
                                                      unsigned slot) {
    uint4 matrices[SUB_BLOCK / VEC8];
#pragma unroll
    for (int o = 0; o < SUB_BLOCK / VEC8; o++) {
        store_shared(slot, rounder.vec8(own, o));
        __syncwarp();
        matrices[o] = ldmatrix(slot);
        __syncwarp();
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const uint4 left = matrices[2 * k], right = matrices[2 * k + 1];
        a[k] = {left.x, left.y, right.x, right.y};
        a[k + 2] = {left.z, left.w, right.z, right.w};
    }
}

/* Lanes 0 to 7 have the top rows and lanes 8 to 15 the bottom rows. The other lanes have the second
 * sub-block of the same rows. */
template <bool WGMMA, int TOKENS>
static __device__ __forceinline__ void
mainloop(unpacked_formats, float4 (&acc)[TOKENS / 8], const gemm_args &p, const gemm_schedule &s,
         const work_tile &t, unsigned warp, weight_pipeline &weights,
         token_pipeline<WGMMA, TOKENS> &tokens) {
    constexpr int K_TILE_SUB_BLOCKS = 256 / SUB_BLOCK;
    const k_tile_layout &l = s.weights.layout;
    const unsigned lane = fresh_lane(), bottom = lane / 8 % 2, in_half = 8 * warp + lane % 8;
    const unsigned slot = shared_address(weights.stages) +
                          gemm_config<unpacked_formats, WGMMA, TOKENS>::STAGES_BYTES +
                          (warp * WARP + lane) * sizeof(uint4);
    const tw_weight_view &view = p.views[bottom];
    const int row = min((bottom ? t.first.bottom : t.first.top) + (int)in_half, view.rows - 1);
    const unsigned start = (unsigned)(uintptr_t)row_values(view, t.tokens.expert, row);
    packed_row own = {nullptr, &view, t.tokens.expert, row};
    const row_tables tables(own);
    const sub_block_rounder rounder(p.views[0].format);
    uint4 held[CHUNK_FRAGMENTS] = {};
#pragma unroll 1
    for (int k_tile = t.first_k_tile; k_tile < t.end_k_tile; k_tile++) {
        const int offset = weights.state.stage * s.weights.stage_bytes +
                           (bottom * HALF_ROWS + in_half) * l.pitch +
                           (start + k_tile * l.value_bytes) % 16;
        own.values = weights.stages + offset, own.first = k_tile * K_TILE_SUB_BLOCKS;
        weights.state.consumer_wait();
#pragma unroll 1
        for (int first = 0; first < K_TILE_SUB_BLOCKS; first += CHUNK_SUB_BLOCKS) {
            /* opaque() keeps the addresses of every format from being hoisted out of the loop. */
            const unsigned number = opaque(first + lane / 16);
            sub_block unpacked;
            with_format_among<tw_is_unpacked_on_cuda>(p.views[0].format, [&]<tw_format FORMAT>() {
                unpacked = unpack<FORMAT>(own, tables, number);
            });
            uint4 a[CHUNK_FRAGMENTS];
            make_fragments(a, unpacked, rounder, slot);
            tokens.template multiply<nv_bfloat16, false>(acc, a, held,
                                                         first > 0 || k_tile > t.first_k_tile);
        }
        weights.release(s.weights);
    }
    tokens.drain(acc, true);
}

tw_status tw_cuda_gemm_unpacked(const tw_gpu *gpu, const gemm_args &p, int tile_tokens) {
    return launch_tiles<unpacked_formats>(gpu, p, tile_tokens);
}
