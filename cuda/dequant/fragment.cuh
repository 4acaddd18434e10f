/* Weight fragments: the part of a row that one thread loads and dequantises in registers, for the
 * GEMV, warp decode and quantised KV caches. A plain fragment is 16 bytes of values and their
 * scales, and gguf_fragment.cuh has the same interface for GGUF. vec8() gives eight 16-bit floats
 * for mma.sync, and dot() gives a float32 dot product.
 *
 * Plain fragments dequantise exactly. An e4m3 or e2m1 value times a power of two, and an e2m1 times
 * an e4m3, fit bfloat16's 8 significant bits. float32 scales do not, so they are applied to the
 * accumulators. */
#pragma once

#include "cuda/backend.cuh"
#include "cuda/dequant/gguf_fragment.cuh"

constexpr int FRAGMENT_BYTES = 16;

TW_CONSTANT int fragment_columns(tw_format format) {
    return tw_is_gguf(format) ? 16 : FRAGMENT_BYTES * 8 / tw_layout_of(format).bits;
}

TW_CONSTANT int fragment_scale_bytes(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    return tw_dtype_bytes(layout.scales) *
           tw_ceil_div(fragment_columns(format), layout.block_columns);
}

/* Whether the format's vec8s come in the order that interleave_halves gives. */
TW_CONSTANT bool is_interleaved(tw_format format) {
    return tw_layout_of(format).values == TW_FLOAT4_E2M1_X2;
}

/* Whether the format has fragments, and each row is a whole number of aligned ones. */
static inline bool has_fragments(const tw_weight_view &view) {
    const tw_format_layout layout = tw_layout_of(view.format);
    const auto aligned = [](tw_weight_plane plane, int64_t bytes) {
        return !plane.data ||
               ((intptr_t)plane.data | plane.expert_stride | plane.row_stride) % bytes == 0;
    };
    return layout.cuda == TW_CUDA_FUSED && view.columns % fragment_columns(view.format) == 0 &&
           view.values.column_stride == tw_dtype_bytes(layout.values) &&
           (!view.scales.data || view.scales.column_stride == tw_dtype_bytes(layout.scales) ||
            view.columns <= layout.block_columns) &&
           aligned(view.values,
                   tw_is_gguf(view.format) ? gguf_alignment(view.format) : FRAGMENT_BYTES) &&
           aligned(view.scales, fragment_scale_bytes(view.format)) &&
           aligned(view.row_scales, sizeof(float));
}

/* tw_row_scale for a view that has_fragments. `format` is the view's. */
static __device__ __forceinline__ float row_scale(const tw_weight_view &view, tw_format format,
                                                  int expert, int row) {
    if (!tw_has_row_scales(format) && (!tw_layout_of(format).tensor_scale || !view.row_scales.data))
        return 1;
    return __ldca(
        (const float *)tw_row_scale_at(&view, expert, tw_has_row_scales(format) ? row : 0));
}

/* The pairs of value and scale dtypes that plain_fragment and k_tile_row dequantise. Their last
 * branches rely on this list. */
TW_TRAIT bool has_plain_dequantiser(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    const bool e4m3 = layout.values == TW_FLOAT8_E4M3, e2m1 = layout.values == TW_FLOAT4_E2M1_X2;
    const auto blocks_are = [&](int rows, int columns) {
        return layout.block_rows == rows && layout.block_columns == columns;
    };
    return layout.scales == TW_DTYPE_NONE
               ? e4m3 || layout.values == TW_INT8 || layout.values == TW_FLOAT16 ||
                     layout.values == TW_BFLOAT16
           : layout.scales == TW_FLOAT32 ? e4m3 && blocks_are(128, 128)
           : layout.scales == TW_FLOAT8_E8M0
               ? (e4m3 || e2m1) && blocks_are(1, 32)
               : layout.scales == TW_FLOAT8_E4M3 && e2m1 && blocks_are(1, 16);
}

template <tw_format FORMAT>
using operand_of = std::conditional_t<tw_layout_of(FORMAT).values == TW_FLOAT16, half, nv_bfloat16>;

/* A weight is its value in vec8(), times factor(), times POST_SCALE, times row_scale(). */
template <tw_format FORMAT> struct plain_fragment {
    static_assert(has_plain_dequantiser(FORMAT));
    using element = operand_of<FORMAT>;
    static constexpr tw_dtype VALUES = tw_layout_of(FORMAT).values,
                              SCALES = tw_layout_of(FORMAT).scales;
    static constexpr int COLUMNS = fragment_columns(FORMAT), VEC8S = COLUMNS / VEC8;
    static constexpr int SCALE_BYTES = fragment_scale_bytes(FORMAT);
    /* The consecutive fragments that share a scale. */
    static constexpr int SHARING = tw_ceil_div(tw_layout_of(FORMAT).block_columns, COLUMNS);
    static constexpr bool HAS_FACTOR = SCALE_BYTES == sizeof(float);
    static constexpr bool INTERLEAVED = is_interleaved(FORMAT);
    static constexpr float POST_SCALE = SCALES == TW_FLOAT8_E4M3 ? 0x1p8f : 1;
    static constexpr bool MAY_HAVE_LARGE_SCALE =
        VALUES == TW_FLOAT4_E2M1_X2 && SCALES == TW_FLOAT8_E8M0;

    uint4 bits;
    uint32_t scales;

    /* Advances a row by some fragments. Scales advance by whole blocks, so a second skip is correct
     * only if it is also by whole blocks, or stays within one. */
    static __device__ __forceinline__ tw_weight_row skip(tw_weight_row row, unsigned fragments) {
        return {row.values + fragments * FRAGMENT_BYTES,
                row.scales + fragments / SHARING * SCALE_BYTES};
    }

    static __device__ __forceinline__ void prefetch(tw_weight_row row) {
        prefetch_to_l2(row.values);
        if (SCALE_BYTES)
            prefetch_to_l2(row.scales);
    }

    __device__ __forceinline__ void load_scales(tw_weight_row row) {
        scales = SCALE_BYTES == 4   ? *(const uint32_t *)row.scales
                 : SCALE_BYTES == 2 ? *(const uint16_t *)row.scales
                 : SCALE_BYTES == 1 ? *(const uint8_t *)row.scales
                                    : 0;
    }

    __device__ __forceinline__ void load(tw_weight_row row) {
        bits = load_once((const uint4 *)row.values);
        load_scales(row);
    }

    /* Loads from shared memory. */
    __device__ __forceinline__ void read(tw_weight_row row) {
        bits = *(const uint4 *)row.values;
        load_scales(row);
    }

    __device__ __forceinline__ float factor() const {
        return HAS_FACTOR ? __uint_as_float(scales) : 1;
    }

    /* e2m1 bits placed in a bfloat16 are 2^126 too small, and that factor is folded into the scale.
     * An e4m3 scale has room for all of it but POST_SCALE. An e8m0 scale has room unless it is
     * above 2, and then the 2^126 needs a multiplication of its own. */
    __device__ __forceinline__ bool has_large_scale() const {
        return MAY_HAVE_LARGE_SCALE && scales > 128;
    }

    static __device__ __forceinline__ uint32_t rebiased_scales(uint32_t two_e4m3) {
        return bf16x2_mul(bf16x2_from_floats(floats_from_e4m3(two_e4m3, false)), bf16x2_pow2(118));
    }

    /* Pair `k` of vec8 `o` of an 8-bit fragment, unscaled. */
    __device__ __forceinline__ float2 bytes_at(int o, int k) const {
        const uint32_t four = (&bits.x)[2 * o + k / 2];
        return VALUES == TW_INT8 ? widen<nv_bfloat16>(bf16x2_from_int8(four, k % 2))
                                 : floats_from_e4m3(four, k % 2);
    }

    template <bool MAYBE_LARGE = true> __device__ __forceinline__ uint4 vec8(int o) const {
        if constexpr (VEC8S == 1) {
            return bits;
        } else if constexpr (VEC8S == 2) {
            const auto pair = [&](int k) {
                return VALUES == TW_INT8 ? bf16x2_from_int8((&bits.x)[2 * o + k / 2], k % 2)
                                         : bf16x2_from_floats(bytes_at(o, k));
            };
            const uint4 values = {pair(0), pair(1), pair(2), pair(3)};
            return SCALES == TW_FLOAT8_E8M0 ? vec8_mul(values, bf16x2_from_e8m0(scales)) : values;
        } else {
            const uint4 unbiased = scaled_vec8_from_e2m1((&bits.x)[o]);
            if constexpr (SCALES == TW_FLOAT8_E4M3) {
                const auto rebiased = bit_cast<nv_bfloat162>(rebiased_scales(scales));
                const nv_bfloat162 own =
                    o < 2 ? __low2bfloat162(rebiased) : __high2bfloat162(rebiased);
                return vec8_mul(unbiased, bit_cast<uint32_t>(own));
            } else if constexpr (MAYBE_LARGE) {
                return vec8_mul(vec8_mul(unbiased, bf16x2_pow2(126)), bf16x2_from_e8m0(scales));
            } else {
                return vec8_mul(unbiased, bf16x2_pow2((int)scales - 127 + 126));
            }
        }
    }

    /* Returns `total` plus the float32 dot product with VEC8S vec8s of x, without POST_SCALE. */
    template <typename X> __device__ __forceinline__ float dot(const uint4 x[], float total) const {
        float sum = 0;
#pragma unroll
        for (int o = 0; o < VEC8S; o++) {
            const uint4 w = vec8(o), v = INTERLEAVED ? interleave_halves(x[o]) : x[o];
#pragma unroll
            for (int k = 0; k < VEC8 / 2; k++) {
                const float2 a = VEC8S == 2 ? bytes_at(o, k) : widen<element>((&w.x)[k]);
                const float2 b = widen<X>((&v.x)[k]);
                sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
            }
        }
        const bool unscaled = VALUES == TW_FLOAT8_E4M3 && SCALES == TW_FLOAT8_E8M0;
        return fmaf(sum, unscaled ? widen<nv_bfloat16>(bf16x2_from_e8m0(scales)).y : factor(),
                    total);
    }
};

template <tw_format FORMAT>
using weight_fragment =
    std::conditional_t<tw_is_gguf(FORMAT), gguf_fragment<FORMAT>, plain_fragment<FORMAT>>;

/* Calls the lambda template `use` with the format as a constant. It must be TW_CUDA_FUSED, which
 * has_fragments and tw_cuda_operands check on the host. */
template <typename Use>
static __device__ __forceinline__ void with_format(tw_format format, Use use) {
    switch (format) {
#define CASE_GENERAL(FORMAT)
#define CASE_UNPACKED(FORMAT)
#define CASE_FUSED(FORMAT)                                                                         \
    case FORMAT:                                                                                   \
        return use.template operator()<FORMAT>();
#define CASE(A, FORMAT, CPU, CUDA, ...) CASE_##CUDA(FORMAT)
        TW_FORMATS(CASE, )
#undef CASE
#undef CASE_FUSED
#undef CASE_UNPACKED
#undef CASE_GENERAL
    default:
        __builtin_unreachable();
    }
}
