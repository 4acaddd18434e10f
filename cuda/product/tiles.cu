/* Products with many tokens. A tile is 8 warps' rows by 32 to 256 tokens, over all of K or a split
 * of it. Blocks stay, and take tiles in turn: the next one's weights and tokens are on their way
 * while the last one's outputs are written. */
#include <dlfcn.h>

#include "cuda/launch.cuh"
#include "cuda/product/finish.cuh"
#include "cuda/product/token_ring.cuh"

template <bool WGMMA, int TOKENS> struct tile_shape {
    /* The largest has so many sums that a whole warpgroup must give up its registers. */
    static constexpr bool TRADES_REGISTERS = TOKENS == 256;
    static constexpr int WARPS = TW_TILE_WARPS + (TRADES_REGISTERS ? 4 : 1);
    static constexpr int RESIDENT = tw_resident_tiles(TOKENS, WGMMA);
    static constexpr int RING_BYTES = !WGMMA         ? 2 * stage_bytes(TW_FORMAT_Q6_K)
                                      : RESIDENT > 1 ? 4 * stage_bytes(TW_FORMAT_BF16)
                                                     : 5 * stage_bytes(TW_FORMAT_BF16);
    static constexpr int SHARED_BYTES =
        TW_TILE_WARPS * RING_BYTES + token_ring<WGMMA, TOKENS>::BYTES;
    static_assert(TW_TILE_WARPS * RING_BYTES % 1024 == 0,
                  "the tokens follow, aligned for the swizzle");
};

struct schedule {
    int row_tiles; /* Counting a cluster's as one. */
    step_layout layout;
    int weight_stages;
    uint32_t ones = ~0u;
};

struct tile {
    token_tile tokens;
    int first_warp, split, first_column, end_column;
};

/* Tiles that run together share rows if those are the larger operand, and else an expert's tokens.
 */
template <int TOKENS>
static __device__ __forceinline__ tile tile_at(const product &p, const schedule &s,
                                               unsigned number) {
    tile t = {};
    unsigned row_tile;
    if (p.groups) {
        t.tokens = p.groups->all[number / s.row_tiles];
        row_tile = number % s.row_tiles;
    } else {
        const unsigned token_tiles = (p.tokens + TOKENS - 1) / TOKENS;
        const int first = number % token_tiles * TOKENS;
        t.tokens = {0, first, min(TOKENS, p.tokens - first)};
        t.split = number / token_tiles % p.splits;
        row_tile = number / token_tiles / p.splits;
    }
    t.first_warp =
        (row_tile * cluster_for(TOKENS) + blockIdx.x % cluster_for(TOKENS)) * TW_TILE_WARPS;
    t.first_column = t.split * p.split_columns;
    t.end_column = min(t.first_column + p.split_columns, p.views[0].columns);
    return t;
}

template <bool WGMMA, int TOKENS>
static __device__ __forceinline__ void multiply_tiles(const product &p, const schedule &s,
                                                      int tiles, token_ring<WGMMA, TOKENS> &tokens,
                                                      char *ring) {
    const int first = blockIdx.x / cluster_for(TOKENS), stride = gridDim.x / cluster_for(TOKENS),
              warp = own_warp();
    const auto stream_of = [&](int number, tw_format format, const step_layout &layout,
                               int stages) {
        const tile t = tile_at<TOKENS>(p, s, number);
        return weight_stream(p, format, layout, t.tokens.expert, lane_rows(p, t.first_warp + warp),
                             ring, stages, t.first_column, t.end_column);
    };
    const auto start = [&](int number) {
        if (number < tiles)
            stream_of(number, p.views[0].format, s.layout, s.weight_stages).start();
    };
    start(first);
#pragma unroll 1
    for (int number = first; number < tiles; number += stride) {
        float4 c[TOKENS / 8] = {};
        weight_stream any = stream_of(number, p.views[0].format, s.layout, s.weight_stages);
        with_streamed_format(p.views[0].format, [&]<tw_format FORMAT>() {
            constexpr step_layout LAYOUT = step_layout_of(FORMAT);
            weight_stream weights(any, LAYOUT,
                                  tile_shape<WGMMA, TOKENS>::RING_BYTES / stage_bytes(FORMAT));
            uint4 held[CHUNK_OPERANDS] = {};
            int step = weights.first;
#pragma unroll 1
            do {
                weights.take(step);
                const warp_step<FORMAT> own = weights.open<FORMAT>(step);
#pragma unroll
                for (int column = 0; column < LAYOUT.columns; column += CHUNK) {
                    uint4 a[CHUNK_OPERANDS];
#pragma unroll
                    for (int k = 0; k < CHUNK_OPERANDS; k++) /* Opaque, to come before the waits. */
                        a[k] = opaque(own.operand(column + 16 * k));
                    tokens.template multiply<operand_of<FORMAT>>(
                        c, a, held, column > 0 || step > weights.first);
                }
            } while (++step < weights.end);
            tokens.settle(c, true);
        });
        start(number + stride);
        const tile t = tile_at<TOKENS>(p, s, opaque((unsigned)number));
        finish_rows(p, t.tokens, lane_rows(p, t.first_warp + warp), t.split, c);
    }
}

template <bool WGMMA, int TOKENS>
static __device__ __forceinline__ void fetch_tokens(const product &p, const CUtensorMap *map,
                                                    const schedule &s, int tiles,
                                                    token_ring<WGMMA, TOKENS> &tokens) {
    const int step = s.layout.columns;
#pragma unroll 1
    for (int number = blockIdx.x / cluster_for(TOKENS); number < tiles;
         number += gridDim.x / cluster_for(TOKENS)) {
        const tile t = tile_at<TOKENS>(p, s, number);
#pragma unroll 1
        for (int column = t.first_column; column < ((t.end_column + step - 1) & -step);
             column += CHUNK)
            tokens.fill(p, map, t.tokens.first, column);
    }
    if constexpr (!WGMMA) {
        end_copy_group();
        wait_for_copies<0>();
    }
}

template <bool WGMMA, int TOKENS>
static __global__ void __launch_bounds__(tile_shape<WGMMA, TOKENS>::WARPS *WARP,
                                         tile_shape<WGMMA, TOKENS>::RESIDENT)
    tiles_kernel(const __grid_constant__ product p, const __grid_constant__ CUtensorMap map,
                 const __grid_constant__ schedule s) {
    if constexpr (IS_HOPPER || !WGMMA) {
        using shape = tile_shape<WGMMA, TOKENS>;
        char *shared = dynamic_shared();
        token_ring<WGMMA, TOKENS> tokens = {
            shared_address(shared) + TW_TILE_WARPS * shape::RING_BYTES, s.ones};
        tokens.open();
        take_turn();
        const int tiles = s.row_tiles * (p.groups ? p.groups->count
                                                  : (p.tokens + TOKENS - 1) / TOKENS * p.splits);
        const unsigned warp = own_warp();
        if (warp >= TW_TILE_WARPS) {
            if constexpr (shape::TRADES_REGISTERS)
                give_up_registers<40>();
            if (!WGMMA || threadIdx.x == TW_TILE_WARPS * WARP)
                fetch_tokens(p, &map, s, tiles, tokens);
            __syncwarp();
            tokens.meet_cluster();
        } else {
            if constexpr (shape::TRADES_REGISTERS)
                take_registers<232>();
            multiply_tiles(p, s, tiles, tokens, shared + warp * shape::RING_BYTES);
            tokens.meet_cluster();
        }
    }
}

static tw_status map_tokens(CUtensorMap *map, const product &p, unsigned box_tokens) {
    static const auto encode = (decltype(&cuTensorMapEncodeTiled))dlsym(
        dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled");
    const cuuint64_t sizes[] = {(cuuint64_t)p.views[0].columns, (cuuint64_t)p.tokens},
                     stride = p.x.row_stride;
    const cuuint32_t box[] = {CHUNK, box_tokens}, steps[] = {1, 1};
    const CUresult result =
        encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, p.x.data, sizes, &stride, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS
               ? TW_OK
               : TW_FAIL(TW_DEVICE_ERROR, "device: cuTensorMapEncodeTiled failed: error %d",
                         (int)result);
}

template <bool WGMMA, int TOKENS> static tw_status launch(const tw_gpu *gpu, const product &p) {
    using shape = tile_shape<WGMMA, TOKENS>;
    constexpr unsigned CLUSTER = cluster_for(TOKENS);
    const tw_format format = p.views[0].format;
    const schedule s = {(int)tw_ceil_div(warps_in(p), TW_TILE_WARPS * CLUSTER),
                        step_layout_of(format), shape::RING_BYTES / stage_bytes(format)};
    const int64_t tiles =
        s.row_tiles * (p.groups ? p.tokens : tw_ceil_div(p.tokens, TOKENS) * p.splits);
    const dim3 grid(CLUSTER * tw_min(tiles, shape::RESIDENT * gpu->multiprocessors / CLUSTER));
    TW_TRY(allow_shared_bytes(tiles_kernel<WGMMA, TOKENS>, shape::SHARED_BYTES));
    CUtensorMap map = {};
    if (WGMMA)
        TW_TRY(map_tokens(&map, p, TOKENS / CLUSTER));
    return launch_early(gpu, p.stream, tiles_kernel<WGMMA, TOKENS>,
                        {grid, shape::WARPS, shape::SHARED_BYTES, CLUSTER}, p, map, s);
}

tw_status tw_cuda_tiles(const tw_gpu *gpu, const product &p, int tile_tokens) {
    if (!gpu->wgmma)
        return tile_tokens == 32 ? launch<false, 32>(gpu, p) : launch<false, 128>(gpu, p);
    return tile_tokens == 32    ? launch<true, 32>(gpu, p)
           : tile_tokens == 64  ? launch<true, 64>(gpu, p)
           : tile_tokens == 128 ? launch<true, 128>(gpu, p)
                                : launch<true, 256>(gpu, p);
}
