/* A warp's 16 rows of weights, from global memory through a ring of steps in shared memory. No
 * other warp needs them, so it copies them itself and waits for nobody. */
#pragma once

#include "cuda/async.cuh"
#include "cuda/product/decode.cuh"
#include "cuda/warp.cuh"

/* The lane's rows, which may be past the last. `warp` counts through all the rows. */
struct lane_rows {
    int top, bottom;

    __device__ __forceinline__ lane_rows(const product &p, int warp) {
        top = warp * (p.paired ? TW_WARP_ROWS / 2 : TW_WARP_ROWS) + threadIdx.x % WARP / 4;
        bottom = top + (p.paired ? 0 : TW_WARP_ROWS / 2);
    }
};

constexpr int MOST_WEIGHT_STAGES = 5;
constexpr int FEWEST_COPIED_BYTES = step_layout_of(TW_FORMAT_BF16).copied_bytes,
              MOST_COPIED_BYTES = step_layout_of(TW_FORMAT_Q6_K).copied_bytes;

TW_CONSTANT int stage_bytes(tw_format format) {
    return TW_WARP_ROWS * step_layout_of(format).pitch;
}

/* The left operands of one step. */
template <tw_format FORMAT> struct warp_step {
    row_step<FORMAT> top, bottom;
    unsigned matrix_row; /* For 16-bit weights, which need no decoding. */

    __device__ __forceinline__ uint4 operand(int column) const {
        if constexpr (tw_layout_of(FORMAT).bits == 16) {
            return load_matrices(matrix_row + 2 * column);
        } else {
            const uint2 above = top.pairs(column), below = bottom.pairs(column);
            return {above.x, below.x, above.y, below.y};
        }
    }
};

/* It takes every `stride`-th step from `first` and before `end`. A kernel that knows the layout and
 * the stages at compile time passes constants. */
struct weight_stream {
    const step_layout &layout;
    tw_weight_row rows[2];
    char *ring;
    int stages, columns, first, end, stride;
    int slot = -1; /* Of the current step. */
    unsigned lane = fresh_lane();

    __device__ __forceinline__ weight_stream(const product &p, tw_format format,
                                             const step_layout &layout, int expert, lane_rows own,
                                             char *ring, int stages, int first_column,
                                             int end_column, int stride = 1)
        : layout(layout), ring(ring), stages(stages), columns(p.views[0].columns),
          first(first_column >> layout.shift),
          end(((min(end_column, columns) - 1) >> layout.shift) + 1), stride(stride) {
        const int last = p.views[0].rows - 1;
        rows[0] = tw_weight_row_at(&p.views[0], format, expert, min(own.top, last));
        rows[1] = tw_weight_row_at(&p.views[1], format, expert, min(own.bottom, last));
    }

    /* The same stream, once its format is a constant. */
    __device__ __forceinline__ weight_stream(const weight_stream &any, const step_layout &layout,
                                             int stages)
        : layout(layout), rows{any.rows[0], any.rows[1]}, ring(any.ring), stages(stages),
          columns(any.columns), first(any.first), end(any.end), stride(any.stride) {}

    __device__ __forceinline__ char *row_in(int place, int row, int pitch) const {
        return ring + (place * TW_WARP_ROWS + row) * pitch;
    }

    /* How far into its copy a row's step starts. */
    __device__ __forceinline__ int lead(const step_layout &l, int step, int r) const {
        return ((unsigned)(uintptr_t)rows[r].values + step * l.value_bytes) & (15 & -l.alignment);
    }

    /* A row's 4 lanes copy side by side. In the LAST step, zeros stand for what is past the row. */
    template <bool LAST> __device__ __forceinline__ void copy(int step, int place) const {
        const int q = lane % 4, left = columns - (step << layout.shift);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const unsigned to = shared_address(row_in(place, lane / 4 + 8 * r, layout.pitch));
            const int own = 16 * q - lead(layout, step, r),
                      bytes = (left * layout.value_bytes >> layout.shift) - own;
            const char *from = rows[r].values + (step * layout.value_bytes + own);
#pragma unroll
            for (int at = 0; at < MOST_COPIED_BYTES; at += 64) {
                if (at >= FEWEST_COPIED_BYTES && at + 16 * q >= layout.copied_bytes)
                    continue;
                if constexpr (LAST)
                    copy_async_up_to<16>(to + 16 * q + at, from + at, bytes - at);
                else
                    copy_async(to + 16 * q + at, from + at);
            }
            const int scale_bytes = (left * layout.scale_bytes >> layout.shift) - 4 * q;
            if (4 * q < layout.scale_bytes)
                copy_async_up_to<4>(to + layout.copied_bytes + 4 * q,
                                    rows[r].scales + (step * layout.scale_bytes + 4 * q),
                                    LAST && !layout.has_one_scale ? scale_bytes : 4);
        }
    }

    __device__ __forceinline__ void fetch(int step, int place) const {
        if (step < end && (step + 1) << layout.shift < columns)
            copy<false>(step, place);
        else if (step < end)
            copy<true>(step, place);
        end_copy_group();
    }

    /* Fills the ring. Another stream with the same arguments can then go on from here. */
    __device__ __forceinline__ void start() const {
        __syncwarp();
#pragma unroll 1
        for (int place = 0; place < stages - 1; place++)
            fetch(first + place * stride, place);
    }

    /* Steps must be taken in order. Each gives up the place of the one before. */
    __device__ __forceinline__ void take(int step) {
        static_assert(MOST_WEIGHT_STAGES == 5);
        stages == 5   ? wait_for_copies<3>()
        : stages == 4 ? wait_for_copies<2>()
        : stages == 3 ? wait_for_copies<1>()
                      : wait_for_copies<0>();
        __syncwarp();
        fetch(step + (stages - 1) * stride, slot < 0 ? stages - 1 : slot);
        slot = slot + 1 < stages ? slot + 1 : 0;
    }

    /* Of the step that was taken last. */
    template <tw_format FORMAT> __device__ __forceinline__ warp_step<FORMAT> open(int step) const {
        constexpr step_layout L = step_layout_of(FORMAT);
        const auto own = [&](int r) {
            const char *row = row_in(slot, lane / 4 + 8 * r, L.pitch);
            return row_step<FORMAT>(row + lead(L, step, r), row + L.copied_bytes, lane % 4);
        };
        return {own(0), own(1), shared_address(row_in(slot, lane % 16, L.pitch)) + lane / 16 * 16};
    }
};
