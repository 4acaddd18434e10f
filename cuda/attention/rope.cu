/* qk_rope: the RMS norm of each q and k head, RoPE, and the cache write.
 *
 *     x      = x rsqrt(mean(x^2) + eps) (weight + weight_offset)      if there is a weight
 *     (a, b) = attention_factor (a cos - b sin, b cos + a sin)        for each rotated pair
 *
 * A block takes one token, and computes its cosines and sines once into shared memory. A warp then
 * takes one head at a time, and a lane both columns of a pair, so the output may be the input. It
 * computes in float32, for any dtypes and strides.
 *
 * With a cache, the kernel runs between the checks of append.cu and its write. The check of a
 * quantised cache reads the rotated keys, so an earlier launch stages those in scratch. */
#include "cuda/attention/append.cuh"
#include "cuda/device/elements.cuh"
#include "cuda/device/ptx.cuh"
#include "cuda/launch.cuh"
#include "cuda/scratch.cuh"

#include "common/attention/kv_limits.h"
#include "common/attention/rope.h"

constexpr int WARPS = 16;

/* Where the append's checks leave their verdict. Either pointer is NULL if that check did not
 * run. */
struct append_verdict {
    const int *index_refusals; /* [WARP] */
    const check_state *checked;
    const fault_record *record;
};

/* `poison` is NaN to spoil the whole head, and otherwise 1. */
static __device__ void rotate_head(const tw_rope_problem &p, const tw_rope_heads &heads, int head,
                                   const tw_rotation *rotations, float poison) {
    const char *x = tw_head_at(&heads.x, 0, blockIdx.x, head);
    char *out = tw_head_at(&heads.out, 0, blockIdx.x, head);
    const int lane = threadIdx.x % WARP;
    const auto load = [&](int j) {
        return load_float(x + j * heads.x.column_stride, heads.x.dtype);
    };
    const auto store = [&](int j, float y) {
        store_float(out + j * heads.out.column_stride, heads.out.dtype, y);
    };
    float scale = poison;
    if (heads.weight.data) {
        float squares = 0;
        for (int j = lane; j < p.dim; j += WARP) {
            const float y = load(j);
            squares += y * y;
        }
        scale *= rsqrtf(lanes_sum(squares, WARP) / (float)p.dim + p.eps);
        __syncwarp(); /* Every lane has read the head before any overwrites it. */
    }
    const auto normalised = [&](int j) {
        const float y = load(j) * scale;
        return heads.weight.data
                   ? y * (load_float(tw_matrix_at(&heads.weight, 0, j), heads.weight.dtype) +
                          p.weight_offset)
                   : y;
    };
    for (int pair = lane; pair < p.pairs; pair += WARP) {
        const int i = p.interleaved ? 2 * pair : pair, j = i + (p.interleaved ? 1 : p.pairs);
        const float a = normalised(i), b = normalised(j);
        const tw_rotation r = rotations[pair];
        store(i, a * r.cos - b * r.sin);
        store(j, b * r.cos + a * r.sin);
    }
    for (int j = 2 * p.pairs + lane; j < p.dim; j += WARP)
        store(j, normalised(j));
}

static __global__ void __launch_bounds__(WARPS *WARP)
    qk_rope_kernel(const __grid_constant__ tw_rope_problem p, const append_verdict verdict) {
    __shared__ tw_rotation rotations[TW_ROPE_MAX_DIM / 2];
    pdl_wait_and_trigger();
    for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) {
        const tw_rotation r = tw_rotation_by(tw_rope_angle(&p, blockIdx.x, pair));
        rotations[pair] = {r.cos * p.attention_factor, r.sin * p.attention_factor};
    }
    const bool refused =
        __syncthreads_or((verdict.index_refusals && verdict.index_refusals[threadIdx.x % WARP]) ||
                         (verdict.checked && verdict.checked->refusals));
    /* Unless the fault record is watched, a refused call fills its outputs with NaN. */
    if (refused && verdict.record->is_watched)
        return;
#pragma unroll 1
    for (int i = warp_index(); i < p.q.count + p.k.count; i += WARPS) {
        const tw_rope_heads &heads = i < p.q.count ? p.q : p.k;
        rotate_head(p, heads, i < p.q.count ? i : i - p.q.count, rotations, refused ? NAN : 1);
    }
}

static tw_status launch_rope(const tw_gpu *gpu, const tw_rope_problem &p, append_verdict verdict) {
    return launch_pdl(gpu, p.stream, qk_rope_kernel, {(unsigned)p.tokens, WARPS}, p, verdict);
}

static tw_status rope_and_append(const tw_gpu *gpu, const tw_rope_problem *p, char *scratch,
                                 char *staged) {
    tw_append_problem append = p->append;
    append.stream = p->stream; /* A program replaces only the outer stream. */
    if (staged) {
        tw_rope_problem keys = *p;
        keys.q.count = 0;
        append.new_k = keys.k.out = tw_staged_keys(p, staged);
        TW_TRY(launch_rope(gpu, keys, {}));
    }
    append_call call;
    fault_target faults;
    TW_TRY(tw_find_fault_target(&faults));
    TW_TRY(tw_check_append(gpu, &append, scratch, &call));
    TW_TRY(launch_rope(gpu, *p, {call.list.refusals, call.checked, faults.record}));
    return tw_write_append(gpu, call);
}

tw_status tw_cuda_qk_rope(const tw_gpu *gpu, const tw_rope_problem *p) {
    if (p->appends)
        TW_TRY(check_head_sizes(p->append.cache, "k", "v_cache"));
    if (!p->appends || p->append.cache.sequences.count == 0)
        return launch_rope(gpu, *p, {});
    const int64_t staged_tokens = tw_is_quantised(&p->append.cache) ? p->tokens : 0;
    char *scratch, *staged;
    return tw_with_scratch(gpu, p->stream,
                           {{&scratch, tw_append_scratch_bytes(gpu, &p->append)},
                            {&staged, staged_tokens * tw_staged_keys(p, nullptr).row_stride}},
                           [&] { return rope_and_append(gpu, p, scratch, staged); });
}
