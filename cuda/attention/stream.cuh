/* Two ways for a warp to take a job of 8 rows through its share of the keys, straight from global
 * memory. Each leaves its sums and totals in a warp_result. */
#pragma once

#include "cuda/attention/operands.cuh"

constexpr int STREAM_WARPS = 4, STREAM_ROWS = 8, STEP_KEYS = 16;

template <int DIM> struct warp_result {
    alignas(16) float sums[STREAM_ROWS][DIM + QUAD];
    softmax_totals totals[STREAM_ROWS];
};

/* On the tensor cores, as S = Q K^T and out^T += V^T P^T. Lane 4 g + q has row g of Q and of P.
 * It loads runs of keys g and g + 8, and of the values of its four columns of P. The order of a
 * product's inner axis and of its rows is free, so runs are used as they come. */
template <tw_format FORMAT, int DIM_> struct tensor_stream {
    using T = cache_operand<FORMAT>;
    static constexpr int DIM = DIM_, RESIDENT = DIM == 256                                      ? 2
                                                : DIM == 128 && tw_layout_of(FORMAT).bits == 16 ? 3
                                                                                                : 4;
    static constexpr int KEY_RUN = tw_min(plain_piece<FORMAT>::COLUMNS, DIM / 4),
                         KEY_RUNS = DIM / 4 / KEY_RUN;
    static constexpr int VALUE_RUN = tw_min(KEY_RUN, DIM / 8), VALUE_RUNS = DIM / 8 / VALUE_RUN;
    /* Registers allow that unless the rows are the longest. */
    static constexpr bool LOADS_BOTH_AT_ONCE = tw_value_bytes(FORMAT, DIM) < 512;

    const attention_call &c;
    const attention_job &job;
    const int lane = threadIdx.x % WARP, line = lane / 4, member = lane % 4;
    uint4 queries[DIM / 32];
    float4 sums[DIM / 16] = {}; /* Two columns of rows 2 q and 2 q + 1 */
    softmax_totals totals = {NO_TOP, 0};

    __device__ int key_column(int run) const { return (4 * run + member) * KEY_RUN; }
    __device__ int value_column(int run) const { return (8 * run + line) * VALUE_RUN; }

    /* Of the step's keys, the lane's i-th. */
    __device__ int own_key(int i) const { return i / 2 * 8 + 2 * member + i % 2; }

    /* Half of the lanes find a key each, and the others a value. The last stands for those past it.
     */
    __device__ tw_weight_row find_row(int first) const {
        const tw_key_place at =
            tw_place_key(&c.cache.sequences, &job.span, min(first + lane % STEP_KEYS, job.to - 1));
        return cached_row(lane < STEP_KEYS ? c.cache.k : c.cache.v, at, job.head);
    }

    /* Both halves of an mma's rows are the 8 of Q, each with half of an octet. */
    __device__ float4 scores_of(const cached_run<FORMAT, KEY_RUN> (&keys)[2][KEY_RUNS]) const {
        float4 s[2][2] = {};
#pragma unroll
        for (int i = 0; i < DIM / 32; i++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 k = keys[half][i * OCTET / KEY_RUN].octet(i % (KEY_RUN / OCTET));
                mma<T>(s[half][0], queries[i], {k.x, k.y});
                mma<T>(s[half][1], queries[i], {k.z, k.w});
            }
        return {s[0][0].x + s[0][1].z, s[0][0].y + s[0][1].w, s[1][0].x + s[1][1].z,
                s[1][0].y + s[1][1].w};
    }

    __device__ uint2 weigh(float4 s) {
        const float largest = fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)) - LIFT<T>;
        if (__any_sync(~0u, largest - totals.top > MOST_EXPONENT)) {
            const float top = fmaxf(totals.top, lanes_max(largest, 4)),
                        shrink = fast_exp2(totals.top - top);
            totals = {top, totals.sum * shrink};
            const float even = __shfl_sync(~0u, shrink, 8 * member),
                        odd = __shfl_sync(~0u, shrink, 8 * member + 4);
#pragma unroll
            for (float4 &own : sums)
                own = own * float4{even, odd, even, odd};
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            totals.sum += (&s.x)[i] = fast_exp2((&s.x)[i] - totals.top);
        return {narrow<T>(s.x, s.y), narrow<T>(s.z, s.w)};
    }

    __device__ void add_values(const cached_run<FORMAT, VALUE_RUN> (&values)[4][VALUE_RUNS],
                               uint2 weights) {
#pragma unroll
        for (int i = 0; i < DIM / 64; i++) {
            uint32_t v[4][4];
#pragma unroll
            for (int key = 0; key < 4; key++)
                *(uint4 *)v[key] =
                    values[key][i * OCTET / VALUE_RUN].octet(i % (VALUE_RUN / OCTET));
#pragma unroll
            for (int j = 0; j < 4; j++)
                mma<T>(sums[4 * i + j],
                       {pick_bytes(v[0][j], v[1][j], 0x5410), pick_bytes(v[0][j], v[1][j], 0x7632),
                        pick_bytes(v[2][j], v[3][j], 0x5410), pick_bytes(v[2][j], v[3][j], 0x7632)},
                       weights);
        }
    }

    __device__ void run(int first, warp_result<DIM> &result) {
        const char *query = c.row_in(c.q.values, job, line);
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) {
            const int column = key_column(i * OCTET / KEY_RUN) + i * OCTET % KEY_RUN;
            const uint4 q =
                query_octet<T>(query, c.q.format, column, line < job.rows && column < c.cache.dim);
            queries[i] = {q.x, q.z, q.y, q.w};
        }
        const float scale = c.score_scale(job.head) * shortfall(FORMAT);
        const int last = c.last_key(job.span, job.first_row + line);
        tw_weight_row rows = first < job.to ? find_row(first) : tw_weight_row{};
#pragma unroll 1
        for (; first < job.to; first += STREAM_WARPS * STEP_KEYS) {
            cached_run<FORMAT, KEY_RUN> keys[2][KEY_RUNS];
            cached_run<FORMAT, VALUE_RUN> values[4][VALUE_RUNS];
            const auto load_values = [&] {
#pragma unroll
                for (int key = 0; key < 4; key++) {
                    const tw_weight_row row = row_of_lane(rows, STEP_KEYS + own_key(key));
#pragma unroll
                    for (int i = 0; i < VALUE_RUNS; i++)
                        values[key][i].load(row, value_column(i), value_column(i) < c.cache.dim);
                }
                rows = find_row(first + STREAM_WARPS * STEP_KEYS);
            };
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const tw_weight_row row = row_of_lane(rows, 8 * half + line);
#pragma unroll
                for (int i = 0; i < KEY_RUNS; i++)
                    keys[half][i].load(row, key_column(i), key_column(i) < c.cache.dim);
            }
            if constexpr (LOADS_BOTH_AT_ONCE)
                load_values();
            const unsigned shown = __ballot_sync(~0u, c.shows(job, first + lane % STEP_KEYS));
            float4 scores = scores_of(keys) * scale;
            if constexpr (!LOADS_BOTH_AT_ONCE)
                load_values();
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (first + own_key(i) > last || !(shown >> own_key(i) & 1))
                    (&scores.x)[i] = -INFINITY;
            add_values(values, weigh(scores));
        }
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
            const int column = value_column(2 * i / VALUE_RUN) + 2 * i % VALUE_RUN;
            const float4 own = sums[i] * shortfall(FORMAT);
            *(float2 *)&result.sums[2 * member][column] = {own.x, own.z};
            *(float2 *)&result.sums[2 * member + 1][column] = {own.y, own.w};
        }
        result.totals[line] = {totals.top, lanes_sum(totals.sum, 4)};
    }
};

/* Key by key in float32, for any dtypes and strides. A lane has every 32nd column of each row. */
struct general_stream {
    static constexpr int DIM = TW_ATTENTION_MAX_DIM, RESIDENT = 2, EACH = DIM / WARP;

    const attention_call &c;
    const attention_job &job;
    const int lane = threadIdx.x % WARP;

    __device__ void load(float (&to)[EACH], const tw_head_rows &rows, tw_weight_row row) const {
        const int64_t stride = rows.values.column_stride;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int column = i * WARP + lane;
            to[i] =
                column >= c.cache.dim ? 0
                : rows.format == TW_FORMAT_NVFP4
                    ? tw_from_e2m1((uint8_t)row.values[column / 2 * stride] >> column % 2 * 4 &
                                   15) *
                          tw_from_e4m3(row.scales[column / 16 * rows.block_scales.column_stride])
                : rows.format == TW_FORMAT_FP8
                    ? tw_from_e4m3(row.values[column * stride])
                    : load_float(row.values + column * stride, rows.values.dtype);
        }
    }

    /* Lanes r, r + 8, ... keep the totals of row r. */
    __device__ void run(int first, warp_result<DIM> &result) const {
        float queries[STREAM_ROWS][EACH], sums[STREAM_ROWS][EACH] = {};
#pragma unroll
        for (int r = 0; r < STREAM_ROWS; r++)
            load(queries[r], c.q, {c.row_in(c.q.values, job, min(r, job.rows - 1))});
        const float scale = c.score_scale(job.head);
        const int last = c.last_key(job.span, job.first_row + lane % STREAM_ROWS);
        softmax_totals totals = {NO_TOP, 0};
#pragma unroll 1
        for (int key = first; key < job.to;
             key += (key + 1) % STEP_KEYS ? 1 : 1 + (STREAM_WARPS - 1) * STEP_KEYS) {
            if (!c.shows(job, key))
                continue;
            const tw_key_place at = tw_place_key(&c.cache.sequences, &job.span, key);
            float k[EACH], v[EACH], score = 0;
            load(k, c.cache.k, cached_row(c.cache.k, at, job.head));
            load(v, c.cache.v, cached_row(c.cache.v, at, job.head));
#pragma unroll
            for (int r = 0; r < STREAM_ROWS; r++) {
                float dot = 0;
#pragma unroll
                for (int i = 0; i < EACH; i++)
                    dot = fmaf(queries[r][i], k[i], dot);
                dot = lanes_sum(dot, WARP);
                score = lane % STREAM_ROWS == r ? dot : score;
            }
            score = key <= last ? score * scale : -INFINITY;
            const float top = score - totals.top > MOST_EXPONENT ? score : totals.top;
            const float shrink = exp2f(totals.top - top), weight = exp2f(score - top);
            totals = {top, fmaf(totals.sum, shrink, weight)};
#pragma unroll
            for (int r = 0; r < STREAM_ROWS; r++) {
                const float own_shrink = __shfl_sync(~0u, shrink, r),
                            own_weight = __shfl_sync(~0u, weight, r);
#pragma unroll
                for (int i = 0; i < EACH; i++)
                    sums[r][i] = fmaf(own_weight, v[i], sums[r][i] * own_shrink);
            }
        }
#pragma unroll
        for (int r = 0; r < STREAM_ROWS; r++)
#pragma unroll
            for (int i = 0; i < EACH; i++)
                result.sums[r][i * WARP + lane] = sums[r][i];
        result.totals[lane % STREAM_ROWS] = totals;
    }
};
