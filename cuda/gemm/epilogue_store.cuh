/* The store of gemm_tiles.cuh's 16-bit outputs on Hopper. The accumulators are out^T: a lane
 * holds one weight row of many tokens, while `out` is contiguous along the rows. So each
 * warpgroup transposes its results with stmatrix into a shared buffer of [tokens][its 32 rows],
 * and writes that out by TMA, or with 16-byte stores in a grouped GEMM. */
#pragma once

#include "cuda/device/hopper.cuh"
#include "cuda/device/wgmma.cuh"
#include "cuda/gemm/epilogue.cuh"

constexpr int WARPGROUP_ROWS = 8 * WARPGROUP_WARPS, TRANSPOSED_ROW_BYTES = 2 * WARPGROUP_ROWS;

/* Stores the warpgroup's 32 top or BOTTOM rows, which start at `first_row`. */
template <bool BOTTOM, int MMA_N>
static __device__ __forceinline__ void
store_transposed(const gemm_args &p, const CUtensorMap *map, token_tile tokens, int first_row,
                 char *buffer, unsigned warp, const float4 (&acc)[MMA_N]) {
    const unsigned lane = fresh_lane(), barrier = 1 + warp / WARPGROUP_WARPS;
    /* An offset in the buffer, with the TMA's 64-byte swizzle. */
    const auto place = [](unsigned token, unsigned vec8) {
        return token * TRANSPOSED_ROW_BYTES + 16 * (vec8 ^ token / 2 % WARPGROUP_WARPS);
    };
    const auto write = [&](bool as_float16) {
#pragma unroll
        for (int i = 0; i < MMA_N; i += 4) {
            float x[VEC8];
#pragma unroll
            for (int j = 0; j < VEC8; j++)
                x[j] = (&acc[i + j / 2].x)[2 * BOTTOM + j % 2];
            stmatrix_trans(shared_address(buffer) + place(lane, warp % WARPGROUP_WARPS) +
                               8 * i * TRANSPOSED_ROW_BYTES,
                           vec8_from_floats(x, as_float16));
        }
    };
    tma_store_wait();
    named_barrier_sync(barrier, WARPGROUP_WARPS);
    if (p.out.dtype == TW_FLOAT16)
        write(true);
    else
        write(false);
    fence_proxy_async();
    named_barrier_sync(barrier, WARPGROUP_WARPS);
    if (!p.groups) { /* In a grouped GEMM, a TMA tile would overwrite the next expert's tokens. */
        if (warp % WARPGROUP_WARPS == 0 && lane == 0)
            tma_store(map, {2 * first_row, tokens.first, 0}, shared_address(buffer));
        return;
    }
    const int token = warp % WARPGROUP_WARPS * 8 + lane / 4, row = first_row + lane % 4 * VEC8;
    char *to = tw_matrix_at(&p.out, tokens.first + token, row);
#pragma unroll
    for (int later = 0; later < 8 * MMA_N; later += 32)
        if (token + later < tokens.count && row < p.views[0].rows)
            *(uint4 *)(to + later * p.out.row_stride) =
                *(const uint4 *)(buffer + place(token, lane % 4) + later * TRANSPOSED_ROW_BYTES);
}
