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

/* tw_unpack_packed6 for the group that each lane names. A row's 4 lanes first become 4 scales, 4
 * mins, and the other 4 of each. */
TW_INLINE ivec unpack_packed6(u8vec window, int at, ivec groups, int which) {
    REQUIRE_TRAIT(at == 0 || at == 4);
    const ivec lanes = vec_lane_numbers() % 4, is_split = lanes / 2;
    const uvec low = pick_lanes(window, at / 4 + lanes - lanes / 3) >> (uvec)(lanes / 3 * 4);
    const uvec high = pick_lanes(window, at / 4 + lanes % 2) >> (uvec)(is_split * 2);
    return pick_bytes((u8vec)((low & 0x0f0f0f0f) | (high & 0x30303030)),
                      groups / 4 * 8 + 4 * which + groups % 4, 0);
}

/* tw_unpack_split6 for the group that each lane names, without the bias. */
TW_INLINE ivec unpack_split6(u8vec window, int at, ivec groups) {
    const ivec low = pick_bytes(window, at + 2 + groups / 2, 0) >> groups % 2 * 4;
    const ivec high = pick_bytes(window, at + groups / 4, 1) >> (groups % 4 * 2 + 4);
    return ((low & 0x0f) | (high & 0x30)) - TW_SPLIT6_BIAS;
}

/* The d of each lane's block of 32 columns. Those past `columns` repeat the last. Scalar code
 * gathers them, since the vector units are the busy ones. */
TW_INLINE vec short_block_scales(tw_format format, const char *const rows[], int step,
                                 int columns) {
    uint64_t own[LANE_ROWS] = {0};
    TW_UNROLL
    for (int i = 0; i < LANES; i++) {
        const int64_t column = tw_min(LANE_COLUMN_32(step, i % 4), columns - 1);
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

/* The scale of the group that each lane has in a step, divided by 2 to the power of code_shift. In
 * a super-block it remains to be multiplied by super_block_scales. */
TW_INLINE vec lane_scales(tw_format format, const char *const rows[], int step, int columns) {
    const tw_format_layout layout = tw_layout_of(format);
    if (!tw_has_group_scales(format)) {
        REQUIRE_TRAIT(layout.block_columns == 32 && !code_shift(format, step));
        return short_block_scales(format, rows, step, columns);
    }
    REQUIRE_TRAIT(layout.block_columns == SUPER_BLOCK);
    const int first = layout.groups.kind == TW_GROUP_SCALES_INT8
                          ? layout.groups.at
                          : window_at(format, layout.groups.at);
    const int at = layout.groups.at - first;
    const u8vec window = u8_load_rows(rows, first);
    const ivec groups = lane_columns(format, step) / layout.groups.columns;
    ivec scales;
    if (layout.groups.kind == TW_GROUP_SCALES_INT8) {
        REQUIRE_TRAIT(layout.groups.columns == 16);
        scales = pick_bytes(window, groups, 3);
    } else if (layout.groups.kind == TW_GROUP_SCALES_SPLIT6) {
        REQUIRE_TRAIT(layout.groups.columns == 32 && at <= 10);
        scales = unpack_split6(window, at, groups);
    } else {
        REQUIRE_TRAIT(layout.groups.columns == 32 && layout.groups.kind == TW_GROUP_SCALES_PACKED6);
        scales = unpack_packed6(window, at, groups, 0);
    }
    return __builtin_convertvector(scales, vec) * (1.f / (float)(1 << code_shift(format, step)));
}

/* Each row's d. Signed bytes are converted at the top of a lane, which this corrects for. */
TW_INLINE vec super_block_scales(tw_format format, const char *const rows[]) {
    const tw_format_layout layout = tw_layout_of(format);
    return block_floats(format, rows, layout.d_at) *
           (layout.groups.kind == TW_GROUP_SCALES_INT8 ? 0x1p-24f : 1);
}

/* dmin min for the group that each lane has in a step. */
TW_INLINE vec lane_mins(tw_format format, const char *const rows[], int step) {
    const tw_format_layout layout = tw_layout_of(format);
    REQUIRE_TRAIT(layout.mins == TW_MINS_PACKED6 && layout.groups.kind == TW_GROUP_SCALES_PACKED6);
    const int first = window_at(format, layout.groups.at);
    const ivec mins = unpack_packed6(u8_load_rows(rows, first), layout.groups.at - first,
                                     lane_columns(format, step) / 32, 1);
    return __builtin_convertvector(mins, vec) * block_floats(format, rows, layout.dmin_at);
}
