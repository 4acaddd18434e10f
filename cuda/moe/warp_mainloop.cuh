/* The K loop of warp decode on the tensor cores. A warp multiplies 16 rows of weights by up to 8
 * tokens, one K tile (128 bytes of each row, or 128 columns for GGUF) at a time. Both operands go
 * from global memory straight to registers, in the layout that cuda/gemm/warp_tile.cuh
 * describes. */
#pragma once

#include "cuda/dequant/sub_block.cuh"
#include "cuda/gemm/warp_tile.cuh"

/* A team of warps takes adjacent K tiles of the same rows, one each in a K iteration. DRAM serves
 * the longer contiguous read faster, which matters where there is nothing to dequantise. */
struct warp_team {
    unsigned size, member;
};

TW_CONSTANT unsigned team_size(tw_format format) {
    return tw_layout_of(format).bits == 16 ? 4 : 1;
}

/* As a template argument, this stands for int4 and every GGUF format. */
constexpr tw_format ANY_UNPACKED = TW_FORMAT_FROM_DTYPES;
constexpr int UNPACKED_K_TILE = QUAD_LANES * SUB_BLOCK;

/* As with_format. A kernel that UNPACKS takes only 16-bit floats beside the formats that it can
 * unpack, for all of which `use` gets ANY_UNPACKED. */
template <bool UNPACKS, typename Use>
static __device__ __forceinline__ void with_mainloop(tw_format format, Use use) {
    if constexpr (!UNPACKS)
        with_format(format, use);
    else if (format == TW_FORMAT_BF16)
        use.template operator()<TW_FORMAT_BF16>();
    else if (format == TW_FORMAT_FP16)
        use.template operator()<TW_FORMAT_FP16>();
    else
        use.template operator()<ANY_UNPACKED>();
}

template <tw_format FORMAT>
static __device__ __forceinline__ unsigned k_iters_in(unsigned columns, warp_team t) {
    constexpr unsigned K_TILE_COLUMNS = [] {
        if constexpr (FORMAT == ANY_UNPACKED)
            return UNPACKED_K_TILE;
        else
            return K_TILE_FRAGMENTS * fragment_columns(FORMAT);
    }();
    return (columns + t.size * K_TILE_COLUMNS - 1) / (t.size * K_TILE_COLUMNS);
}

/* `unpacked_bytes` is the mean size of a K tile, for ANY_UNPACKED. */
template <tw_format FORMAT>
static __device__ __forceinline__ void prefetch_k_tile(tw_weight_row row, unsigned k_tile,
                                                       unsigned unpacked_bytes) {
    if constexpr (FORMAT == ANY_UNPACKED)
        prefetch_to_l2(row.values + k_tile * unpacked_bytes);
    else
        weight_fragment<FORMAT>::prefetch(
            weight_fragment<FORMAT>::skip(row, k_tile * K_TILE_FRAGMENTS));
}

/* One warp's share of K iterations [first, end) of a tile. It returns the mma's accumulator
 * fragment, without the row scales.
 *
 * The loop is not software-pipelined: other warps hide the latency of its loads. Loading one K tile
 * ahead would take the registers of half of those warps, and a warp alone issues only about every
 * third cycle. */
template <tw_format FORMAT, typename X, bool ORDERED>
static __device__ __forceinline__ float4 warp_mainloop(quad_rows rows, unsigned columns,
                                                       warp_team t, unsigned first, unsigned end) {
    using operands = warp_k_tile<FORMAT, X, ORDERED>;
    const unsigned iter_fragments = t.size * K_TILE_FRAGMENTS,
                   start = first * iter_fragments + t.member * K_TILE_FRAGMENTS;
    rows = operands::skip(rows, start + threadIdx.x % QUAD_LANES);
    float4 c = {};
#pragma unroll 1
    for (int left = min(end * iter_fragments, columns / operands::fragment::COLUMNS) - start;
         left > 0; left -= iter_fragments) {
        operands k_tile;
        k_tile.load(rows, left);
        __syncwarp(); /* Keeps ptxas from delaying some loads to save registers. */
        k_tile.multiply(c);
        rows = operands::skip(rows, iter_fragments);
    }
    return scale_rows(c, operands::fragment::POST_SCALE, operands::fragment::POST_SCALE);
}

/* The same for rows that are ANY_UNPACKED, in which a team is one warp. A K tile is a
 * sub-block for each lane of a quad. */
template <typename X>
static __device__ __forceinline__ float4 unpacked_mainloop(const packed_row &top,
                                                           const packed_row &bottom,
                                                           const quad_rows &rows, unsigned first,
                                                           unsigned end) {
    constexpr int VEC8S = SUB_BLOCK / VEC8;
    const unsigned count = top.view->columns / SUB_BLOCK;
    const sub_block_rounder rounder(top.view->format);
    float4 c = {};
#pragma unroll 1
    for (unsigned k_tile = first; k_tile < end; k_tile++) {
        /* A lane that is past the rows' end takes their last sub-block, and zeros for x. */
        const unsigned wanted = k_tile * QUAD_LANES + threadIdx.x % QUAD_LANES,
                       number = opaque(min(wanted, count - 1));
        uint4 x[VEC8S];
#pragma unroll
        for (int o = 0; o < VEC8S; o++)
            x[o] = load_or_zeros(rows.has_token && wanted < count, rows.token + number * VEC8S + o);
        sub_block above, below;
        with_format_among<tw_has_integer_codes>(top.view->format, [&]<tw_format FORMAT>() {
            above = unpack<FORMAT>(top, number), below = unpack<FORMAT>(bottom, number);
        });
#pragma unroll
        for (int o = 0; o < VEC8S; o++)
            mma_vec8<nv_bfloat16, X>(c, rounder.vec8(above, o), rounder.vec8(below, o), x[o]);
    }
    return c;
}
