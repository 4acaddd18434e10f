/* Queries, keys and values on their way from memory to the tensor cores. Rows are dense, and are
 * whole, aligned pieces. */
#pragma once

#include "cuda/attention/call.cuh"
#include "cuda/pieces.cuh"

template <tw_format FORMAT> using cache_operand = typename plain_piece<FORMAT>::element;

static __device__ __forceinline__ tw_weight_row cached_row(const tw_head_rows &rows,
                                                           tw_key_place at, int head) {
    return {tw_head_at(&rows.values, at.page, at.row, head),
            tw_head_at(&rows.block_scales, at.page, at.row, head)};
}

static __device__ __forceinline__ tw_weight_row row_of_lane(tw_weight_row own, int lane) {
    const auto pointer = [&](const char *x) {
        return (const char *)__shfl_sync(~0u, (uint64_t)x, lane);
    };
    return {pointer(own.values), pointer(own.scales)};
}

/* COLUMNS neighbours in a cached row: a piece, or an aligned part of one. */
template <tw_format FORMAT, int COLUMNS = plain_piece<FORMAT>::COLUMNS> struct cached_run {
    static constexpr int OCTETS = COLUMNS / OCTET, BYTES = tw_value_bytes(FORMAT, COLUMNS);
    plain_piece<FORMAT> piece;

    __device__ __forceinline__ void load(tw_weight_row row, unsigned column, bool exists) {
        using whole =
            std::conditional_t<BYTES == 16, uint4, std::conditional_t<BYTES == 8, uint2, uint32_t>>;
        using scales = std::conditional_t<COLUMNS == 32, uint16_t, uint8_t>;
        const whole bits = exists ? __ldg((const whole *)row.values + column / COLUMNS) : whole{};
        memcpy(&piece.bits, &bits, BYTES);
        if constexpr (FORMAT == TW_FORMAT_NVFP4)
            piece.scales = exists ? __ldg((const scales *)(row.scales + column / 16)) : 0;
    }

    /* Exact, but for the factor of `shortfall`. */
    __device__ __forceinline__ uint4 octet(int o) const {
        return piece.INTERLEAVED ? separate_halves(piece.octet(o)) : piece.octet(o);
    }
};

static __device__ __forceinline__ float shortfall(tw_format format) {
    return format == TW_FORMAT_NVFP4 ? plain_piece<TW_FORMAT_NVFP4>::SHORTFALL : 1;
}

/* From q in T, FP8 or float16. */
template <typename T>
static __device__ __forceinline__ uint4 query_octet(const char *row, tw_format format, int column,
                                                    bool exists) {
    uint4 w = {};
    if (exists && format == TW_FORMAT_FP8) {
        const uint2 bytes = *(const uint2 *)(row + column);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 x = floats_from_e4m3(i < 2 ? bytes.x : bytes.y, i % 2);
            (&w.x)[i] = narrow<T>(x.x, x.y);
        }
    } else if (exists) {
        w = *(const uint4 *)(row + 2 * column);
        if (!std::is_same_v<T, half> && format == TW_FORMAT_FP16)
            w = {pair_from_floats(widen<half>(w.x)), pair_from_floats(widen<half>(w.y)),
                 pair_from_floats(widen<half>(w.z)), pair_from_floats(widen<half>(w.w))};
    }
    return w;
}
