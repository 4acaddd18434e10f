/* The B operand of gemm_tiles.cuh: the pipeline that brings a tile's tokens into shared memory,
 * and the MMAs that consume them. A stage is one chunk, TOKENS rows of 64 columns with the
 * 128-byte swizzle. With WGMMA, one thread loads it by TMA, and each block of a CLUSTER
 * multicasts its share of the tokens to all. Otherwise one warp loads it with cp.async, and the
 * MMAs are mma.sync. */
#pragma once

#include "cuda/device/bf16x2.cuh"
#include "cuda/device/hopper.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/wgmma.cuh"
#include "cuda/gemm/gemm.cuh"

constexpr int CHUNK = 64; /* The columns in a swizzled row of 128 bytes. */
constexpr int CHUNK_FRAGMENTS = CHUNK / 16, CHUNK_ROW_BYTES = 2 * CHUNK;

template <bool WGMMA, int TOKENS> struct token_pipeline {
    static constexpr int STAGE = TOKENS * CHUNK_ROW_BYTES, MMA_N = TOKENS / 8;
    static constexpr unsigned STAGES = !WGMMA                          ? (TOKENS > 32 ? 2 : 4)
                                       : TOKENS == 32 || TOKENS == 128 ? 6
                                                                       : 4;
    static constexpr unsigned CLUSTER = tw_tile_cluster(TOKENS, WGMMA);
    static constexpr int BYTES = STAGES * STAGE + pipeline_state<STAGES>::BYTES;

    unsigned chunks;    /* The address of the stages, which the barriers follow. */
    uint32_t ones;      /* The mask for replace_operand. */
    unsigned count = 0; /* The chunks that this thread has produced or consumed. */

    __device__ __forceinline__ pipeline_state<STAGES> state(unsigned number) const {
        return pipeline_state<STAGES>::after(chunks + STAGES * STAGE, number);
    }

    __device__ __forceinline__ unsigned chunk() const { return chunks + count % STAGES * STAGE; }

    /* All threads call this, after any other barriers are initialised, since it synchronises. */
    __device__ __forceinline__ void init_barriers() const {
        if (threadIdx.x < STAGES)
            state(threadIdx.x).init_stage(WGMMA ? 1 : WARP, TW_TILE_WARPS * CLUSTER);
        if constexpr (WGMMA)
            fence_mbarrier_init();
        __syncthreads();
        cluster_sync();
    }

    /* This is also needed at the end: a block must not exit while another can still arrive at
     * its barriers. */
    __device__ __forceinline__ void cluster_sync() const {
        if (CLUSTER > 1) {
            cluster_arrive();
            cluster_wait();
        }
    }

    /* Loads the next chunk. One thread calls this with WGMMA, and otherwise one warp. Whatever
     * is out of x's range becomes zeros. */
    __device__ __forceinline__ void load(const gemm_args &p, const CUtensorMap *map,
                                         int first_token, int column) {
        state(count).producer_acquire();
        const unsigned to = chunk();
        if constexpr (WGMMA) {
            const unsigned skipped = blockIdx.x % CLUSTER * (TOKENS / CLUSTER);
            mbarrier_arrive_expect_tx(state(count).full(), STAGE);
            tma_load(to + skipped * CHUNK_ROW_BYTES, map,
                     {2 * column, first_token + (int)skipped, 0}, state(count).full(), CLUSTER);
        } else {
            const int part = threadIdx.x % 8, own = column + part * VEC8;
#pragma unroll 4
            for (int t = threadIdx.x % WARP / 8; t < TOKENS; t += WARP / 8)
                cp_async_up_to<16>(to + t * CHUNK_ROW_BYTES + (part ^ t % 8) * 16,
                                   p.x.data + (first_token + t) * p.x.row_stride + 2 * own,
                                   first_token + t < p.tokens ? 2 * (p.views[0].columns - own) : 0);
            state(count).producer_commit_after_cp_async();
        }
        count++;
    }

    /* Releases the previous chunk, if it `exists`, to the producer of every block in the
     * cluster. */
    __device__ __forceinline__ void release_previous(bool exists) const {
        if (exists && threadIdx.x % WARP < CLUSTER)
            mbarrier_arrive_in_cluster(state(count - 1).empty(), threadIdx.x % WARP);
    }

    /* acc += a times the next chunk. With WGMMA, the MMAs stay in flight until the next call
     * (which sets `follows`) or `drain`, and their A fragments must stay untouched until then.
     *
     * So by default this waits for the previous MMAs and copies `a` to `held`. With
     * DOUBLE_BUFFERED, the caller's loop instead has two calls that alternate between two sets
     * of registers. That leaves no gap between MMAs, but ptxas manages it only for weights that
     * need no dequantising, and with registers to spare. */
    template <typename T, bool DOUBLE_BUFFERED>
    __device__ __forceinline__ void multiply(float4 (&acc)[MMA_N],
                                             const uint4 (&a)[CHUNK_FRAGMENTS],
                                             uint4 (&held)[CHUNK_FRAGMENTS], bool follows) {
        state(count).consumer_wait();
        if constexpr (WGMMA) {
            /* The shuffle lets the descriptors live in uniform registers. */
            const uint64_t b = wgmma_descriptor(__shfl_sync(~0u, chunk(), 0));
            if constexpr (!DOUBLE_BUFFERED) {
                drain(acc, follows);
#pragma unroll
                for (int k = 0; k < CHUNK_FRAGMENTS; k++)
                    replace_operand(held[k], a[k], ones);
            }
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < CHUNK_FRAGMENTS; k++)
                wgmma<T>(acc, DOUBLE_BUFFERED ? a[k] : held[k],
                         advance_descriptor(b, k * WGMMA_BYTES));
            wgmma_commit();
            if constexpr (DOUBLE_BUFFERED) {
                wgmma_wait_for_earlier();
                release_previous(follows);
            }
        } else {
            multiply_sync<T>(acc, a);
            state(count).consumer_release();
        }
        count++;
    }

    /* Waits for the MMAs in flight, and releases their chunk. */
    __device__ __forceinline__ void drain(float4 (&acc)[MMA_N], bool has_chunk) const {
        if constexpr (WGMMA) {
            wgmma_wait(acc);
            release_previous(has_chunk);
        }
    }

    template <typename T>
    __device__ __forceinline__ void multiply_sync(float4 (&acc)[MMA_N],
                                                  const uint4 (&a)[CHUNK_FRAGMENTS]) const {
        const unsigned row = threadIdx.x % 8, part = threadIdx.x % WARP / 8;
#pragma unroll
        for (int i = 0; i < 2 * MMA_N; i++) {
            const int k_half = i / MMA_N, n = i % MMA_N;
            const uint4 b = ldmatrix(chunk() + (8 * n + row) * CHUNK_ROW_BYTES +
                                     ((4 * k_half + part) ^ row) * 16);
            mma<T>(acc[n], a[2 * k_half], {b.x, b.y});
            mma<T>(acc[n], a[2 * k_half + 1], {b.z, b.w});
        }
    }
};
