/* Dequantises weights from shared memory into A fragments for mma.sync and wgmma, in the tiled
 * GEMM. A K tile is 64, 128 or 256 columns of a row as they are stored, and their scales. Each
 * weight is tw_weight_at, rounded once to bfloat16. */
#pragma once

#include "cuda/dequant/fragment.cuh"
#include "cuda/dequant/k_tile_shift.h"

struct k_tile_layout {
    int shift, columns; /* columns is 1 << shift. */
    int value_bytes, scale_bytes;
    bool has_one_scale;
    int alignment; /* Of a K tile's first byte. Copies start at the multiple of 16 at or before it.
                    */
    int copied_bytes;
    /* To avoid bank conflicts among 8 rows, shared memory either has the 128-byte swizzle of
     * `wgmma_descriptor`, or a pitch that is an odd multiple of 16. */
    bool is_swizzled;
    int pitch;
};

TW_CONSTANT k_tile_layout k_tile_layout_of(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    k_tile_layout s = {tw_k_tile_shift(format)};
    s.columns = 1 << s.shift;
    s.has_one_scale = layout.block_columns == s.columns;
    s.value_bytes = (int)tw_value_bytes(format, s.columns);
    /* The scales of a grouped format are read from global memory. */
    s.scale_bytes = layout.scales == TW_DTYPE_NONE || layout.grouped
                        ? 0
                        : (int)tw_dtype_bytes(layout.scales) * s.columns / layout.block_columns;
    s.alignment = tw_is_gguf(format) ? gguf_alignment(format) : 16;
    s.copied_bytes = (int)tw_round_up(s.value_bytes + 16 - s.alignment, 16);
    s.is_swizzled = s.copied_bytes == 128 && layout.cuda == TW_CUDA_FUSED;
    s.pitch = s.is_swizzled ? 128 : s.copied_bytes | 16;
    return s;
}

/* Lane 4 g + q's part of one row's K tile. Of each 16 columns it has 2 q, 2 q + 1, 2 q + 8 and 2 q
 * + 9, as an A fragment does. Loads are 16 bits wide, since that is the alignment that every format
 * has. */
template <tw_format FORMAT> struct k_tile_row {
    static_assert(tw_is_gguf(FORMAT) || has_plain_dequantiser(FORMAT));
    static constexpr tw_dtype VALUES = tw_layout_of(FORMAT).values,
                              SCALES = tw_layout_of(FORMAT).scales;
    static constexpr int BLOCK = tw_layout_of(FORMAT).block_columns;
    /* A K tile that is a single GGUF block unpacks its header once. */
    static constexpr bool IS_ONE_BLOCK =
        tw_is_gguf(FORMAT) && BLOCK == k_tile_layout_of(FORMAT).columns;
    static_assert(k_tile_layout_of(FORMAT).columns % BLOCK == 0);
    static_assert(!tw_is_gguf(FORMAT) || !k_tile_layout_of(FORMAT).is_swizzled,
                  "headers are read unswizzled");

    struct no_header {
        __device__ no_header(const char *) {}
    };

    const char *values, *scales;
    unsigned q, swizzle; /* `swizzle` is XORed into byte offsets. */
    std::conditional_t<IS_ONE_BLOCK, gguf_header<FORMAT>, no_header> header = values;

    /* The lane's first (0) or second (1) pair of the 16 bytes at `byte`. */
    __device__ __forceinline__ uint32_t two_bytes(int byte, int second) const {
        return ((const uint16_t *)(values + (byte ^ swizzle)) + q)[4 * second];
    }

    __device__ __forceinline__ uint2 gguf_pairs(const gguf_header<FORMAT> &own, int column) const {
        const int start = (int)tw_value_bytes(FORMAT, column);
        const uint32_t codes = gguf_codes<FORMAT>(column % BLOCK, [&](int byte) {
            return two_bytes(start + byte, 0) + two_bytes(start + byte, 1) * 0x10000;
        });
        return pairs_from_floats(
            gguf_weights<FORMAT>(codes, own.scale(column % BLOCK), own.min(column % BLOCK)));
    }

    __device__ __forceinline__ uint32_t byte_pair(int column, int second) const {
        if constexpr (VALUES == TW_INT8)
            return bf16x2_from_int8(two_bytes(column, second), false);
        const float scale =
            SCALES == TW_DTYPE_NONE ? 1
            : SCALES == TW_FLOAT32
                ? *(const float *)scales
                : widen<nv_bfloat16>(bf16x2_from_e8m0((uint8_t)scales[column / BLOCK])).y;
        const float2 w = floats_from_e4m3(two_bytes(column, second), false);
        return bf16x2_from_floats({w.x * scale, w.y * scale});
    }

    /* The first multiplication spreads a byte's nibbles over the two halves. The second puts each
     * one's sign in the top bit, and its other bits at the bottom of the exponent. The result is
     * 2^126 too small. */
    __device__ __forceinline__ uint32_t fp4_pair(int column, int second) const {
        const uint32_t byte =
            (uint8_t)(values + (column / 32 * 16 ^ swizzle) + q)[column / 2 % 16 + 4 * second];
        const uint32_t unbiased = (byte * 0x1001 & 0x000f000f) * 0x1040 & 0x81c081c0;
        const uint32_t code = (uint8_t)scales[column / BLOCK];
        return bf16x2_mul(bf16x2_mul(unbiased, bf16x2_pow2(126)),
                          SCALES == TW_FLOAT8_E8M0
                              ? bf16x2_from_e8m0(code)
                              : bf16x2_from_floats(floats_from_e4m3(code * 0x0101, false)));
    }

    /* The lane's two bfloat16 pairs among the 16 columns from `column`. */
    __device__ __forceinline__ uint2 pairs(int column) const {
        if constexpr (IS_ONE_BLOCK)
            return gguf_pairs(header, column);
        else if constexpr (tw_is_gguf(FORMAT))
            return gguf_pairs(values + tw_value_bytes(FORMAT, column), column);
        else if constexpr (tw_layout_of(FORMAT).bits == 8)
            return {byte_pair(column, 0), byte_pair(column, 1)};
        else
            return {fp4_pair(column, 0), fp4_pair(column, 1)};
    }
};
