/* tw_linear and tw_glu on the GPU: chooses a kernel, and runs it on the tokens in passes.
 * tw_multi_linear does that for one matrix after another.
 *
 *     x -> [pack] -> GEMM with a fused epilogue ----------------> out
 *                    GEMM(s) -> partial sums -> epilogue kernel -> out
 *
 * `choose` decides by rule between cuBLASLt, the general kernel and our tensor-core kernels.
 * plan.c then chooses among the last by estimated time. */
#include "cuda/gemm/gemm.cuh"
#include "cuda/scratch.cuh"

/* These limits keep a pass's tokens in L2, and bound its scratch. */
constexpr int64_t PASS_TOKENS = 4096, MOST_BUFFER_BYTES = 128 << 20;

struct dispatch {
    tw_gpu_plan plan;
    tw_dtype operands; /* The dtype in which the kernel takes x. */
    bool unfused;      /* Gate and up are multiplied one after the other. */
    int tokens;        /* The tokens in one pass. */
    bool no_algorithm; /* cuBLASLt has been asked, and has none. */
};

/* Why cuBLASLt cannot take the call, or NULL. Hopper accumulates FP8 products with fewer bits
 * than float32 has, so `precise` rules them out. */
static const char *cublaslt_obstacle(const tw_gpu *gpu, const tw_linear_problem &p,
                                     const dispatch &r) {
    if (r.no_algorithm)
        return "it has no algorithm for these operands";
    if (p.precise && p.x.dtype == TW_FLOAT8_E4M3)
        return "precise forbids the short sums of FP8 products";
    const char *obstacle = tw_cuda_cublaslt_obstacle(gpu, p.weights, p.x);
    return obstacle || !p.gated ? obstacle : tw_cuda_cublaslt_obstacle(gpu, p.up, p.x);
}

/* Why our tensor-core kernels cannot take the call, or NULL, in which case `operands` is set. */
static const char *tensor_core_obstacle(const tw_linear_problem &p, tw_dtype *operands) {
    for (const tw_weight_view *view : {&p.weights, p.gated ? &p.up : &p.weights}) {
        const tw_dtype own = tw_cuda_operands(*view, p.x.dtype);
        if (own == TW_DTYPE_NONE || (view != &p.weights && own != *operands))
            return "these dtypes are not rounded to 16 bits, or the weights' rows are not dense "
                   "and aligned";
        const bool exact = own == tw_widened(p.x.dtype) && (tw_layout_of(view->format).bits == 16 ||
                                                            tw_has_row_scales(view->format));
        if (p.precise && !exact)
            return "precise forbids rounding the operands";
        *operands = own;
    }
    return nullptr;
}

/* The tokens in a pass, if each needs `token_bytes` of scratch. Several passes are each a
 * multiple of the largest tile, or failing that of 4, which keeps the tokens' scales aligned. */
static int pass_tokens(const tw_linear_problem &p, int64_t token_bytes) {
    const int64_t most = tw_max(tw_min(MOST_BUFFER_BYTES / token_bytes, PASS_TOKENS), 4);
    return (int)(p.tokens <= most ? p.tokens : most - most % (most < 256 ? 4 : 256));
}

static void choose_by_estimate(const tw_gpu *gpu, const tw_linear_problem &p, dispatch *r) {
    r->unfused = p.gated && p.weights.format != p.up.format;
    const int together = 1 + (p.gated && !r->unfused);
    /* A split of K must fall on a K tile boundary of both formats. */
    const bool by_up =
        r->unfused && tw_k_tile_shift(p.up.format) > tw_k_tile_shift(p.weights.format);
    tw_gpu_shape shape = {by_up ? p.up.format : p.weights.format,
                          r->tokens,
                          p.weights.columns,
                          p.weights.rows * together,
                          gpu->multiprocessors,
                          gpu->wgmma};
    shape.suits_library = p.gated && tw_layout_of(p.weights.format).values == p.x.dtype;
    shape.suits_dense = tw_cuda_suits_glu_dense(gpu, p);
    r->plan = tw_plan_gemm(shape, p.kernel);
    if (r->plan.kernel == TW_KERNEL_LIBRARY && !cublaslt_obstacle(gpu, p, *r)) {
        r->unfused = true;
        TW_EXPLAIN(p.choice, TW_KERNEL_LIBRARY, true,
                   "cuBLASLt, since our tiles fit this shape badly");
        return;
    }
    if (r->plan.kernel == TW_KERNEL_LIBRARY) { /* It is checked last, since that loads it. */
        shape.suits_library = false;
        r->plan = tw_plan_gemm(shape, p.kernel);
    }
    /* Every row leaves partial sums here, so either all rows are split along K or none is. */
    if (r->unfused || !is_aligned(p.out)) {
        r->plan.splits = r->plan.first_split_row ? 1 : r->plan.splits;
        r->plan.first_split_row = 0;
    }
    const bool splits_some = r->plan.first_split_row && r->plan.splits > 1;
    r->plan.first_split_row /= together;
    const bool gemv = r->plan.kernel == TW_KERNEL_GEMV;
    if (gemv && tw_has_integer_codes(p.weights.format) &&
        (!p.gated || tw_has_integer_codes(p.up.format)))
        r->operands = tw_widened(p.x.dtype);
    const bool uses_dp2a = gemv && tw_is_unpacked_on_cuda(shape.format);
    TW_EXPLAIN(p.choice, r->plan.kernel, !uses_dp2a,
               "%s: %d tokens at a time on %s, K in %d%s, an estimated %.0f%% of the limit%s",
               p.kernel == TW_KERNEL_AUTOMATIC ? "the quickest by estimate" : "asked for by name",
               gemv ? tw_gemv_tokens(shape.format) : r->plan.tile_tokens,
               r->plan.dense         ? "wgmma, in dense tiles"
               : uses_dp2a           ? "dp2a"
               : gpu->wgmma && !gemv ? "wgmma"
                                     : "mma.sync",
               r->plan.splits, splits_some ? " for the last rows" : "", 100 * r->plan.efficiency,
               r->unfused ? "; gate and up differ in format, so they are not fused" : "");
}

static tw_status choose(const tw_gpu *gpu, const tw_linear_problem &p, dispatch *r) {
    const bool automatic = p.kernel == TW_KERNEL_AUTOMATIC;
    const char *obstacle = tensor_core_obstacle(p, &r->operands);
    r->tokens = pass_tokens(p, 2 * p.weights.columns);
    r->unfused = p.gated;
    r->plan = {.splits = 1};
    /* 8-bit MMAs run at twice the rate, which is worth more than fusing the GLU. */
    const bool suits_library =
        obstacle || (p.tokens > TW_GPU_GEMV_TOKENS && (!p.gated || tw_dtype_bytes(p.x.dtype) == 1));
    if (p.kernel == TW_KERNEL_LIBRARY ||
        (automatic && suits_library && !cublaslt_obstacle(gpu, p, *r))) {
        if (const char *why = cublaslt_obstacle(gpu, p, *r))
            return TW_FAIL(TW_UNSUPPORTED, "kernel: cuBLASLt cannot take this call: %s", why);
        r->plan.kernel = TW_KERNEL_LIBRARY;
        TW_EXPLAIN(p.choice, TW_KERNEL_LIBRARY, p.x.dtype != TW_FLOAT32 || p.tf32,
                   "cuBLASLt, for dense weights of x's dtype");
    } else if (p.kernel == TW_KERNEL_GENERAL || (automatic && obstacle)) {
        r->plan.kernel = TW_KERNEL_GENERAL;
        TW_EXPLAIN(p.choice, TW_KERNEL_GENERAL, false, "%s",
                   automatic ? obstacle : "asked for by name");
    } else if (obstacle) {
        return TW_FAIL(TW_UNSUPPORTED, "kernel: the tensor cores cannot take this call: %s",
                       obstacle);
    } else {
        choose_by_estimate(gpu, p, r);
    }
    return TW_OK;
}

static gemm_args gemm_args_for(const tw_gpu *gpu, const tw_linear_problem &p, const dispatch &r) {
    gemm_args whole = gemm_args_of(p.weights, p.gated ? &p.up : nullptr, p.gating, p.stream);
    whole.x = p.x;
    whole.x_scales = p.x_scales;
    whole.out = p.out;
    whole.bias = p.bias;
    const bool uses_cublaslt = r.plan.kernel == TW_KERNEL_LIBRARY;
    whole.direct_rows = uses_cublaslt ? p.weights.rows * tw_cuda_cublaslt_fuses_epilogue(gpu, whole)
                                      : r.plan.first_split_row;
    if (r.plan.splits > 1) {
        whole.splits = r.plan.splits;
        whole.split_columns = r.plan.split_columns;
    }
    whole.partials = {nullptr, (1 + p.gated) * partial_width(whole) * (int64_t)sizeof(float),
                      sizeof(float), uses_cublaslt && p.x.dtype == TW_INT8 ? TW_INT32 : TW_FLOAT32};
    return whole;
}

static bool needs_packing(const tw_linear_problem &p, const dispatch &r) {
    if (r.plan.kernel == TW_KERNEL_LIBRARY || r.plan.kernel == TW_KERNEL_GENERAL)
        return false;
    const int64_t size = tw_dtype_bytes(r.operands);
    return p.x.dtype != r.operands || p.x.column_stride != size ||
           ((intptr_t)p.x.data | p.x.row_stride | p.weights.columns * size) % 16 ||
           p.x.row_stride < size * p.weights.columns || p.x.row_stride > INT32_MAX;
}

static tw_status launch_gemm(const tw_gpu *gpu, const tw_gpu_plan &plan, const gemm_args &p,
                             bool tf32, char *workspace) {
    switch (plan.kernel) {
    case TW_KERNEL_GEMV:
        return tw_cuda_gemv(gpu, p, plan.workers);
    case TW_KERNEL_LIBRARY:
        return tw_cuda_cublaslt(gpu, p, tf32, workspace);
    case TW_KERNEL_GENERAL:
        return tw_cuda_general(gpu, p);
    default:
        return (plan.dense ? tw_cuda_glu_dense : tw_cuda_gemm)(gpu, p, plan.tile_tokens);
    }
}

/* A tag is never 0 and never repeats. The odd multiplier makes it as unlikely to match stale
 * scratch as a random number. */
static uint64_t new_tag() {
    static uint64_t launches;
    return __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED) * 0x9e3779b97f4a7c15;
}

static tw_status run_pass(const tw_gpu *gpu, const dispatch &r, gemm_args whole,
                          const tw_matrix &packed, bool tf32, char *workspace) {
    if (packed.data) {
        TW_TRY(tw_cuda_pack(gpu, whole.stream,
                            {whole.x, packed, whole.tokens, whole.views[0].columns}));
        whole.x = packed;
    }
    whole.split_stride = whole.tokens * whole.partials.row_stride;
    if (overlaps_epilogue(whole)) {
        whole.flags.tag = new_tag();
        whole.flags.count = tw_cuda_partial_blocks(gpu, whole, r.plan.tile_tokens);
    }
    gemm_args part = whole;
    part.gated = whole.gated && !r.unfused;
    for (int matrix = 0; matrix <= r.unfused; matrix++) {
        if (r.unfused)
            part.views[0] = part.views[1] = whole.views[matrix];
        TW_TRY(launch_gemm(gpu, r.plan, part, tf32, workspace));
        part.partials.data += partial_width(whole) * sizeof(float);
    }
    return partial_rows(whole) ? tw_cuda_epilogue(gpu, whole) : TW_OK;
}

/* A product whose kernel has been chosen. Its scratch holds the packed tokens, the partial sums,
 * their flags and cuBLASLt's workspace. */
struct product {
    dispatch r;
    gemm_args whole;
    int64_t partials_at, flags_at, workspace_at, bytes;

    bool uses_cublaslt() const { return r.plan.kernel == TW_KERNEL_LIBRARY; }
};

static tw_status plan_product(const tw_gpu *gpu, const tw_linear_problem &p, bool no_algorithm,
                              product *made) {
    dispatch &r = made->r = {.no_algorithm = no_algorithm};
    TW_TRY(choose(gpu, p, &r));
    gemm_args &whole = made->whole = gemm_args_for(gpu, p, r);
    const int64_t token_partial_bytes = whole.splits * whole.partials.row_stride;
    if (token_partial_bytes)
        r.tokens = (int)tw_min(r.tokens, pass_tokens(p, token_partial_bytes));
    whole.tokens = r.tokens;
    const int64_t flags =
        overlaps_epilogue(whole) ? tw_cuda_partial_blocks(gpu, whole, r.plan.tile_tokens) : 0;
    const int64_t packed_bytes =
        needs_packing(p, r) * r.tokens * packed_rows(r.operands, p.weights.columns).row_stride;
    made->partials_at = tw_round_up(packed_bytes, SCRATCH_ALIGNMENT);
    made->flags_at =
        made->partials_at + tw_round_up(r.tokens * token_partial_bytes, SCRATCH_ALIGNMENT);
    made->workspace_at = made->flags_at + tw_round_up(flags * sizeof(uint64_t), SCRATCH_ALIGNMENT);
    made->bytes = made->workspace_at + made->uses_cublaslt() * LT_WORKSPACE_BYTES;
    return TW_OK;
}

/* Runs the tokens from `done` on, and counts those whose passes were launched. */
static tw_status run_passes(const tw_gpu *gpu, const tw_linear_problem &p, const product &plan,
                            char *scratch, int64_t &done) {
    const auto part = [&](int64_t from, int64_t to) {
        return from < to ? scratch + from : nullptr;
    };
    gemm_args whole = plan.whole;
    tw_matrix packed = packed_rows(plan.r.operands, p.weights.columns);
    packed.data = part(0, plan.partials_at);
    whole.partials.data = part(plan.partials_at, plan.flags_at);
    whole.flags.per_block = (uint64_t *)part(plan.flags_at, plan.workspace_at);
    for (; done < p.tokens; done += plan.r.tokens) {
        whole.tokens = (int)tw_min(plan.r.tokens, p.tokens - done);
        whole.x.data = p.x.data + done * p.x.row_stride;
        whole.x_scales = tw_scales_from(p.x_scales, done);
        whole.out.data = p.out.data + done * p.out.row_stride;
        TW_TRY(run_pass(gpu, plan.r, whole, packed, p.tf32, part(plan.workspace_at, plan.bytes)));
    }
    return TW_OK;
}

/* Uses the `reserved` scratch, or if that is NULL borrows its own. An explanation only asks
 * cuBLASLt whether it has an algorithm. */
static tw_status run_product(const tw_gpu *gpu, const tw_linear_problem &p, const product &plan,
                             char *reserved, int64_t &done) {
    if (p.choice)
        return plan.uses_cublaslt() ? tw_cuda_cublaslt(gpu, plan.whole, p.tf32, nullptr) : TW_OK;
    if (reserved)
        return run_passes(gpu, p, plan, reserved, done);
    char *scratch;
    return tw_with_scratch(gpu, p.stream, {{&scratch, plan.bytes}},
                           [&] { return run_passes(gpu, p, plan, scratch, done); });
}

static tw_status run_linear(const tw_gpu *gpu, tw_linear_problem p, product plan, char *reserved) {
    int64_t done = 0;
    const tw_status status = run_product(gpu, p, plan, reserved, done);
    if (status != TW_UNSUPPORTED || !plan.uses_cublaslt())
        return status;
    /* Our own kernels take the rest. A call that named cuBLASLt is refused, unless it has begun. */
    if (done)
        p.kernel = TW_KERNEL_AUTOMATIC;
    TW_TRY(plan_product(gpu, p, true, &plan));
    return run_product(gpu, p, plan, reserved, done);
}

/* A refused call must have written nothing. So this first reserves the most scratch that any of
 * the products needs, even if cuBLASLt turns out to have no algorithm for it. */
static tw_status run_in_reserved_scratch(const tw_gpu *gpu, const tw_linear_problem problems[],
                                         const product plans[], int count) {
    int64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        product fallback = {};
        if (plans[i].uses_cublaslt()) {
            TW_TRY(tw_cuda_open_cublaslt(gpu));
            tw_linear_problem automatic = problems[i];
            automatic.kernel = TW_KERNEL_AUTOMATIC;
            TW_TRY(plan_product(gpu, automatic, true, &fallback));
        }
        bytes = tw_max(bytes, tw_max(plans[i].bytes, fallback.bytes));
    }
    char *reserved;
    return tw_with_scratch(gpu, problems[0].stream, {{&reserved, bytes}}, [&] {
        for (int i = 0; i < count; i++)
            TW_TRY(run_linear(gpu, problems[i], plans[i], reserved));
        return TW_OK;
    });
}

static tw_linear_problem on_stream(tw_linear_problem p, void *stream) {
    p.stream = stream;
    if (p.tokens == 1) { /* A lone row may come with any stride. */
        p.x.row_stride = p.weights.columns * p.x.column_stride;
        p.out.row_stride = p.weights.rows * p.out.column_stride;
    }
    return p;
}

tw_status tw_cuda_linear(const tw_gpu *gpu, const tw_linear_problem *given) {
    const tw_linear_problem p = on_stream(*given, given->stream);
    product plan;
    TW_TRY(plan_product(gpu, p, false, &plan));
    const bool may_stop_midway = plan.uses_cublaslt() && plan.r.tokens < p.tokens && !p.choice;
    return may_stop_midway ? run_in_reserved_scratch(gpu, &p, &plan, 1)
                           : run_linear(gpu, p, plan, nullptr);
}

tw_status tw_cuda_multi_linear(const tw_gpu *gpu, const tw_multi_linear_problem *p) {
    tw_linear_problem problems[TW_MAX_PROJECTIONS] = {};
    product plans[TW_MAX_PROJECTIONS];
    for (int i = 0; i < p->count; i++) {
        problems[i] = on_stream(p->projections[i], p->stream);
        TW_TRY(plan_product(gpu, problems[i], false, &plans[i]));
    }
    return run_in_reserved_scratch(gpu, problems, plans, p->count);
}
