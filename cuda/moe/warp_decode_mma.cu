/* MoE warp decode on the tensor cores, for up to 32 tokens. With e = ids[t, j],
 *
 *     gate_up   a[t, j] = silu(gate[e] x[t]) * (up[e] x[t])
 *     down      out[t]  = sum over j of weights[t, j] down[e] a[t, j]
 *                          + sigmoid(shared_gate . x[t]) shared(x[t])
 *
 * x and a are float16 or bfloat16, and sums are float32. The weights may have any format but fp32.
 * The kernels with UNPACKS have one loop for all GGUF and int4 weights, and take only 16-bit floats
 * beside them.
 *
 * Each block first sorts the token-expert pairs into groups: an expert and up to 8 of its tokens
 * (groups.cuh). A warp multiplies a tile of 16 rows of an expert by one group with mma.sync. It
 * loads the weights straight from global memory and dequantises them in registers
 * (warp_mainloop.cuh). So an expert is read once for all the tokens of a group, not once for each
 * as in warp_decode.cu. Unlike a grouped GEMM, this needs no kernels to sort, gather and combine,
 * and no tile of 32 tokens or more that would be mostly padding.
 *
 * One block of 24 warps fills a multiprocessor. It has too few tiles to balance them whole, so it
 * uses stream-K: its tiles' K iterations are divided evenly among teams of warps (stream_k.cuh).
 * Partial sums are added in shared memory in a fixed order, so results are reproducible.
 *
 * Both kernels start early through programmatic dependent launch (PDL; see pass.cuh). down finds
 * its groups and prefetches weights of under 16 bits while gate_up is still running.
 *
 * moe.cu chooses these kernels for weights of fewer than 8 bits, and for wider ones from two or
 * three tokens on, unless it prefers warp_decode_dp2a.cu. For weights in host memory it chooses
 * them if 3 T top_k > E. Above 32 tokens it prefers grouped_gemm.cu. */
#include "cuda/moe/stream_k.cuh"
#include "cuda/moe/warp_mainloop.cuh"

constexpr int WARPS = 24; /* The most that leave 80 registers for a K tile of 4-bit weights. */
/* A block has a thread for each pair. With TILE_ROWS == SLOTS, down's epilogue therefore has one
 * for each token and row. */
static_assert(WARPS * WARP >= PAIRS && GROUP_TOKENS == QUADS && TILE_ROWS == SLOTS);

/* The pass, with the traits that the kernels need outside with_format. The host looks them up,
 * since on the GPU a run-time format's traits cost a jump table and a load from global memory. */
struct mma_pass : moe_pass {
    float down_row_bits[TW_BANKS];
    unsigned gate_team_size[TW_BANKS];
    bool down_is_interleaved[TW_BANKS];
    unsigned down_unpacked_bytes[TW_BANKS]; /* For prefetch_k_tile. */
};

/* A pair's row of activations. If down's format is_interleaved, gate_up writes the row in that
 * order. */
template <typename X>
static __device__ __forceinline__ X *activations_at(const moe_pass &p, int bank, unsigned pair) {
    return activations_of<X>(p, bank, pair / SLOTS * p.banks[bank].top_k + pair % SLOTS);
}

/* A lane's accumulators c hold two rows by two tokens. This calls use(pair, top, bottom) for each
 * of those two tokens that the group has. */
template <typename Use>
static __device__ __forceinline__ void for_own_tokens(const token_group &tokens, float4 c,
                                                      Use use) {
    const unsigned column = threadIdx.x % QUAD_LANES * 2;
    if (column < tokens.size)
        use(tokens.pairs[column], c.x, c.z);
    if (column + 1 < tokens.size)
        use(tokens.pairs[column + 1], c.y, c.w);
}

/* Partial accumulators for the stream-K fix-up. A team leaves at most one first part, a segment
 * that starts a tile, and one later part, a segment that continues another team's tile. The warps
 * of a team also add up whole tiles through `first_parts`. */
struct partial_sums {
    float4 first_parts[WARPS][WARP], later_parts[WARPS][WARP];
    struct {
        unsigned k_iters; /* In the team's range. */
        unsigned last_tile;
        unsigned k_iters_missing; /* Of last_tile, if this team started it; otherwise 0. */
    } teams[WARPS];
};

/* c plus the accumulators that the `size` warps of team `index` have left in `sums`. */
static __device__ __forceinline__ float4 add_team(float4 c, const float4 sums[][WARP],
                                                  unsigned index, unsigned size) {
#pragma unroll 1
    for (unsigned warp = index * size; warp < (index + 1) * size; warp++) {
        const float4 more = sums[warp][threadIdx.x % WARP];
        c = {c.x + more.x, c.y + more.y, c.z + more.z, c.w + more.w};
    }
    return c;
}

/* A persistent kernel with one block for each multiprocessor. A tile is 8 gate rows above the same
 * 8 up rows, so a neuron's two sums meet in one thread, which applies the activation. Blocks take
 * the tiles of all groups round-robin, so the groups of one expert share its weights in L2. */
template <typename X, bool UNPACKS>
static __global__ void __launch_bounds__(WARPS *WARP, 1)
    moe_gate_up_mma_kernel(const __grid_constant__ mma_pass p) {
    __shared__ group_table g;
    __shared__ partial_sums partial;
    const unsigned warp = warp_index();
    if (threadIdx.x < p.tokens) /* A prefetch is safe before the ids are written. */
        prefetch_to_l2(tw_matrix_at(&p.ids, threadIdx.x, 0));
    clear_groups(g);
    pdl_wait_and_trigger();
    if (p.banks[TW_SHARED].experts) /* The last blocks have the fewest tiles. */
        for (unsigned token = gridDim.x - 1 - blockIdx.x; token < p.tokens; token += gridDim.x)
            store_shared_weight<X>(p, token);
    const unsigned routed_groups = find_groups(p, read_own_pair<false>(p, warp).expert, g);
    const bank_partition a =
        partition_banks(p, p.down_row_bits, routed_groups, blockIdx.x, gridDim.x);

    const tw_expert_bank &bank = p.banks[a.bank];
    const unsigned neurons = bank.gate.rows, group_tiles = (neurons + QUADS - 1) / QUADS;
    const unsigned block_tiles =
        (a.groups.count * group_tiles + a.workers - 1 - a.worker) / a.workers;
    const bool interleave = p.down_is_interleaved[a.bank];
    struct position {
        unsigned group, neuron; /* The quad's neuron, which may be past the last. */
    };
    const auto position_of = [&](unsigned tile) -> position {
        const unsigned index = a.worker + tile * a.workers;
        return {a.groups.first + index / group_tiles, index % group_tiles * QUADS + quad_index()};
    };
    const auto activate = [&](position at, float4 c) {
        const unsigned stored_at = interleave ? interleaved_index(at.neuron) : at.neuron;
        if (at.neuron < neurons)
            for_own_tokens(g.groups[at.group], c, [&](unsigned pair, float gate, float up) {
                activations_at<X>(p, a.bank, pair)[stored_at] = (X)swiglu(gate, up);
            });
    };

    with_mainloop<UNPACKS>(bank.gate.format, [&]<tw_format FORMAT>() {
        constexpr unsigned SIZE = team_size(FORMAT);
        const warp_team team = {SIZE, warp % SIZE};
        const unsigned index = warp / SIZE, tile_k_iters = k_iters_in<FORMAT>(p.hidden, team);
        stream_k_range work({0, block_tiles}, tile_k_iters, index, WARPS / SIZE);
        if (threadIdx.x % (SIZE * WARP) == 0) {
            /* Notes whether the range ends inside a tile that it started. */
            const unsigned end = work.first + work.left, started = end % tile_k_iters;
            partial.teams[index] = {work.left, work.tile + end / tile_k_iters,
                                    started && started <= work.left ? tile_k_iters - started : 0};
        }
#pragma unroll 1
        while (work.left) {
            const stream_k_segment s = work.next_segment(tile_k_iters);
            const position at = position_of(s.tile);
            const token_group &tokens = g.groups[at.group];
            const unsigned row = min(at.neuron, neurons - 1);
            const float gate_scale = row_scale(bank.gate, FORMAT, tokens.expert, row);
            const float up_scale = row_scale(bank.up, FORMAT, tokens.expert, row);
            const quad_rows operands = {
                tw_weight_row_at(&bank.gate, FORMAT, tokens.expert, row),
                tw_weight_row_at(&bank.up, FORMAT, tokens.expert, row),
                (const uint4 *)tw_matrix_at(&p.x, tokens.pairs[quad_index()] / SLOTS, 0),
                quad_index() < tokens.size};
            float4 c;
            if constexpr (FORMAT == ANY_UNPACKED)
                c = unpacked_mainloop<X>(
                    {operands.top.values, &bank.gate, tokens.expert, (int)row},
                    {operands.bottom.values, &bank.up, tokens.expert, (int)row}, operands, s.first,
                    s.end);
            else
                c = scale_rows(
                    warp_mainloop<FORMAT, X, false>(operands, p.hidden, team, s.first, s.end),
                    gate_scale, up_scale);
            const bool whole = s.first == 0 && s.end == tile_k_iters;
            if (SIZE > 1 || !whole)
                (s.first ? partial.later_parts : partial.first_parts)[warp][threadIdx.x % WARP] = c;
            if (whole && SIZE > 1) { /* The team's warps each hold a part of K. */
                named_barrier_sync(1 + index, SIZE);
                c = add_team({}, partial.first_parts, index, SIZE);
                named_barrier_sync(1 + index, SIZE);
            }
            if (whole && team.member == 0)
                activate(at, c);
        }
    });
    __syncthreads();

    /* Stream-K fix-up: warp n completes the tile that team n started with later teams' tails. */
    const unsigned size = p.gate_team_size[a.bank], index = warp;
    if (index * size < WARPS && partial.teams[index].k_iters_missing) {
        float4 c = add_team({}, partial.first_parts, index, size);
#pragma unroll 1
        for (unsigned later = index + 1, done = 0; done < partial.teams[index].k_iters_missing;
             done += partial.teams[later++].k_iters)
            c = add_team(c, partial.later_parts, later, size);
        activate(position_of(partial.teams[index].last_tile), c);
    }
}

/* A block owns 16 outputs of every token, so it has one tile for each group. Each warp accumulates
 * its weighted segments by token in shared memory, which makes a fix-up unnecessary. The epilogue
 * adds the warps' sums in order, and applies the shared expert's weight. */
template <typename X, bool UNPACKS>
static __global__ void __launch_bounds__(WARPS *WARP, 1)
    moe_down_mma_kernel(const __grid_constant__ mma_pass p) {
    __shared__ group_table g;
    __shared__ float weights[WARPS * WARP]; /* Routing weights, by pair. */
    __shared__ unsigned routed_warps;
    extern __shared__ float2 sums[]; /* [T][WARPS][QUADS], of the top and bottom rows */
    const unsigned warp = warp_index();
    const routing here = read_own_pair<true>(p, warp);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < (unsigned)p.tokens * WARPS * QUADS; i += WARPS * WARP)
        sums[i] = {};
    clear_groups(g);
    const bank_partition a =
        partition_banks(p, p.down_row_bits, find_groups(p, here.expert, g), warp, WARPS);
    weights[threadIdx.x] = here.weight;
    if (threadIdx.x == 0)
        routed_warps = a.workers;
    __syncthreads();

    const tw_weight_view &down = p.banks[a.bank].down;
    const unsigned first_output = blockIdx.x * TILE_ROWS, last_output = p.hidden - 1;
    with_mainloop<UNPACKS>(down.format, [&]<tw_format FORMAT>() {
        const unsigned size = a.workers < team_size(FORMAT) ? 1 : team_size(FORMAT);
        const warp_team team = {size, a.worker % size};
        const unsigned teams = a.workers / size,
                       tile_k_iters = k_iters_in<FORMAT>(down.columns, team);
        stream_k_range work(a.groups, tile_k_iters, a.worker / size, teams);
        if (size > 1 && a.worker >= teams * size)
            work.left = 0;
        if (team_size(FORMAT) == 1 && work.left && threadIdx.x % WARP < TILE_ROWS) {
            const unsigned row = min(first_output + threadIdx.x % WARP, last_output);
            prefetch_k_tile<FORMAT>(
                tw_weight_row_at(&down, FORMAT, g.groups[work.tile].expert, row), work.first,
                p.down_unpacked_bytes[a.bank]);
        }
        pdl_wait_and_trigger();
#pragma unroll 1
        while (work.left) {
            const stream_k_segment s = work.next_segment(tile_k_iters);
            const token_group &tokens = g.groups[s.tile];
            /* opaque() keeps the rows from being hoisted out of the loop, which would spill. */
            const unsigned row = opaque(first_output) + quad_index();
            const unsigned top_row = min(row, last_output),
                           bottom_row = min(row + QUADS, last_output);
            const float top_scale = row_scale(down, FORMAT, tokens.expert, top_row);
            const float bottom_scale = row_scale(down, FORMAT, tokens.expert, bottom_row);
            const quad_rows operands = {
                tw_weight_row_at(&down, FORMAT, tokens.expert, top_row),
                tw_weight_row_at(&down, FORMAT, tokens.expert, bottom_row),
                (const uint4 *)activations_at<X>(p, a.bank, tokens.pairs[quad_index()]),
                quad_index() < tokens.size};
            float4 c;
            if constexpr (FORMAT == ANY_UNPACKED)
                c = unpacked_mainloop<X>(
                    {operands.top.values, &down, tokens.expert, (int)top_row},
                    {operands.bottom.values, &down, tokens.expert, (int)bottom_row}, operands,
                    s.first, s.end);
            else
                c = scale_rows(
                    warp_mainloop<FORMAT, X, true>(operands, down.columns, team, s.first, s.end),
                    top_scale, bottom_scale);
            for_own_tokens(tokens, c, [&](unsigned pair, float top, float bottom) {
                const float weight = a.bank == TW_ROUTED ? weights[pair] : 1;
                float2 &sum = sums[pair / SLOTS * WARPS * QUADS + threadIdx.x / QUAD_LANES];
                sum = {fmaf(weight, top, sum.x), fmaf(weight, bottom, sum.y)};
            });
            __syncwarp();
        }
    });
    __syncthreads();

    const unsigned token = threadIdx.x / TILE_ROWS, row = threadIdx.x % TILE_ROWS;
    if (token < p.tokens && first_output + row <= last_output) {
        const float shared_weight =
            routed_warps == WARPS ? 0 : __ldca(&p.shared_routing_weights[token]);
        float total = 0;
#pragma unroll
        for (unsigned w = 0; w < WARPS; w++)
            total = fmaf(w < routed_warps ? 1 : shared_weight,
                         (&sums[(token * WARPS + w) * QUADS + row % QUADS].x)[row / QUADS], total);
        store_float(tw_matrix_at(&p.out, token, first_output + row), p.out.dtype, total);
    }
}

/* Unpacking sub-blocks is faster than loading GGUF's fragments too, but has narrower loads, which
 * do not suit the bus. */
static bool suits_unpacking(const moe_pass &p) {
    bool has_integers = false, takes_all = true;
    for (const tw_expert_bank &bank : p.banks)
        for (const tw_format format : {bank.gate.format, bank.down.format}) {
            has_integers |= tw_has_integer_codes(format);
            takes_all &=
                !bank.experts || tw_has_integer_codes(format) || tw_layout_of(format).bits == 16;
        }
    return has_unpacked_format(p) || (has_integers && takes_all && !p.across_bus);
}

template <typename X> tw_status tw_moe_warp_decode_mma(const tw_gpu *gpu, const moe_pass &pass) {
    constexpr int TOKEN_BYTES = WARPS * TILE_ROWS * sizeof(float);
    mma_pass p = {pass};
    for (int b = 0; b < TW_BANKS; b++) {
        const tw_weight_view &down = p.banks[b].down;
        p.down_row_bits[b] = (float)down.columns * (float)tw_layout_of(down.format).bits;
        p.gate_team_size[b] = team_size(p.banks[b].gate.format);
        p.down_is_interleaved[b] = is_interleaved(down.format);
        p.down_unpacked_bytes[b] = tw_value_bytes(down.format, 2 * UNPACKED_K_TILE) / 2;
    }
    const dim3 blocks(tw_max(gpu->multiprocessors, 2)), outputs(tw_ceil_div(p.hidden, TILE_ROWS));
    const bool unpacks = suits_unpacking(p);
    const auto gate_up =
        unpacks ? moe_gate_up_mma_kernel<X, true> : moe_gate_up_mma_kernel<X, false>;
    const auto down = unpacks ? moe_down_mma_kernel<X, true> : moe_down_mma_kernel<X, false>;
    TW_TRY(allow_shared_bytes(down, PASS_TOKENS * TOKEN_BYTES));
    TW_TRY(launch_pdl(gpu, p.stream, gate_up, {blocks, WARPS}, p));
    return launch_pdl(gpu, p.stream, down, {outputs, WARPS, (size_t)p.tokens * TOKEN_BYTES}, p);
}

template tw_status tw_moe_warp_decode_mma<half>(const tw_gpu *, const moe_pass &);
template tw_status tw_moe_warp_decode_mma<nv_bfloat16>(const tw_gpu *, const moe_pass &);
