/* The MoE layer on the GPU: chooses one of four implementations.
 *
 *     grouped_gemm.cu       more than 32 tokens, or an x that cannot be loaded as vectors
 *     warp_decode_dp2a.cu   one token with GGUF or int4 weights, sometimes up to 8 (prefers_dp2a)
 *     warp_decode_mma.cu    up to 32 tokens, on the tensor cores
 *     warp_decode.cu        one token with 8-bit or 16-bit weights, sometimes more (prefers_mma),
 *                           and any dtype or layout
 *
 * Warp decode also takes longer calls, 32 tokens at a time, if the grouped GEMM cannot or if the
 * caller asks for the GEMV. */
#include "cuda/dequant/sub_block.cuh"
#include "cuda/moe/pass.cuh"
#include "cuda/scratch.cuh"

/* The tensor-core kernels count K tiles in 32 bits. */
static bool fits_mma(const tw_moe_problem &p) {
    for (const tw_expert_bank &bank : p.banks)
        if ((int64_t)bank.gate.rows * bank.gate.columns > INT32_MAX)
            return false;
    return true;
}

/* Whether the weights and a 16-bit x can all be read with aligned vector loads. */
static bool loads_as_fragments(const tw_moe_problem &p) {
    const auto loads = [&](const tw_weight_view &view) {
        if (!has_unpacked_format(p))
            return has_fragments(view);
        return fits_mma(p) &&
               (tw_layout_of(view.format).bits == 16 ? has_fragments(view) : can_unpack(view));
    };
    for (const tw_expert_bank &bank : p.banks)
        if (bank.experts && !(loads(bank.gate) && loads(bank.up) && loads(bank.down) &&
                              bank.gate.format == bank.up.format))
            return false;
    return p.x.dtype != TW_FLOAT32 && p.x.column_stride == sizeof(half) &&
           ((intptr_t)p.x.data | p.x.row_stride) % FRAGMENT_BYTES == 0;
}

/* The tensor-core kernels take 3 us longer to start. They win that back as soon as tokens share
 * experts, or when there is much to dequantise, since they spend half the instructions on a weight.
 * From host memory their short reads are a fifth slower, which takes more sharing to win back. */
static bool prefers_mma(const moe_pass &p) {
    if (!fits_mma(p))
        return false;
    if (has_unpacked_format(p)) /* The FMA kernels have no loop for those. */
        return true;
    const tw_expert_bank &routed = p.banks[TW_ROUTED];
    if (p.across_bus)
        return 3 * p.tokens * routed.top_k > routed.experts;
    const bool rarely_shared = routed.experts >= 16 * routed.top_k;
    return p.tokens > tw_min(tw_layout_of(routed.gate.format).bits / 8, 1 + rarely_shared);
}

/* The dp2a kernels start sooner than the tensor-core kernels and spend fewer instructions on a
 * weight, but they unpack an expert again for each of its tokens. */
static bool prefers_dp2a(const tw_moe_problem &p) {
    const tw_expert_bank &routed = p.banks[TW_ROUTED];
    const bool rarely_shared = p.tokens <= 8 && 4 * p.tokens * routed.top_k <= routed.experts;
    return (p.tokens == 1 || rarely_shared) && p.kernel != TW_KERNEL_TILES &&
           (!p.across_bus || has_unpacked_format(p)) && tw_moe_can_use_dp2a(p);
}

template <typename X> static tw_status run_pass(const tw_gpu *gpu, const moe_pass &pass) {
    if constexpr (!std::is_same_v<X, float>)
        if (prefers_mma(pass))
            return tw_moe_warp_decode_mma<X>(gpu, pass);
    return tw_moe_warp_decode<X>(gpu, pass);
}

/* X is the type of the activations. */
template <typename X>
static tw_status run_passes(const tw_gpu *gpu, const tw_moe_problem &p, bool uses_dp2a = false) {
    const int64_t pass_tokens = tw_min(p.tokens, PASS_TOKENS);
    moe_pass pass = {p};
    if (p.choice) {
        pass.tokens = pass_tokens;
        const bool general = std::is_same_v<X, float> && !uses_dp2a,
                   uses_mma = !std::is_same_v<X, float> && prefers_mma(pass);
        TW_EXPLAIN(p.choice, general ? TW_KERNEL_GENERAL : TW_KERNEL_GEMV, uses_mma,
                   "warp decode, %s",
                   general     ? "element by element for these dtypes, layouts or options"
                   : uses_dp2a ? "with the tokens in int16, on dp2a"
                   : uses_mma  ? "which reads each distinct expert once for 32 tokens"
                               : "with a warp for each output");
        return TW_OK;
    }
    const auto run = uses_dp2a ? tw_moe_warp_decode_dp2a : run_pass<X>;
    const auto activation_bytes = [&](int b) -> int64_t {
        return pass_tokens * p.banks[b].top_k * p.banks[b].gate.rows * sizeof(X);
    };
    return tw_with_scratch(
        gpu, p.stream,
        {{&pass.activations[TW_ROUTED], activation_bytes(TW_ROUTED)},
         {&pass.activations[TW_SHARED], activation_bytes(TW_SHARED)},
         {(char **)&pass.shared_routing_weights, pass_tokens * (int64_t)sizeof(float)}},
        [&] { return for_each_pass(pass, pass_tokens, [&] { return run(gpu, pass); }); });
}

tw_status tw_cuda_moe(const tw_gpu *gpu, const tw_moe_problem *p) {
    if (prefers_dp2a(*p))
        return run_passes<float>(gpu, *p, true);
    const bool vectorised = loads_as_fragments(*p) && !p->precise;
    const bool can_group = tw_moe_grouped_operands(*p) != TW_DTYPE_NONE;
    if (p->kernel == TW_KERNEL_TILES && !can_group)
        return TW_FAIL(TW_UNSUPPORTED,
                       "kernel: tiles need dense, aligned rows, gate and up in one format, "
                       "and operands that may all be rounded to one 16-bit dtype");
    if (can_group && p->kernel != TW_KERNEL_GEMV &&
        (p->kernel == TW_KERNEL_TILES || p->tokens > PASS_TOKENS || !vectorised))
        return tw_moe_grouped_gemm(gpu, *p);
    return !vectorised                ? run_passes<float>(gpu, *p)
           : p->x.dtype == TW_FLOAT16 ? run_passes<half>(gpu, *p)
                                      : run_passes<nv_bfloat16>(gpu, *p);
}
