/* Vector dequantisers for every format that opts in (common/formats/traits.h). They match
 * tw_weight_at bit for bit, except that subnormal scales and results may be flushed to zero.
 *
 * A kernel walks along a row in blocks of block_columns(format) weights:
 *
 *     unpack_group_scales    once per GGUF super-block, well ahead of use
 *     open_block             once per block: finds its values and broadcasts its scales
 *     dequant_vec_pair       for each VEC_PAIR columns: float32 weights, or
 *     dequant_int16          the integers of a GGUF block, for the int16 GEMV
 *
 * WITH_FORMAT makes the format a constant, so every test of a trait folds away. */
#pragma once

#include "cpu/kernels/dequant/byte_scales.h"
#include "cpu/kernels/vec_pair.h"

#if IS_SPECIALISED
#define FORMAT_CASE(name, function, ...)                                                           \
    case name:                                                                                     \
        function(name, __VA_ARGS__);                                                               \
        break;

/* FLOAT_CASES and INT16_CASES have a FORMAT_CASE for each row of TW_FORMATS with that CPU support.
 * PICK_ and the support select the first argument for FLOAT and the second for INT16. */
#define PICK_SCALAR(if_float, if_int16)
#define PICK_STAGED(if_float, if_int16)
#define PICK_FLOAT(if_float, if_int16) if_float
#define PICK_INT16(if_float, if_int16) if_int16
#define UNPARENTHESISE(...) __VA_ARGS__
#define LISTED_CASE(...) FORMAT_CASE(__VA_ARGS__)
#define FLOAT_CASE(call, name, cpu, ...) PICK_##cpu(LISTED_CASE(name, UNPARENTHESISE call), )
#define INT16_CASE(call, name, cpu, ...) PICK_##cpu(, LISTED_CASE(name, UNPARENTHESISE call))
#define GRID_CASE(call, name, ...) LISTED_CASE(name, UNPARENTHESISE call)
#define FLOAT_CASES(...) TW_FORMATS(FLOAT_CASE, (__VA_ARGS__))
#define INT16_CASES(...) TW_FORMATS(INT16_CASE, (__VA_ARGS__))
#define GRID_CASES(...) TW_GRIDS(GRID_CASE, (__VA_ARGS__))

/* Calls function(format, ...) with the format as a constant. It must be among the CASES. */
#define WITH_FORMAT(CASES, format, ...)                                                            \
    switch (format) {                                                                              \
        CASES(__VA_ARGS__)                                                                         \
    default:                                                                                       \
        __builtin_unreachable();                                                                   \
    }
#else
#define WITH_FORMAT(CASES, format, function, ...) function(format, __VA_ARGS__);
#endif

/* Unrolling a block's vector pairs makes their offsets and shifts constants. It multiplies the code
 * size, so only the builds whose speed matters do it. */
#if TW_NATIVE && IS_SPECIALISED
#define IS_TUNED 1
#define UNROLL_VEC_PAIRS TW_UNROLL
#else
#define IS_TUNED 0
#define UNROLL_VEC_PAIRS _Pragma("GCC unroll 1")
#endif

/* Stops the build if a dequantiser is specialised for a format that breaks `condition`. C has no
 * constant functions, so this relies on the optimiser, and unspecialised builds skip it. */
void format_lacks_a_cpu_dequantiser(void) __attribute__((error("mark the format SCALAR")));
#define REQUIRE_TRAIT(condition)                                                                   \
    do {                                                                                           \
        const bool holds = (condition);                                                            \
        if (__builtin_constant_p(holds) && !holds)                                                 \
            format_lacks_a_cpu_dequantiser();                                                      \
    } while (0)

/* The columns that open_block covers: a GGUF block, or else a scale block but at least 32 columns
 * of 4-bit values and 64 of wider ones. */
TW_TRAIT int block_columns(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    const int least = layout.block_bytes || layout.bits == 4 ? 32 : 64;
    return layout.block_columns > least ? layout.block_columns : least;
}

/* The bits that a GGUF weight's integer q takes, once it is biased to be unsigned. */
TW_TRAIT int code_bits(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    return layout.codes == TW_CODES_UNSIGNED ? layout.low.bits + layout.high.bits
           : layout.codes == TW_CODES_E2M1   ? 5
                                             : 8;
}

/* The q of each code of up to 4 bits, or of the low 4 bits of a wider one. */
TW_INLINE bytes16 nibble_codebook(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    const bytes16 codes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    REQUIRE_TRAIT(layout.low.bits <= 4 && layout.codes != TW_CODES_GRID);
    return layout.codes == TW_CODES_IQ4    ? (bytes16)TW_IQ4_CODEBOOK
           : layout.codes == TW_CODES_E2M1 ? (bytes16)TW_E2M1_CODEBOOK
                                           : codes - (int8_t)layout.bias;
}

/* The d of `column` in a GGUF block. */
TW_INLINE vec splat_d(tw_format format, const char *block, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    const char *d = block + layout.d_at + column / tw_d_columns(format);
    if (tw_has_byte_d(format))
        return vec_broadcast(&tw_byte_scales[format][(uint8_t)*d]);
    REQUIRE_TRAIT(layout.d_kind == TW_D_FLOAT16 && !layout.d_shift);
    return vec_splat_f16(d);
}

/* The leading columns that the vector dequantisers can take, which lie in whole, dense blocks. The
 * rest are for tail.h. */
static inline int vector_columns(const tw_weight_view *view) {
    const tw_format_layout layout = tw_layout_of(view->format);
    const int block = block_columns(view->format);
    const bool dense = view->values.column_stride == tw_dtype_bytes(layout.values);
    const bool is_inlined = layout.cpu == TW_CPU_FLOAT || layout.cpu == TW_CPU_INT16;
    return dense && is_inlined ? view->columns / block * block : 0;
}

typedef struct weight_block {
    const char *values;
    vec scales[2]; /* For the first and second half of its columns. */
} weight_block;

enum { SUPER_BLOCK = 256 }; /* The columns of a GGUF block that has group scales. */

/* A super-block's group scales and mins. They stay in memory, because broadcasting from there costs
 * only a load. */
typedef struct group_factors {
    _Alignas(64) uint32_t scales[16]; /* Each int16 scale twice, ready to broadcast. */
    float mins[16];                   /* dmin times each min, at min_index. */
} group_factors;

TW_TRAIT int min_index(tw_format format, int column) {
    return tw_layout_of(format).groups.columns == 16 ? column / 16 : 8 + column / 32;
}

/* A super-block's 16 group scales, or 8 scales and then any mins, as a signed byte each. */
TW_INLINE bytes16 load_group_integers(tw_format format, const char *data) {
    typedef uint64_t halves __attribute__((vector_size(16)));
    const tw_group_scales groups = tw_layout_of(format).groups;
    const tw_gguf_block block = {data, 1};
    REQUIRE_TRAIT(tw_layout_of(format).block_columns == SUPER_BLOCK);
    if (groups.kind == TW_GROUP_SCALES_INT8 || groups.kind == TW_GROUP_SCALES_NIBBLES) {
        REQUIRE_TRAIT(groups.columns == 16);
        bytes16 scales;
        memcpy(&scales, data + groups.at, sizeof scales);
        return groups.kind == TW_GROUP_SCALES_NIBBLES ? scales & 15 : scales;
    }
    if (groups.kind == TW_GROUP_SCALES_PLANES6)
        return (bytes16)(halves){tw_unpack_planes6(block, groups.at, 0),
                                 tw_unpack_planes6(block, groups.at, 1)} -
               TW_SPLIT6_BIAS;
    if (groups.kind == TW_GROUP_SCALES_SPLIT6)
        return (bytes16)(halves){tw_unpack_split6(block, groups.at)} - TW_SPLIT6_BIAS;
    REQUIRE_TRAIT(groups.kind == TW_GROUP_SCALES_PACKED6);
    uint64_t scales = tw_unpack_packed6(block, groups.at, 0),
             mins = tw_unpack_packed6(block, groups.at, 1);
    /* Unpack in scalar registers, since the vector units are busy. */
    __asm__("" : "+r"(scales), "+r"(mins));
    return (bytes16)(halves){scales, mins};
}

/* dmin times LANES of a super-block's 16 mins, from number `first`. */
TW_INLINE vec nibble_mins(tw_format format, const char *data, int first) {
    const tw_format_layout layout = tw_layout_of(format);
    const ivec mins = ivec_load_bytes(data + layout.groups.at + first) >> 4 & 15;
    return __builtin_convertvector(mins, vec) * vec_splat_f16(data + layout.dmin_at);
}

/* Unpacks the group scales of the block at `column`, if the format has any. This has a long
 * latency, so callers do it early. */
TW_INLINE void unpack_group_scales(tw_format format, tw_weight_row row, int column,
                                   group_factors *groups) {
    if (!tw_has_group_scales(format))
        return;
    const tw_format_layout layout = tw_layout_of(format);
    const int count = layout.block_columns / layout.groups.columns;
    const char *data = row.values + tw_value_bytes(format, column);
    const bytes16 factors = load_group_integers(format, data);
    TW_UNROLL
    for (int i = 0; i < 16; i += LANES) {
        const ivec some = ivec_load_bytes((const char *)&factors + i);
        const uvec low = tw_has_mins(format) ? (uvec)some : (uvec)some & 0xffff;
        if (i < count)
            vec_store(&groups->scales[i], (vec)(low | (uvec)some << 16));
        if (layout.mins == TW_MINS_NIBBLES)
            vec_store(&groups->mins[i], nibble_mins(format, data, i));
        else if (i + LANES > 8 && tw_has_mins(format))
            vec_store(&groups->mins[i],
                      __builtin_convertvector(some, vec) * vec_splat_f16(data + layout.dmin_at));
    }
    __asm__("" : "+m"(groups->scales));
}

/* Opens the block that starts at `column`. Its scales include TW_E4M3_BIAS_SCALE for e4m3 values.
 */
TW_INLINE weight_block open_block(tw_format format, const tw_weight_view *view, tw_weight_row row,
                                  int column) {
    const tw_format_layout layout = tw_layout_of(format);
    weight_block block = {row.values + tw_value_bytes(format, column)};
    if (layout.block_bytes)
        block.scales[0] = block.scales[1] = splat_d(format, block.values, 0);
    if (layout.scales == TW_DTYPE_NONE) {
        if (layout.values == TW_FLOAT8_E4M3)
            block.scales[0] = block.scales[1] = vec_splat(TW_E4M3_BIAS_SCALE);
        return block;
    }
    REQUIRE_TRAIT(2 * layout.block_columns >= block_columns(format));
    REQUIRE_TRAIT(layout.scales == TW_FLOAT32
                      ? layout.values == TW_FLOAT8_E4M3
                      : tw_has_byte_scales(format) && (layout.values == TW_FLOAT8_E4M3 ||
                                                       layout.values == TW_FLOAT4_E2M1_X2));
    TW_UNROLL
    for (int half = 0; half < 2; half++) {
        const unsigned number = (unsigned)column / layout.block_columns +
                                half * block_columns(format) / 2 / layout.block_columns;
        const char *scale = row.scales + number * view->scales.column_stride;
        block.scales[half] = layout.scales == TW_FLOAT32
                                 ? vec_broadcast(scale) * TW_E4M3_BIAS_SCALE
                                 : vec_broadcast(&tw_byte_scales[format][(uint8_t)*scale]);
    }
    return block;
}

/* For each pair of int16 in the vector pair at `column`, selects `first` if it lies in the first 16
 * of 32 columns, and otherwise `second`. */
TW_INLINE vec select_by_16(vec first, vec second, int column) {
    ivec in_first = {0};
    for (int i = 0; i < LANES; i++)
        in_first[i] = -(column % 32 + 2 * i < 16);
    return vec_select(in_first, first, second);
}

#if TW_LANES >= 8
/* Repeats the first 4, 8 or 16 bytes at `from`. */
TW_INLINE u8vec repeat_bytes(const void *from, size_t count) {
    typedef uint64_t eights __attribute__((vector_size(sizeof(vec))));
    bytes16 all;
    uint64_t eight;
    memcpy(count == 16 ? (void *)&all : &eight, from, count);
    return count == 16  ? u8_repeat(all)
           : count == 8 ? (u8vec)((eights){0} + eight)
                        : (u8vec)vec_broadcast(from);
}

/* The bits that a plane holds for 4 LANES columns from `column`, at bit position `to` of a byte. */
TW_INLINE uvec plane_bytes(const char *block, tw_bit_plane plane, int column, int to) {
    REQUIRE_TRAIT(plane.width % 32 == 0);
    const tw_gguf_field first = tw_field_at(plane, column),
                        second = tw_field_at(plane, column + 32);
    const uvec x = (uvec)u8_load_runs(block + first.byte, second.byte - first.byte);
    const ivec left = to - first.shift - (vec_lane_numbers() >> 3) * (second.shift - first.shift);
    const ivec is_right = left >> 31;
    return x >> (uvec)(-left & is_right) << (uvec)(left & ~is_right) &
           (((1u << plane.bits) - 1) << to) * 0x01010101;
}

/* The unsigned codes of 4 LANES columns of a super-block. */
TW_INLINE u8vec load_code_bytes(tw_format format, const char *block, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    REQUIRE_TRAIT(layout.codes == TW_CODES_UNSIGNED);
    const uvec low = plane_bytes(block, layout.low, column, 0);
    return (u8vec)(layout.high.bits ? low | plane_bytes(block, layout.high, column, layout.low.bits)
                                    : low);
}
#endif

/* The bits that a plane holds for the vector pair at `column`, moved to bit position `to`. */
TW_INLINE i16vec plane_int16(const char *block, tw_bit_plane plane, int column, int to) {
    REQUIRE_TRAIT(plane.width % 32 == 0);
    const tw_gguf_field field = tw_field_at(plane, column);
    const int bits = plane.bits;
    const u16vec x = (u16vec)i16_load_bytes(block + field.byte, false);
    const u16vec moved = field.shift > to ? x >> (field.shift - to) : x << (to - field.shift);
    return (i16vec)(field.shift + bits == 8 && to == 0
                        ? moved
                        : moved & (uint16_t)(((1 << bits) - 1) << to));
}

/* 16 in each column of the vector pair at `column` whose bit is set among the 32 at `bits`. */
TW_INLINE i16vec fifth_bits(const char *bits, int column) {
    uint16_t halves[2];
    memcpy(halves, bits, sizeof halves);
    const u16vec first = (u16vec){0} + halves[column / 16];
    const u16vec all =
        LANES == 16 ? (u16vec)select_by_16((vec)first, (vec)((u16vec){0} + halves[1]), 0) : first;
    const uvec pairs = ((uvec){0} + 0x20001) << (uvec)((column + 2 * vec_lane_numbers()) % 16);
    return (i16vec)((all & (u16vec)pairs) == (u16vec)pairs) & 16;
}

/* Moves the 32 nibbles of two runs of 8 bytes to where one run of 16 would have them. */
TW_INLINE bytes16 join_nibble_runs(const char *from) {
    typedef uint64_t halves __attribute__((vector_size(16)));
    uint64_t runs[2];
    memcpy(runs, from, sizeof runs);
    const uint64_t swapped = (runs[0] >> 4 ^ runs[1]) & 0x0f0f0f0f0f0f0f0f;
    return (bytes16)(halves){runs[0] ^ swapped << 4, runs[1] ^ swapped};
}

/* The integers q of the vector pair at `column` of a GGUF block. */
TW_INLINE i16vec load_q(tw_format format, const char *block, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    const char *low = block + tw_field_at(layout.low, column).byte;
    if (layout.codes == TW_CODES_INT8)
        return i16_load_bytes(low, true);
    if (layout.low.width == 8) {
        const bytes16 joined = join_nibble_runs(block + layout.low.at + column / 32 * 16);
        REQUIRE_TRAIT(!layout.high.bits);
        return i16_look_up(nibble_codebook(format), &joined, column % 32);
    }
    if (layout.low.width == 16) { /* One lookup unpacks the nibbles and subtracts the bias. */
        const i16vec q = i16_look_up(nibble_codebook(format), low - column % 16, column % 32);
        REQUIRE_TRAIT(!layout.high.bits || (layout.high.bits == 1 && layout.high.width == 1 &&
                                            layout.block_columns == 32));
        return layout.high.bits ? q + fifth_bits(block + layout.high.at, column) : q;
    }
    REQUIRE_TRAIT(layout.codes == TW_CODES_UNSIGNED);
    i16vec code = plane_int16(block, layout.low, column, 0);
    if (layout.high.bits)
        code |= plane_int16(block, layout.high, column, layout.low.bits);
    return code - (int16_t)layout.bias;
}

/* The products scale q of the vector pair at `column` of a GGUF block. None may exceed 4096 in
 * magnitude, or the int16 GEMV's accumulators could overflow. */
TW_INLINE i16vec dequant_int16(tw_format format, const weight_block *block,
                               const group_factors *groups, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    REQUIRE_TRAIT(layout.block_bytes);
    if (!tw_has_group_scales(format))
        return load_q(format, block->values, column);
    if (layout.groups.columns == 16) {
        const uint32_t *scales = &groups->scales[column / 32 * 2];
        const i16vec q = load_q(format, block->values, column);
        return q * (i16vec)select_by_16(vec_broadcast(scales), vec_broadcast(scales + 1), column);
    }
    REQUIRE_TRAIT(layout.groups.columns == 32);
    const i16vec scale = (i16vec)vec_broadcast(&groups->scales[column / 32]);
    return scale * load_q(format, block->values, column);
}

/* One half of the vector pair of e4m3 values at `column`, divided by TW_E4M3_BIAS_SCALE. */
TW_INLINE vec e4m3_floats(const char *values, int column, int half) {
#if TW_BYTE_LOOKUP
    return bf16x2_widen(half, bf16x2_look_up(tw_e4m3_table, values + column / 64 * 64,
                                             column / VEC_PAIR % 2, true));
#else
    /* Shift the bits into a float16. Sign extension also copies the sign into the exponent's top
     * bit, which should be set only for NaN. NaN is the only code that carries into that bit when
     * 0x80 is added, so the XOR corrects both. */
    const u16vec x = (u16vec)i16_load_bytes(values + column, true) << 7;
    return i16_as_f16((i16vec)(x ^ ((x + 0x80) & 0x4000)), half);
#endif
}

/* The vector pair of weights at `column` of a block, without tw_row_scale. */
TW_INLINE vec_pair dequant_vec_pair(tw_format format, const weight_block *block,
                                    const group_factors *groups, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    vec_pair w;
    TW_UNROLL
    for (int i = 0; i < 2; i++) {
        const int own = column + i * LANES;
        const vec scale = layout.block_bytes && tw_d_columns(format) < layout.block_columns
                              ? splat_d(format, block->values, own)
                              : block->scales[2 * own / block_columns(format)];
        if (layout.mins == TW_MINS_ADDED)
            w.half[i] = vec_fma(i16_to_floats(dequant_int16(format, block, groups, column), i),
                                scale, vec_splat_f16(block->values + layout.dmin_at));
        else if (tw_has_mins(format))
            w.half[i] = vec_fma(i16_to_floats(dequant_int16(format, block, groups, column), i),
                                scale, -vec_broadcast(&groups->mins[min_index(format, own)]));
        else if (layout.codes == TW_CODES_INT8 && !tw_has_group_scales(format))
            w.half[i] =
                __builtin_convertvector(
                    ivec_load_bytes(block->values + tw_field_at(layout.low, own).byte), vec) *
                scale;
        else if (layout.block_bytes)
            w.half[i] = i16_to_floats(dequant_int16(format, block, groups, column), i) * scale;
        else if (layout.values == TW_FLOAT8_E4M3)
            w.half[i] = e4m3_floats(block->values, column, i) * scale;
        else if (layout.values == TW_INT8)
            w.half[i] = __builtin_convertvector(ivec_load_bytes(block->values + own), vec);
        else if (layout.values == TW_FLOAT4_E2M1_X2)
            w.half[i] = vec_load_e2m1(block->values + own / 2) * scale;
        else {
            REQUIRE_TRAIT(layout.values == TW_FLOAT32 || layout.values == TW_FLOAT16 ||
                          layout.values == TW_BFLOAT16);
            w.half[i] = vec_load_as(block->values + tw_value_bytes(format, own), layout.values);
        }
    }
    return w;
}
