/* Unpacks the scales and mins of LANES / 4 GGUF rows together, in the lanes of lane_codes.h. */
#pragma once

#include "cpu/kernels/dequant/lane_codes.h"

/* The first of 16 bytes of a super-block that include byte `at`. It is 0 if possible, so that one
 * load serves d, dmin and the packed scales. */
TW_TRAIT int window_at(tw_format format, int at) {
    return at < 16 ? 0 : (int)tw_min(at, tw_layout_of(format).block_bytes - 16);
}

/* The byte of its row of `table` that each lane names, as byte `place` of the lane. */
TW_INLINE ivec pick_bytes(u8vec table, ivec indices, int place) {
    return (ivec)u8_shuffle(table, (u8vec)(((uvec)indices ^ 0x80) << 8 * place ^ 0x80808080));
}

/* The lane of its own row that each lane names. */
TW_INLINE uvec pick_lanes(u8vec x, ivec indices) {
    return (uvec)u8_shuffle(x, (u8vec)(indices * 0x04040404 + 0x03020100));
}

/* The float16 at byte `at` of each row's super-block. */
TW_INLINE vec block_floats(tw_format format, const char *const rows[], int at) {
    const int first = window_at(format, at);
    REQUIRE_TRAIT((at - first) % 2 == 0);
    const vec pairs = u8_widen_f16(u8_load_rows(rows, first), (at - first) / 4);
    return (vec)pick_lanes((u8vec)pairs, (ivec){0} + (at - first) / 2 % 2);
}

/* tw_unpack_packed6 for all 8 groups. A row's 4 lanes become 4 scales, 4 mins, and the other 4 of
 * each. */
TW_INLINE u8vec unpack_packed6(u8vec window, int at) {
    REQUIRE_TRAIT(at == 0 || at == 4);
    const ivec lanes = vec_lane_numbers() % 4, is_split = lanes / 2;
    const uvec low = pick_lanes(window, at / 4 + lanes - lanes / 3) >> (uvec)(lanes / 3 * 4);
    const uvec high = pick_lanes(window, at / 4 + lanes % 2) >> (uvec)(is_split * 2);
    return (u8vec)((low & 0x0f0f0f0f) | (high & 0x30303030));
}

TW_INLINE ivec packed6_index(ivec groups, bool is_min) {
    return groups / 4 * 8 + 4 * is_min + groups % 4;
}

/* tw_unpack_split6 for the group that each lane names, without the bias. */
TW_INLINE ivec unpack_split6(u8vec window, int at, ivec groups) {
    const ivec low = pick_bytes(window, at + 2 + groups / 2, 0) >> groups % 2 * 4;
    const ivec high = pick_bytes(window, at + groups / 4, 1) >> (groups % 4 * 2 + 4);
    return ((low & 0x0f) | (high & 0x30)) - TW_SPLIT6_BIAS;
}

/* tw_unpack_planes6 for all 16 groups, as signed bytes. */
TW_INLINE u8vec unpack_planes6(u8vec window, int at) {
    const ivec lanes = vec_lane_numbers() % 4, bytes = (ivec){0} + 0x03020100 + at * 0x01010101;
    const uvec low =
        (uvec)u8_shuffle(window, (u8vec)(bytes + lanes % 2 * 0x04040404)) >> (uvec)(lanes / 2 * 4);
    const uvec high = (uvec)u8_shuffle(window, (u8vec)(bytes + 0x08080808)) >> (uvec)(lanes * 2);
    return (u8vec)((low & 0x0f0f0f0f) | (high << 4 & 0x30303030)) - TW_SPLIT6_BIAS;
}

/* The first 4 bytes of each lane's block of 32 columns. */
TW_INLINE uvec first_words(tw_format format, const char *const rows[], int step) {
    uvec headers[4];
    REQUIRE_TRAIT(tw_layout_of(format).d_at == 0);
    load_headers(format, rows, step / 2 * 32, 64, headers);
    return headers[0];
}

/* The e4m3 of each lane's 16 columns, over TW_E4M3_BIAS_SCALE. Two steps share a conversion. */
TW_INLINE vec ue4m3_scales(tw_format format, const char *const rows[], int step) {
    REQUIRE_TRAIT(tw_layout_of(format).block_columns == 64 && tw_layout_of(format).d_at == 0);
    uvec headers[4];
    load_headers(format, rows, 0, 64, headers);
    const u8vec bytes = (u8vec)headers[0], valid = bytes & 0x7f & ~(u8vec)(bytes == 0x7f);
    const ivec first = lane_columns(format, step / 2 * 2) / 16,
               second = lane_columns(format, step / 2 * 2 + 1) / 16;
    const uvec pairs = (uvec)u8_shuffle(valid, (u8vec)((uvec)(first | second << 16) | 0x80008000));
    return u8_widen_halves((u8vec)(pairs << 7), step % 2);
}

/* The d of each lane's block of 32 columns. Scalar code
 * gathers them, since the vector units are the busy ones. */
TW_INLINE vec short_block_scales(tw_format format, const char *const rows[], int step) {
    uint64_t own[LANE_ROWS] = {0};
    TW_UNROLL
    for (int i = 0; i < LANES; i++) {
        const int64_t column = LANE_COLUMN_32(step, i % 4);
        uint16_t d;
        memcpy(&d, rows[i / 4] + tw_value_bytes(format, column) + tw_layout_of(format).d_at,
               sizeof d);
        own[i / 4] |= (uint64_t)d << i % 4 * 16;
    }
    typedef uint64_t fours __attribute__((vector_size(sizeof own)));
#if TW_LANES == 16
    return vec_load_f16(&(fours){own[0], own[1], own[2], own[3]});
#else
    return vec_load_f16(&(fours){own[0], own[1]});
#endif
}

TW_TRAIT bool has_signed_scale_bytes(tw_format format) {
    const tw_group_scale_kind kind = tw_layout_of(format).groups.kind;
    return kind == TW_GROUP_SCALES_INT8 || kind == TW_GROUP_SCALES_PLANES6;
}

/* A K-quant's integer scale for the group that each lane has in a step, as a word of `bytes` bytes
 * that fills the lane. A signed scale is the word's top byte. */
TW_INLINE ivec lane_scale_words(tw_format format, const char *const rows[], int step, int bytes) {
    const tw_format_layout layout = tw_layout_of(format);
    const int first = layout.groups.kind == TW_GROUP_SCALES_INT8
                          ? layout.groups.at
                          : window_at(format, layout.groups.at);
    const int at = layout.groups.at - first;
    u8vec table = u8_load_rows(rows, first);
    ivec indices = lane_columns(format, step) / layout.groups.columns;
    if (layout.groups.kind == TW_GROUP_SCALES_INT8) {
        REQUIRE_TRAIT(layout.groups.columns == 16);
    } else if (layout.groups.kind == TW_GROUP_SCALES_PLANES6) {
        REQUIRE_TRAIT(layout.groups.columns == 16 && at <= 4);
        table = unpack_planes6(table, at);
    } else if (layout.groups.kind == TW_GROUP_SCALES_NIBBLES) {
        /* The scales are moved left by what the codes are not. */
        REQUIRE_TRAIT(layout.groups.columns == 16 && at == 0 && code_bits(format) == 2);
        table = (u8vec)(((uvec)table & 0x0f0f0f0f) << (2 - code_shift(format, step)));
    } else {
        REQUIRE_TRAIT(layout.groups.columns == 32 && layout.groups.kind == TW_GROUP_SCALES_PACKED6);
        table = unpack_packed6(table, at);
        indices = packed6_index(indices, false);
    }
    const uvec picks = ((uvec)indices ^ 0x80)
                       << (has_signed_scale_bytes(format) ? 8 * (bytes - 1) : 0);
    return (ivec)u8_shuffle(table,
                            (u8vec)((bytes == 2 ? picks | picks << 16 : picks) ^ 0x80808080));
}

/* The scale of the group that each lane has in a step, divided by 2 to the power of code_shift. It
 * remains to be multiplied by common_scales, if the format has_common_scales. */
TW_INLINE vec lane_scales(tw_format format, const char *const rows[], int step) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.d_kind == TW_D_UE4M3)
        return ue4m3_scales(format, rows, step);
    if (!tw_has_group_scales(format)) {
        REQUIRE_TRAIT(layout.block_columns == 32 && !code_shift(format, step));
        if (layout.d_kind == TW_D_E8M0)
            return (vec)(first_words(format, rows, step) << 23 & 0x7f800000);
        if (tw_has_mins(format) || layout.high.bits) /* These load the blocks' headers anyway. */
            return u8_widen_halves((u8vec)first_words(format, rows, step), 0);
        return short_block_scales(format, rows, step);
    }
    REQUIRE_TRAIT(layout.block_columns == SUPER_BLOCK);
    if (layout.groups.kind == TW_GROUP_SCALES_SPLIT6) {
        const int first = window_at(format, layout.groups.at), at = layout.groups.at - first;
        REQUIRE_TRAIT(layout.groups.columns == 32 && at <= 10 && !code_shift(format, step));
        return __builtin_convertvector(
            unpack_split6(u8_load_rows(rows, first), at, lane_columns(format, step) / 32), vec);
    }
    const int shift = code_bits(format) == 2 ? 0 : code_shift(format, step);
    return __builtin_convertvector(lane_scale_words(format, rows, step, 4), vec) *
           (1.f / (float)(1 << shift));
}

TW_TRAIT bool has_common_scales(tw_format format) {
    return tw_has_group_scales(format) || tw_has_byte_d(format);
}

/* The factor that a row's 256 columns share: a super-block's d, and the power of two by which
 * the lanes' scales are off. Those came from words of `bytes` bytes, which is 4 in lane_scales. */
TW_INLINE vec common_scales(tw_format format, const char *const rows[], int bytes) {
    const tw_format_layout layout = tw_layout_of(format);
    const tw_group_scale_kind kind = layout.groups.kind;
    if (tw_has_byte_d(format))
        return vec_splat((layout.d_kind == TW_D_UE4M3 ? TW_E4M3_BIAS_SCALE : 1) /
                         (float)(1 << layout.d_shift));
    return block_floats(format, rows, layout.d_at) * (has_signed_scale_bytes(format)
                                                          ? 1.f / (float)(1 << 8 * (bytes - 1))
                                                      : kind == TW_GROUP_SCALES_NIBBLES ? 0.25f
                                                                                        : 1);
}

/* The min of the group that each lane has in a step. It remains to be multiplied by common_mins. */
TW_INLINE vec lane_mins(tw_format format, const char *const rows[], int step) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.mins == TW_MINS_ADDED) {
        REQUIRE_TRAIT(layout.dmin_at == 2);
        return u8_widen_halves((u8vec)first_words(format, rows, step), 1);
    }
    const int first = window_at(format, layout.groups.at), at = layout.groups.at - first;
    const u8vec window = u8_load_rows(rows, first);
    const ivec groups = lane_columns(format, step) / layout.groups.columns;
    REQUIRE_TRAIT(layout.mins == TW_MINS_PACKED6 || (layout.mins == TW_MINS_NIBBLES && at == 0));
    return __builtin_convertvector(
        layout.mins == TW_MINS_PACKED6
            ? pick_bytes(unpack_packed6(window, at), packed6_index(groups, true), 0)
            : pick_bytes((u8vec)((uvec)window >> 4 & 0x0f0f0f0f), groups, 0),
        vec);
}

/* Q2_K's mins as int16: those of a row's 4 lanes in `step`, and then in the next step. */
TW_INLINE i16vec lane_min_words(tw_format format, const char *const rows[], int step) {
    REQUIRE_TRAIT(tw_layout_of(format).mins == TW_MINS_NIBBLES && !tw_layout_of(format).groups.at);
    const ivec words = vec_lane_numbers() % 4 * 2, steps = step + words / 4;
    const uvec first = (uvec)(LANE_COLUMN_16(steps, words % 4) / 16);
    const uvec mins = (uvec)u8_load_rows(rows, 0) >> 4 & 0x0f0f0f0f;
    return (i16vec)u8_shuffle((u8vec)mins, (u8vec)(first | (first + 1) << 16 | 0x80008000));
}

/* A super-block's dmin, or -1 where lane_mins is itself added. */
TW_INLINE vec common_mins(tw_format format, const char *const rows[]) {
    const tw_format_layout layout = tw_layout_of(format);
    return layout.mins == TW_MINS_ADDED ? vec_splat(-1)
                                        : block_floats(format, rows, layout.dmin_at);
}
