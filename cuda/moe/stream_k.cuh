/* Work partitioning for warp_decode_mma.cu. Workers (blocks or warps) are first divided between the
 * routed and the shared experts. Stream-K then lays the K iterations of some tiles end to end and
 * gives each team an equal range, which may begin or end inside a tile.
 *
 * The partition depends only on the shapes and the ids, so the same call gives the same bits. */
#pragma once

#include "cuda/moe/groups.cuh"

struct index_range {
    unsigned first, count;
};

/* A worker's bank, that bank's groups, and the worker's index among the bank's workers. */
struct bank_partition {
    int bank;
    index_range groups;
    unsigned worker, workers;
};

/* Divides two or more workers between the banks, in proportion to the bytes that each reads.
 * `row_bits` is the size of a row of each bank's down. */
static __device__ __forceinline__ bank_partition partition_banks(const moe_pass &p,
                                                                 const float row_bits[TW_BANKS],
                                                                 unsigned routed_groups,
                                                                 unsigned worker,
                                                                 unsigned workers) {
    if (!p.banks[TW_SHARED].experts)
        return {TW_ROUTED, {0, routed_groups}, worker, workers};
    const unsigned shared_groups = groups_for(p.tokens);
    const float routed = (float)routed_groups * row_bits[TW_ROUTED],
                shared = (float)shared_groups * row_bits[TW_SHARED];
    const unsigned fair = (unsigned)(__fdividef(routed, routed + shared) * (float)workers);
    const unsigned first = max(1, min(fair, workers - 1));
    if (__all_sync(~0u, worker < first)) /* The vote tells the compiler that no warp diverges. */
        return {TW_ROUTED, {0, routed_groups}, worker, first};
    return {TW_SHARED, {routed_groups, shared_groups}, worker - first, workers - first};
}

/* K iterations [first, end) of one tile. */
struct stream_k_segment {
    unsigned tile, first, end;
};

/* What remains of a worker's range: `left` K iterations, from iteration `first` of `tile` on. */
struct stream_k_range {
    unsigned tile, first, left;

    __device__ __forceinline__ stream_k_range(index_range tiles, unsigned tile_k_iters,
                                              unsigned worker, unsigned workers) {
        const unsigned all = tiles.count * tile_k_iters;
        const unsigned each = all / workers, extra = all - each * workers;
        const unsigned begin = worker * each + min(worker, extra);
        tile = tiles.first + begin / tile_k_iters;
        first = begin % tile_k_iters;
        left = each + (worker < extra);
    }

    __device__ __forceinline__ stream_k_segment next_segment(unsigned tile_k_iters) {
        const stream_k_segment taken = {tile++, first, min(first + left, tile_k_iters)};
        left -= taken.end - first;
        first = 0;
        return taken;
    }
};
