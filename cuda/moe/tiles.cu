/* Warp decode on the tensor cores, which reads each distinct expert once.
 *
 * The tokens of an expert form a group, and each tile of its weights is multiplied by them all. One
 * block fills a multiprocessor. The steps of the tiles that it owns are dealt evenly to its warps.
 */
#include "cuda/moe/shares.cuh"
#include "cuda/moe/tile.cuh"

constexpr int WARPS = 24; /* The most that leave a 4-bit step its 80 registers. */
static_assert(WARPS * WARP >= PLACES && GROUP_TOKENS == LINES && TILE_ROWS == SLOTS);

/* For a 4-bit down they are stored in the order of its octets. */
template <typename X>
static __device__ __forceinline__ X *activations_at(const moe_pass &p, int bank, unsigned place) {
    return activations_of<X>(p, bank, place / SLOTS * p.banks[bank].top_k + place % SLOTS);
}

/* Calls use(place, top, bottom) for each of the lane's two columns of c that has a token. */
template <typename Use>
static __device__ __forceinline__ void for_own_tokens(const group &tokens, float4 c, Use use) {
    const unsigned column = threadIdx.x % LINE_LANES * 2;
    if (column < tokens.size)
        use(tokens.places[column], c.x, c.z);
    if (column + 1 < tokens.size)
        use(tokens.places[column + 1], c.y, c.w);
}

/* The sums of tiles whose steps went to several warps. The first of those adds them up. */
struct split_tiles {
    float4 starts[WARPS][WARP], rests[WARPS][WARP];
    struct {
        unsigned steps;                    /* In its share. */
        unsigned last_tile, steps_missing; /* If it started that tile. */
    } warps[WARPS];

    __device__ __forceinline__ float4 total(unsigned warp) const {
        float4 c = starts[warp][threadIdx.x % WARP];
#pragma unroll 1
        for (unsigned later = warp + 1, done = 0; done < warps[warp].steps_missing; later++) {
            const float4 more = rests[later][threadIdx.x % WARP];
            c = {c.x + more.x, c.y + more.y, c.z + more.z, c.w + more.w};
            done += warps[later].steps;
        }
        return c;
    }
};

/* A tile is 8 gate rows above the same 8 up rows, so that a neuron's two sums meet in one thread.
 * Blocks take the tiles of all groups in turn, so an expert's groups find each other's in L2. */
template <typename X>
static __global__ void __launch_bounds__(WARPS *WARP, 1)
    gate_up_kernel(const __grid_constant__ moe_pass p) {
    __shared__ grouping g;
    __shared__ split_tiles split;
    const unsigned warp = own_warp();
    clear_groups(g);
    take_turn();
    const unsigned routed_groups = find_groups(p, own_place<false>(p, warp).expert, g);
    const assignment a = assign(p, routed_groups, blockIdx.x, gridDim.x);
    if (a.bank == TW_SHARED)
        for (unsigned token = a.worker; token < p.tokens; token += a.workers)
            weigh_shared_expert(p, token);

    const tw_expert_bank &bank = p.banks[a.bank];
    const unsigned neurons = bank.gate.rows, group_tiles = (neurons + LINES - 1) / LINES;
    const unsigned block_tiles =
        (a.groups.count * group_tiles + a.workers - 1 - a.worker) / a.workers;
    const bool interleave = is_interleaved(bank.down.format);
    struct position {
        unsigned group, neuron; /* The line's. It may be past the last. */
    };
    const auto position_of = [&](unsigned tile) -> position {
        const unsigned number = a.worker + tile * a.workers;
        return {a.groups.first + number / group_tiles, number % group_tiles * LINES + own_line()};
    };
    const auto activate = [&](position at, float4 c) {
        const unsigned index = interleave ? interleaved_index(at.neuron) : at.neuron;
        if (at.neuron < neurons)
            for_own_tokens(g.groups[at.group], c, [&](unsigned place, float gate, float up) {
                activations_at<X>(p, a.bank, place)[index] = (X)swiglu(gate, up);
            });
    };

    with_format(bank.gate.format, [&]<tw_format FORMAT>() {
        const unsigned tile_steps = steps_in<FORMAT>(p.hidden);
        step_share share({0, block_tiles}, tile_steps, warp, WARPS);
        if (threadIdx.x % WARP == 0) {
            const unsigned end = share.first + share.left, started = end % tile_steps;
            split.warps[warp] = {share.left, share.tile + end / tile_steps,
                                 started && started <= share.left ? tile_steps - started : 0};
        }
#pragma unroll 1
        while (share.left) {
            const stint s = share.take(tile_steps);
            const position at = position_of(s.tile);
            const group &tokens = g.groups[at.group];
            const unsigned row = min(at.neuron, neurons - 1);
            const float gate_scale = piece<FORMAT>::tensor_scale(bank.gate, tokens.expert);
            const float up_scale = piece<FORMAT>::tensor_scale(bank.up, tokens.expert);
            const tile_line line = {
                tw_weight_row_at(&bank.gate, FORMAT, tokens.expert, row),
                tw_weight_row_at(&bank.up, FORMAT, tokens.expert, row),
                (const uint4 *)tw_matrix_at(&p.x, tokens.places[own_line()] / SLOTS, 0),
                own_line() < tokens.size};
            const float4 c =
                scale_rows(multiply_tile<FORMAT, X, false>(line, p.hidden, s.first, s.end),
                           gate_scale, up_scale);
            if (s.first == 0 && s.end == tile_steps)
                activate(at, c);
            else
                (s.first ? split.rests : split.starts)[warp][threadIdx.x % WARP] = c;
        }
    });
    __syncthreads();
    if (split.warps[warp].steps_missing)
        activate(position_of(split.warps[warp].last_tile), split.total(warp));
}

/* A block owns 16 outputs, so each group has one tile for it. Each warp keeps its own sums for
 * every token, and they are added in order at the end. */
template <typename X>
static __global__ void __launch_bounds__(WARPS *WARP, 1)
    down_kernel(const __grid_constant__ moe_pass p) {
    __shared__ grouping g;
    __shared__ float weights[WARPS * WARP]; /* By place. */
    extern __shared__ float2 sums[];        /* [T][WARPS][LINES], of the top and bottom rows */
    const unsigned warp = own_warp();
    const place here = own_place<true>(p, warp);
    weights[threadIdx.x] = here.weight;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < (unsigned)p.tokens * WARPS * LINES; i += WARPS * WARP)
        sums[i] = {};
    clear_groups(g);
    const assignment a = assign(p, find_groups(p, here.expert, g), warp, WARPS);

    const tw_weight_view &down = p.banks[a.bank].down;
    const unsigned first_output = blockIdx.x * TILE_ROWS, last_output = p.hidden - 1;
    with_format(down.format, [&]<tw_format FORMAT>() {
        const unsigned tile_steps = steps_in<FORMAT>(down.columns);
        step_share share(a.groups, tile_steps, a.worker, a.workers);
        take_turn();
#pragma unroll 1
        while (share.left) {
            const stint s = share.take(tile_steps);
            const group &tokens = g.groups[s.tile];
            const unsigned row = opaque(first_output) + own_line(); /* Hoisted rows would spill. */
            const float scale = piece<FORMAT>::tensor_scale(down, tokens.expert);
            const tile_line line = {
                tw_weight_row_at(&down, FORMAT, tokens.expert, min(row, last_output)),
                tw_weight_row_at(&down, FORMAT, tokens.expert, min(row + LINES, last_output)),
                (const uint4 *)activations_at<X>(p, a.bank, tokens.places[own_line()]),
                own_line() < tokens.size};
            const float4 c = scale_rows(
                multiply_tile<FORMAT, X, true>(line, down.columns, s.first, s.end), scale, scale);
            for_own_tokens(tokens, c, [&](unsigned place, float top, float bottom) {
                const unsigned token = place / SLOTS;
                const float weight =
                    a.bank == TW_ROUTED ? weights[place] : __ldca(&p.shared_weights[token]);
                float2 &sum = sums[(token * WARPS + warp) * LINES + own_line()];
                sum = {fmaf(weight, top, sum.x), fmaf(weight, bottom, sum.y)};
            });
            __syncwarp();
        }
    });
    __syncthreads();

    const unsigned token = threadIdx.x / TILE_ROWS, row = threadIdx.x % TILE_ROWS;
    if (token < p.tokens && first_output + row <= last_output) {
        float total = 0;
#pragma unroll
        for (unsigned w = 0; w < WARPS; w++)
            total += (&sums[(token * WARPS + w) * LINES + row % LINES].x)[row / LINES];
        store_float(tw_matrix_at(&p.out, token, first_output + row), p.out.dtype, total);
    }
}

template <typename X> tw_status tw_moe_by_tiles(const tw_gpu *gpu, const moe_pass &p) {
    constexpr int TOKEN_BYTES = WARPS * TILE_ROWS * sizeof(float);
    TW_TRY_CUDA(cudaFuncSetAttribute(down_kernel<X>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     PASS_TOKENS * TOKEN_BYTES));
    TW_TRY(launch_early(gpu, gate_up_kernel<X>, tw_max(gpu->multiprocessors, 2), WARPS, 0, p));
    return launch_early(gpu, down_kernel<X>, tw_ceil_div(p.hidden, TILE_ROWS), WARPS,
                        p.tokens * TOKEN_BYTES, p);
}

template tw_status tw_moe_by_tiles<half>(const tw_gpu *, const moe_pass &);
template tw_status tw_moe_by_tiles<nv_bfloat16>(const tw_gpu *, const moe_pass &);
