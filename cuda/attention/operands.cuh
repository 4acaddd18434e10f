/* Queries, keys and values on their way from memory to the tensor cores. Rows are dense, and are
 * whole, aligned pieces. */
#pragma once

#include "cuda/attention/call.cuh"
#include "cuda/pieces.cuh"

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
    using whole =
        std::conditional_t<BYTES == 16, uint4, std::conditional_t<BYTES == 8, uint2, uint32_t>>;
    using scales = std::conditional_t<COLUMNS == 32, uint16_t, uint8_t>;
    plain_piece<FORMAT> piece;

    __device__ __forceinline__ void load(tw_weight_row row, unsigned column, bool exists) {
        const whole bits = exists ? __ldg((const whole *)row.values + column / COLUMNS) : whole{};
        memcpy(&piece.bits, &bits, BYTES);
        if constexpr (FORMAT == TW_FORMAT_NVFP4)
            piece.scales = exists ? __ldg((const scales *)(row.scales + column / 16)) : 0;
    }

    /* From shared memory. */
    __device__ __forceinline__ void read(tw_weight_row row, unsigned column) {
        const whole bits = ((const whole *)row.values)[column / COLUMNS];
        memcpy(&piece.bits, &bits, BYTES);
        if constexpr (FORMAT == TW_FORMAT_NVFP4)
            piece.scales = *(const scales *)(row.scales + column / 16);
    }

    /* Exact, but for the factor of `shortfall`. */
    __device__ __forceinline__ uint4 octet(int o) const {
        return piece.INTERLEAVED ? separate_halves(piece.octet(o)) : piece.octet(o);
    }
};

/* For products straight from registers, which take columns in any order. FP8 becomes float16, in
 * one instruction for each pair. */
template <tw_format FORMAT, int COLUMNS> struct streamed_run : cached_run<FORMAT, COLUMNS> {
    using T =
        std::conditional_t<FORMAT == TW_FORMAT_FP8, half, typename plain_piece<FORMAT>::element>;
    using cached_run<FORMAT, COLUMNS>::piece;

    __device__ __forceinline__ uint32_t word(int i) const { return (&piece.bits.x)[i]; }

    /* Interleaved if the piece is. */
    __device__ __forceinline__ uint4 octet(int o) const {
        if constexpr (FORMAT == TW_FORMAT_FP8)
            return halves_of(word(2 * o), word(2 * o + 1));
        else
            return piece.octet(o);
    }

    /* The q-th four columns, each paired with the other run's. Pairing is quicker before decoding.
     */
    __device__ __forceinline__ uint4 beside(const streamed_run &other, int q) const {
        const auto pick = [&](int i, uint32_t bytes) {
            return pick_bytes(word(i), other.word(i), bytes);
        };
        if constexpr (FORMAT == TW_FORMAT_FP8)
            return halves_of(pick(q, 0x5140), pick(q, 0x7362));
        else if constexpr (FORMAT == TW_FORMAT_NVFP4)
            return octet_product(tiny_octet_from_e2m1(pick(q / 2, q % 2 ? 0x7632 : 0x5410)),
                                 piece.raised_scales(__byte_perm(piece.scales, other.piece.scales,
                                                                 q < 4 ? 0x40 : 0x51)));
        else
            return {pick(2 * q, 0x5410), pick(2 * q, 0x7632), pick(2 * q + 1, 0x5410),
                    pick(2 * q + 1, 0x7632)};
    }

    static __device__ __forceinline__ uint4 halves_of(uint32_t early, uint32_t late) {
        return {halves_from_e4m3(early, false), halves_from_e4m3(early, true),
                halves_from_e4m3(late, false), halves_from_e4m3(late, true)};
    }
};

static __device__ __forceinline__ float shortfall(tw_format format) {
    return format == TW_FORMAT_NVFP4 ? plain_piece<TW_FORMAT_NVFP4>::SHORTFALL : 1;
}

static __device__ __forceinline__ uint4 fetch_query_octet(const char *row, tw_format format,
                                                          int column, bool exists) {
    uint4 w = {};
    if (exists && format == TW_FORMAT_FP8)
        *(uint2 *)&w = *(const uint2 *)(row + column);
    if (exists && format != TW_FORMAT_FP8)
        w = *(const uint4 *)(row + 2 * column);
    return w;
}

/* From what was fetched of q in FP8 or float16. bfloat16 stays as it is. */
template <typename T>
static __device__ __forceinline__ uint4 query_octet(uint4 fetched, tw_format format) {
    uint4 w = fetched;
    if (format == TW_FORMAT_FP8) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 x = floats_from_e4m3(i < 2 ? fetched.x : fetched.y, i % 2);
            (&w.x)[i] = narrow<T>(x.x, x.y);
        }
    } else if (!std::is_same_v<T, half> && format == TW_FORMAT_FP16) {
        w = {pair_from_floats(widen<half>(w.x)), pair_from_floats(widen<half>(w.y)),
             pair_from_floats(widen<half>(w.z)), pair_from_floats(widen<half>(w.w))};
    }
    return w;
}
