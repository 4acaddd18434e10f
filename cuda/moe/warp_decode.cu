/* MoE warp decode with float32 FMAs: one warp for each output value. With e = ids[t, j],
 *
 *     gate_up   a[t, j, n] = silu(gate[e, n] . x[t]) * (up[e, n] . x[t])
 *     down      out[t, h]  = sum over j of weights[t, j] (down[e, h] . a[t, j])
 *                             + sigmoid(shared_gate . x[t]) shared(x[t])
 *
 * In gate_up a warp owns one neuron n of one token-expert pair, and in down one output h of one
 * token. It streams its rows of weights from global memory, dequantises them in registers,
 * accumulates in float32 and reduces with a butterfly. The weights may have any format: gate and up
 * are [E, I, H], and down is [E, H, I]. The shared expert is one more slot j. A block is 4
 * warps, and a is rounded to the type X between the kernels.
 *
 * With few tokens an expert has about one token, so the layer is a set of GEMVs and is bound by
 * reading the weights. A grouped GEMM would pad each expert's tokens to a tile, and add kernels to
 * sort, gather and combine them. Here each output has one owner, so there are two kernels and no
 * atomics. pass.cuh explains how they overlap through PDL.
 *
 * Warps share nothing and start at once, but each token reads its experts again. So moe.cu chooses
 * these kernels over those of warp_decode_mma.cu for one token with 8-bit or 16-bit weights, for
 * two with 16-bit weights if experts are rarely shared, and for weights of any TW_CUDA_FUSED format
 * in host memory while 3 T top_k <= E. With X = float they are also the fallback for any dtype and
 * layout.
 */
#include "cuda/dequant/scalar.cuh"
#include "cuda/moe/pass.cuh"

constexpr int WARPS = 4;

/* One lane's partial dot products of ROWS rows with x. LANES lanes load adjacent fragments. An
 * iteration issues the loads for VEC8S times 8 weights of each row, and only then calls wait_for_x
 * and reads x. So the first weights are in flight during a PDL wait. */
template <tw_format FORMAT, typename X, int ROWS, int LANES, int VEC8S, typename Wait>
static __device__ __forceinline__ void dot_fragments(const tw_weight_view *const views[],
                                                     int expert, int row_index, const uint4 *x,
                                                     float sums[], Wait wait_for_x) {
    using fragment = weight_fragment<FORMAT>;
    constexpr int LOADS = VEC8S / fragment::VEC8S;
    const unsigned lane = threadIdx.x % LANES;
    tw_weight_row rows[ROWS];
    float scales[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        rows[r] = fragment::skip(tw_weight_row_at(views[r], FORMAT, expert, row_index), lane);
        scales[r] = row_scale(*views[r], FORMAT, expert, row_index);
    }
    x += lane * fragment::VEC8S;
#pragma unroll 1
    for (int left = (unsigned)views[0]->columns / fragment::COLUMNS - lane; left > 0;
         left -= LOADS * LANES) {
        fragment fragments[LOADS][ROWS] = {};
        uint4 values[LOADS][fragment::VEC8S] = {};
#pragma unroll
        for (int i = 0; i < LOADS * ROWS; i++)
            if (i / ROWS * LANES < left)
                fragments[i / ROWS][i % ROWS].load(
                    fragment::skip(rows[i % ROWS], i / ROWS * LANES));
        wait_for_x();
#pragma unroll
        for (int o = 0; o < VEC8S; o++)
            if (const int i = o / fragment::VEC8S; i * LANES < left)
                values[i][o % fragment::VEC8S] =
                    __ldca(x + i * LANES * fragment::VEC8S + o % fragment::VEC8S);
        __syncwarp(__activemask()); /* Keeps ptxas from delaying loads to save registers. */
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                sums[r] = fragments[i][r].template dot<X>(values[i], sums[r]);
            rows[r] = fragment::skip(rows[r], LOADS * LANES);
        }
        x += LANES * VEC8S;
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        sums[r] = sums[r] * fragment::POST_SCALE * scales[r];
}

/* One lane's partial dot product for one row in any layout, element by element. */
template <int LANES>
static __device__ __forceinline__ float dot_elements(const tw_weight_view *view, int expert,
                                                     int row_index, tw_matrix x) {
    float sum = 0;
    with_constant_format(*view, [&]<tw_format FORMAT>(const tw_weight_view known) {
        const tw_weight_row row = tw_weight_row_at(&known, FORMAT, expert, row_index);
#pragma unroll 1
        for (int k = threadIdx.x % LANES; k < known.columns; k += LANES)
            sum = fmaf(tw_weight_at(FORMAT, &known, row, k),
                       load_float(tw_matrix_at(&x, 0, k), x.dtype), sum);
    });
    return sum * tw_row_scale(view, expert, row_index);
}

template <typename X, int ROWS, int LANES, int VEC8S, typename Wait>
static __device__ __forceinline__ void dot(const tw_weight_view *const (&views)[ROWS], int expert,
                                           int row_index, tw_matrix x, float sums[],
                                           Wait wait_for_x) {
    if constexpr (std::is_same_v<X, float>) {
        wait_for_x();
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            sums[r] = dot_elements<LANES>(views[r], expert, row_index, x);
    } else {
        with_format(views[0]->format, [&]<tw_format FORMAT>() {
            dot_fragments<FORMAT, X, ROWS, LANES, VEC8S>(views, expert, row_index,
                                                         (const uint4 *)x.data, sums, wait_for_x);
        });
    }
}

/* The grid is [neurons / WARPS, slots, tokens]. With a shared expert, one more block along x
 * computes that expert's weight for the token. */
template <typename X>
static __global__ void __launch_bounds__(WARPS *WARP, 8)
    moe_gate_up_fma_kernel(const __grid_constant__ moe_pass p) {
    const int neuron = blockIdx.x * WARPS + threadIdx.x / WARP, token = blockIdx.z;
    pdl_wait_and_trigger();
    const expert_choice c = choice_at(p, token, blockIdx.y);
    const tw_expert_bank &bank = p.banks[c.bank];
    if (p.banks[TW_SHARED].experts && blockIdx.x == gridDim.x - 1 && blockIdx.y == 0)
        return store_shared_weight<X>(p, token);
    if (c.expert < 0 || neuron >= bank.gate.rows)
        return;
    tw_matrix x = p.x;
    x.data = tw_matrix_at(&p.x, token, 0);
    float sums[2] = {};
    dot<X, 2, WARP, 4>({&bank.gate, &bank.up}, c.expert, neuron, x, sums, [] {});
    const float gate = lanes_sum(sums[0], WARP), up = lanes_sum(sums[1], WARP);
    if (threadIdx.x % WARP == 0)
        activations_of<X>(p, c.bank, c.activation_row)[neuron] = (X)swiglu(gate, up);
}

/* The grid is [outputs / WARPS, tokens]. Each quarter of a warp takes every fourth slot, and loads
 * its first weights while gate_up is still running. */
template <typename X>
static __global__ void __launch_bounds__(WARPS *WARP, 4)
    moe_down_fma_kernel(const __grid_constant__ moe_pass p) {
    constexpr int LANES = WARP / 4;
    const int output = blockIdx.x * WARPS + threadIdx.x / WARP, token = blockIdx.y;
    const int slots = output < p.hidden ? p.banks[TW_ROUTED].top_k + p.banks[TW_SHARED].top_k : 0;
    float sum = 0;
#pragma unroll 1
    for (int slot = threadIdx.x % WARP / LANES; slot < slots; slot += WARP / LANES) {
        const expert_choice c = choice_at(p, token, slot);
        if (c.expert < 0)
            continue;
        float weight = c.bank == TW_ROUTED ? routing_weight(p, token, slot) : 0, part = 0;
        /* The dtype is read only if X is float. */
        const tw_matrix a = {(char *)activations_of<X>(p, c.bank, c.activation_row), 0, sizeof(X),
                             TW_FLOAT32};
        dot<X, 1, LANES, 8>({&p.banks[c.bank].down}, c.expert, output, a, &part,
                            [] { pdl_wait_and_trigger(); });
        if (c.bank == TW_SHARED) {
            pdl_wait_and_trigger();
            weight = __ldca(&p.shared_routing_weights[token]);
        }
        sum = fmaf(weight, part, sum);
    }
    pdl_wait_and_trigger(); /* Needed even if no expert was read, since out may be x. */
    sum = lanes_sum(sum, WARP);
    if (threadIdx.x % WARP == 0 && output < p.hidden)
        store_float(tw_matrix_at(&p.out, token, output), p.out.dtype, sum);
}

template <typename X> tw_status tw_moe_warp_decode(const tw_gpu *gpu, const moe_pass &p) {
    const tw_expert_bank &routed = p.banks[TW_ROUTED], &shared = p.banks[TW_SHARED];
    const int shared_gate_blocks = shared.experts;
    const dim3 neurons(tw_ceil_div(tw_max(routed.gate.rows, shared.gate.rows), WARPS) +
                           shared_gate_blocks,
                       routed.top_k + shared.top_k, p.tokens);
    const dim3 outputs(tw_ceil_div(p.hidden, WARPS), p.tokens);
    TW_TRY(launch_pdl(gpu, p.stream, moe_gate_up_fma_kernel<X>, {neurons, WARPS}, p));
    return launch_pdl(gpu, p.stream, moe_down_fma_kernel<X>, {outputs, WARPS}, p);
}

template tw_status tw_moe_warp_decode<float>(const tw_gpu *, const moe_pass &);
template tw_status tw_moe_warp_decode<half>(const tw_gpu *, const moe_pass &);
template tw_status tw_moe_warp_decode<nv_bfloat16>(const tw_gpu *, const moe_pass &);
