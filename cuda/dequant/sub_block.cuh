/* Unpacks a sub-block, 32 consecutive weights of a row, to a byte each and their factors. One
 * thread does that alone, from global or shared memory, so it reads each scale and each grid entry
 * once. It takes int4 and every GGUF format, and is driven by their traits.
 *
 * Whatever follows the unpacking is the same for all formats. So a kernel needs only one main loop,
 * with a switch in it, and a format adds about a hundred instructions to the library. */
#pragma once

#include "cuda/dequant/gguf.cuh"

constexpr int SUB_BLOCK = 32, SUB_BLOCK_WORDS = SUB_BLOCK / 4;
constexpr uint32_t EACH_BYTE = 0x01010101, LOW_NIBBLES = 15 * EACH_BYTE;

/* A weight is scale (code - zero) - min, with a scale and a min for each 16. */
struct sub_block {
    uint32_t
        codes[SUB_BLOCK_WORDS]; /* Unsigned bytes, which are under 128 unless has_wide_codes. */
    float scales[2], mins[2];
    int zero;
};

TW_TRAIT bool has_wide_codes(tw_format format) {
    return tw_layout_of(format).codes == TW_CODES_IQ4 ||
           tw_layout_of(format).codes == TW_CODES_INT8;
}

/* Whether the halves of a sub-block differ in their factors. */
TW_TRAIT bool has_two_scales(tw_format format) {
    return tw_is_gguf(format) &&
           (tw_d_columns(format) == 16 || tw_layout_of(format).groups.columns == 16);
}

/* A row of weights from sub-block `first` on, which starts a block. `values` points there, perhaps
 * in a copy, and the view gives everything else. */
struct packed_row {
    const char *values;
    const tw_weight_view *view;
    int expert, row;
    unsigned first;
};

/* What unpacking a row needs of its view. A loop can keep this in registers, where it would have to
 * load each field of a view that differs from lane to lane. */
struct row_tables {
    const char *grid;
    const char *scales, *zeros; /* These and the rest are int4's. `zeros` may be NULL. */
    int scale_stride, zero_stride;
    tw_dtype scale_dtype;
    unsigned last; /* The row's last sub-block. */
    float groups_per_sub_block;

    __device__ __forceinline__ explicit row_tables(const packed_row &from) {
        const tw_weight_view &view = *from.view;
        const tw_weight_row row = tw_weight_row_at(&view, TW_FORMAT_INT4, from.expert, from.row);
        grid = view.grid.data, scales = row.scales, zeros = row.zeros;
        scale_stride = (int)view.scales.column_stride, zero_stride = (int)view.zeros.column_stride;
        scale_dtype = view.scale_dtype;
        last = (unsigned)view.columns / SUB_BLOCK - 1;
        groups_per_sub_block = fast_reciprocal((float)((unsigned)view.group_columns / SUB_BLOCK));
    }

    /* The group of a sub-block, or the last group if the row ends before it. The half keeps the
     * quotient clear of whole numbers by more than its error. */
    __device__ __forceinline__ int64_t group_of(unsigned number) const {
        return (int)(((float)min(number, last) + 0.5f) * groups_per_sub_block);
    }
};

/* Whether the format is GGUF's or int4, and the view is dense and aligned where it must be. */
static inline bool can_unpack(const tw_weight_view &view) {
    const auto aligned = [](tw_weight_plane plane, int64_t bytes) {
        return ((intptr_t)plane.data | plane.expert_stride | plane.row_stride) % bytes == 0;
    };
    if (!tw_has_integer_codes(view.format) || view.values.column_stride != 1)
        return false;
    if (!tw_is_gguf(view.format))
        return aligned(view.values, SUB_BLOCK / 2) && aligned(view.scales, 2) &&
               view.scales.column_stride == (int)view.scales.column_stride &&
               view.zeros.column_stride == (int)view.zeros.column_stride;
    const int width = tw_grid_of(view.format).width;
    return aligned(view.values, gguf_alignment(view.format)) &&
           (!width || (view.grid.entry_stride == width && view.grid.stride == 1 &&
                       (intptr_t)view.grid.data % width == 0));
}

/* Reads WORDS words from a multiple of ALIGNMENT, and shifts them right by `shift`, which is under
 * 8. What is shifted into the top of a word is undefined. Loads are never narrower than a word, so
 * they may touch other bytes of the first and the last aligned word. */
template <int ALIGNMENT, int WORDS>
static __device__ __forceinline__ void read_words(uint32_t (&words)[WORDS], const char *from,
                                                  unsigned shift = 0) {
    if constexpr (ALIGNMENT >= 4) {
        struct alignas(ALIGNMENT < 4 * WORDS ? ALIGNMENT : 4 * WORDS) vector {
            uint32_t words[WORDS];
        };
        const vector all = *(const vector *)from;
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            words[i] = all.words[i] >> shift;
    } else {
        const unsigned lead = (uintptr_t)from & 3;
        const uint32_t *aligned = (const uint32_t *)(from - lead);
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            words[i] = __funnelshift_r(aligned[i], i + 1 < WORDS || lead ? aligned[i + 1] : 0,
                                       8 * lead + shift);
    }
}

static __device__ __forceinline__ uint32_t read_16_bits(const char *from) {
    return *(const uint16_t *)from;
}

static __device__ __forceinline__ uint32_t byte_of(uint32_t word, int byte) {
    return prmt(word, 0, 0x4440 | byte);
}

/* Moves bit i of a number under 128 to the lowest bit of byte i, for i from 0 to 3. */
static __device__ __forceinline__ uint32_t bits_to_bytes(uint32_t bits) {
    return bits * 0x00204081 & EACH_BYTE;
}

/* The bits that a plane holds of sub-block `part` of a block, at the bottom of a byte each. */
template <tw_format FORMAT, bool HIGH>
static __device__ __forceinline__ void read_plane(uint32_t (&codes)[SUB_BLOCK_WORDS],
                                                  const char *block, unsigned part) {
    constexpr tw_bit_plane PLANE = HIGH ? tw_layout_of(FORMAT).high : tw_layout_of(FORMAT).low;
    constexpr int WORDS = PLANE.width < SUB_BLOCK ? PLANE.bits : SUB_BLOCK_WORDS,
                  OFFSETS = PLANE.at | 4 * WORDS | gguf_alignment(FORMAT);
    __builtin_assume(part < 8);
    const tw_gguf_field first = tw_field_at(PLANE, SUB_BLOCK * part);
    uint32_t words[WORDS];
    read_words<OFFSETS & -OFFSETS>(words, block + first.byte, first.shift);
#pragma unroll
    for (int i = 0; i < SUB_BLOCK_WORDS; i++) {
        if constexpr (PLANE.width == 1) {
            static_assert(PLANE.bits == 1);
            codes[i] = bits_to_bytes(byte_of(words[0] >> i % 2 * 4 & LOW_NIBBLES, i / 2));
        } else {
            const tw_gguf_field own = tw_field_at({0, PLANE.bits, PLANE.width}, 4 * i);
            codes[i] = words[own.byte / 4] >> own.shift & ((1 << PLANE.bits) - 1) * EACH_BYTE;
        }
    }
}

constexpr int E2M1_ZERO = 12;

/* As look_up_iq4, for twice the e2m1 values plus E2M1_ZERO. */
static __device__ __forceinline__ uint2 look_up_e2m1(uint32_t word) {
    const auto four = [](uint32_t nibbles) { /* Those with the top bit set give 0. */
                                             return prmt(0x03020100 | threadIdx.z, 0x0c080604,
                                                         nibbles);
    };
    const uint32_t negated = word ^ 0x88888888;
    return {E2M1_ZERO * EACH_BYTE + four(word) - four(negated),
            E2M1_ZERO * EACH_BYTE + four(word >> 16) - four(negated >> 16)};
}

template <tw_format FORMAT>
static __device__ __forceinline__ void unpack_codebook(sub_block &s, const char *block,
                                                       unsigned part) {
    constexpr tw_bit_plane LOW = tw_layout_of(FORMAT).low;
    constexpr int OFFSETS = LOW.at | 16 | gguf_alignment(FORMAT), APART = LOW.width / 4;
    constexpr bool IS_IQ4 = tw_layout_of(FORMAT).codes == TW_CODES_IQ4;
    static_assert(LOW.bits == 4 && LOW.width <= 16);
    uint32_t words[4];
    read_words<OFFSETS & -OFFSETS>(words, block + LOW.at + 16 * part);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint2 both = IS_IQ4 ? look_up_iq4(words[i]) : look_up_e2m1(words[i]);
        const int low = i / APART * 2 * APART + i % APART;
        s.codes[low] = prmt(both.x, both.y, 0x6420);
        s.codes[low + APART] = prmt(both.x, both.y, 0x7531);
    }
    s.zero = IS_IQ4 ? 128 : E2M1_ZERO;
}

/* Field `i` of the COUNT that sub-block `part` has. The compiler merges the loads. Either the
 * fields lie alike in the 16-bit words of each sub-block, or one such word has all COUNT. */
template <int COUNT>
static __device__ __forceinline__ uint32_t read_field(tw_bit_fields fields, const char *block,
                                                      unsigned part, int i) {
    if (!fields.bits)
        return 0;
    const unsigned apart = tw_field_bit(fields, COUNT) - fields.at, at = tw_field_bit(fields, i),
                   mask = (1u << fields.bits) - 1;
    if (apart % 16) {
        const unsigned first = tw_field_bit(fields, COUNT * part);
        return read_16_bits(block + first / 16 * 2) >> first % 16 >> (at - fields.at) & mask;
    }
    const char *from = block + part * (apart / 8) + at / 16 * 2;
    const uint32_t next = at % 16 + fields.bits > 16 ? read_16_bits(from + 2) : 0;
    return (read_16_bits(from) + next * 0x10000) >> at % 16 & mask;
}

/* A grid's numbers are from -1 to 1 with TW_SIGNS_DELTA, and otherwise from 1 to 63. */
template <tw_format FORMAT>
static __device__ __forceinline__ void unpack_grid(sub_block &s, const char *block, unsigned part,
                                                   const char *grid) {
    constexpr tw_grid_layout G = tw_grid_of(FORMAT);
    constexpr int ENTRIES = SUB_BLOCK / G.width, ZERO = 64;
    __builtin_assume(__isGlobal(grid));
#pragma unroll
    for (int i = 0; i < ENTRIES; i++) {
        const uint32_t index = read_field<ENTRIES>(G.low, block, part, i) |
                               read_field<ENTRIES>(G.high, block, part, i) << G.low.bits;
        if constexpr (G.width == 8) {
            const uint2 entry = ((const uint2 *)grid)[index];
            s.codes[2 * i] = entry.x, s.codes[2 * i + 1] = entry.y;
        } else {
            s.codes[i] = ((const uint32_t *)grid)[index];
        }
    }
#pragma unroll
    for (int i = 0; i < SUB_BLOCK_WORDS; i++) {
        const uint32_t signs = read_field<SUB_BLOCK / 8>(G.signs, block, part, i / 2);
        if constexpr (G.signs.bits == TW_SIGNS_DELTA) { /* 8 grid + 16, and 2 more if positive. */
            s.codes[i] = (s.codes[i] * 8 & 0x18181818) ^ (0x12121212 - signs * 0x02020202);
        } else {
            const uint32_t own = G.signs.bits == TW_SIGNS_PARITY
                                     ? (i % 2 ? (signs >> 4) + 8 * __popc(signs) : signs)
                                     : signs >> i % 2 * 4 & 15;
            const uint32_t negative = bits_to_bytes(own);
            s.codes[i] = (s.codes[i] ^ ZERO * EACH_BYTE ^ negative * (2 * ZERO - 1)) + negative;
        }
    }
    s.zero = G.signs.bits == TW_SIGNS_DELTA ? 17 : ZERO;
}

/* tw_gguf_d for each half of a sub-block. */
template <tw_format FORMAT>
static __device__ __forceinline__ float2 read_d(const char *block, unsigned part) {
    constexpr tw_format_layout L = tw_layout_of(FORMAT);
    constexpr float UNIT = 1.0f / (1 << L.d_shift);
    if constexpr (L.d_kind == TW_D_UE4M3) { /* As tw_from_ue4m3. */
        const uint32_t two = prmt(read_16_bits(block + L.d_at + 2 * part), 0, 0x4140);
        const float2 d = widen<half>(two << 7 & 0x3f803f80);
        return {(two & 0xff) == 0x7f ? 0 : d.x * (0x1p8f * UNIT),
                two >> 16 == 0x7f ? 0 : d.y * (0x1p8f * UNIT)};
    } else {
        float d;
        if constexpr (L.d_kind == TW_D_E8M0) {
            d = tw_half_of_e8m0((uint8_t)block[L.d_at]) * (2 * UNIT);
        } else if constexpr (L.d_kind == TW_D_TOP_NIBBLES) {
            static_assert((L.d_at | gguf_alignment(FORMAT)) % 8 == 0);
            const uint2 all = *(const uint2 *)(block + L.d_at);
            const uint32_t even = prmt(all.x, all.y, 0x51), odd = prmt(all.x, all.y, 0x73);
            d = widen<half>(select_bits(LOW_NIBBLES, even >> 4, odd)).x * UNIT;
        } else {
            static_assert(L.d_kind == TW_D_FLOAT16);
            d = widen<half>(read_16_bits(block + L.d_at)).x * UNIT;
        }
        return {d, d};
    }
}

template <tw_format FORMAT>
static __device__ __forceinline__ void unpack_factors(sub_block &s, const char *block,
                                                      unsigned part) {
    constexpr tw_format_layout L = tw_layout_of(FORMAT);
    constexpr int GROUPS = 1 + has_two_scales(FORMAT);
    const float2 d = read_d<FORMAT>(block, part);
    const float dmin = tw_has_mins(FORMAT) ? widen<half>(read_16_bits(block + L.dmin_at)).x : 0;
    const char *groups = block + L.groups.at;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int scale = 1, min = 0;
        if constexpr (L.groups.kind == TW_GROUP_SCALES_ODD) {
            scale = 2 * read_field<GROUPS>(tw_grid_of(FORMAT).scales, block, part, h % GROUPS) + 1;
        } else if constexpr (L.groups.kind == TW_GROUP_SCALES_NIBBLES) {
            static_assert(GROUPS == 2 && L.mins == TW_MINS_NIBBLES);
            const uint32_t both = read_16_bits(groups + 2 * part);
            scale = both >> 8 * h & 15, min = both >> (8 * h + 4) & 15;
        } else if constexpr (L.groups.kind == TW_GROUP_SCALES_PLANES6) {
            const uint32_t low = read_16_bits(groups + part % 4 * 2) >> part / 4 * 4,
                           high = read_16_bits(groups + 8 + part % 2 * 2) >> part / 2 * 2;
            scale = (int)byte_of((low & 0x0f0f) | (high & 0x0303) << 4, h) - TW_SPLIT6_BIAS;
        } else {
            static_assert(L.groups.kind == TW_GROUP_SCALES_NONE);
            min = -(L.mins == TW_MINS_ADDED);
        }
        s.scales[h] = (h ? d.y : d.x) * (float)scale;
        s.mins[h] = dmin * (float)min;
    }
}

/* This has no branches, so that all of its loads are in flight together. */
static __device__ __forceinline__ sub_block unpack_int4(const packed_row &from, const row_tables &t,
                                                        unsigned number) {
    const int64_t group = t.group_of(from.first + number);
    const char *scale = t.scales + group * t.scale_stride;
    const tw_dtype dtype = t.scale_dtype;
    __builtin_assume(__isGlobal(scale));
    const uint32_t low = read_16_bits(scale),
                   high = read_16_bits(scale + (dtype == TW_FLOAT32 ? 2 : 0));
    sub_block s = {.zero = t.zeros ? (uint8_t)t.zeros[group * t.zero_stride]
                                   : tw_layout_of(TW_FORMAT_INT4).bias};
    s.scales[0] = s.scales[1] = dtype == TW_FLOAT16
                                    ? widen<half>(low).x
                                    : __uint_as_float(high << 16 | (dtype == TW_FLOAT32 ? low : 0));
    uint32_t words[4];
    read_words<16>(words, from.values + 16 * number);
#pragma unroll
    for (int i = 0; i < SUB_BLOCK_WORDS; i++)
        s.codes[i] = prmt(words[i / 2] & LOW_NIBBLES, words[i / 2] >> 4 & LOW_NIBBLES,
                          i % 2 ? 0x7362 : 0x5140);
    return s;
}

/* Sub-block from.first + number of a row whose view can_unpack. */
template <tw_format FORMAT>
static __device__ __forceinline__ sub_block unpack(const packed_row &from, const row_tables &tables,
                                                   unsigned number) {
    constexpr tw_format_layout L = tw_layout_of(FORMAT);
    if constexpr (FORMAT == TW_FORMAT_INT4) {
        return unpack_int4(from, tables, number);
    } else {
        constexpr unsigned PARTS = L.block_columns / SUB_BLOCK;
        const char *block = from.values + number / PARTS * L.block_bytes;
        const unsigned part = number % PARTS;
        sub_block s;
        if constexpr (L.cuda == TW_CUDA_FUSED) {
            const gguf_header<FORMAT> header(block);
#pragma unroll
            for (int h = 0; h < 2; h++) {
                s.scales[h] = header.scale(SUB_BLOCK * part + 16 * h);
                s.mins[h] = header.min(SUB_BLOCK * part + 16 * h);
            }
        } else {
            unpack_factors<FORMAT>(s, block, part);
        }
        if constexpr (L.codes == TW_CODES_GRID) {
            unpack_grid<FORMAT>(s, block, part, tables.grid);
        } else if constexpr (L.codes == TW_CODES_INT8) {
            read_plane<FORMAT, false>(s.codes, block, part);
#pragma unroll
            for (uint32_t &four : s.codes)
                four ^= 128 * EACH_BYTE;
            s.zero = 128;
        } else if constexpr (L.codes == TW_CODES_UNSIGNED) {
            read_plane<FORMAT, false>(s.codes, block, part);
            if constexpr (L.high.bits) {
                uint32_t high[SUB_BLOCK_WORDS];
                read_plane<FORMAT, true>(high, block, part);
#pragma unroll
                for (int i = 0; i < SUB_BLOCK_WORDS; i++)
                    s.codes[i] += high[i] << L.low.bits;
            }
            s.zero = L.bias;
        } else {
            unpack_codebook<FORMAT>(s, block, part);
        }
        return s;
    }
}

template <tw_format FORMAT>
static __device__ __forceinline__ sub_block unpack(const packed_row &from, unsigned number) {
    return unpack<FORMAT>(from, row_tables(from), number);
}

/* Calls the lambda template `use` with the format as a constant. It must be one that `TAKES`. */
template <bool TAKES(tw_format), typename Use>
static __device__ __forceinline__ void with_format_among(tw_format format, Use use) {
    switch (format) {
#define CASE(A, FORMAT, ...)                                                                       \
    case FORMAT:                                                                                   \
        if constexpr (TAKES(FORMAT))                                                               \
            return use.template operator()<FORMAT>();                                              \
        __builtin_unreachable();
        TW_FORMATS(CASE, )
#undef CASE
    default:
        __builtin_unreachable();
    }
}

/* Turns sub-blocks of a format that is known only at run time into bfloat16. As in byte_plus, a
 * code goes into the mantissa of a float, and one FMA removes the rest and applies the factors. */
struct sub_block_rounder {
    float base;
    uint32_t first_choice, next_choice;

    __device__ __forceinline__ explicit sub_block_rounder(tw_format format) {
#define IS_WIDE(A, FORMAT, ...) || (has_wide_codes(FORMAT) && format == FORMAT)
        const bool wide = false TW_FORMATS(IS_WIDE, );
#undef IS_WIDE
        base = wide ? 32768 : 128;
        first_choice = wide ? 0x7404 : 0x7044;
        next_choice = wide ? 0x10 : 0x100;
    }

    /* Weights 8 o to 8 o + 7. */
    __device__ __forceinline__ uint4 vec8(const sub_block &s, int o) const {
        const float scale = s.scales[o / 2],
                    offset = fmaf(scale, -base - (float)s.zero, -s.mins[o / 2]);
        const auto weight = [&](int i) {
            const uint32_t choice = first_choice + i % 4 * next_choice;
            return fmaf(
                __uint_as_float(prmt(s.codes[2 * o + i / 4], __float_as_uint(base), choice)), scale,
                offset);
        };
        const auto pair = [&](int i) { return bf16x2_from_floats({weight(i), weight(i + 1)}); };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};
