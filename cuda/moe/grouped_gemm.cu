/* The MoE layer as a grouped GEMM:
 *
 *     out[t] = sum over j of weights[t, j] down[e] (silu(gate[e] x[t]) * (up[e] x[t])),
 *
 * with e = ids[t, j]. moe.cu chooses it for more than 32 tokens. Operands are float16 or bfloat16,
 * and a tile is 128 rows of weights by 32 to 256 tokens of one expert. The launches are:
 *
 *     sort      a counting sort of the token-expert pairs by expert, and the list of tiles
 *     pack      gathers each pair's token into its sorted row
 *     GEMM      gate and up with the activation, and then down (cuda/gemm/gemm_tiles.cuh)
 *     combine   adds up each token's rows with their routing weights
 *
 * The list of tiles stays on the device, so the host never waits for the routing. The order of an
 * expert's rows depends on atomics, but no result depends on that order. */
#include "cuda/device/block_scan.cuh"
#include "cuda/gemm/gemm.cuh"
#include "cuda/moe/pass.cuh"
#include "cuda/scratch.cuh"

constexpr int64_t MAX_PAIRS = 1 << 16, MAX_BUFFER_BYTES = 512 << 20;
constexpr int SORT_WARPS = TW_MOE_MAX_EXPERTS / WARP, COMBINE_WARPS = 8;

struct grouped_pass : tw_moe_problem {
    int *sorted_rows; /* [T, top_k]: each pair's row, or -1 if its id is out of range. */
    token_tiles *tiles;
    int tile_tokens;
    tw_matrix rows[TW_BANKS]; /* The sorted tokens, and later down's results. */
    tw_matrix activations;
};

/* One block, with a thread for each expert. */
static __global__ void __launch_bounds__(SORT_WARPS *WARP)
    moe_sort_kernel(const __grid_constant__ grouped_pass p) {
    __shared__ int counts[TW_MOE_MAX_EXPERTS];
    const int top_k = p.banks[TW_ROUTED].top_k, pairs = (int)p.tokens * top_k, expert = threadIdx.x;
    counts[expert] = 0;
    pdl_wait_and_trigger();
    __syncthreads();
#pragma unroll 4
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x)
        if (const int own = routed_expert(p, pair / top_k, pair % top_k); own >= 0)
            atomicAdd(&counts[own], 1);
    __syncthreads();

    const int count = counts[expert], tiles = (count + p.tile_tokens - 1) / p.tile_tokens;
    const int first = block_exclusive_sum(count), first_tile = block_exclusive_sum(tiles);
    for (int i = 0; i < tiles; i++)
        p.tiles->all[first_tile + i] = {expert, first + i * p.tile_tokens,
                                        min(p.tile_tokens, count - i * p.tile_tokens)};
    if (expert == TW_MOE_MAX_EXPERTS - 1)
        p.tiles->count = first_tile + tiles;
    counts[expert] = first;
    __syncthreads();
#pragma unroll 4
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        const int own = routed_expert(p, pair / top_k, pair % top_k);
        p.sorted_rows[pair] = own < 0 ? -1 : atomicAdd(&counts[own], 1);
    }
}

/* A block takes one token, and a thread 8 columns at a time. */
template <typename X>
static __global__ void __launch_bounds__(COMBINE_WARPS *WARP)
    moe_combine_kernel(const __grid_constant__ grouped_pass p) {
    __shared__ const uint4 *results[TW_MOE_MAX_TOP_K + 1];
    __shared__ float weights[TW_MOE_MAX_TOP_K + 1];
    const int token = blockIdx.x, top_k = p.banks[TW_ROUTED].top_k,
              slots = top_k + p.banks[TW_SHARED].top_k;
    pdl_wait_and_trigger();
    const float shared_weight = slots > top_k ? shared_expert_weight<float>(p, token) : 0;
    if (const int slot = threadIdx.x; slot < slots) {
        const int row = slot < top_k ? p.sorted_rows[token * top_k + slot] : token;
        results[slot] =
            row < 0 ? nullptr : (const uint4 *)tw_matrix_at(&p.rows[slot == top_k], row, 0);
        weights[slot] = slot < top_k ? routing_weight(p, token, slot) : shared_weight;
    }
    __syncthreads();
    for (int first = threadIdx.x * VEC8; first < p.hidden; first += blockDim.x * VEC8) {
        float sums[VEC8] = {};
#pragma unroll 4
        for (int slot = 0; slot < slots; slot++) {
            if (!results[slot])
                continue;
            const uint4 vec8 = results[slot][first / VEC8];
#pragma unroll
            for (int i = 0; i < VEC8; i += 2) {
                const float2 two = widen<X>((&vec8.x)[i / 2]);
                sums[i] = fmaf(weights[slot], two.x, sums[i]);
                sums[i + 1] = fmaf(weights[slot], two.y, sums[i + 1]);
            }
        }
        char *to = tw_matrix_at(&p.out, token, first);
        if (p.out.dtype == p.rows[0].dtype && p.out.column_stride == sizeof(X) &&
            (uintptr_t)to % sizeof(uint4) == 0 && first + VEC8 <= p.hidden) {
            int i = 0;
            *(uint4 *)to = packed_elements<X>::map({}, [&](float) { return sums[i++]; });
            continue;
        }
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            if (first + i < p.hidden)
                store_float(to + i * p.out.column_stride, p.out.dtype, sums[i]);
    }
}

tw_dtype tw_moe_grouped_operands(const tw_moe_problem &p) {
    const tw_dtype operands = tw_cuda_operands(p.banks[TW_ROUTED].gate, p.x.dtype);
    for (const tw_expert_bank &bank : p.banks)
        for (const tw_weight_view *view : {&bank.gate, &bank.up, &bank.down})
            if (bank.experts && (tw_cuda_operands(*view, p.x.dtype) != operands ||
                                 bank.gate.format != bank.up.format ||
                                 (operands != p.x.dtype && !tw_has_integer_codes(view->format))))
                return TW_DTYPE_NONE;
    return p.precise ? TW_DTYPE_NONE : operands;
}

static tw_status run_bank(const tw_gpu *gpu, const grouped_pass &p, int b) {
    const tw_expert_bank &bank = p.banks[b];
    const bool routed = b == TW_ROUTED;
    TW_TRY(tw_cuda_pack(
        gpu, p.stream,
        {p.x, p.rows[b], (int)p.tokens, p.hidden, routed ? p.sorted_rows : nullptr, bank.top_k}));
    tw_matrix activations = packed_rows(p.activations.dtype, bank.gate.rows);
    activations.data = p.activations.data;
    for (const bool down : {false, true}) {
        gemm_args args = gemm_args_of(down ? bank.down : bank.gate, down ? nullptr : &bank.up,
                                      {TW_GLU_SILU, INFINITY, 1, 0}, p.stream);
        args.x = down ? activations : p.rows[b];
        args.out = down ? p.rows[b] : activations;
        args.tokens = (int)p.tokens * bank.top_k;
        args.groups = routed ? p.tiles : nullptr;
        const tw_weight_view &view = args.views[0];
        const tw_gpu_shape shape = {view.format,          args.tokens,
                                    view.columns,         view.rows * (1 + !down),
                                    gpu->multiprocessors, gpu->wgmma};
        TW_TRY(tw_cuda_gemm(
            gpu, args, routed ? p.tile_tokens : tw_plan_gemm(shape, TW_KERNEL_TILES).tile_tokens));
    }
    return TW_OK;
}

static tw_status run_pass(const tw_gpu *gpu, const grouped_pass &p) {
    TW_TRY(launch_pdl(gpu, p.stream, moe_sort_kernel, {1, SORT_WARPS}, p));
    for (int b = 0; b < TW_BANKS && p.banks[b].experts; b++)
        TW_TRY(run_bank(gpu, p, b));
    const auto combine = p.activations.dtype == TW_FLOAT16 ? moe_combine_kernel<half>
                                                           : moe_combine_kernel<nv_bfloat16>;
    return launch_pdl(gpu, p.stream, combine, {(unsigned)p.tokens, COMBINE_WARPS}, p);
}

tw_status tw_moe_grouped_gemm(const tw_gpu *gpu, const tw_moe_problem &p) {
    const tw_expert_bank &routed = p.banks[TW_ROUTED], &shared = p.banks[TW_SHARED];
    const tw_matrix rows = packed_rows(tw_moe_grouped_operands(p), p.hidden);
    const int64_t activation_bytes = 2 * tw_max(routed.top_k * tw_round_up(routed.gate.rows, VEC8),
                                                tw_round_up(shared.gate.rows, VEC8));
    const int64_t token_bytes = activation_bytes + (routed.top_k + shared.top_k) * rows.row_stride;
    const int64_t limit =
        tw_max(tw_min(MAX_BUFFER_BYTES / token_bytes, MAX_PAIRS / (routed.top_k + 1)), 1);
    const int64_t pass_tokens = tw_even_part(p.tokens, limit), pairs = pass_tokens * routed.top_k;
    grouped_pass pass = {p};
    pass.rows[TW_ROUTED] = pass.rows[TW_SHARED] = pass.activations = rows;
    pass.tile_tokens =
        tw_plan_expert_tile(routed.gate.format, (double)pairs / routed.experts, gpu->wgmma);
    if (p.choice) {
        TW_EXPLAIN(p.choice, TW_KERNEL_TILES, true,
                   "tokens are sorted by expert, and taken %d at a time on %s", pass.tile_tokens,
                   gpu->wgmma ? "wgmma" : "mma.sync");
        return TW_OK;
    }
    const int64_t tiles = routed.experts + pairs / pass.tile_tokens;
    return tw_with_scratch(
        gpu, p.stream,
        {{(char **)&pass.sorted_rows, pairs * (int64_t)sizeof(int)},
         {(char **)&pass.tiles, (int64_t)(sizeof(token_tiles) + tiles * sizeof(token_tile))},
         {&pass.rows[TW_ROUTED].data, pairs * rows.row_stride},
         {&pass.rows[TW_SHARED].data, pass_tokens * shared.top_k * rows.row_stride},
         {&pass.activations.data, pass_tokens * activation_bytes}},
        [&] { return for_each_pass(pass, pass_tokens, [&] { return run_pass(gpu, pass); }); });
}
