/* Weights from shared memory to the tensor cores' left operand. A step is some columns of a row, as
 * they are stored, and then their scales. Weights are tw_weight_at, rounded once to bfloat16. */
#pragma once

#include "cuda/pairs.cuh"
#include "cuda/product/product.cuh"

struct step_layout {
    int shift, columns; /* 1 << shift */
    int value_bytes, scale_bytes;
    bool has_one_scale;
    int alignment; /* Of a row's steps. Copies start at the multiple of 16 before. */
    int copied_bytes;
    int pitch; /* An odd multiple of 16, which puts 8 rows in different banks. */
};

TW_CONSTANT step_layout step_layout_of(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    step_layout s = {layout.bits == 16 ? 6 : layout.bits == 8 ? 7 : 8};
    s.columns = 1 << s.shift;
    s.has_one_scale = layout.block_columns == s.columns;
    s.value_bytes = (int)tw_value_bytes(format, s.columns);
    s.scale_bytes = layout.scales == TW_DTYPE_NONE
                        ? 0
                        : (int)tw_dtype_bytes(layout.scales) * s.columns / layout.block_columns;
    s.alignment = layout.block_bytes ? layout.block_bytes & -layout.block_bytes : 16;
    s.copied_bytes = (int)tw_round_up(s.value_bytes + 16 - s.alignment, 16);
    s.pitch = 16 * (int)(tw_ceil_div(s.copied_bytes + s.scale_bytes, 16) | 1);
    return s;
}

template <tw_format FORMAT>
using operand_of = std::conditional_t<FORMAT == TW_FORMAT_FP16, half, nv_bfloat16>;

/* A byte in the mantissa of BASE is BASE + byte. One multiply-add then removes BASE and scales. */
template <int BASE> static __device__ __forceinline__ float byte_plus(uint32_t word, int byte) {
    static_assert(BASE == 128 || BASE == 32768, "128 has room for 7 bits");
    return __uint_as_float(BASE == 128 ? pick_bytes(word, 0x43000000, 0x7044 | byte << 8)
                                       : pick_bytes(word, 0x47000000, 0x7404 | byte << 4));
}

/* scale (byte - BIAS) - min, for two bytes of a word. */
template <int BASE, int BIAS>
static __device__ __forceinline__ uint32_t scaled_pair(uint32_t word, int first, int second,
                                                       float scale, float min = 0) {
    const float offset = fmaf(scale, -(BASE + BIAS), -min);
    return pair_from_floats({fmaf(byte_plus<BASE>(word, first), scale, offset),
                             fmaf(byte_plus<BASE>(word, second), scale, offset)});
}

/* 128 plus IQ4_XS's entries for 4 nibbles. */
static __device__ __forceinline__ uint32_t look_up_iq4(uint32_t nibbles) {
    constexpr int8_t table[] = TW_IQ4_XS_TABLE;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        words[i / 4] |= (uint32_t)(table[i] + 128) << i % 4 * 8;
    const uint32_t within = nibbles & 0x7777;
    return pick_bytes(pick_bytes(words[0], words[1], within),
                      pick_bytes(words[2], words[3], within), 0x3210 | (nibbles >> 1 & 0x4444));
}

/* Lane 4 g + q's part of one row's step. Of each 16 columns it has 2 q, 2 q + 1, 2 q + 8 and
 * 2 q + 9. Loads are of 16 bits, which every format is aligned to. */
template <tw_format FORMAT> struct row_step {
    static constexpr bool HAS_MINS = tw_gguf_has_mins(FORMAT);

    const char *values, *scales;
    unsigned q;
    uint4 factors; /* Of 8 groups, a byte each: the scales, and then the mins. */
    float d, dmin;

    __device__ __forceinline__ row_step(const char *values, const char *scales, unsigned q)
        : values(values), scales(scales), q(q) {
        const auto open = [&](uint32_t halves, uint64_t first, uint64_t second) {
            d = widen<half>(halves).x;
            dmin = widen<half>(halves).y;
            factors = opaque(
                same_bits<uint4>(ulonglong2{first, second})); /* Or it is redone byte by byte. */
        };
        if constexpr (HAS_MINS) {
            const uint4 header = *(const uint4 *)values;
            const tw_gguf_block block = {(const char *)&header, 1};
            open(header.x, tw_k_quant_factors(block, 0), tw_k_quant_factors(block, 1));
        } else if constexpr (FORMAT == TW_FORMAT_IQ4_XS) {
            const uint2 header = *(const uint2 *)values;
            open(header.x, tw_iq4_xs_scales({(const char *)&header, 1}), 0);
        } else if constexpr (FORMAT == TW_FORMAT_Q6_K) {
            d = *(const half *)(values + tw_gguf_d_at(FORMAT));
        }
    }

    /* The lane's first (0) or second (1) pair of the 16 bytes at `byte`. */
    __device__ __forceinline__ uint32_t two_bytes(int byte, int second) const {
        return ((const uint16_t *)values + q)[byte / 2 + 4 * second];
    }

    __device__ __forceinline__ uint32_t four_bytes(int byte) const {
        return two_bytes(byte, 0) + two_bytes(byte, 1) * 0x10000;
    }

    /* Bits of a GGUF field, moved to position `to` of each byte. */
    __device__ __forceinline__ uint32_t field(tw_gguf_field f, int bits, int to) const {
        const uint32_t x = four_bytes(f.byte);
        return __funnelshift_r(x, x, f.shift - to) & (((1u << bits) - 1) << to) * 0x01010101;
    }

    template <int BIAS>
    static __device__ __forceinline__ float factor(uint32_t first, uint32_t second, unsigned group,
                                                   float times) {
        return fmaf(byte_plus<128>(group < 4 ? first : second, group % 4), times,
                    -(128 + BIAS) * times);
    }

    __device__ __forceinline__ uint2 gguf_pairs(int column) const {
        const tw_gguf_field low = tw_gguf_low_bits(FORMAT, column),
                            high = tw_gguf_high_bits(FORMAT, column);
        const int group = column / 32;
        if constexpr (FORMAT == TW_FORMAT_Q8_0) {
            const int start = (int)tw_value_bytes(FORMAT, column);
            const float scale = *(const half *)(values + start);
            const uint32_t bytes =
                four_bytes(start + tw_gguf_low_bits(FORMAT, column % 32).byte) ^ 0x80808080;
            return {scaled_pair<32768, 128>(bytes, 0, 1, scale),
                    scaled_pair<32768, 128>(bytes, 2, 3, scale)};
        } else if constexpr (FORMAT == TW_FORMAT_IQ4_XS) {
            const float scale = factor<TW_IQ4_XS_SCALE_BIAS>(factors.x, factors.y, group, d);
            const int nibble = low.shift / 4;
            return {scaled_pair<32768, 128>(look_up_iq4(two_bytes(low.byte, 0)), nibble, nibble + 2,
                                            scale),
                    scaled_pair<32768, 128>(look_up_iq4(two_bytes(low.byte, 1)), nibble, nibble + 2,
                                            scale)};
        } else if constexpr (FORMAT == TW_FORMAT_Q6_K) {
            const float scale = d * (float)(int8_t)values[TW_Q6_K_SCALES_AT + column / 16];
            const uint32_t bytes = field(low, 4, 0) | field(high, 2, 4);
            return {scaled_pair<128, TW_Q6_K_BIAS>(bytes, 0, 1, scale),
                    scaled_pair<128, TW_Q6_K_BIAS>(bytes, 2, 3, scale)};
        } else {
            const float scale = factor<0>(factors.x, factors.y, group, d),
                        min = factor<0>(factors.z, factors.w, group, dmin);
            const uint32_t bytes =
                field(low, 4, 0) | (FORMAT == TW_FORMAT_Q5_K ? field(high, 1, 4) : 0);
            return {scaled_pair<128, 0>(bytes, 0, 1, scale, min),
                    scaled_pair<128, 0>(bytes, 2, 3, scale, min)};
        }
    }

    __device__ __forceinline__ uint32_t fp8_pair(int column, int second) const {
        const float scale =
            FORMAT == TW_FORMAT_BLOCK_FP8
                ? *(const float *)scales
                : widen<nv_bfloat16>(pair_from_e8m0((uint8_t)scales[column / 32])).y;
        const float2 w = floats_from_e4m3(two_bytes(column, second), false);
        return pair_from_floats({w.x * scale, w.y * scale});
    }

    /* The products spread a byte's nibbles over the halves, and then put each one's sign at the top
     * and its other bits at the foot of the exponent. That lacks 2^126. */
    __device__ __forceinline__ uint32_t fp4_pair(int column, int second) const {
        const uint32_t byte = (uint8_t)(values + q)[column / 2 + 4 * second];
        const uint32_t tiny = (byte * 0x1001 & 0x000f000f) * 0x1040 & 0x81c081c0;
        const uint32_t code = (uint8_t)scales[column / tw_layout_of(FORMAT).block_columns];
        return pair_product(pair_product(tiny, power_pair(126)),
                            FORMAT == TW_FORMAT_MXFP4
                                ? pair_from_e8m0(code)
                                : pair_from_floats(floats_from_e4m3(code * 0x0101, false)));
    }

    /* Of the 16 columns from `column`. */
    __device__ __forceinline__ uint2 pairs(int column) const {
        if constexpr (tw_layout_of(FORMAT).block_bytes)
            return gguf_pairs(column);
        else if constexpr (tw_layout_of(FORMAT).bits == 8)
            return {fp8_pair(column, 0), fp8_pair(column, 1)};
        else
            return {fp4_pair(column, 0), fp4_pair(column, 1)};
    }
};

/* Calls the lambda template `use` with a format that has steps, as a constant. */
template <typename Use>
static __device__ __forceinline__ void with_streamed_format(tw_format format, Use use) {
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
        CASE(TW_FORMAT_Q8_0);
        CASE(TW_FORMAT_Q4_K);
        CASE(TW_FORMAT_Q5_K);
        CASE(TW_FORMAT_Q6_K);
        CASE(TW_FORMAT_IQ4_XS);
#undef CASE
    default:
        __builtin_unreachable();
    }
}
