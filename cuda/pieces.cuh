/* Weights from memory to registers. A thread loads a piece, which is 16 bytes of a row and their
 * scales, and decodes it to 16-bit floats an octet at a time.
 *
 * Decoding rounds nothing. An e4m3 or e2m1 value times a power of two, and an e2m1 times an e4m3,
 * fit bfloat16's 8 bits. float32 scales do not, and are left for the sums. */
#pragma once

#include "cuda/backend.cuh"
#include "cuda/pairs.cuh"

constexpr int PIECE_BYTES = 16;

TW_CONSTANT int piece_columns(tw_format format) {
    return PIECE_BYTES * 8 / tw_layout_of(format).bits;
}

TW_CONSTANT int piece_scale_bytes(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    return tw_dtype_bytes(layout.scales) * tw_ceil_div(piece_columns(format), layout.block_columns);
}

/* Whether its octets are in the order that interleave_halves gives. */
TW_CONSTANT bool is_interleaved(tw_format format) {
    return tw_layout_of(format).bits == 4;
}

/* Whether each row is a whole number of aligned pieces, in a format that `piece` decodes. */
static inline bool has_pieces(const tw_weight_view &view) {
    const tw_format_layout layout = tw_layout_of(view.format);
    const auto aligned = [](tw_weight_plane plane, int64_t bytes) {
        return !plane.data ||
               ((intptr_t)plane.data | plane.expert_stride | plane.row_stride) % bytes == 0;
    };
    return view.format != TW_FORMAT_FP32 && !layout.block_bytes &&
           view.columns % piece_columns(view.format) == 0 &&
           view.values.column_stride == tw_dtype_bytes(layout.values) &&
           (view.scales.column_stride == tw_dtype_bytes(layout.scales) ||
            view.columns <= layout.block_columns) &&
           aligned(view.values, PIECE_BYTES) &&
           aligned(view.scales, piece_scale_bytes(view.format)) &&
           aligned(view.tensor_scale, sizeof(float));
}

/* tw_tensor_scale for a view that has_pieces. `format` is the view's. */
static __device__ __forceinline__ float tensor_scale(const tw_weight_view &view, int expert,
                                                     tw_format format) {
    const tw_weight_plane &plane = view.tensor_scale;
    if (format != TW_FORMAT_NVFP4 || !plane.data)
        return 1;
    return __ldca((const float *)(plane.data + expert * plane.expert_stride));
}

/* A weight is its value in an octet, times `factor`, times SHORTFALL, times `tensor_scale`. */
template <tw_format FORMAT> struct piece {
    using element = std::conditional_t<FORMAT == TW_FORMAT_FP16, half, nv_bfloat16>;
    static constexpr int COLUMNS = piece_columns(FORMAT), OCTETS = COLUMNS / OCTET;
    static constexpr int SCALE_BYTES = piece_scale_bytes(FORMAT);
    /* So many pieces in a row have the same scale. */
    static constexpr int SHARING = tw_ceil_div(tw_layout_of(FORMAT).block_columns, COLUMNS);
    static constexpr bool HAS_FACTOR = SCALE_BYTES == sizeof(float);
    static constexpr bool INTERLEAVED = is_interleaved(FORMAT);
    static constexpr float SHORTFALL = FORMAT == TW_FORMAT_NVFP4 ? 0x1p8f : 1;

    uint4 bits;
    uint32_t scales;

    /* The row from a later piece on. Scales move by whole blocks, so a second skip is right only if
     * it is by whole blocks too, or stays within one. */
    static __device__ __forceinline__ tw_weight_row skip(tw_weight_row row, unsigned pieces) {
        return {row.values + pieces * PIECE_BYTES, row.scales + pieces / SHARING * SCALE_BYTES};
    }

    __device__ __forceinline__ void load_scales(tw_weight_row row) {
        scales = SCALE_BYTES == 4   ? __ldca((const uint32_t *)row.scales)
                 : SCALE_BYTES == 2 ? __ldca((const uint16_t *)row.scales)
                 : SCALE_BYTES == 1 ? __ldca((const uint8_t *)row.scales)
                                    : 0;
    }

    __device__ __forceinline__ void load(tw_weight_row row) {
        bits = load_once((const uint4 *)row.values);
        load_scales(row);
    }

    __device__ __forceinline__ float factor() const {
        return HAS_FACTOR ? __uint_as_float(scales) : 1;
    }

    /* A 4-bit value lacks 2^126, which its scale brings along. NVFP4's has room for all of it but
     * SHORTFALL. MXFP4's has room unless it is large, and then the 2^126 takes a product of its
     * own.
     */
    __device__ __forceinline__ bool has_large_scale() const {
        return FORMAT == TW_FORMAT_MXFP4 && scales > 128;
    }

    /* Pair `k` of octet `o` of an 8-bit piece, unscaled. */
    __device__ __forceinline__ float2 bytes_at(int o, int k) const {
        return floats_from_e4m3((&bits.x)[2 * o + k / 2], k % 2);
    }

    template <bool MAYBE_LARGE = true> __device__ __forceinline__ uint4 octet(int o) const {
        if constexpr (OCTETS == 1) {
            return bits;
        } else if constexpr (OCTETS == 2) {
            const auto pair = [&](int k) { return pair_from_floats(bytes_at(o, k)); };
            const uint4 values = {pair(0), pair(1), pair(2), pair(3)};
            return HAS_FACTOR ? values : octet_product(values, pair_from_e8m0(scales));
        } else {
            const uint4 tiny = tiny_octet_from_e2m1((&bits.x)[o]);
            if constexpr (FORMAT == TW_FORMAT_NVFP4) {
                const uint32_t both = pair_from_floats(floats_from_e4m3(scales, false));
                const auto raised = same_bits<nv_bfloat162>(pair_product(both, power_pair(118)));
                const nv_bfloat162 own = o < 2 ? __low2bfloat162(raised) : __high2bfloat162(raised);
                return octet_product(tiny, same_bits<uint32_t>(own));
            } else if constexpr (MAYBE_LARGE) {
                return octet_product(octet_product(tiny, power_pair(126)), pair_from_e8m0(scales));
            } else {
                return octet_product(tiny, power_pair((int)scales - 127 + 126));
            }
        }
    }

    /* `total` plus the product with OCTETS octets of x, in float32, less SHORTFALL. */
    template <typename X> __device__ __forceinline__ float dot(const uint4 x[], float total) const {
        float sum = 0;
#pragma unroll
        for (int o = 0; o < OCTETS; o++) {
            const uint4 w = octet(o), v = INTERLEAVED ? interleave_halves(x[o]) : x[o];
#pragma unroll
            for (int k = 0; k < OCTET / 2; k++) {
                const float2 a = OCTETS == 2 ? bytes_at(o, k) : widen<element>((&w.x)[k]);
                const float2 b = widen<X>((&v.x)[k]);
                sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
            }
        }
        const bool unscaled = FORMAT == TW_FORMAT_MXFP8;
        return fmaf(sum, unscaled ? widen<nv_bfloat16>(pair_from_e8m0(scales)).y : factor(), total);
    }
};

/* Calls the lambda template `use` with the format of a view that has_pieces as a constant. */
template <typename Use>
static __device__ __forceinline__ void with_format(tw_format format, Use use) {
    switch (format) {
#define CASE(FORMAT)                                                                               \
    case FORMAT:                                                                                   \
        return use.template operator()<FORMAT>()
        CASE(TW_FORMAT_FP16);
        CASE(TW_FORMAT_BF16);
        CASE(TW_FORMAT_BLOCK_FP8);
        CASE(TW_FORMAT_MXFP8);
        CASE(TW_FORMAT_MXFP4);
        CASE(TW_FORMAT_NVFP4);
#undef CASE
    default:
        __builtin_unreachable();
    }
}
