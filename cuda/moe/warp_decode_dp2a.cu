/* MoE warp decode on dp2a, for GGUF and int4 weights. With e = ids[t, j],
 *
 *     gate_up   a[t, j, n] = silu(gate[e, n] . x[t]) * (up[e, n] . x[t])
 *     down      out[t, h]  = sum over j of weights[t, j] (down[e, h] . a[t, j])
 *                             + sigmoid(shared_gate . x[t]) shared(x[t])
 *
 * As in gemm/gemv_unpacked.cu, a block rounds its vector to int16 in shared memory, and each lane
 * unpacks a sub-block of two rows at a time (gemm/integer_dot.cuh). No weight is rounded, x may
 * have any float dtype, and a is float32.
 *
 * In gate_up a block has some neurons of one token-expert pair, and a warp one neuron at a time. In
 * down the rows are short, so those of a token's experts are laid end to end, and the routing
 * weights go into the scales of a. A block then has 8 outputs, and four warps share each two of
 * them.
 *
 * Each token reads its experts again, so moe.cu chooses these kernels only for few tokens. pass.cuh
 * explains how they overlap through PDL. */
#include "cuda/device/async.cuh"
#include "cuda/device/fast_divisor.cuh"
#include "cuda/gemm/integer_dot.cuh"
#include "cuda/moe/pass.cuh"

constexpr int GATE_WARPS = 8, DOWN_WARPS = 16, RESIDENT_WARPS = 32, MOST_WARP_NEURONS = 4;
constexpr int K_SLICES = 4, DOWN_ROWS = 2 * DOWN_WARPS / K_SLICES;
constexpr int SECTOR_PAIR = 64; /* The bytes between prefetches. */

struct dp2a_pass : moe_pass {
    int block_neurons;
    int gate_bytes[TW_BANKS], down_bytes[TW_BANKS]; /* Of one row. */
    fast_divisor down_sub_blocks[TW_BANKS];         /* Likewise. */
};

static __device__ __forceinline__ packed_row row_of(const tw_weight_view &view, int expert,
                                                    int row) {
    row = min(row, view.rows - 1);
    const char *values = view.values.data + expert * view.values.expert_stride +
                         (view.first_row + row) * view.values.row_stride;
    pin(values);
    __builtin_assume(__isGlobal(values));
    return {values, &view, expert, row};
}

/* Adds the products of sub-block `number` of both rows with x. */
static __device__ __forceinline__ void multiply(float2 &sums, const packed_row &top,
                                                const packed_row &bottom, unsigned number,
                                                const token_sub_block &x) {
    number = opaque(number); /* Keeps the addresses of every format from being hoisted. */
    with_format_among<tw_has_integer_codes>(top.view->format, [&]<tw_format FORMAT>() {
        const sub_block above = unpack<FORMAT>(top, number), below = unpack<FORMAT>(bottom, number);
        const token_sub_block own = x;
        sums = {add_dot<FORMAT>(sums.x, above, own), add_dot<FORMAT>(sums.y, below, own)};
    });
}

/* The grid is [neurons / block_neurons, slots, tokens]. With a shared expert, one more block along
 * x computes that expert's weight for the token. */
static __global__ void __launch_bounds__(GATE_WARPS *WARP, RESIDENT_WARPS / GATE_WARPS)
    moe_gate_up_dp2a_kernel(const __grid_constant__ dp2a_pass p) {
    const int token = blockIdx.z, lane = threadIdx.x % WARP, count = p.hidden / SUB_BLOCK;
    token_sub_block *x = (token_sub_block *)dynamic_shared();
    pdl_wait_and_trigger();
    if (p.banks[TW_SHARED].experts && blockIdx.x == gridDim.x - 1 && blockIdx.y == 0)
        return store_shared_weight<float>(p, token);
    const char *from = tw_matrix_at(&p.x, token, 0);
    if (threadIdx.x * VEC8 < p.hidden)
        prefetch_to_l1(tw_matrix_at(&p.x, token, threadIdx.x * VEC8));
    const expert_choice c = choice_at(p, token, blockIdx.y);
    const tw_expert_bank &bank = p.banks[c.bank];
    const int start = blockIdx.x * p.block_neurons, first = start + warp_index(),
              end = min(start + p.block_neurons, bank.gate.rows);
    if (c.expert < 0 || start >= end)
        return;
    const auto prefetch = [&](int neuron) {
        if (neuron < end && lane * SECTOR_PAIR < p.gate_bytes[c.bank])
            for (const tw_weight_view *view : {&bank.gate, &bank.up})
                prefetch_to_l2(row_of(*view, c.expert, neuron).values + lane * SECTOR_PAIR);
    };
    prefetch(first);
    quantise_row(x, from, p.x.dtype, count);
    __syncthreads();
#pragma unroll 1
    for (int neuron = first; neuron < end; neuron += GATE_WARPS) {
        prefetch(neuron + GATE_WARPS);
        const packed_row gate = row_of(bank.gate, c.expert, neuron),
                         up = row_of(bank.up, c.expert, neuron);
        float2 sums = {};
#pragma unroll 1
        for (int i = lane; i < count; i += WARP)
            multiply(sums, gate, up, i, x[i]);
        const float own = warp_sums(sums.x, sums.y), other = __shfl_xor_sync(~0u, own, WARP / 2);
        if (lane == 0)
            activations_of<float>(p, c.bank, c.activation_row)[neuron] = swiglu(own, other);
    }
}

/* The grid is [outputs / DOWN_ROWS, tokens]. */
static __global__ void __launch_bounds__(DOWN_WARPS *WARP, RESIDENT_WARPS / DOWN_WARPS)
    moe_down_dp2a_kernel(const __grid_constant__ dp2a_pass p) {
    __shared__ int experts[TW_MOE_MAX_TOP_K];
    __shared__ float weights[TW_MOE_MAX_TOP_K], totals[DOWN_ROWS][K_SLICES];
    const int token = blockIdx.y, top_k = p.banks[TW_ROUTED].top_k, warp = warp_index(),
              lane = threadIdx.x % WARP, first_output = blockIdx.x * DOWN_ROWS;
    const int routed = top_k * p.down_sub_blocks[TW_ROUTED].divisor,
              shared = p.banks[TW_SHARED].down.columns / SUB_BLOCK;
    token_sub_block *a = (token_sub_block *)dynamic_shared();
    /* A warp looks up one slot, and prefetches the block's rows of its expert. */
    for (int slot = warp; slot < top_k + p.banks[TW_SHARED].top_k; slot += DOWN_WARPS) {
        const expert_choice c = choice_at(p, token, slot);
        if (slot < top_k)
            experts[slot] = c.expert, weights[slot] = routing_weight(p, token, slot);
        if (c.expert < 0)
            continue;
        const char *row = row_of(p.banks[c.bank].down, c.expert, first_output + lane / 4).values;
#pragma unroll 1
        for (int byte = lane % 4 * SECTOR_PAIR; byte < p.down_bytes[c.bank];
             byte += 4 * SECTOR_PAIR)
            prefetch_to_l2(row + byte);
    }
    __syncthreads();
    pdl_wait_and_trigger();
    quantise_row(a, (const char *)activations_of<float>(p, TW_ROUTED, token * top_k), TW_FLOAT32,
                 routed, [&](int i) { return weights[p.down_sub_blocks[TW_ROUTED].quotient(i)]; });
    quantise_row(a + routed, (const char *)activations_of<float>(p, TW_SHARED, token), TW_FLOAT32,
                 shared, [&](int) { return __ldca(&p.shared_routing_weights[token]); });
    __syncthreads();

    /* The shared expert starts a new iteration, so that a warp has one format at a time. */
    const int output = first_output + warp / K_SLICES * 2, padded = (routed + WARP - 1) & -WARP;
    float2 sums = {};
#pragma unroll 1
    for (int first = warp % K_SLICES * WARP; first < padded + shared; first += K_SLICES * WARP) {
        const int bank = first < padded ? TW_ROUTED : TW_SHARED, i = first + lane - bank * padded;
        if (i >= (bank == TW_ROUTED ? routed : shared))
            continue;
        const fast_divisor &row = p.down_sub_blocks[bank];
        const int expert = bank == TW_ROUTED ? experts[row.quotient(i)] : 0;
        const tw_weight_view &down = p.banks[bank].down;
        if (expert >= 0)
            multiply(sums, row_of(down, expert, output), row_of(down, expert, output + 1),
                     row.remainder(i), a[bank * routed + i]);
    }
    const float sum = warp_sums(sums.x, sums.y);
    if (lane % 16 == 0)
        totals[warp / K_SLICES * 2 + lane / 16][warp % K_SLICES] = sum;
    __syncthreads();
    if (const int own = threadIdx.x; own < DOWN_ROWS && first_output + own < p.hidden) {
        float total = 0;
        for (const float part : totals[own])
            total += part;
        store_float(tw_matrix_at(&p.out, token, first_output + own), p.out.dtype, total);
    }
}

constexpr int MOST_SHARED_BYTES = 96 << 10;

static int64_t vector_bytes(int64_t columns) {
    return columns / SUB_BLOCK * sizeof(token_sub_block);
}

static int64_t neurons_of_a_token(const tw_moe_problem &p) {
    return (int64_t)p.banks[TW_ROUTED].top_k * p.banks[TW_ROUTED].gate.rows +
           p.banks[TW_SHARED].gate.rows;
}

bool tw_moe_can_use_dp2a(const tw_moe_problem &p) {
    for (const tw_expert_bank &bank : p.banks)
        if (bank.experts && !(can_unpack(bank.gate) && can_unpack(bank.up) &&
                              can_unpack(bank.down) && bank.gate.format == bank.up.format))
            return false;
    return !p.precise && p.x.column_stride == tw_dtype_bytes(p.x.dtype) &&
           ((intptr_t)p.x.data | p.x.row_stride) % sizeof(uint4) == 0 &&
           vector_bytes(tw_max(p.hidden, neurons_of_a_token(p))) <= MOST_SHARED_BYTES;
}

tw_status tw_moe_warp_decode_dp2a(const tw_gpu *gpu, const moe_pass &pass) {
    const tw_expert_bank &routed = pass.banks[TW_ROUTED], &shared = pass.banks[TW_SHARED];
    const auto sub_blocks = [](const tw_expert_bank &bank) {
        return fast_divisor(max(bank.down.columns / SUB_BLOCK, 1));
    };
    dp2a_pass p = {pass, 0, {}, {}, {sub_blocks(routed), sub_blocks(shared)}};
    for (int b = 0; b < TW_BANKS && p.banks[b].experts; b++) {
        p.gate_bytes[b] = (int)tw_value_bytes(p.banks[b].gate.format, p.hidden);
        p.down_bytes[b] = (int)tw_value_bytes(p.banks[b].down.format, p.banks[b].down.columns);
    }
    /* Blocks take more than a neuron for each warp only if they would not all fit on the GPU. */
    const int slots = routed.top_k + shared.top_k,
              wave = RESIDENT_WARPS / GATE_WARPS * gpu->multiprocessors;
    p.block_neurons =
        GATE_WARPS * (int)tw_min(tw_ceil_div(p.tokens * neurons_of_a_token(p), GATE_WARPS * wave),
                                 MOST_WARP_NEURONS);
    const dim3 neurons(tw_ceil_div(tw_max(routed.gate.rows, shared.gate.rows), p.block_neurons) +
                           shared.experts,
                       slots, p.tokens);
    const dim3 outputs(tw_ceil_div(p.hidden, DOWN_ROWS), p.tokens);
    TW_TRY(allow_shared_bytes(moe_gate_up_dp2a_kernel, MOST_SHARED_BYTES));
    TW_TRY(allow_shared_bytes(moe_down_dp2a_kernel, MOST_SHARED_BYTES));
    TW_TRY(launch_pdl(gpu, p.stream, moe_gate_up_dp2a_kernel,
                      {neurons, GATE_WARPS, (size_t)vector_bytes(p.hidden)}, p));
    return launch_pdl(gpu, p.stream, moe_down_dp2a_kernel,
                      {outputs, DOWN_WARPS, (size_t)vector_bytes(neurons_of_a_token(p))}, p);
}
