/* Softmax with each row held in the registers of a team of threads, so that it is read once and
 * written once. A thread's elements come in runs of 16 bytes, the team's runs side by side.
 *
 * plain_kernel is for aligned rows without masks, and is lean enough to reach the memory's rate.
 * general_kernel takes everything else: masks, any strides, and rows too long for the largest team,
 * which it takes in several rounds, all but the last read twice.
 */
#include "cuda/elements.cuh"
#include "cuda/softmax_team.cuh"

/* Holds RUNS runs as they came. 16-bit values are exponentiated twice, since the registers that
 * this saves keep twice the bytes in flight. The scale is positive, so it commutes with max. */
template <typename T, int RUNS>
static __global__ void __launch_bounds__(MOST_THREADS, RUNS == 4 ? 3 : 2)
    plain_kernel(const __grid_constant__ tw_softmax_problem p, team_shape team, int64_t first_row) {
    constexpr int RUN = RUN_BYTES / sizeof(T), LINE_RUNS = 128 / RUN_BYTES;
    const team_member me = join_team(team, first_row);
    const int lanes = min(team.lanes, WARP), end = me.row < p.rows ? p.columns / RUN : 0;
    const uint4 *x =
        (const uint4 *)(p.data[TW_SOFTMAX_X] + me.row * p.axes[0].stride[TW_SOFTMAX_X]);
    uint4 *out = (uint4 *)(p.data[TW_SOFTMAX_OUT] + me.row * p.axes[0].stride[TW_SOFTMAX_OUT]);

    uint4 held[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        const int at = me.rank + r * me.size;
        held[r] = at < end ? x[at] : words<T>::minus_infinity();
    }

    if (team.rows_ahead && me.row + team.rows_ahead < p.rows && me.rank * LINE_RUNS < end)
        prefetch_to_l2((const char *)(x + me.rank * LINE_RUNS) +
                       team.rows_ahead * p.axes[0].stride[TW_SOFTMAX_X]);

    float top = -INFINITY, sum = 0;
#pragma unroll
    for (int r = 0; r < RUNS; r++)
        top = fmaxf(top, words<T>::largest(held[r]));
    top = lanes_max(top, lanes);
    const float base = finite_base(top), slope = p.scale * LOG2_E;
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        const uint4 e = words<T>::map(held[r], [&](float y) {
            y = fast_exp2((y - base) * slope);
            sum += y;
            return y;
        });
        if (sizeof(T) == 4)
            held[r] = e;
    }

    moments all = {top, lanes_sum(sum, lanes)};
    if (team.lanes > WARP)
        all = exchange(all, team, slope);
    const float row_base = finite_base(all.max), inverse = all.sum == 0 ? 0 : 1 / all.sum;
    const float factor = exp_below(top, all.max, slope) * inverse;
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        const int at = me.rank + r * me.size;
        if (at < end)
            out[at] = words<T>::map(opaque(held[r]), [=](float y) {
                return sizeof(T) == 4 ? y * factor : fast_exp2((y - row_base) * slope) * inverse;
            });
    }
}

static __device__ __noinline__ float apply_mask(float y, const char *mask, tw_dtype dtype) {
    if (dtype == TW_BOOL || dtype == TW_UINT8)
        return *mask ? y : -INFINITY;
    return y + load_float(mask, dtype);
}

/* One thread's elements of one round: ITEMS / RUN runs, `step` columns apart, from `first`. */
template <typename T, int ITEMS, int RUN> struct share {
    struct alignas(RUN * sizeof(T)) run {
        T items[RUN];
    };
    float y[ITEMS];

    __device__ __forceinline__ void load(const tw_softmax_problem &p, const tw_softmax_row &row,
                                         int first, int step) {
        const char *x = row.data[TW_SOFTMAX_X];
        run runs[ITEMS / RUN] = {};
#pragma unroll
        for (int r = 0, at = first; r < ITEMS / RUN; r++, at += step) {
            if (RUN > 1 && at < row.visible)
                runs[r] = *(const run *)((const T *)x + at);
            else if (at < row.visible)
                runs[r].items[0] = load_element<T>(x + at * p.column_stride[TW_SOFTMAX_X]);
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const int at = first + i / RUN * step + i % RUN;
            y[i] = at < row.visible ? (float)runs[i / RUN].items[i % RUN] * p.scale : -INFINITY;
        }
        if (p.mask_dtype == TW_DTYPE_NONE)
            return;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const int at = first + i / RUN * step + i % RUN;
            if (at < row.visible)
                y[i] = apply_mask(y[i],
                                  row.data[TW_SOFTMAX_MASK] + at * p.column_stride[TW_SOFTMAX_MASK],
                                  p.mask_dtype);
        }
    }

    /* The moments of the warp's part of the row. Unless `log`, y becomes exp(y - their max). */
    __device__ __forceinline__ moments exponentiate(int lanes, bool log) {
        float max = -INFINITY, sum = 0;
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            max = fmaxf(max, y[i]);
        max = lanes_max(max, lanes);
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const float e = exp_below(y[i], max);
            sum += e;
            y[i] = log ? y[i] : e;
        }
        return {max, lanes_sum(sum, lanes)};
    }

    /* out = (y - shift) factor + offset */
    __device__ __forceinline__ void store(const tw_softmax_problem &p, const tw_softmax_row &row,
                                          int first, int step, int end, float own_max,
                                          moments all) const {
        const bool blank = all.sum == 0;
        const float shift = p.log && !blank ? all.max : 0;
        const float factor = p.log ? 1 : blank ? 0 : exp_below(own_max, all.max) / all.sum;
        const float offset = p.log && !blank ? -logf(all.sum) : 0;
        char *out = row.data[TW_SOFTMAX_OUT];
#pragma unroll
        for (int r = 0, at = first; r < ITEMS / RUN; r++, at += step) {
            run result;
#pragma unroll
            for (int i = 0; i < RUN; i++)
                result.items[i] = (T)fmaf(y[r * RUN + i] - shift, factor, offset);
            if (RUN > 1 && at < end)
                *(run *)((T *)out + at) = result;
            else if (at < end)
                store_element(out + at * p.column_stride[TW_SOFTMAX_OUT], result.items[0]);
        }
    }
};

template <typename T, int ITEMS, int RUN>
static __global__ void __launch_bounds__(MOST_THREADS, 2)
    general_kernel(const __grid_constant__ tw_softmax_problem p, team_shape team,
                   int64_t first_row) {
    const team_member me = join_team(team, first_row);
    tw_softmax_row row = tw_softmax_row_at(&p, min(me.row, p.rows - 1));
    const int end = me.row < p.rows ? p.columns : 0, warp_lanes = min(team.lanes, WARP);
    row.visible = min(row.visible, end);

    const int own = me.rank * RUN, step = me.size * RUN, round = me.size * ITEMS;
    share<T, ITEMS, RUN> mine;
    moments last, all = {-INFINITY, 0};
    int start = 0;
    for (;; start += round) {
        mine.load(p, row, start + own, step);
        last = mine.exponentiate(warp_lanes, p.log);
        all = merge(all, last);
        if (start + round >= p.columns)
            break;
    }
    if (team.lanes > WARP)
        all = exchange(all, team);
    for (;; start -= round) {
        mine.store(p, row, start + own, step, end, last.max, all);
        if (start == 0)
            break;
        mine.load(p, row, start - round + own, step);
        last = mine.exponentiate(warp_lanes, p.log);
    }
}

/* Whether every row of x and out is a whole number of aligned runs. */
static bool has_runs(const tw_softmax_problem *p, int64_t element_bytes) {
    uint64_t offsets = (uint64_t)(p->columns * element_bytes);
    for (int t = TW_SOFTMAX_X; t <= TW_SOFTMAX_OUT; t++) {
        if (p->column_stride[t] != element_bytes)
            return false;
        offsets |= (uintptr_t)p->data[t];
        for (int axis = 0; axis < p->axis_count; axis++)
            offsets |= (uint64_t)p->axes[axis].stride[t];
    }
    return offsets % RUN_BYTES == 0;
}

template <typename T> static tw_status launch_as(const tw_gpu *gpu, const tw_softmax_problem *p) {
    enum { RUN = RUN_BYTES / sizeof(T), ITEMS = 16 };
    const team_shape general = choose_team(gpu, ITEMS, p->columns);
    if (!has_runs(p, sizeof(T)))
        return launch_teams(general_kernel<T, ITEMS, 1>, general, p);
    if (p->mask_dtype == TW_DTYPE_NONE && !p->causal_rows && !p->log && p->scale > 0 &&
        p->axis_count <= 1) {
        const int runs = p->columns <= 256 * RUN ? 4 : 8;
        const team_shape team = choose_team(gpu, runs * RUN, p->columns);
        if (holds_row(team, runs * RUN, p->columns))
            return launch_teams(runs == 4 ? plain_kernel<T, 4> : plain_kernel<T, 8>, team, p);
    }
    return launch_teams(general_kernel<T, ITEMS, RUN>, general, p);
}

tw_status tw_cuda_softmax(const tw_gpu *gpu, const tw_softmax_problem *p) {
    return p->dtype == TW_FLOAT32   ? launch_as<float>(gpu, p)
           : p->dtype == TW_FLOAT16 ? launch_as<half>(gpu, p)
                                    : launch_as<nv_bfloat16>(gpu, p);
}
