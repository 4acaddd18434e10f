/* The main loop of decode attention (decode.cu): one warp's online softmax over its keys, for 8
 * rows of Q. One form uses the tensor cores and the other the FMA units. Each leaves unnormalised O
 * and the softmax stats in a warp_result, which may overlay the pipeline's stages. */
#pragma once

#include "cuda/attention/decode_pipeline.cuh"

constexpr int DECODE_WARPS = 4, DECODE_ROWS = 8;

template <int DIM> struct warp_result {
    alignas(16) float acc[DECODE_ROWS][DIM + VEC4];
    softmax_stats stats[DECODE_ROWS];
};

/* For each tile of 16 keys: S = Q K^T, P = 2^(S - row_max), and O^T += V^T P^T, with m16n8k16 MMAs
 * on operands of type T. O is transposed so that the 8 rows fill the MMA's N, and P^T is then a B
 * fragment as it stands.
 *
 * Lane 4 g + q, with g = lane_row and q = lane_column, holds row g of Q and P. It reads fragments
 * of keys g and g + 8, and of the values that match its four columns of P. An MMA's K axis and its
 * rows may be permuted freely, so contiguous fragments are used as loaded, without ldmatrix. */
template <tw_format FORMAT, typename T, int DIM_, int STAGES> struct mma_decode_warp {
    using pipeline_type = decode_pipeline<FORMAT, DIM_, STAGES>;
    using stages = typename pipeline_type::stages;
    /* Few blocks per SM leave few splits to merge, but short rows need more warps to dequantise. */
    static constexpr int DIM = DIM_,
                         BLOCKS_PER_SM = pipeline_type::ROW_BYTES < 128                   ? 3
                                         : pipeline_type::ROW_BYTES == 128 || STAGES == 1 ? 2
                                                                                          : 1;
    static constexpr int K_COLUMNS = tw_min(KV_FRAGMENT_COLUMNS<FORMAT>, DIM / 4),
                         K_FRAGMENTS = DIM / 4 / K_COLUMNS;
    static constexpr int V_COLUMNS = tw_min(K_COLUMNS, DIM / 8), V_FRAGMENTS = DIM / 8 / V_COLUMNS;
    using k_fragment = kv_mma_fragment<FORMAT, K_COLUMNS, T>;

    const attention_call &c;
    const attention_job &job;
    stages &memory;
    pipeline_type pipeline = {c, job, memory};
    const int lane = threadIdx.x % WARP, lane_row = lane / 4, lane_column = lane % 4;
    uint4 queries[DIM / 32];
    float4 acc[DIM / 16] = {}; /* O^T: two columns of rows 2 q and 2 q + 1 */
    softmax_stats stats = {NO_MAX, 0};

    __device__ int key_column(int fragment) const {
        return (4 * fragment + lane_column) * K_COLUMNS;
    }
    __device__ int value_column(int fragment) const {
        return (8 * fragment + lane_row) * V_COLUMNS;
    }

    /* The key of the tile that is the lane's i-th column of S and P. */
    __device__ int lane_key(int i) const { return i / 2 * 8 + 2 * lane_column + i % 2; }

    __device__ void load_queries(const char *query) {
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) {
            const int column = key_column(i * VEC8 / K_COLUMNS) + i * VEC8 % K_COLUMNS;
            queries[i] = load_query_vec8(query, c.q.format, column,
                                         lane_row < job.rows && column < c.cache.dim);
        }
    }

    /* Converts Q to T and to the order of an A fragment, and returns the factor by which the scores
     * must then be multiplied. With an FP8 or q8_0 cache, a bfloat16 row is scaled so that its
     * largest element is about 2^14. float16 then holds it exactly, except for elements under 2^-31
     * of the largest. */
    __device__ float prepare_queries() {
        uint32_t largest = 0;
        if (c.q.format != OPERAND_FORMAT<T>)
#pragma unroll
            for (uint4 &q : queries)
                q = widen_query_vec8<T>(q, c.q.format);
        float q_scale = 1;
        if ((FORMAT == TW_FORMAT_FP8 || FORMAT == TW_FORMAT_Q8_0) && c.q.format == TW_FORMAT_BF16) {
#pragma unroll
            for (int i = 0; i < DIM / 8; i++)
                largest = __vmaxu2(largest, (&queries[i / 4].x)[i % 4] & 0x7f807f80);
            const float2 both = widen<nv_bfloat16>(largest);
            q_scale =
                fminf(fmaxf(lanes_max(fmaxf(both.x, both.y), 4), 0x1p-112f), 0x1p127f) * 0x1p-14f;
            const float factor = __uint_as_float(0x7f000000 - __float_as_uint(q_scale));
#pragma unroll
            for (int i = 0; i < DIM / 8; i++) {
                const float2 x = widen<nv_bfloat16>((&queries[i / 4].x)[i % 4]);
                (&queries[i / 4].x)[i % 4] = narrow<half>(x.x * factor, x.y * factor);
            }
        }
        /* ptxas would repeat a bare permutation in every tile. threadIdx.z is a 0 that it cannot
         * fold away. */
        const uint32_t zero = is_interleaved(FORMAT) ? 0 : threadIdx.z;
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) {
            const uint4 q = is_interleaved(FORMAT) ? interleave_halves(queries[i]) : queries[i];
            queries[i] = {q.x ^ zero, q.z ^ zero, q.y ^ zero, q.w ^ zero};
        }
        return q_scale;
    }

    /* S = Q K^T. Rows g and g + 8 of the A fragment are both row g of Q, each with half of a vec8.
     * So one MMA's upper half and the other's lower half add up to the scores. */
    __device__ float4 scores() const {
        float4 s[2][2] = {};
#pragma unroll
        for (int fragment = 0; fragment < K_FRAGMENTS; fragment++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                k_fragment keys;
                keys.read(pipeline.key(8 * half + lane_row), key_column(fragment));
#pragma unroll
                for (int o = 0; o < keys.VEC8S; o++) {
                    const uint4 k = keys.template vec8<T>(o),
                                q = queries[fragment * keys.VEC8S + o];
                    mma<T>(s[half][0], q, {k.x, k.y});
                    mma<T>(s[half][1], q, {k.z, k.w});
                }
            }
        return {s[0][0].x + s[0][1].z, s[0][0].y + s[0][1].w, s[1][0].x + s[1][1].z,
                s[1][0].y + s[1][1].w};
    }

    /* One step of the online softmax. It rescales O if row_max rises, and returns P in T. */
    __device__ uint2 exponentiate(float4 s) {
        const float largest = fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)) - P_EXPONENT_BIAS<T>;
        if (__any_sync(~0u, largest - stats.row_max > RESCALE_THRESHOLD)) {
            const float row_max = fmaxf(stats.row_max, lanes_max(largest, 4)),
                        correction = fast_exp2(stats.row_max - row_max);
            stats = {row_max, stats.row_sum * correction};
            const float even = __shfl_sync(~0u, correction, 8 * lane_column),
                        odd = __shfl_sync(~0u, correction, 8 * lane_column + 4);
#pragma unroll
            for (float4 &o : acc)
                o = o * float4{even, odd, even, odd};
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            stats.row_sum += (&s.x)[i] = fast_exp2((&s.x)[i] - stats.row_max);
        return {narrow<T>(s.x, s.y), narrow<T>(s.z, s.w)};
    }

    /* O^T += V^T P^T. */
    __device__ void accumulate_pv(uint2 p) {
#pragma unroll
        for (int fragment = 0; fragment < V_FRAGMENTS; fragment++) {
            kv_mma_fragment<FORMAT, V_COLUMNS, T> values[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[i].read(pipeline.value(lane_key(i)), value_column(fragment));
#pragma unroll
            for (int vec4 = 0; vec4 < V_COLUMNS / VEC4; vec4++) {
                const uint4 low = values[0].paired_with(values[1], vec4),
                            high = values[2].paired_with(values[3], vec4);
                float4 *o = &acc[fragment * V_COLUMNS / 2 + 2 * vec4];
                mma<T>(o[0], {low.x, low.y, high.x, high.y}, p);
                mma<T>(o[1], {low.z, low.w, high.z, high.w}, p);
            }
        }
    }

    /* The loop over the warp's tiles, from key `first`. With ZERO_MASKED, values that the key mask
     * hides or that lie past the job become zeros. */
    template <bool ZERO_MASKED> __device__ void run(int first, warp_result<DIM> &result) {
        const char *query = c.row_in(c.q.values, job, lane_row);
        pin(query);
        pipeline.start_at(first);
        pdl_wait_and_trigger();
        load_queries(query);
        pipeline.prologue();
        const float scale =
            prepare_queries() * (c.score_scale(job.kv_head) * residual_scale(FORMAT));
        const int last = c.last_key(job.range, job.first_row + lane_row);
        const int masked_from =
            tw_has(&c.key_mask) ? 0 : __shfl_sync(~0u, last, 0) + 2 - WARP_TILE_KEYS;
#pragma unroll 1
        for (; first < job.kv_end; first += job.kv_stride) {
            pipeline.consumer_wait();
            float4 s = scores() * scale;
            if (first >= masked_from) {
                const unsigned visible =
                    __ballot_sync(~0u, c.key_is_visible(job, first + lane % WARP_TILE_KEYS));
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (first + lane_key(i) > last || !(visible >> lane_key(i) & 1))
                        (&s.x)[i] = -INFINITY;
                if constexpr (ZERO_MASKED)
                    pipeline.zero_masked_values(visible);
            }
            accumulate_pv(exponentiate(s));
            pipeline.refill();
        }
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
            const int column = value_column(2 * i / V_COLUMNS) + 2 * i % V_COLUMNS;
            const float4 o = acc[i] * residual_scale(FORMAT);
            *(float2 *)&result.acc[2 * lane_column][column] = {o.x, o.z};
            *(float2 *)&result.acc[2 * lane_column + 1][column] = {o.y, o.w};
        }
        result.stats[lane_row] = {stats.row_max, lanes_sum(stats.row_sum, 4)};
    }
};

/* The general variant: key by key in float32, for any dtypes and strides. A lane holds every 32nd
 * column of each row. */
struct general_decode_warp {
    static constexpr int DIM = TW_ATTENTION_MAX_DIM, BLOCKS_PER_SM = 2, COLUMNS = LANE_COLUMNS;

    const attention_call &c;
    const attention_job &job;
    struct stages {
    } & memory;
    const int lane = threadIdx.x % WARP;

    /* Lanes r, r + 8, ... keep the stats of row r. What the key mask hides is never read. */
    template <bool> __device__ void run(int first, warp_result<DIM> &result) const {
        pdl_wait_and_trigger();
        float queries[DECODE_ROWS][COLUMNS], acc[DECODE_ROWS][COLUMNS] = {};
#pragma unroll
        for (int r = 0; r < DECODE_ROWS; r++)
            load_lane_columns(queries[r], c.q, {c.row_in(c.q.values, job, min(r, job.rows - 1))},
                              c.cache.dim);
        const float scale = c.score_scale(job.kv_head);
        const int last = c.last_key(job.range, job.first_row + lane % DECODE_ROWS);
        softmax_stats stats = {NO_MAX, 0};
#pragma unroll 1
        for (int key = first; key < job.kv_end;
             key += (key + 1) % WARP_TILE_KEYS ? 1 : 1 + job.kv_stride - WARP_TILE_KEYS) {
            if (!c.key_is_visible(job, key))
                continue;
            const tw_key_place at = tw_place_key(&c.cache.sequences, &job.range, key);
            float k[COLUMNS], v[COLUMNS], score = 0;
            load_lane_columns(k, c.cache.k, kv_row(c.cache.k, at, job.kv_head), c.cache.dim);
            load_lane_columns(v, c.cache.v, kv_row(c.cache.v, at, job.kv_head), c.cache.dim);
#pragma unroll
            for (int r = 0; r < DECODE_ROWS; r++) {
                float dot = 0;
#pragma unroll
                for (int i = 0; i < COLUMNS; i++)
                    dot = fmaf(queries[r][i], k[i], dot);
                dot = lanes_sum(dot, WARP);
                score = lane % DECODE_ROWS == r ? dot : score;
            }
            score = key <= last ? score * scale : -INFINITY;
            const float row_max = score - stats.row_max > RESCALE_THRESHOLD ? score : stats.row_max;
            const float correction = exp2f(stats.row_max - row_max),
                        weight = exp2f(score - row_max);
            stats = {row_max, fmaf(stats.row_sum, correction, weight)};
#pragma unroll
            for (int r = 0; r < DECODE_ROWS; r++) {
                const float row_correction = __shfl_sync(~0u, correction, r),
                            row_weight = __shfl_sync(~0u, weight, r);
#pragma unroll
                for (int i = 0; i < COLUMNS; i++)
                    acc[r][i] = fmaf(row_weight, v[i], acc[r][i] * row_correction);
            }
        }
#pragma unroll
        for (int r = 0; r < DECODE_ROWS; r++)
#pragma unroll
            for (int i = 0; i < COLUMNS; i++)
                result.acc[r][i * WARP + lane] = acc[r][i];
        result.stats[lane % DECODE_ROWS] = stats;
    }
};
