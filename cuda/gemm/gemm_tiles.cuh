/* The tensor-core GEMM for many tokens, which the API calls "tiles" and "split_k":
 *
 *     out^T [rows, tokens] = epilogue(dequantise(W) [rows, K] x^T [K, tokens])
 *
 * It is a persistent, warp-specialised, mixed-input GEMM. W is in any format but FP32, and x is
 * 16-bit, both K-major. The operands are bfloat16 (float16 for FP16 weights), and the
 * accumulators are float32. Hopper uses the TMA and wgmma; other GPUs use cp.async and mma.sync.
 *
 * A tile is 128 weight rows by 32, 64, 128 or 256 tokens (32 or 128 without wgmma), over all of
 * K or one split of it. Eight consumer warps each dequantise 16 rows from shared memory into A
 * fragments and multiply them. One producer warp loads the tokens (token_pipeline.cuh), and one
 * or three load the weights (weight_pipeline.cuh). The producers load the next tile during the
 * consumers' epilogue.
 *
 * plan.c chooses this kernel, its tile and its split of K by estimated time, usually for more
 * than 8 tokens. With gemm_args::groups it is the grouped GEMM of MoE.
 *
 * gemm_dequant.cu and gemm_unpacked.cu each instantiate it with a type for their `Formats`, and
 * overload `mainloop` on that type. */
#pragma once

#include <tilewright/moe.h>

#include "cuda/gemm/epilogue_store.cuh"
#include "cuda/gemm/tma_operands.cuh"
#include "cuda/gemm/token_pipeline.cuh"
#include "cuda/gemm/weight_pipeline.cuh"
#include "cuda/launch.cuh"

/* Shared memory holds, in order: the weight stages, the main loop's own Formats::SHARED_BYTES, the
 * epilogue's transpose buffers, the token stages, and the barriers. */
template <typename Formats, bool WGMMA, int TOKENS> struct gemm_config {
    /* The largest tile has so many accumulators that it needs the producer warpgroup's
     * registers. */
    static constexpr bool USES_SETMAXNREG = TOKENS == 256;
    static constexpr int RESIDENT = tw_resident_tiles(TOKENS, WGMMA);
    static constexpr int WEIGHT_PRODUCER_WARPS = RESIDENT > 1 ? 1 : 3;
    static constexpr int WARPS = TW_TILE_WARPS + 1 + WEIGHT_PRODUCER_WARPS;

    /* These limits leave room for a block of gemm_epilogue_kernel on the same multiprocessor.
     * Without WGMMA, a block must fit the 99 KiB of the smallest GPUs. */
    static constexpr int REGISTERS = RESIDENT > 1 ? 96 : 160;
    static constexpr int ALLOWED_BYTES = (!WGMMA ? 99 : RESIDENT > 1 ? 112 : 226) << 10;
    static constexpr int TRANSPOSE_BYTES = WGMMA * 2 * TOKENS * TRANSPOSED_ROW_BYTES;
    static constexpr int OTHER_BYTES =
        TRANSPOSE_BYTES + token_pipeline<WGMMA, TOKENS>::BYTES + weight_pipeline::BARRIERS_BYTES;
    static constexpr int WEIGHT_BYTES = (ALLOWED_BYTES - OTHER_BYTES) / 1024 * 1024;
    static constexpr int SHARED_BYTES = WEIGHT_BYTES + OTHER_BYTES;
    static constexpr int STAGES_BYTES = WEIGHT_BYTES - Formats::SHARED_BYTES;
    static_assert(STAGES_BYTES >= 2 * largest_stage_bytes(Formats::SUPPORT),
                  "every format needs two stages");
};

/* Named barriers. store_transposed uses 1 and 2. */
constexpr int PING_PONG_BARRIER = 3, PARTIALS_BARRIER = 4;

struct gemm_schedule {
    weight_source weights;
    CUtensorMap tokens, output;
    /* A cluster's tiles count as one. The tiles that write partial sums are numbered first. */
    int direct_row_tiles, partial_tiles;
    /* Whether the epilogue can use store_transposed. */
    bool transposes_output;
    /* The mask for replace_operand. As a kernel argument, its value is unknown to ptxas. */
    uint32_t ones = ~0u;
};

struct work_tile {
    token_tile tokens;
    row_pair first;
    /* Whether the tile covers all of K and writes `out`, instead of partial sums. */
    bool is_direct;
    int split, first_k_tile, end_k_tile;
};

/* The rasterisation order, chosen for reuse in L2. Consecutive tiles share their weight rows,
 * the larger operand, except in a grouped GEMM, where they share one expert's tokens. */
template <bool WGMMA, int TOKENS>
static __device__ __forceinline__ work_tile tile_at(const gemm_args &p, const gemm_schedule &s,
                                                    unsigned number) {
    constexpr unsigned CLUSTER = tw_tile_cluster(TOKENS, WGMMA);
    work_tile t = {.is_direct = number >= s.partial_tiles};
    unsigned row_tile;
    if (p.groups) {
        t.tokens = p.groups->all[number / s.direct_row_tiles];
        row_tile = number % s.direct_row_tiles;
    } else {
        const unsigned token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
        const int first = number % token_tiles * TOKENS;
        t.tokens = {0, first, min(TOKENS, p.tokens - first)};
        row_tile = (number - t.is_direct * s.partial_tiles) / token_tiles;
    }
    int first_column = 0, end_column = p.views[0].columns;
    if (!t.is_direct) {
        t.split = row_tile % p.splits;
        row_tile = s.direct_row_tiles + row_tile / p.splits;
        first_column = t.split * p.split_columns;
        end_column = min(end_column, first_column + p.split_columns);
    }
    t.first = first_rows(p, row_tile * CLUSTER + blockIdx.x % CLUSTER);
    t.first_k_tile = first_column >> s.weights.layout.shift;
    t.end_k_tile = ((end_column - 1) >> s.weights.layout.shift) + 1;
    return t;
}

/* The static persistent scheduler: a cluster takes every (gridDim.x / CLUSTER)-th tile. */
template <bool WGMMA, int TOKENS> struct tile_scheduler {
    static constexpr unsigned CLUSTER = tw_tile_cluster(TOKENS, WGMMA);

    int number = blockIdx.x / CLUSTER, end;

    __device__ __forceinline__ tile_scheduler(const gemm_args &p, const gemm_schedule &s)
        : end(s.partial_tiles +
              s.direct_row_tiles *
                  (p.groups ? p.groups->count : (p.tokens + TOKENS - 1) / TOKENS)) {}

    __device__ __forceinline__ bool has_work() const { return number < end; }
    __device__ __forceinline__ void next() { number += gridDim.x / CLUSTER; }
};

/* The consumer warps call this after the block's last tile of partial sums. The barrier orders
 * all of their stores before the last warp's release of the flag. */
static __device__ __forceinline__ void publish_partials(const partial_flags &flags, unsigned warp) {
    if (warp < TW_TILE_WARPS - 1) {
        named_barrier_arrive(PARTIALS_BARRIER, TW_TILE_WARPS);
    } else {
        named_barrier_sync(PARTIALS_BARRIER, TW_TILE_WARPS);
        store_release(&flags.per_block[blockIdx.x], flags.tag);
        pdl_trigger();
    }
}

/* The weight rows of the lane's accumulators. */
static __device__ __forceinline__ row_pair lane_rows(const work_tile &t, unsigned warp) {
    const int own = 8 * warp + fresh_lane() / 4;
    return {t.first.top + own, t.first.bottom + own};
}

template <bool WGMMA, int MMA_N>
static __device__ __forceinline__ void epilogue(float4 (&acc)[MMA_N], const gemm_args &p,
                                                const gemm_schedule &s, const work_tile &t,
                                                unsigned warp, char *transpose_buffer) {
    const row_pair own = lane_rows(t, warp);
    if (t.is_direct)
        apply_epilogue(p, t.tokens, own, acc);
    if constexpr (WGMMA) {
        if (t.is_direct && s.transposes_output) {
            const int group = warp / WARPGROUP_WARPS;
            transpose_buffer += group * 8 * MMA_N * TRANSPOSED_ROW_BYTES;
            store_transposed<false>(p, &s.output, t.tokens, t.first.top + group * WARPGROUP_ROWS,
                                    transpose_buffer, warp, acc);
            if (!p.gated)
                store_transposed<true>(p, &s.output, t.tokens,
                                       t.first.bottom + group * WARPGROUP_ROWS, transpose_buffer,
                                       warp, acc);
            return;
        }
    }
    store_rows(p, t.tokens, own, t.is_direct, t.split, acc);
}

template <bool WGMMA, int TOKENS>
static __device__ __forceinline__ void produce(const gemm_args &p, const gemm_schedule &s,
                                               unsigned warp, weight_pipeline &weights,
                                               token_pipeline<WGMMA, TOKENS> &tokens) {
    const int shift = s.weights.layout.shift;
    const unsigned number = threadIdx.x - (TW_TILE_WARPS + 1) * WARP;
    if (warp == TW_TILE_WARPS && (!WGMMA || threadIdx.x % WARP == 0)) {
#pragma unroll 1
        for (tile_scheduler<WGMMA, TOKENS> tiles(p, s); tiles.has_work(); tiles.next()) {
            const work_tile t = tile_at<WGMMA, TOKENS>(p, s, tiles.number);
#pragma unroll 1
            for (int column = t.first_k_tile << shift; column < t.end_k_tile << shift;
                 column += CHUNK)
                tokens.load(p, &s.tokens, t.tokens.first, column);
        }
    } else if (number < s.weights.producers) {
        const weight_producer thread(s.weights, number);
#pragma unroll 1
        for (tile_scheduler<WGMMA, TOKENS> tiles(p, s); tiles.has_work(); tiles.next()) {
            const work_tile t = tile_at<WGMMA, TOKENS>(p, s, tiles.number);
#pragma unroll 1
            for (int k_tile = t.first_k_tile; k_tile < t.end_k_tile; k_tile++)
                weights.load<WGMMA>(p, s.weights, t.tokens.expert, t.first, k_tile, thread);
        }
    }
    cp_async_wait_all();
    __syncwarp();
}

template <typename Formats, bool WGMMA, int TOKENS>
static __global__ void __maxnreg__((gemm_config<Formats, WGMMA, TOKENS>::REGISTERS))
    gemm_dequant_kernel(const __grid_constant__ gemm_args p,
                        const __grid_constant__ gemm_schedule s) {
    if constexpr (IS_HOPPER || !WGMMA) {
        using config = gemm_config<Formats, WGMMA, TOKENS>;
        char *shared = dynamic_shared(), *transpose_buffer = shared + config::WEIGHT_BYTES;
        token_pipeline<WGMMA, TOKENS> tokens = {
            shared_address(transpose_buffer) + config::TRANSPOSE_BYTES, s.ones};
        weight_pipeline weights = {shared, {tokens.chunks + tokens.BYTES}};
        weights.init_barriers(s.weights);
        tokens.init_barriers();
        if (WGMMA && threadIdx.x < 1 + 2 * s.weights.uses_tma)
            prefetch_tensor_map(threadIdx.x ? &s.weights.maps[threadIdx.x - 1] : &s.tokens);
        pdl_wait();
        /* A block with partial sums for an overlapped epilogue triggers in publish_partials. */
        if (!overlaps_epilogue(p) || tile_scheduler<WGMMA, TOKENS>(p, s).number >= s.partial_tiles)
            pdl_trigger();
        const unsigned warp = warp_index();
        if (warp >= TW_TILE_WARPS) {
            if constexpr (config::USES_SETMAXNREG)
                setmaxnreg_dec<32>();
            produce(p, s, warp, weights, tokens);
            tokens.cluster_sync();
        } else {
            if constexpr (config::USES_SETMAXNREG)
                setmaxnreg_inc<224>();
#pragma unroll 1
            for (tile_scheduler<WGMMA, TOKENS> tiles(p, s); tiles.has_work(); tiles.next()) {
                float4 acc[TOKENS / 8] = {};
                const work_tile t = tile_at<WGMMA, TOKENS>(p, s, tiles.number);
                mainloop(Formats{}, acc, p, s, t, warp, weights, tokens);
                epilogue<WGMMA>(acc, p, s, t, warp, transpose_buffer);
                if (overlaps_epilogue(p) && !t.is_direct &&
                    tiles.number + gridDim.x / tiles.CLUSTER >= s.partial_tiles)
                    publish_partials(p.flags, warp);
            }
            if constexpr (WGMMA)
                tma_store_wait();
            tokens.cluster_sync();
        }
    }
}

static tw_status map_weights(weight_source *source, const gemm_args &p) {
    const int experts = p.groups ? TW_MOE_MAX_EXPERTS : 1;
    const tw_mapped_stack stacks[] = {weight_stack(p.views[0], experts),
                                      weight_stack(p.views[1], experts)};
    source->uses_tma = tw_can_map(stacks[0]) && tw_can_map(stacks[1]);
    for (int r = 0; r < 2 && source->uses_tma; r++)
        TW_TRY(tw_map_tiles(&source->maps[r], stacks[r], source->layout.pitch, HALF_ROWS,
                            source->layout.is_swizzled));
    return TW_OK;
}

/* These two count a cluster's tiles as one. */
static int row_tiles(const gemm_args &p, int rows, int cluster) {
    return (int)tw_ceil_div(rows * (1 + p.gated), TW_TILE_ROWS * cluster);
}

static int partial_tiles(const gemm_args &p, int tile_tokens, int cluster) {
    return row_tiles(p, partial_rows(p), cluster) * (int)tw_ceil_div(p.tokens, tile_tokens) *
           p.splits;
}

static int blocks_for(const tw_gpu *gpu, int64_t tiles, int tile_tokens) {
    const int cluster = tw_tile_cluster(tile_tokens, gpu->wgmma);
    const int wave = tw_resident_tiles(tile_tokens, gpu->wgmma) * gpu->multiprocessors;
    return cluster * (int)tw_min(tiles, wave / cluster);
}

template <typename Formats, bool WGMMA, int TOKENS>
static tw_status launch(const tw_gpu *gpu, const gemm_args &p) {
    using config = gemm_config<Formats, WGMMA, TOKENS>;
    constexpr unsigned CLUSTER = tw_tile_cluster(TOKENS, WGMMA);
    const k_tile_layout layout = k_tile_layout_of(p.views[0].format);
    /* For a grouped GEMM this is an upper bound, since the count is on the device. */
    const int token_tiles = p.groups ? p.tokens : (int)tw_ceil_div(p.tokens, TOKENS);
    gemm_schedule s = {
        .weights = {.layout = layout,
                    .stage_bytes = stage_bytes(layout),
                    .stages =
                        (int)tw_min(config::STAGES_BYTES / stage_bytes(layout), MAX_WEIGHT_STAGES)},
        .direct_row_tiles = row_tiles(p, p.direct_rows, CLUSTER),
        .partial_tiles = partial_tiles(p, TOKENS, CLUSTER),
    };
    if (WGMMA) {
        TW_TRY(map_weights(&s.weights, p));
        TW_TRY(tw_map_tiles(&s.tokens, token_stack(p.x, p.tokens, p.views[0].columns),
                            CHUNK_ROW_BYTES, TOKENS / CLUSTER, true));
        s.transposes_output = can_tma_store(p.out, p.tokens, p.views[0].rows);
        if (s.transposes_output)
            TW_TRY(tw_map_tiles(&s.output, token_stack(p.out, p.tokens, p.views[0].rows),
                                TRANSPOSED_ROW_BYTES, TOKENS, true));
    }
    s.weights.producers =
        s.weights.uses_tma && !layout.scale_bytes ? 1 : config::WEIGHT_PRODUCER_WARPS * WARP;
    s.weights.rows_at_once = s.weights.producers / (layout.copied_bytes / 16);
    const int64_t tiles = s.partial_tiles + (int64_t)s.direct_row_tiles * token_tiles;
    const dim3 grid(blocks_for(gpu, tiles, TOKENS));
    TW_TRY(allow_shared_bytes(gemm_dequant_kernel<Formats, WGMMA, TOKENS>, config::SHARED_BYTES));
    return launch_pdl(gpu, p.stream, gemm_dequant_kernel<Formats, WGMMA, TOKENS>,
                      {grid, config::WARPS, config::SHARED_BYTES, CLUSTER}, p, s);
}

template <typename Formats>
static tw_status launch_tiles(const tw_gpu *gpu, const gemm_args &p, int tile_tokens) {
    if (!gpu->wgmma)
        return tile_tokens == 32 ? launch<Formats, false, 32>(gpu, p)
                                 : launch<Formats, false, 128>(gpu, p);
    return tile_tokens == 32    ? launch<Formats, true, 32>(gpu, p)
           : tile_tokens == 64  ? launch<Formats, true, 64>(gpu, p)
           : tile_tokens == 128 ? launch<Formats, true, 128>(gpu, p)
                                : launch<Formats, true, 256>(gpu, p);
}
