/* The MoE layer: chooses a pair of kernels, and runs it for every PASS_TOKENS tokens. */
#include "cuda/moe/pass.cuh"
#include "cuda/scratch.cuh"

static bool is_in_pieces(const tw_moe_problem &p) {
    for (const tw_expert_bank &bank : p.banks)
        if (bank.experts && !(has_pieces(bank.gate) && has_pieces(bank.up) &&
                              has_pieces(bank.down) && bank.gate.format == bank.up.format))
            return false;
    return p.x.dtype != TW_FLOAT32 && p.x.column_stride == sizeof(half) &&
           ((intptr_t)p.x.data | p.x.row_stride) % PIECE_BYTES == 0;
}

/* Tiles take 3 us longer to start. They win that back as soon as tokens share experts, or when
 * there is much to decode: on the tensor cores a weight takes half the instructions. */
static bool suits_tiles(const moe_pass &p) {
    for (const tw_expert_bank &bank : p.banks)
        if ((int64_t)bank.gate.rows * bank.gate.columns >
            INT32_MAX) /* They count steps in 32 bits. */
            return false;
    const tw_expert_bank &routed = p.banks[TW_ROUTED];
    const bool rarely_shared = routed.experts >= 16 * routed.top_k;
    return p.tokens > tw_min(tw_layout_of(routed.gate.format).bits / 8, 1 + rarely_shared);
}

template <typename X> static tw_status run_pass(const tw_gpu *gpu, const moe_pass &pass) {
    if constexpr (!std::is_same_v<X, float>)
        if (suits_tiles(pass))
            return tw_moe_by_tiles<X>(gpu, pass);
    return tw_moe_by_warps<X>(gpu, pass);
}

template <typename X> static tw_status run_passes(const tw_gpu *gpu, const tw_moe_problem &p) {
    const int64_t most = tw_min(p.tokens, PASS_TOKENS);
    int64_t offsets[TW_BANKS + 1] = {0};
    for (int b = 0; b < TW_BANKS; b++)
        offsets[b + 1] = offsets[b] + most * p.banks[b].top_k * p.banks[b].gate.rows * sizeof(X);
    tw_gpu_scratch scratch;
    TW_TRY(tw_gpu_scratch_borrow(gpu, (cudaStream_t)p.stream,
                                 offsets[TW_BANKS] + most * sizeof(float), &scratch));
    moe_pass pass = {p,
                     {scratch.data + offsets[TW_ROUTED], scratch.data + offsets[TW_SHARED]},
                     (float *)(scratch.data + offsets[TW_BANKS])};
    tw_status status = TW_OK;
    for (int64_t done = 0; done < p.tokens && status == TW_OK; done += most) {
        pass.tokens = tw_min(p.tokens - done, most);
        status = run_pass<X>(gpu, pass);
        for (tw_matrix *matrix : {&pass.x, &pass.ids, &pass.weights, &pass.out})
            matrix->data += most * matrix->row_stride;
    }
    const tw_status returned = tw_gpu_scratch_return(&scratch);
    return status == TW_OK ? returned : status;
}

tw_status tw_cuda_moe(const tw_gpu *gpu, const tw_moe_problem *p) {
    if (p->kernel != TW_KERNEL_AUTOMATIC)
        return TW_FAIL(TW_UNSUPPORTED, "kernel: can be chosen on the CPU only");
    return !is_in_pieces(*p) || p->precise ? run_passes<float>(gpu, *p)
           : p->x.dtype == TW_FLOAT16      ? run_passes<half>(gpu, *p)
                                           : run_passes<nv_bfloat16>(gpu, *p);
}
