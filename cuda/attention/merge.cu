/* The reduction of split-KV, as in FlashDecoding. From each split's float32 row_max m_i, row_sum
 * l_i and unnormalised output O_i, and with m = max m_i, it computes
 *
 *     O = sum_i 2^(m_i - m) O_i / sum_i 2^(m_i - m) l_i
 *
 * The order of the sums is fixed, so results repeat bit for bit. A warp takes `vec4s` vec4s of one
 * row. With few rows there are many splits, so `vec4s` is then below 32 and the warp's lanes also
 * divide the splits among them. It runs after any attention kernel that may have split. */
#include "cuda/attention/call.cuh"
#include "cuda/launch.cuh"

constexpr int WARPS = 4;

/* A lane loads BATCH splits at once. The batch is unrolled, so its unused places cost time too. */
constexpr int SHORT_BATCH = 4, LONG_BATCH = 9;

/* The accumulators are divided by this, so that the sum over all splits cannot overflow. */
constexpr float HEADROOM = 0x1p12f;

template <int BATCH>
static __device__ __forceinline__ void merge_row(const attention_call &c, const attention_job &tile,
                                                 int row, int splits, int first_column, int vec4s) {
    const int lane = threadIdx.x % WARP, column = first_column + lane % vec4s * VEC4;
    const float *first = c.partial_at(tile.partial + lane / vec4s, tile.kv_head, row);
    const int splits_per_warp = WARP / vec4s,
              stride = c.partial_at(splits_per_warp, 0, 0) - c.partials;
    const int vec4_offset = VEC4 + min(column, c.partial_floats() - 2 * VEC4);
    softmax_stats merged = {NO_MAX, 0};
    float4 acc = {};
    attention_job whole = tile;
    whole.partial = -1;
    result_row to = c.find_result(whole, row);
    pin(first), pin(to.data), pin(to.lse);
    pdl_wait_and_trigger();
#pragma unroll 1
    for (int left = splits; left > 0; left -= BATCH * splits_per_warp, first += BATCH * stride) {
        float2 partial_stats[BATCH];
        float4 partial_acc[BATCH];
        float row_max = merged.row_max;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float *partial = first + i * stride;
            const bool exists = lane / vec4s + i * splits_per_warp < left;
            partial_stats[i] = exists ? __ldcg((const float2 *)partial) : float2{NO_MAX, 0};
            partial_acc[i] = exists ? __ldcg((const float4 *)(partial + vec4_offset)) : float4{};
            row_max = fmaxf(row_max, partial_stats[i].x);
        }
        row_max = warp_max(row_max);
        const float correction = fast_exp2(merged.row_max - row_max);
        merged = {row_max, merged.row_sum * correction};
        acc = acc * correction;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float weight = fast_exp2(partial_stats[i].x - row_max);
            merged.row_sum = fmaf(weight, partial_stats[i].y, merged.row_sum);
            acc = multiply_add(weight * (1 / HEADROOM), partial_acc[i], acc);
        }
    }
    for (int step = vec4s; step < WARP; step *= 2)
        for (float *x : {&merged.row_sum, &acc.x, &acc.y, &acc.z, &acc.w})
            *x += __shfl_xor_sync(~0u, *x, step);
    const float factor = c.finalise_row(whole, to, merged, first_column == 0 && lane == 0);
    if (lane < vec4s)
        store_vec4(to, column, acc * factor * HEADROOM);
}

template <int BATCH>
static __global__ void __launch_bounds__(WARPS *WARP)
    attention_merge_kernel(const __grid_constant__ attention_call c, int vec4s, unsigned parts) {
    if (c.list.table) /* Without a table, the first row is located before the PDL wait. */
        pdl_wait_and_trigger();
    const unsigned rows = c.list.tile_rows, heads = c.cache.heads;
    const unsigned count = c.list.totals(c.cache.sequences).merges * heads * rows * parts;
#pragma unroll 1
    for (unsigned i = blockIdx.x * WARPS + warp_index(); i < count; i += gridDim.x * WARPS) {
        const int number = i / parts / rows / heads, row = i / parts % rows;
        const scheduled_range range = c.list.find<&job_counts::merges>(c.cache.sequences, number);
        attention_job tile =
            c.q_tile_of(range, number - range.offsets.merges, i / parts / rows % heads);
        tile.partial = range.offsets.partials + (number - range.offsets.merges) * range.splits;
        if (row < tile.rows)
            merge_row<BATCH>(c, tile, row, range.splits, i % parts * vec4s * VEC4, vec4s);
    }
    pdl_wait_and_trigger();
}

tw_status tw_launch_attention_merge(const tw_gpu *gpu, const attention_call &call) {
    constexpr int BLOCKS_PER_SM = 5, MIN_VEC4S = 2;
    const job_list &list = call.list;
    const int64_t tiles =
        tw_min(call.cache.sequences.count * (list.table ? tw_ceil_div(list.max_rows, list.tile_rows)
                                                        : list.uniform.offsets.merges),
               list.wave / 2);
    const int64_t rows = tiles * call.cache.heads * list.tile_rows,
                  max_warps = BLOCKS_PER_SM * WARPS * gpu->multiprocessors;
    /* Aim at one block per SM: that many can start early, beside the attention kernel. */
    int vec4s = MIN_VEC4S;
    const auto parts = [&] { return (unsigned)tw_ceil_div(call.cache.dim, vec4s * VEC4); };
    while (vec4s < WARP && rows * parts() > WARPS * gpu->multiprocessors)
        vec4s *= 2;
    const unsigned blocks = tw_ceil_div(tw_min(rows * parts(), max_warps), WARPS);
    const int max_splits = list.table ? list.wave : list.uniform.splits;
    const auto kernel = max_splits <= SHORT_BATCH * WARP / vec4s
                            ? attention_merge_kernel<SHORT_BATCH>
                            : attention_merge_kernel<LONG_BATCH>;
    return launch_pdl(gpu, call.stream, kernel, {blocks, WARPS}, call, vec4s, parts());
}
