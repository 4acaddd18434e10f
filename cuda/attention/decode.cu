/* Decode attention, as in FlashDecoding: O = softmax(scale Q K^T + mask) V for a Q tile of 8 rows
 * against one split of the keys. It is bound by memory, so it keeps many loads in flight.
 *
 * A block of 4 warps takes one job and KV head at a time. Of each KV tile of 64 keys, a warp takes
 * 16 through its own cp.async pipeline (decode_pipeline.cuh) and online softmax (decode_warp.cuh),
 * with no block barrier in the loop. The block then merges the warps' results in shared memory, and
 * stores O, or a partial result for merge.cu.
 *
 * The cache is bfloat16, float16, FP8, NVFP4 or q8_0, paged or not, with dense rows. MMA operands
 * are 16-bit and accumulators are float32. A general variant on the FMA units takes float32 and any
 * strides. attention.cu chooses this kernel for sequences of up to 8 rows (tokens times the GQA
 * group), or 32 with a quantised cache, and for all that need the general variant. */
#include "cuda/attention/decode_warp.cuh"
#include "cuda/attention/repair.cuh"
#include "cuda/launch.cuh"

/* A warp's result reuses the shared memory of its pipeline. */
template <typename Warp> union warp_shared {
    typename Warp::stages stages;
    warp_result<Warp::DIM> result;
};

/* When the warps' results are merged, each warp takes ROWS_PER_WARP rows. */
constexpr int ROWS_PER_WARP = DECODE_ROWS / DECODE_WARPS, ROW_LANES = WARP / ROWS_PER_WARP;

/* Runs the block's jobs. Returns whether any of their rows needs repair (repair.cuh). */
template <typename Warp, bool ZERO_MASKED>
static __device__ __forceinline__ bool run_jobs(const attention_call &c) {
    auto *const warps = (warp_shared<Warp> *)dynamic_shared();
    const int warp = warp_index(), count = c.job_count();
    const int row = threadIdx.x / ROW_LANES, row_lane = threadIdx.x % ROW_LANES;
    bool not_finite = false;
#pragma unroll 1
    for (int number = blockIdx.x; number < count; number += gridDim.x) {
        const attention_job job = c.job_at(number);
        result_row to = c.find_result(job, row);
        pin(to.data), pin(to.lse);
        Warp{c, job, warps[warp].stages}.template run<ZERO_MASKED>(
            job.kv_begin + warp * WARP_TILE_KEYS, warps[warp].result);
        __syncthreads();
        softmax_stats all = {NO_MAX, 0};
        float weights[DECODE_WARPS];
#pragma unroll
        for (int i = 0; i < DECODE_WARPS; i++)
            all.row_max = fmaxf(all.row_max, warps[i].result.stats[row].row_max);
#pragma unroll
        for (int i = 0; i < DECODE_WARPS; i++) {
            weights[i] = fast_exp2(warps[i].result.stats[row].row_max - all.row_max);
            all.row_sum = fmaf(weights[i], warps[i].result.stats[row].row_sum, all.row_sum);
        }
        const float factor = c.finalise_row(job, to, all, row_lane == 0);
        float checksum = 0;
        const auto merged = [&](int column) {
            float4 o = {};
#pragma unroll
            for (int i = 0; i < DECODE_WARPS; i++)
                o = multiply_add(weights[i], *(const float4 *)&warps[i].result.acc[row][column], o);
            /* 0 * o is NaN exactly if o is not finite. */
            checksum = column < to.length ? add_dot(checksum, o, {}) : checksum;
            return o;
        };
        /* Unrolled, since the latency of a short split-KV call depends on it. */
        if (job.partial >= 0) {
#pragma unroll
            for (int first = 0; first < Warp::DIM; first += ROW_LANES * VEC4)
                store_vec4<TW_FLOAT32>(to, first + row_lane * VEC4,
                                       merged(first + row_lane * VEC4));
        } else {
#pragma unroll 1
            for (int column = row_lane * VEC4; column < to.length; column += ROW_LANES * VEC4)
                store_vec4(to, column, merged(column) * factor);
        }
        not_finite |= __syncthreads_or(needs_repair(checksum, all));
    }
    return not_finite;
}

template <typename Warp>
static __global__ void __launch_bounds__(DECODE_WARPS *WARP, Warp::BLOCKS_PER_SM)
    attention_decode_kernel(const __grid_constant__ attention_call c) {
    if (c.list.table) /* Without a table, the first job is located before the PDL wait. */
        pdl_wait_and_trigger();
    /* If a row is not finite, a second pass runs with masked values zeroed, and what then remains
     * is repaired row by row. That pass has its own copy of the code, which keeps the first pass
     * short: instruction fetch dominates a short call. */
    if (__builtin_expect(!run_jobs<Warp, false>(c), true))
        return;
    if (run_jobs<Warp, true>(c))
#pragma unroll 1
        for (int number = blockIdx.x, count = c.job_count(); number < count; number += gridDim.x)
            repair_rows(c, number, warp_index() * ROWS_PER_WARP, ROWS_PER_WARP);
}

struct decode_variant {
    void (*kernel)(attention_call);
    int blocks_per_sm;
    size_t shared_bytes;
};

template <typename Warp>
static constexpr decode_variant VARIANT = {attention_decode_kernel<Warp>, Warp::BLOCKS_PER_SM,
                                           DECODE_WARPS * sizeof(warp_shared<Warp>)};

template <tw_format FORMAT, typename T, int DIM>
static decode_variant mma_variant(const tw_gpu *gpu) {
    constexpr int ROW_BYTES = decode_pipeline<FORMAT, DIM, 1>::ROW_BYTES,
                  STAGES = ROW_BYTES < 128 ? 4 : 2;
    /* With rows of 256 bytes an SM has one block, which needs more stages to hide the latency. */
    constexpr decode_variant
        LARGE_SHARED = VARIANT<mma_decode_warp<FORMAT, T, DIM, ROW_BYTES == 256 ? 3 : STAGES>>,
        SMALL_SHARED = VARIANT<mma_decode_warp<FORMAT, T, DIM, ROW_BYTES == 512 ? 1 : STAGES>>;
    static_assert(SMALL_SHARED.shared_bytes <= 99 << 10);
    return has_large_shared(gpu->architecture) ? LARGE_SHARED : SMALL_SHARED;
}

static decode_variant variant_for(const tw_gpu *gpu, const tw_attention_problem &p, bool general) {
    if (general)
        return VARIANT<general_decode_warp>;
    return with_padded_dim(p.cache.dim, [&]<int DIM>() {
        switch (p.cache.k.format) {
        case TW_FORMAT_FP16:
            return mma_variant<TW_FORMAT_FP16, half, DIM>(gpu);
        case TW_FORMAT_BF16:
            return mma_variant<TW_FORMAT_BF16, nv_bfloat16, DIM>(gpu);
        case TW_FORMAT_FP8: /* One instruction widens two FP8 values to float16. */
            return mma_variant<TW_FORMAT_FP8, half, DIM>(gpu);
        case TW_FORMAT_Q8_0:
            return mma_variant<TW_FORMAT_Q8_0, half, DIM>(gpu);
        default:
            return p.q.format == TW_FORMAT_FP16
                       ? mma_variant<TW_FORMAT_NVFP4, half, DIM>(gpu)
                       : mma_variant<TW_FORMAT_NVFP4, nv_bfloat16, DIM>(gpu);
        }
    });
}

job_list tw_decode_job_list(const tw_gpu *gpu, const tw_attention_problem &p, bool general) {
    constexpr int TILE_KEYS = DECODE_WARPS * WARP_TILE_KEYS;
    return {.tile_rows = DECODE_ROWS,
            .wave = variant_for(gpu, p, general).blocks_per_sm * gpu->multiprocessors,
            .min_split_keys = 2 * TILE_KEYS,
            .tile_keys = TILE_KEYS};
}

tw_status tw_launch_attention_decode(const tw_gpu *gpu, const attention_call &call, bool general) {
    constexpr int MAX_BLOCKS = 1 << 16;
    const unsigned blocks =
        tw_min(max_jobs(call.list, call.cache.sequences) * call.cache.heads, MAX_BLOCKS);
    const decode_variant variant = variant_for(gpu, call, general);
    /* Under PDL, blocks that start early would crowd onto the first free SMs. Asking for this much
     * shared memory limits each SM to blocks_per_sm of them. */
    const size_t occupancy_limit = has_large_shared(gpu->native_architecture)
                                       ? LARGE_SHARED_BYTES / (variant.blocks_per_sm + 1)
                                       : 0;
    const size_t bytes = tw_max(variant.shared_bytes, occupancy_limit);
    TW_TRY(allow_shared_bytes(variant.kernel, bytes));
    return launch_pdl(gpu, call.stream, variant.kernel, {blocks, DECODE_WARPS, bytes}, call);
}
