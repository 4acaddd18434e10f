/* Loading queries, keys and values into registers, and dequantising them. The tensor-core paths
 * need dense rows that consist of whole, aligned 16-byte fragments, or in q8_0 are aligned to
 * words. */
#pragma once

#include "cuda/attention/call.cuh"
#include "cuda/dequant/fragment.cuh"

#include "common/attention/kv_formats.h"

/* The format of rows that are MMA operands of the 16-bit type T as they stand. */
template <typename T>
constexpr tw_format OPERAND_FORMAT = std::is_same_v<T, half> ? TW_FORMAT_FP16 : TW_FORMAT_BF16;

static __device__ __forceinline__ tw_weight_row kv_row(const tw_head_rows &rows, tw_key_place at,
                                                       int head) {
    return {tw_head_at(&rows.values, at.page, at.row, head),
            tw_head_at(&rows.block_scales, at.page, at.row, head)};
}

/* Returns the row pointers that another lane holds. */
static __device__ __forceinline__ tw_weight_row row_of_lane(tw_weight_row row, int lane) {
    const auto pointer = [&](const char *x) {
        return (const char *)__shfl_sync(~0u, (uint64_t)x, lane);
    };
    return {pointer(row.values), pointer(row.scales)};
}

constexpr int LANE_COLUMNS = TW_ATTENTION_MAX_DIM / WARP;

/* Loads every 32nd column of a row, in any format and layout, with zeros past `dim`. In an aligned
 * row no load is behind a branch of its own, so all are in flight together. */
static __device__ __forceinline__ void
load_lane_columns(float (&to)[LANE_COLUMNS], const tw_head_rows &rows, tw_weight_row row, int dim) {
    const int64_t stride = rows.values.column_stride,
                  scale_stride = rows.block_scales.column_stride;
    const tw_format format = rows.format;
    /* Otherwise every format's offsets would stay in registers. */
    const int lane = (int)fresh_lane();
    const auto fill = [&](auto element) {
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            const int column = i * WARP + lane;
            const float x = element(min(column, dim - 1));
            to[i] = column < dim ? x : 0;
        }
    };
    const auto e4m3 = [](const char *at) { return floats_from_e4m3((uint8_t)*at, false).x; };
    if (format == TW_FORMAT_NVFP4)
        fill([&](int i) {
            return tw_from_e2m1((uint8_t)row.values[i / 2 * stride] >> i % 2 * 4 & 15) *
                   e4m3(&row.scales[i / 16 * scale_stride]);
        });
    else if (format == TW_FORMAT_Q8_0)
        fill([&](unsigned i) {
            const char *block = &row.values[i / TW_Q8_0_COLUMNS * TW_Q8_0_BYTES * stride];
            return widen<half>((uint8_t)block[0] | (uint8_t)block[stride] << 8).x *
                   (int8_t)block[(2 + i % TW_Q8_0_COLUMNS) * stride];
        });
    else if (format == TW_FORMAT_FP8)
        fill([&](int i) { return e4m3(&row.values[i * stride]); });
    else if ((uintptr_t)row.values & (format == TW_FORMAT_FP32 ? 3 : 1))
        fill([&](int i) { return load_float(&row.values[i * stride], rows.values.dtype); });
    else if (format == TW_FORMAT_FP32)
        fill([&](int i) { return *(const float *)&row.values[i * stride]; });
    else
        fill([&](int i) {
            return widen(fetched_vec4{{*(const uint16_t *)&row.values[i * stride]},
                                      format == TW_FORMAT_BF16 ? TW_BFLOAT16 : TW_FLOAT16})
                .x;
        });
}

static __device__ __forceinline__ uint4 halves_from_fp8(uint32_t low, uint32_t high) {
    return {halves_from_e4m3(low, false), halves_from_e4m3(low, true),
            halves_from_e4m3(high, false), halves_from_e4m3(high, true)};
}

/* Converts the 8 e2m1 of a word to float16, in the order 0 4 1 5 2 6 3 7, and multiplies them
 * alternately by the two e4m3 of `scales`. Placing the magnitude at the foot of the exponent field
 * makes a value 2^14 too small. The scale has room for 2^6 of that, and residual_scale() is the
 * other 2^8. The products are multiples of 2^-18, so float16 holds them exactly. */
static __device__ __forceinline__ uint4 halves_from_nvfp4(uint32_t eight, uint32_t scales) {
    constexpr uint32_t SIGNS = 0x80808080, VALUE = 0x8e008e00;
    const uint32_t even = select_bits(SIGNS, eight << 4, eight << 1),
                   odd = select_bits(SIGNS, eight, eight >> 3);
    const half2 raised =
        __hmul2(bit_cast<half2>(halves_from_e4m3(scales, false)), __float2half2_rn(0x1p6f));
    const auto pair = [&](uint32_t bits) {
        return bit_cast<uint32_t>(__hmul2(bit_cast<half2>(bits & VALUE), raised));
    };
    return {pair(even << 8), pair(odd << 8), pair(even), pair(odd)};
}

/* Converts 8 int8 to float16, and multiplies them alternately by the two float16 of `d`. A biased
 * code in the mantissa of 8 gives 9 + code / 2^7. So no product overflows, and residual_scale() is
 * that 2^7. */
static __device__ __forceinline__ uint4 halves_from_q8_0(uint32_t low, uint32_t high, uint32_t d) {
    const auto pair = [&](uint32_t four, uint32_t bytes) {
        const half2 biased = bit_cast<half2>(prmt(four ^ 0x80808080, 0x48484848, bytes));
        return bit_cast<uint32_t>(
            __hmul2(__hsub2(biased, __float2half2_rn(9)), bit_cast<half2>(d)));
    };
    return {pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342)};
}

/* The columns whose values take 16 bytes. */
template <tw_format FORMAT>
constexpr int KV_FRAGMENT_COLUMNS = 8 * FRAGMENT_BYTES / tw_layout_of(FORMAT).bits;

/* COLUMNS adjacent columns of a key or value: a weight fragment, or an aligned part of one. */
template <tw_format FORMAT, int COLUMNS = KV_FRAGMENT_COLUMNS<FORMAT>> struct kv_fragment {
    static constexpr int VEC8S = COLUMNS / VEC8, BYTES = tw_value_bytes(FORMAT, COLUMNS);
    using whole =
        std::conditional_t<BYTES == 16, uint4, std::conditional_t<BYTES == 8, uint2, uint32_t>>;
    using scales = std::conditional_t<COLUMNS == 32, uint16_t, uint8_t>;
    plain_fragment<FORMAT> fragment;

    /* Loads from global memory, or gives zeros unless the fragment `exists`. */
    __device__ __forceinline__ void load(tw_weight_row row, unsigned column, bool exists) {
        const whole bits = exists ? __ldca((const whole *)row.values + column / COLUMNS) : whole{};
        memcpy(&fragment.bits, &bits, BYTES);
        if constexpr (FORMAT == TW_FORMAT_NVFP4)
            fragment.scales = exists ? __ldca((const scales *)(row.scales + column / 16)) : 0;
    }

    /* Loads from shared memory. */
    __device__ __forceinline__ void read(tw_weight_row row, unsigned column) {
        const whole bits = ((const whole *)row.values)[column / COLUMNS];
        memcpy(&fragment.bits, &bits, BYTES);
        if constexpr (FORMAT == TW_FORMAT_NVFP4)
            fragment.scales = *(const scales *)(row.scales + column / 16);
    }

    __device__ __forceinline__ uint32_t word(int i) const { return (&fragment.bits.x)[i]; }

    /* Dequantises the o-th 8 columns, exactly but for residual_scale(). Their order is interleaved
     * if the format's is. */
    template <typename T> __device__ __forceinline__ uint4 vec8(int o) const {
        if constexpr (std::is_same_v<T, typename plain_fragment<FORMAT>::element>)
            return fragment.vec8(o);
        else if constexpr (FORMAT == TW_FORMAT_FP8)
            return halves_from_fp8(word(2 * o), word(2 * o + 1));
        else
            return halves_from_nvfp4(word(o), __byte_perm(fragment.scales, 0, o < 2 ? 0x00 : 0x11));
    }

    template <typename T> __device__ __forceinline__ uint4 vec8_in_order(int o) const {
        return fragment.INTERLEAVED ? separate_halves(vec8<T>(o)) : vec8<T>(o);
    }
};

/* In q8_0 the codes of every other block start in the middle of a word, so a fragment holds the
 * words that cover its codes. Its columns are rounded to float16, and then to T. */
template <int COLUMNS> struct kv_fragment<TW_FORMAT_Q8_0, COLUMNS> {
    static constexpr int VEC8S = COLUMNS / VEC8, WORDS = COLUMNS / 4;
    uint32_t words[WORDS + 1], d;
    bool is_aligned;

    template <typename Load>
    __device__ __forceinline__ void fetch(tw_weight_row row, unsigned column, Load load) {
        const unsigned block = column / TW_Q8_0_COLUMNS, first = block * TW_Q8_0_BYTES;
        const uint32_t *from =
            (const uint32_t *)row.values + (first + sizeof(half) + column % TW_Q8_0_COLUMNS) / 4;
        is_aligned = block % 2;
        d = load((const uint16_t *)(row.values + first));
#pragma unroll
        for (int i = 0; i <= WORDS; i++)
            words[i] = load(&from[i < WORDS ? i : WORDS - is_aligned]);
    }

    __device__ __forceinline__ void load(tw_weight_row row, unsigned column, bool exists) {
        fetch(row, column, [&](const auto *from) { return exists ? __ldca(from) : 0; });
    }

    __device__ __forceinline__ void read(tw_weight_row row, unsigned column) {
        fetch(row, column, [](const auto *from) { return *from; });
    }

    __device__ __forceinline__ uint32_t word(int i) const {
        return prmt(words[i], words[i + 1], is_aligned ? 0x3210 : 0x5432);
    }

    template <typename T> __device__ __forceinline__ uint4 vec8(int o) const {
        uint4 x = halves_from_q8_0(word(2 * o), word(2 * o + 1), prmt(d, d, 0x1010));
        if constexpr (!std::is_same_v<T, half>)
#pragma unroll
            for (int i = 0; i < 4; i++)
                (&x.x)[i] = bf16x2_from_floats(widen<half>((&x.x)[i]));
        return x;
    }

    template <typename T> __device__ __forceinline__ uint4 vec8_in_order(int o) const {
        return vec8<T>(o);
    }
};

/* A fragment that goes straight from registers into an MMA, which takes columns in any order. */
template <tw_format FORMAT, int COLUMNS, typename T>
struct kv_mma_fragment : kv_fragment<FORMAT, COLUMNS> {
    using kv_fragment<FORMAT, COLUMNS>::word;

    /* Returns the q-th four columns, each paired with the same column of `other`, as V^T needs. The
     * pairing comes before the dequantisation, where it takes fewer instructions. */
    __device__ __forceinline__ uint4 paired_with(const kv_mma_fragment &other, int q) const {
        const auto pick = [&](int i, uint32_t bytes) {
            return prmt(word(i), other.word(i), bytes);
        };
        if constexpr (FORMAT == TW_FORMAT_FP8) {
            return halves_from_fp8(pick(q, 0x5140), pick(q, 0x7362));
        } else if constexpr (FORMAT == TW_FORMAT_Q8_0) {
            return halves_from_q8_0(pick(q, 0x5140), pick(q, 0x7362),
                                    prmt(this->d, other.d, 0x5410));
        } else if constexpr (FORMAT == TW_FORMAT_NVFP4) {
            const auto &fragment = this->fragment;
            const uint32_t eight = pick(q / 2, q % 2 ? 0x7632 : 0x5410),
                           scales = __byte_perm(fragment.scales, other.fragment.scales,
                                                q < 4 ? 0x40 : 0x51);
            return std::is_same_v<T, half>
                       ? halves_from_nvfp4(eight, scales)
                       : vec8_mul(scaled_vec8_from_e2m1(eight), fragment.rebiased_scales(scales));
        } else {
            return {pick(2 * q, 0x5410), pick(2 * q, 0x7632), pick(2 * q + 1, 0x5410),
                    pick(2 * q + 1, 0x7632)};
        }
    }
};

/* The factor that dequantised keys and values still have to be multiplied by. */
static __device__ __forceinline__ float residual_scale(tw_format format) {
    return format == TW_FORMAT_NVFP4  ? plain_fragment<TW_FORMAT_NVFP4>::POST_SCALE
           : format == TW_FORMAT_Q8_0 ? 0x1p7f
                                      : 1;
}

static __device__ __forceinline__ uint4 load_query_vec8(const char *row, tw_format format,
                                                        int column, bool exists) {
    uint4 w = {};
    if (exists && format == TW_FORMAT_FP8)
        *(uint2 *)&w = *(const uint2 *)(row + column);
    if (exists && format != TW_FORMAT_FP8)
        w = *(const uint4 *)(row + 2 * column);
    return w;
}

/* Widens FP8 queries to T. Other dtypes are returned as they are. */
template <typename T>
static __device__ __forceinline__ uint4 widen_query_vec8(uint4 fetched, tw_format format) {
    uint4 w = fetched;
    if (format == TW_FORMAT_FP8) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 x = floats_from_e4m3(i < 2 ? fetched.x : fetched.y, i % 2);
            (&w.x)[i] = narrow<T>(x.x, x.y);
        }
    }
    return w;
}
