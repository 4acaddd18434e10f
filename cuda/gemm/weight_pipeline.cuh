/* The A operand of gemm_tiles.cuh: the pipeline that brings a tile's weights into shared
 * memory, still quantised. A stage is one K tile (dequant/k_tile.cuh) of the 64 top rows and the
 * 64 bottom rows, followed by the scales of each. The depth is as many stages of the format as
 * fit, up to 8.
 *
 * The TMA loads the values if the rows are aligned to 16 bytes. Otherwise the producer warps
 * copy them with cp.async, which slows the GEMM by about 5%. They always copy the scales, which
 * are too few bytes for a TMA tile. */
#pragma once

#include "cuda/dequant/k_tile.cuh"
#include "cuda/device/hopper.cuh"
#include "cuda/device/pipeline.cuh"

constexpr int HALF_ROWS = TW_TILE_ROWS / 2, MAX_WEIGHT_STAGES = 8;

TW_CONSTANT int stage_bytes(const k_tile_layout &layout) {
    const int bytes = TW_TILE_ROWS * (layout.pitch + layout.scale_bytes);
    return layout.is_swizzled ? (bytes + 1023) / 1024 * 1024 : bytes;
}

constexpr int largest_stage_bytes(tw_cuda_support support) {
    return max_over_formats(support,
                            [](tw_format format) { return stage_bytes(k_tile_layout_of(format)); });
}

/* copy_scales handles 1, 2 or 4 words of scales in a row's K tile. They are the row's own, unless
 * the K tile has just one scale, which SHARED_SCALE_ROWS rows then share. */
constexpr int SHARED_SCALE_ROWS = 128;
static_assert(!max_over_formats(TW_CUDA_FUSED,
                                [](tw_format format) {
                                    const k_tile_layout l = k_tile_layout_of(format);
                                    const bool whole_words = l.scale_bytes == 4 ||
                                                             l.scale_bytes == 8 ||
                                                             l.scale_bytes == 16;
                                    const int rows = l.has_one_scale ? SHARED_SCALE_ROWS : 1;
                                    return l.scale_bytes &&
                                           (!whole_words ||
                                            tw_layout_of(format).block_rows != rows);
                                }),
              "a format has scales that copy_scales cannot copy");

/* The first top row and the first bottom row of a tile. */
static __device__ __forceinline__ row_pair first_rows(const gemm_args &p, int row_tile) {
    return p.gated ? row_pair{row_tile * HALF_ROWS, row_tile * HALF_ROWS}
                   : row_pair{row_tile * TW_TILE_ROWS, row_tile * TW_TILE_ROWS + HALF_ROWS};
}

/* A consumer warp's 16 rows of one K tile, from which it makes A fragments. */
template <tw_format FORMAT> struct staged_k_tile {
    k_tile_row<FORMAT> top, bottom;
    /* The lane's ldmatrix address, for 16-bit weights, which need no dequantising. */
    unsigned matrix_row;

    /* The A fragment for the 16 columns from `column`. */
    __device__ __forceinline__ uint4 fragment(int column) const {
        if constexpr (tw_layout_of(FORMAT).bits == 16) {
            return ldmatrix(matrix_row ^ 2 * column);
        } else {
            const uint2 above = top.pairs(column), below = bottom.pairs(column);
            return {above.x, below.x, above.y, below.y};
        }
    }
};

/* What the host works out for the weight producers. */
struct weight_source {
    CUtensorMap maps[2]; /* For the top rows and the bottom rows. */
    bool uses_tma;       /* Whether the TMA can take the weights, and `maps` is set. */
    k_tile_layout layout;
    int stage_bytes, stages;
    /* The producer threads, and the rows that they cover with one 16-byte copy each. */
    int producers, rows_at_once;
};

/* A producer thread's share of each stage: the 16 bytes numbered `part` of every rows_at_once-th
 * row from `row`. */
struct weight_producer {
    int number, row, part; /* Spare threads get a row that is out of range. */
    bool issues_tma;

    __device__ __forceinline__ weight_producer(const weight_source &source, unsigned number)
        : number(number) {
        const unsigned parts = source.layout.copied_bytes / 16;
        row = number / parts < source.rows_at_once ? number / parts : HALF_ROWS;
        part = number % parts;
        issues_tma = source.uses_tma && number == 0;
    }
};

struct weight_pipeline {
    static constexpr int BARRIERS_BYTES = pipeline_state<MAX_WEIGHT_STAGES>::BYTES;

    char *stages;
    pipeline_state<MAX_WEIGHT_STAGES> state;

    __device__ __forceinline__ void init_barriers(const weight_source &source) const {
        state.init_barriers(source.producers, TW_TILE_WARPS);
    }

    /* The copies start at the multiple of 16 bytes at or before the K tile. Bytes past the end
     * of a row become zeros. Rows that are out of range keep stale data, whose results are never
     * stored. */
    static __device__ __forceinline__ void copy_values(unsigned to, const tw_weight_view &view,
                                                       const weight_source &source, int expert,
                                                       int first_row, int k_tile,
                                                       weight_producer own) {
        const k_tile_layout &l = source.layout;
        const int left = (view.columns - (k_tile << l.shift)) * l.value_bytes >> l.shift,
                  rows = min(HALF_ROWS, view.rows - first_row),
                  swizzle_mask = l.is_swizzled ? 7 : 0;
        const char *from = row_values(view, expert, first_row + own.row) +
                           (k_tile * l.value_bytes + 16 * own.part);
        const int64_t stride = source.rows_at_once * view.values.row_stride;
        const auto copy_all = [&](auto copy) {
#pragma unroll 4
            for (int row = own.row; row < rows; row += source.rows_at_once, from += stride)
                copy(to + row * l.pitch + 16 * (own.part ^ (row & swizzle_mask)),
                     (const char *)((uintptr_t)from & ~15ull));
        };
        if (left >= l.copied_bytes)
            copy_all([](unsigned place, const char *aligned) { cp_async(place, aligned); });
        else
            copy_all([&](unsigned place, const char *aligned) {
                cp_async_up_to<16>(place, aligned, left - 16 * own.part + (int)(from - aligned));
            });
    }

    static __device__ __forceinline__ void copy_scales(unsigned to, const tw_weight_view &view,
                                                       const weight_source &source, int expert,
                                                       int first_row, int k_tile,
                                                       weight_producer own) {
        const k_tile_layout &l = source.layout;
        const unsigned parts = l.scale_bytes / 4, part = own.number & (parts - 1);
        const char *first = view.scales.data + expert * view.scales.expert_stride +
                            (k_tile * l.scale_bytes + 4 * part);
        const int left =
            ((view.columns - (k_tile << l.shift)) * l.scale_bytes >> l.shift) - 4 * part;
#pragma unroll 1
        for (unsigned i = own.number; i < HALF_ROWS * parts; i += source.producers) {
            const unsigned row =
                view.first_row + min(first_row + (int)(i >> parts / 2), view.rows - 1);
            cp_async_up_to<4>(to + 4 * i,
                              first + (l.has_one_scale ? row / SHARED_SCALE_ROWS : row) *
                                          view.scales.row_stride,
                              l.has_one_scale ? 4 : left);
        }
    }

    /* Loads the next stage. All producer threads call this. The thread that issues the TMA loads
     * has few cycles for each K tile, so its path is kept short. */
    template <bool WGMMA>
    __device__ __forceinline__ void load(const gemm_args &p, const weight_source &source,
                                         int expert, row_pair first, int k_tile,
                                         weight_producer own) {
        const k_tile_layout &l = source.layout;
        const unsigned to = shared_address(stages) + state.stage * source.stage_bytes,
                       half = HALF_ROWS * l.pitch;
        state.producer_acquire();
        if constexpr (WGMMA) {
            if (own.issues_tma) {
                const int byte = k_tile * l.value_bytes & -16;
                mbarrier_expect_tx(state.full(), 2 * half);
                tma_load(to, &source.maps[0], {byte, first.top, expert}, state.full(), 1);
                tma_load(to + half, &source.maps[1], {byte, first.bottom, expert}, state.full(), 1);
            }
        }
        if (source.producers == 1) {
            state.producer_commit();
        } else {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const int row = r ? first.bottom : first.top;
                if (!source.uses_tma)
                    copy_values(to + r * half, p.views[r], source, expert, row, k_tile, own);
                if (l.scale_bytes)
                    copy_scales(to + 2 * half + r * HALF_ROWS * l.scale_bytes, p.views[r], source,
                                expert, row, k_tile, own);
            }
            state.producer_commit_after_cp_async();
        }
        state.advance(source.stages);
    }

    /* Waits for the next stage. `starts` has the low bits of the global addresses of the lane's
     * two rows, which give their misalignment within the stage. */
    template <tw_format FORMAT>
    __device__ __forceinline__ staged_k_tile<FORMAT> wait(int k_tile, unsigned warp,
                                                          uint2 starts) const {
        constexpr k_tile_layout L = k_tile_layout_of(FORMAT);
        const unsigned lane = threadIdx.x % WARP, g = lane / 4;
        const char *stage = stages + state.stage * stage_bytes(L);
        state.consumer_wait();
        const auto own = [&](unsigned row, unsigned start) {
            const unsigned misalignment = (start + k_tile * L.value_bytes) & (15 & -L.alignment);
            return k_tile_row<FORMAT>{stage + row * L.pitch + misalignment,
                                      stage + TW_TILE_ROWS * L.pitch + row * L.scale_bytes,
                                      lane % 4, L.is_swizzled ? 16 * g : 0};
        };
        const unsigned matrix_row = lane / 8 % 2 * HALF_ROWS + 8 * warp + lane % 8;
        return {own(8 * warp + g, starts.x), own(HALF_ROWS + 8 * warp + g, starts.y),
                shared_address(stage) + matrix_row * L.pitch + 16 * (lane / 16 ^ lane % 8)};
    }

    __device__ __forceinline__ void release(const weight_source &source) {
        state.consumer_release();
        state.advance(source.stages);
    }
};
