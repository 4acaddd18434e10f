/* tw_linear and tw_glu: chooses a route, and takes the tokens along it a pass at a time.
 *
 *     x -> [pack] -> product ---------------------> out
 *                    product(s) -> sums -> finish -> out */
#include "cuda/product/product.cuh"
#include "cuda/scratch.cuh"

/* A pass's tokens stay in L2, and its scratch is bounded. */
constexpr int64_t PASS_TOKENS = 4096, MOST_BUFFER_BYTES = 128 << 20;

struct route {
    tw_gpu_plan plan;
    tw_dtype operands; /* On the tensor cores. */
    bool apart;        /* Gate and up are multiplied one after the other. */
    int tokens;        /* In a pass. */
};

static product whole_product(const tw_linear_problem &p) {
    product whole = product_of(p.weights, p.gated ? &p.up : nullptr, p.gating, p.stream);
    whole.x = p.x;
    whole.out = p.out;
    whole.bias = p.bias;
    return whole;
}

static const char *library_obstacle(const tw_linear_problem &p) {
    const char *obstacle = tw_cuda_library_obstacle(p.weights, p.x);
    return obstacle || !p.gated ? obstacle : tw_cuda_library_obstacle(p.up, p.x);
}

/* Operands that are stored in 16 bits are not rounded, so `precise` allows them. */
static const char *tensor_core_obstacle(const tw_linear_problem &p, tw_dtype *operands) {
    for (const tw_weight_view *view : {&p.weights, p.gated ? &p.up : &p.weights}) {
        const tw_dtype own = tw_cuda_operands(*view, p.x.dtype);
        if (own == TW_DTYPE_NONE || (view != &p.weights && own != *operands))
            return "these dtypes are not rounded to 16 bits, or the weights' rows are not dense "
                   "and aligned";
        if (p.precise && tw_layout_of(view->format).bits != 16)
            return "precise forbids rounding the operands";
        *operands = own;
    }
    return nullptr;
}

static int tokens_within(const tw_linear_problem &p, int64_t token_bytes) {
    const int64_t most = tw_max(tw_min(MOST_BUFFER_BYTES / token_bytes, PASS_TOKENS), 1);
    return (int)(p.tokens <= most || most < 256 ? tw_min(p.tokens, most) : most / 256 * 256);
}

static tw_status choose(const tw_gpu *gpu, const tw_linear_problem &p, route *r) {
    const bool automatic = p.kernel == TW_KERNEL_AUTOMATIC;
    const char *obstacle = tensor_core_obstacle(p, &r->operands);
    r->tokens = tokens_within(p, 2 * p.weights.columns);
    r->apart = p.gated;
    r->plan = {.splits = 1};
    const bool suits_library = obstacle || (!p.gated && p.tokens > TW_GPU_GEMV_TOKENS);
    if (p.kernel == TW_KERNEL_LIBRARY || (automatic && suits_library && !library_obstacle(p))) {
        if (const char *why = library_obstacle(p))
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
        r->apart = p.gated && p.weights.format != p.up.format;
        const int rows = p.weights.rows * (1 + (p.gated && !r->apart));
        r->plan = tw_plan_product({p.weights.format, r->tokens, p.weights.columns, rows,
                                   gpu->multiprocessors, gpu->wgmma},
                                  p.kernel);
        const bool gemv = r->plan.kernel == TW_KERNEL_GEMV;
        TW_EXPLAIN(p.choice, r->plan.kernel, true,
                   "%s: %d tokens at a time on %s, K in %d, an estimated %.0f%% of the limit%s",
                   automatic ? "the quickest by estimate" : "asked for by name",
                   gemv ? (int)TW_GPU_GEMV_TOKENS : r->plan.tile_tokens,
                   gpu->wgmma && !gemv ? "wgmma" : "mma.sync", gemv ? r->plan.team : r->plan.splits,
                   100 * r->plan.efficiency,
                   r->apart ? "; gate and up differ in format, so they are not fused" : "");
    }
    return TW_OK;
}

static bool needs_sums(const route &r, const product &whole) {
    if (r.plan.kernel == TW_KERNEL_LIBRARY)
        return !tw_cuda_library_can_finish(whole);
    return r.apart || r.plan.splits > 1 || r.plan.kernel == TW_KERNEL_GENERAL ||
           !is_aligned(whole.out);
}

static bool needs_packing(const route &r, const product &whole) {
    const tw_matrix &x = whole.x;
    if (r.plan.kernel != TW_KERNEL_TILES && r.plan.kernel != TW_KERNEL_SPLIT_K)
        return r.plan.kernel == TW_KERNEL_GEMV;
    return x.dtype != r.operands || x.column_stride != 2 ||
           ((intptr_t)x.data | x.row_stride) % 16 || x.row_stride < 2 * whole.views[0].columns ||
           x.row_stride > INT32_MAX;
}

/* Each has no data if it is not needed. */
struct buffers {
    tw_matrix packed, sums;
    char *workspace;
};

static tw_status multiply(const tw_gpu *gpu, const route &r, const product &p, bool tf32,
                          char *workspace) {
    switch (r.plan.kernel) {
    case TW_KERNEL_GEMV:
        return tw_cuda_gemv(gpu, p, r.plan.team);
    case TW_KERNEL_LIBRARY:
        return tw_cuda_library(gpu, p, tf32, workspace);
    case TW_KERNEL_GENERAL:
        return tw_cuda_general(gpu, p);
    default:
        return tw_cuda_tiles(gpu, p, r.plan.tile_tokens);
    }
}

static tw_status run_pass(const tw_gpu *gpu, const route &r, product whole, bool tf32,
                          const buffers &b) {
    if (b.packed.data) {
        TW_TRY(tw_cuda_pack(gpu, whole.stream,
                            {whole.x, b.packed, whole.tokens, whole.views[0].columns,
                             r.plan.kernel == TW_KERNEL_GEMV}));
        whole.x = b.packed;
    }
    if (!b.sums.data)
        return multiply(gpu, r, whole, tf32, b.workspace);
    whole.split_stride = whole.tokens * b.sums.row_stride;
    product part = whole;
    part.activates = false;
    part.paired = whole.paired && !r.apart;
    part.bias = {};
    part.out = b.sums;
    for (int matrix = 0; matrix <= r.apart; matrix++) {
        if (r.apart)
            part.views[0] = part.views[1] = whole.views[matrix];
        TW_TRY(multiply(gpu, r, part, tf32, b.workspace));
        part.out.data += whole.views[0].rows * sizeof(float);
    }
    return tw_cuda_finish(gpu, whole, b.sums);
}

tw_status tw_cuda_linear(const tw_gpu *gpu, const tw_linear_problem *given) {
    tw_linear_problem problem = *given, *p = &problem;
    if (p->tokens == 1) { /* A lone row may come with any stride. */
        p->x.row_stride = p->weights.columns * p->x.column_stride;
        p->out.row_stride = p->weights.rows * p->out.column_stride;
    }
    route r = {};
    TW_TRY(choose(gpu, *p, &r));
    if (p->choice)
        return TW_OK;
    product whole = whole_product(*p);
    if (r.plan.splits > 1) {
        whole.splits = r.plan.splits;
        whole.split_columns = r.plan.split_columns;
    }
    buffers b = {packed_rows(r.operands, p->weights.columns, r.plan.kernel == TW_KERNEL_GEMV),
                 {nullptr, (1 + p->gated) * p->weights.rows * (int64_t)sizeof(float), sizeof(float),
                  TW_FLOAT32}};
    const int64_t token_sums = needs_sums(r, whole) * whole.splits * b.sums.row_stride;
    if (token_sums)
        r.tokens = (int)tw_min(r.tokens, tokens_within(*p, token_sums));
    return tw_with_scratch(
        gpu, p->stream,
        {{&b.packed.data, needs_packing(r, whole) * tw_round_up(r.tokens, TW_GPU_GEMV_TOKENS) *
                              b.packed.row_stride},
         {&b.sums.data, r.tokens * token_sums},
         {&b.workspace, (r.plan.kernel == TW_KERNEL_LIBRARY) * LIBRARY_WORKSPACE}},
        [&] {
            for (int64_t done = 0; done < p->tokens; done += r.tokens) {
                whole.tokens = (int)tw_min(r.tokens, p->tokens - done);
                whole.x.data = p->x.data + done * p->x.row_stride;
                whole.out.data = p->out.data + done * p->out.row_stride;
                TW_TRY(run_pass(gpu, r, whole, p->tf32, b));
            }
            return TW_OK;
        });
}
