/* Jobs of 8 rows, as in decoding. A block's warps take the steps of its keys in turn, and then
 * merge what they have. */
#include "cuda/attention/stream.cuh"
#include "cuda/launch.cuh"

template <typename Stream>
static __global__ void __launch_bounds__(STREAM_WARPS *WARP, Stream::RESIDENT)
    few_kernel(const __grid_constant__ attention_call c) {
    __shared__ warp_result<Stream::DIM> results[STREAM_WARPS];
    take_turn();
    const int warp = own_warp(), lane = threadIdx.x % WARP, count = c.job_count();
#pragma unroll 1
    for (int number = blockIdx.x; number < count; number += gridDim.x) {
        const attention_job job = c.job_at(number);
        Stream{c, job}.run(job.from + warp * STEP_KEYS, results[warp]);
        __syncthreads();
#pragma unroll 1
        for (int row = warp; row < job.rows; row += STREAM_WARPS) {
            softmax_totals all = {NO_TOP, 0};
            float shares[STREAM_WARPS];
#pragma unroll
            for (const auto &result : results)
                all.top = fmaxf(all.top, result.totals[row].top);
#pragma unroll
            for (int i = 0; i < STREAM_WARPS; i++) {
                shares[i] = fast_exp2(results[i].totals[row].top - all.top);
                all.sum = fmaf(shares[i], results[i].totals[row].sum, all.sum);
            }
            const result_row to = c.open_result(job, row, all, lane == 0);
#pragma unroll 1
            for (int column = lane * QUAD; column < to.length; column += WARP * QUAD) {
                float4 sum = {};
#pragma unroll
                for (int i = 0; i < STREAM_WARPS; i++)
                    sum = multiply_add(shares[i], *(const float4 *)&results[i].sums[row][column],
                                       sum);
                store_quad(to, column, sum * to.factor);
            }
        }
        __syncthreads();
    }
}

struct few_variant {
    void (*kernel)(attention_call);
    int resident;
};

template <typename Stream>
static constexpr few_variant VARIANT = {few_kernel<Stream>, Stream::RESIDENT};

static few_variant variant_for(const tw_cache &cache, bool general) {
    if (general)
        return VARIANT<general_stream>;
    return with_padded_dim(cache.dim, [&]<int DIM>() {
        switch (cache.k.format) {
        case TW_FORMAT_FP16:
            return VARIANT<tensor_stream<TW_FORMAT_FP16, DIM>>;
        case TW_FORMAT_BF16:
            return VARIANT<tensor_stream<TW_FORMAT_BF16, DIM>>;
        case TW_FORMAT_FP8:
            return VARIANT<tensor_stream<TW_FORMAT_FP8, DIM>>;
        default:
            return VARIANT<tensor_stream<TW_FORMAT_NVFP4, DIM>>;
        }
    });
}

job_list tw_few_rows_list(const tw_gpu *gpu, const tw_attention_problem &p, bool general) {
    constexpr int ROUND = STREAM_WARPS * STEP_KEYS;
    return {.tile_rows = STREAM_ROWS,
            .wave = variant_for(p.cache, general).resident * gpu->multiprocessors,
            .fewest_keys = 2 * ROUND,
            .key_step = ROUND};
}

tw_status tw_attend_few_rows(const tw_gpu *gpu, const attention_call &call, bool general) {
    constexpr int MOST_BLOCKS = 1 << 16;
    const unsigned blocks =
        tw_min(most_jobs(call.list, call.cache.sequences) * call.cache.heads, MOST_BLOCKS);
    return launch_early(gpu, call.stream, variant_for(call.cache, general).kernel,
                        {blocks, STREAM_WARPS}, call);
}
