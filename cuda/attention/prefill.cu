/* Chooses and instantiates the shapes of the prefill attention kernel, which is in prefill.cuh. */
#include "cuda/attention/prefill.cuh"

/* FP8 MMAs need wgmma, FP8 in both q and the cache, and rows of at least one 128-byte panel.
 * Otherwise a quantised cache is dequantised to q's 16-bit dtype, or to bfloat16 if q is FP8, so
 * that q is not rounded. Of the caches, only q8_0 is. */
template <typename Use>
static auto with_shape(const tw_gpu *gpu, const tw_attention_problem &p, Use use) {
    return with_padded_dim(p.cache.dim, [&]<int DIM>() {
        const tw_format format = p.cache.k.format;
        if constexpr (DIM >= SWIZZLED_ROW_BYTES)
            if (gpu->wgmma && format == TW_FORMAT_FP8 && p.q.format == TW_FORMAT_FP8)
                return use(prefill_shape<__nv_fp8_e4m3, DIM, true>{});
        const auto with_operand = [&]<typename T>(T) {
            return !gpu->wgmma                      ? use(prefill_shape<T, DIM, false, true>{})
                   : tw_layout_of(format).bits < 16 ? use(prefill_shape<T, DIM, true, true>{})
                                                    : use(prefill_shape<T, DIM, true>{});
        };
        return format == TW_FORMAT_FP16 || p.q.format == TW_FORMAT_FP16
                   ? with_operand(half{})
                   : with_operand(nv_bfloat16{});
    });
}

job_list tw_prefill_job_list(const tw_gpu *gpu, const tw_attention_problem &p) {
    return with_shape(gpu, p, [&]<typename S>(S) { return prefill_job_list<S>(gpu); });
}

tw_status tw_launch_attention_prefill(const tw_gpu *gpu, const attention_call &call) {
    return with_shape(gpu, call, [&]<typename S>(S) {
        return launch_prefill<S, online_softmax<typename S::T>>(gpu, call);
    });
}
