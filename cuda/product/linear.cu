/* tw_linear and tw_glu: chooses a route, and takes the tokens along it a pass at a time.
 *
 *     x -> [pack] -> product ---------------------> out
 *                    product(s) -> sums -> finish -> out */
#include "cuda/product/product.cuh"
#include "cuda/scratch.cuh"

/* A pass's tokens stay in L2, and its scratch is bounded. */
constexpr int64_t PASS_TOKENS = 4096, MOST_BUFFER_BYTES = 128 << 20;

struct route {
    tw_gpu_plan plan, tail; /* The second is for plan.tail_rows. */
    tw_dtype operands;      /* What the kernel takes the tokens as. */
    bool apart;             /* Gate and up are multiplied one after the other. */
    int tokens;             /* In a pass. */
};

/* Hopper adds FP8 products with fewer bits than float32 has. */
static const char *library_obstacle(const tw_gpu *gpu, const tw_linear_problem &p) {
    if (p.precise && p.x.dtype == TW_FLOAT8_E4M3)
        return "precise forbids the short sums of FP8 products";
    const char *obstacle = tw_cuda_library_obstacle(gpu, p.weights, p.x);
    return obstacle || !p.gated ? obstacle : tw_cuda_library_obstacle(gpu, p.up, p.x);
}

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

/* Whole tiles, or at least so many that the tokens' scales stay aligned. */
static int tokens_within(const tw_linear_problem &p, int64_t token_bytes) {
    const int64_t most = tw_max(tw_min(MOST_BUFFER_BYTES / token_bytes, PASS_TOKENS), 4);
    return (int)(p.tokens <= most ? p.tokens : most - most % (most < 256 ? 4 : 256));
}

static void choose_by_estimate(const tw_gpu *gpu, const tw_linear_problem &p, route *r) {
    r->apart = p.gated && p.weights.format != p.up.format;
    const int together = 1 + (p.gated && !r->apart);
    tw_gpu_shape shape = {p.weights.format,     r->tokens,
                          p.weights.columns,    p.weights.rows * together,
                          gpu->multiprocessors, gpu->wgmma};
    shape.suits_library = p.gated && tw_layout_of(p.weights.format).values == p.x.dtype;
    r->plan = tw_plan_product(shape, p.kernel);
    if (r->plan.kernel == TW_KERNEL_LIBRARY && !library_obstacle(gpu, p)) {
        r->apart = true;
        TW_EXPLAIN(p.choice, TW_KERNEL_LIBRARY, true,
                   "cuBLASLt, since our tiles fit this shape badly");
        return;
    }
    if (r->plan.kernel == TW_KERNEL_LIBRARY) { /* It is asked last, because that loads it. */
        shape.suits_library = false;
        r->plan = tw_plan_product(shape, p.kernel);
    }
    shape.rows = r->plan.tail_rows;
    if (shape.rows)
        r->tail = tw_plan_tail(shape, p.kernel);
    r->plan.tail_rows /= together;
    const bool gemv = r->plan.kernel == TW_KERNEL_GEMV;
    if (gemv && tw_layout_of(p.weights.format).block_bytes &&
        (!p.gated || tw_layout_of(p.up.format).block_bytes))
        r->operands = tw_widened(p.x.dtype);
    TW_EXPLAIN(p.choice, r->plan.kernel, true,
               "%s: %d tokens at a time on %s, K in %d, an estimated %.0f%% of the limit%s%s",
               p.kernel == TW_KERNEL_AUTOMATIC ? "the quickest by estimate" : "asked for by name",
               gemv ? (int)TW_GPU_GEMV_TOKENS : r->plan.tile_tokens,
               gpu->wgmma && !gemv ? "wgmma" : "mma.sync", r->plan.splits, 100 * r->plan.efficiency,
               shape.rows ? "; the last rows take smaller tiles" : "",
               r->apart ? "; gate and up differ in format, so they are not fused" : "");
}

static tw_status choose(const tw_gpu *gpu, const tw_linear_problem &p, route *r) {
    const bool automatic = p.kernel == TW_KERNEL_AUTOMATIC;
    const char *obstacle = tensor_core_obstacle(p, &r->operands);
    r->tokens = tokens_within(p, 2 * p.weights.columns);
    r->apart = p.gated;
    r->plan = {.splits = 1};
    /* Products of 8-bit operands run at twice the rate, which is worth more than fusion. */
    const bool suits_library =
        obstacle || (p.tokens > TW_GPU_GEMV_TOKENS && (!p.gated || tw_dtype_bytes(p.x.dtype) == 1));
    if (p.kernel == TW_KERNEL_LIBRARY ||
        (automatic && suits_library && !library_obstacle(gpu, p))) {
        if (const char *why = library_obstacle(gpu, p))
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

/* Some rows of the product, with a plan of their own. */
struct part {
    tw_gpu_plan plan;
    product whole;
    tw_matrix sums; /* Its row stride is 0 if the product can finish itself. */
};

static part part_of(const tw_gpu *gpu, const tw_linear_problem &p, const route &r,
                    const tw_gpu_plan &plan, int first_row, int rows) {
    product whole = product_of(p.weights, p.gated ? &p.up : nullptr, p.gating, p.stream);
    for (tw_weight_view &view : whole.views)
        view.first_row += first_row, view.rows = rows;
    whole.x = p.x;
    whole.x_scales = p.x_scales;
    whole.out = p.out;
    whole.out.data += first_row * p.out.column_stride;
    whole.bias = p.bias;
    if (p.bias.data)
        whole.bias.data += first_row * p.bias.column_stride;
    if (plan.splits > 1) {
        whole.splits = plan.splits;
        whole.split_columns = plan.split_columns;
    }
    const bool library = plan.kernel == TW_KERNEL_LIBRARY;
    const bool needs_sums = library
                                ? !tw_cuda_library_can_finish(gpu, whole)
                                : r.apart || plan.splits > 1 || plan.kernel == TW_KERNEL_GENERAL ||
                                      !is_aligned(whole.out);
    return {plan,
            whole,
            {nullptr, needs_sums * (1 + p.gated) * rows * (int64_t)sizeof(float), sizeof(float),
             library && p.x.dtype == TW_INT8 ? TW_INT32 : TW_FLOAT32}};
}

static bool needs_packing(const tw_linear_problem &p, const route &r) {
    if (r.plan.kernel == TW_KERNEL_LIBRARY || r.plan.kernel == TW_KERNEL_GENERAL)
        return false;
    const int64_t size = tw_dtype_bytes(r.operands);
    return p.x.dtype != r.operands || p.x.column_stride != size ||
           ((intptr_t)p.x.data | p.x.row_stride | p.weights.columns * size) % 16 ||
           p.x.row_stride < size * p.weights.columns || p.x.row_stride > INT32_MAX;
}

static tw_status multiply(const tw_gpu *gpu, const tw_gpu_plan &plan, const product &p, bool tf32,
                          char *workspace) {
    switch (plan.kernel) {
    case TW_KERNEL_GEMV:
        return tw_cuda_gemv(gpu, p, plan.workers);
    case TW_KERNEL_LIBRARY:
        return tw_cuda_library(gpu, p, tf32, workspace);
    case TW_KERNEL_GENERAL:
        return tw_cuda_general(gpu, p);
    default:
        return tw_cuda_tiles(gpu, p, plan.tile_tokens);
    }
}

static tw_status start_part(const tw_gpu *gpu, const part &own, bool apart, bool tf32,
                            char *workspace) {
    if (!own.sums.row_stride)
        return multiply(gpu, own.plan, own.whole, tf32, workspace);
    product bare = own.whole;
    bare.finishes = false;
    bare.paired = own.whole.paired && !apart;
    bare.out = own.sums;
    for (int matrix = 0; matrix <= apart; matrix++) {
        if (apart)
            bare.views[0] = bare.views[1] = own.whole.views[matrix];
        TW_TRY(multiply(gpu, own.plan, bare, tf32, workspace));
        bare.out.data += bare.views[0].rows * sizeof(float);
    }
    return TW_OK;
}

static tw_status end_part(const tw_gpu *gpu, const part &own) {
    return own.sums.row_stride ? tw_cuda_finish(gpu, own.whole, own.sums) : TW_OK;
}

/* Each has no data if it is not needed. */
struct buffers {
    tw_matrix packed;
    char *sums, *workspace;
};

static tw_status run_pass(const tw_gpu *gpu, const tw_linear_problem &p, const route &r, part head,
                          part tail, const buffers &b, int64_t first_token) {
    const int tokens = (int)tw_min(r.tokens, p.tokens - first_token);
    tw_matrix x = p.x;
    x.data += first_token * x.row_stride;
    if (b.packed.data) {
        TW_TRY(tw_cuda_pack(gpu, p.stream, {x, b.packed, tokens, p.weights.columns}));
        x = b.packed;
    }
    for (part *own : {&head, &tail}) {
        own->whole.tokens = tokens;
        own->whole.x = x;
        own->whole.x_scales = tw_scales_from(p.x_scales, first_token);
        own->whole.out.data += first_token * p.out.row_stride;
        own->whole.split_stride = tokens * own->sums.row_stride;
        own->sums.data = b.sums;
    }
    const auto start = [&](const part &own) {
        return start_part(gpu, own, r.apart, p.tf32, b.workspace);
    };
    if (r.plan.tail_rows) {
        TW_TRY(start(tail));
        if (!head.sums.row_stride) { /* Then the tail is finished during the head. */
            head.whole.overlaps = tail.whole.overlaps = true;
            TW_TRY(start(head));
            return end_part(gpu, tail);
        }
        TW_TRY(end_part(gpu, tail));
    }
    TW_TRY(start(head));
    return end_part(gpu, head);
}

tw_status tw_cuda_linear(const tw_gpu *gpu, const tw_linear_problem *given) {
    tw_linear_problem p = *given;
    if (p.tokens == 1) { /* A lone row may come with any stride. */
        p.x.row_stride = p.weights.columns * p.x.column_stride;
        p.out.row_stride = p.weights.rows * p.out.column_stride;
    }
    route r = {};
    TW_TRY(choose(gpu, p, &r));
    if (p.choice)
        return TW_OK;
    const int head_rows = p.weights.rows - r.plan.tail_rows;
    const part head = part_of(gpu, p, r, r.plan, 0, head_rows),
               tail = part_of(gpu, p, r, r.tail, head_rows, r.plan.tail_rows);
    const int64_t token_sums =
        tw_max(head.whole.splits * head.sums.row_stride, tail.whole.splits * tail.sums.row_stride);
    if (token_sums)
        r.tokens = (int)tw_min(r.tokens, tokens_within(p, token_sums));
    const int64_t workspace_bytes = (r.plan.kernel == TW_KERNEL_LIBRARY) * LIBRARY_WORKSPACE;
    buffers b = {packed_rows(r.operands, p.weights.columns)};
    return tw_with_scratch(gpu, p.stream,
                           {{&b.packed.data, needs_packing(p, r) * r.tokens * b.packed.row_stride},
                            {&b.sums, r.tokens * token_sums},
                            {&b.workspace, workspace_bytes}},
                           [&] {
                               for (int64_t done = 0; done < p.tokens; done += r.tokens)
                                   TW_TRY(run_pass(gpu, p, r, head, tail, b, done));
                               return TW_OK;
                           });
}
