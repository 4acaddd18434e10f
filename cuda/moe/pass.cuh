/* What the MoE kernels share: their arguments, routing and the shared expert's weight.
 *
 * A pass is the layer for as many tokens as are handled at once. In warp decode that is up to 32,
 * so that an expert's tokens fit the bits of one word, and a pass is two kernels:
 *
 *     gate_up   a[t, j] = silu(gate[e] x[t]) * (up[e] x[t]), where e = ids[t, j]
 *     down      out[t]  = sum over j of weights[t, j] down[e] a[t, j]
 *                          + sigmoid(shared_gate . x[t]) shared(x[t])
 *
 * (t, j) is a token-expert pair, and j its slot. A bank is the routed experts or the shared expert.
 *
 * Both kernels use programmatic dependent launch (PDL), so each starts while its predecessor ends.
 * gate_up reads nothing before its wait, which returns once all earlier kernels have completed and
 * flushed their writes. down is launched only when every block of gate_up has triggered, which each
 * does after that wait. So down overlaps no writer of the call's inputs. It reads ids and routing
 * weights at once, and waits only before it reads gate_up's results or writes `out`. */
#pragma once

#include "common/moe/moe.h"
#include "cuda/dequant/fragment.cuh"
#include "cuda/launch.cuh"

constexpr int PASS_TOKENS = 32;

struct moe_pass : tw_moe_problem {
    char *activations[TW_BANKS];   /* a: [T, top_k, I], of type X */
    float *shared_routing_weights; /* [T] */
};

static inline bool has_unpacked_format(const tw_moe_problem &p) {
    for (const tw_expert_bank &bank : p.banks)
        if (tw_is_unpacked_on_cuda(bank.gate.format) || tw_is_unpacked_on_cuda(bank.down.format))
            return true;
    return false;
}

/* X is the type of x and of the activations. half and nv_bfloat16 need every operand dense and
 * aligned. tw_moe_warp_decode also takes float, which stands for any dtype and any layout. */
template <typename X> tw_status tw_moe_warp_decode(const tw_gpu *gpu, const moe_pass &pass);
template <typename X> tw_status tw_moe_warp_decode_mma(const tw_gpu *gpu, const moe_pass &pass);

/* For GGUF and int4 weights. x has any float dtype, and the activations are float32. */
bool tw_moe_can_use_dp2a(const tw_moe_problem &p);
tw_status tw_moe_warp_decode_dp2a(const tw_gpu *gpu, const moe_pass &pass);

/* The grouped GEMM, and the dtype of its operands. TW_DTYPE_NONE means that it cannot run. */
tw_dtype tw_moe_grouped_operands(const tw_moe_problem &p);
tw_status tw_moe_grouped_gemm(const tw_gpu *gpu, const tw_moe_problem &p);

template <typename X>
static __device__ __forceinline__ X *activations_of(const moe_pass &p, int bank, int row) {
    return (X *)p.activations[bank] + row * p.banks[bank].gate.rows;
}

/* -1 if the id is out of range. */
static __device__ __forceinline__ int routed_expert(const tw_moe_problem &p, int token, int slot) {
    const char *id = tw_matrix_at(&p.ids, token, slot);
    return tw_expert_named(&p, p.ids.dtype == TW_INT64 ? load_element<int64_t>(id)
                                                       : load_element<int32_t>(id));
}

static __device__ __forceinline__ float routing_weight(const tw_moe_problem &p, int token,
                                                       int slot) {
    return load_float(tw_matrix_at(&p.weights, token, slot), p.weights.dtype);
}

struct expert_choice {
    int bank, expert, activation_row; /* The expert is -1 for none. */
};

/* The slot after the routed ones stands for the shared expert. */
static __device__ __forceinline__ expert_choice choice_at(const moe_pass &p, int token, int slot) {
    const int top_k = p.banks[TW_ROUTED].top_k;
    if (slot < top_k)
        return {TW_ROUTED, routed_expert(p, token, slot), token * top_k + slot};
    return {TW_SHARED, 0, token};
}

static __device__ __forceinline__ float swiglu(float gate, float up) {
    return gate * sigmoid(gate) * up;
}

/* sigmoid(shared_gate . x[token]), or 1 without a shared gate. The whole block must call it, and
 * only the first warp gets the result. */
template <typename X>
static __device__ __forceinline__ float shared_expert_weight(const tw_moe_problem &p, int token) {
    __shared__ float parts[WARP];
    const tw_matrix &gate = p.shared_gate;
    const int columns = gate.data ? p.hidden : 0;
    float sum = 0;
    if (!std::is_same_v<X, float> && gate.dtype == p.x.dtype && gate.column_stride == sizeof(X) &&
        (uintptr_t)gate.data % FRAGMENT_BYTES == 0) {
        using fragment = weight_fragment<std::is_same_v<X, half> ? TW_FORMAT_FP16 : TW_FORMAT_BF16>;
        const uint4 *x = (const uint4 *)tw_matrix_at(&p.x, token, 0);
#pragma unroll 1
        for (int i = threadIdx.x; i < columns / VEC8; i += blockDim.x)
            sum = fragment{((const uint4 *)gate.data)[i]}.template dot<X>(&x[i], sum);
    } else {
#pragma unroll 1
        for (int h = threadIdx.x; h < columns; h += blockDim.x)
            sum += load_float(tw_matrix_at(&p.x, token, h), p.x.dtype) *
                   load_float(tw_matrix_at(&gate, 0, h), gate.dtype);
    }
    sum = lanes_sum(sum, WARP);
    if (threadIdx.x % WARP == 0)
        parts[threadIdx.x / WARP] = sum;
    __syncthreads();
    sum = lanes_sum(threadIdx.x < blockDim.x / WARP ? parts[threadIdx.x] : 0, WARP);
    __syncthreads();
    return gate.data ? sigmoid(sum) : 1;
}

template <typename X>
static __device__ __forceinline__ void store_shared_weight(const moe_pass &p, int token) {
    const float weight = shared_expert_weight<X>(p, token);
    if (threadIdx.x == 0)
        p.shared_routing_weights[token] = weight;
}

/* Narrows `pass`, which starts as the whole problem, to each `pass_tokens` tokens in turn. */
template <typename Run>
static tw_status for_each_pass(tw_moe_problem &pass, int64_t pass_tokens, Run run) {
    for (int64_t left = pass.tokens; left > 0; left -= pass_tokens) {
        pass.tokens = tw_min(left, pass_tokens);
        TW_TRY(run());
        for (tw_matrix *matrix : {&pass.x, &pass.ids, &pass.weights, &pass.out})
            matrix->data += pass_tokens * matrix->row_stride;
    }
    return TW_OK;
}
