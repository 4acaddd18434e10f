/* The int16 GEMV's loop on bytes, for GGUF weights. An int16 is exactly 256 hi + lo in signed
 * bytes, so unsigned codes are multiplied by each plane of x without being widened, with VPDPBUSD
 * or VPMADDUBSW. With ggml's block scales d and dmin, x's scale s, and g running over the groups of
 * 16 or 32 weights that share a scale:
 *
 *     dot += s sum_g (d scale_g (256 code . hi + code . lo - bias sum x) - dmin min_g sum x)
 *
 * The tile is LANES / 4 rows, each in 4 lanes of the same vectors, and x is broadcast to them. The
 * codes are transposed in registers so that each lane is one g (lane_codes.h). Its products are
 * then summed exactly in int32, and one conversion and one FMA scale a whole vector of groups.
 *
 * For int8 tokens (gemv_int8.c) there is only the low plane, and each g has a scale of x's too.
 *
 * Without VNNI, products of bytes are summed in int16, which codes of over 6 bits would overflow.
 * The even and the odd bytes of IQ4's codes are then multiplied as int16 instead, with VPMADDWD.
 *
 * It is chosen on 8 lanes or more, but for Q8_0 only with VNNI. */
#pragma once

#include "cpu/kernels/dequant/lane_scales.h"
#include "cpu/kernels/gemv/gemv_int16_group.h"

/* Without VNNI, the VPMADDWD that widens the sums can apply a K-quant's scales for nothing. With
 * two planes that pays only for Q2_K, which has four groups to a lane and no bias. */
TW_TRAIT bool scales_in_integers(tw_format format) {
    return !TW_INT16_DOT && tw_has_group_scales(format) &&
           code_bits(format) <= (TW_INT8_TOKENS ? 6 : 2);
}

/* Each lane's dot product with the planes of x, which are independent chains. */
typedef struct byte_dot {
    ivec low, high;
    u16vec low_pairs, high_pairs; /* Without VNNI: the sums that have not been widened yet. */
} byte_dot;

/* Only int16 tokens have one. */
TW_INLINE u8vec high_plane(const byte_planes *x, int j) {
    return u8_repeat(x->bytes[X_PLANES - 1][j]);
}

/* Adds the products of `codes`, of `bits` bits, with vector j of x. */
TW_INLINE void add_plane_products(byte_dot *dot, int bits, u8vec codes, const byte_planes *x,
                                  int j) {
    const u8vec low = u8_repeat(x->bytes[0][j]);
#if TW_INT16_DOT
    (void)bits;
    if (X_PLANES == 2)
        dot->high = u8_dot(codes, high_plane(x, j), dot->high);
    dot->low = u8_dot(codes, low, dot->low);
#else
    if (bits == 8) { /* The products are of int16, and `x` has pack_word_planes's form. */
        const i16vec even = (i16vec)((u16vec)codes & 0xff), odd = (i16vec)((u16vec)codes >> 8);
        dot->low = i16_dot(odd, (i16vec)high_plane(x, j), i16_dot(even, (i16vec)low, dot->low));
        return;
    }
    if (X_PLANES == 2)
        dot->high_pairs = u8_add_pairs(dot->high_pairs, codes, high_plane(x, j));
    dot->low_pairs = u8_add_pairs(dot->low_pairs, codes, low);
#endif
}

/* The low plane's sums fit int16 for 8 vectors of codes with 4 bits, 4 with 5 and 2 with 6. The
 * high plane's always do, since its norm is about QUANT_NORM / 256. */
TW_INLINE bool is_time_to_widen(int bits, int done, int count) {
    return !TW_INT16_DOT && bits < 8 && (done + 1) % tw_min(128 >> bits, count) == 0;
}

TW_INLINE void widen_low_pairs(byte_dot *dot, i16vec factors) {
    dot->low += i16_madd((i16vec)dot->low_pairs, factors);
    dot->low_pairs = (u16vec){0};
}

/* Adds vector number `done` of the `count` in a dot product, and widens its sums in time. */
TW_INLINE void add_products(byte_dot *dot, int bits, int done, int count, u8vec codes,
                            const byte_planes *x, int j) {
    add_plane_products(dot, bits, codes, x, j);
    if (is_time_to_widen(bits, done, count))
        widen_low_pairs(dot, (i16vec){0} + 1);
}

TW_INLINE vec join_dot(ivec low, ivec high) {
    return __builtin_convertvector(low + (ivec)((uvec)high << 8), vec);
}

TW_INLINE vec finish_dot(const byte_dot *dot) {
    if (TW_INT16_DOT || X_PLANES == 1)
        return join_dot(dot->low, dot->high);
    return __builtin_convertvector(dot->low + i16_madd((i16vec)dot->high_pairs, (i16vec){0} + 256),
                                   vec);
}

/* Rounds a quantisation group into both orders. Two steps of GROUPS_OF_32 hold the same columns as
 * two of GROUPS_OF_16, which have the even and the odd lanes of both. */
TW_INLINE void pack_byte_planes(byte_planes to[2], quantiser q) {
    typedef uint64_t lane_pairs __attribute__((vector_size(sizeof(vec))));
    TW_UNROLL
    for (int n = 0; n < 32 / LANES; n++) {
        const int step = n % 2 * 2, column = n / 2 * LANES, j = 4 * step + column / 4;
        u8vec planes[2][2];
        TW_UNROLL
        for (int s = 0; s < 2; s++) {
            vec lanes[4];
            TW_UNROLL
            for (int i = 0; i < 4; i++)
                lanes[i] = vec_load(&q.values[LANE_COLUMN_32(step + s, i) + column]) * q.factor;
            u8_round_planes(planes[s], lanes);
        }
        TW_UNROLL
        for (int plane = 0; plane < X_PLANES; plane++) {
            const lane_pairs a = (lane_pairs)planes[0][plane], b = (lane_pairs)planes[1][plane];
            vec_store(&to[GROUPS_OF_32].bytes[plane][j], (vec)a);
            vec_store(&to[GROUPS_OF_32].bytes[plane][j + 4], (vec)b);
            vec_store(&to[GROUPS_OF_16].bytes[plane][j], (vec)((a & UINT32_MAX) | b << 32));
            vec_store(&to[GROUPS_OF_16].bytes[plane][j + 4],
                      (vec)(a >> 32 | (b & ~(uint64_t)UINT32_MAX)));
        }
    }
    /* The sums of 16 columns are dot products with ones, and make those of 32. */
    vec4 *sums = to[GROUPS_OF_16].sums;
    TW_UNROLL
    for (int step = 0; step < STEPS; step++) {
        byte_dot dot = {0};
        TW_UNROLL
        for (int j = 0; j < 4; j++)
            add_plane_products(&dot, 1, (u8vec){0} + 1, &to[GROUPS_OF_16], 4 * step + j);
#if TW_INT8_TOKENS && !TW_INT16_DOT
        const u16vec offsets = -dot.low_pairs * LARGEST_BIAS;
        memcpy(&to[GROUPS_OF_16].offsets[step], &offsets, sizeof(bytes16));
#endif
        if (!TW_INT16_DOT)
            widen_low_pairs(&dot, (i16vec){0} + 1);
        const vec floats = finish_dot(&dot);
        memcpy(&sums[step], &floats, sizeof *sums);
    }
    TW_UNROLL
    for (int i = 0; i < 2; i++) {
        const vec4 a = sums[2 * i], b = sums[2 * i + 1];
        to[GROUPS_OF_32].sums[i] = (vec4){a[0], b[0], a[2], b[2]} + (vec4){a[1], b[1], a[3], b[3]};
    }
}

#if HAS_WIDENED_LOOP
/* Makes the planes of the even and the odd columns as int16. */
TW_INLINE void pack_word_planes(byte_planes *to, const byte_planes *from) {
    TW_UNROLL
    for (int j = 0; j < 16; j += LANES / 4) {
        const u16vec low = (u16vec)vec_load(&from->bytes[0][j]),
                     high = (u16vec)vec_load(&from->bytes[1][j]);
        vec_store(&to->bytes[0][j], (vec)((high << 8) + (u16vec)((i16vec)(low << 8) >> 8)));
        vec_store(&to->bytes[1][j], (vec)((high & 0xff00) + (u16vec)((i16vec)low >> 8)));
    }
    memcpy(to->sums, from->sums, 2 * sizeof *to->sums);
}

TW_INLINE void pack_short_sums(int16_group *group) {
    const vec4 *sums = group->planes[GROUPS_OF_16].sums;
    const vec first = vec_load(sums), last = vec_load(&sums[STEPS - LANES / 4]);
    const i16vec words = i16_round(first, last);
    memcpy(group->short_sums, &words, sizeof group->short_sums);
    group->sums_fit = vec_largest(vec_max(first * first, last * last)) < 0x1p30f;
}
#endif

TW_INLINE vec lane_sums(const byte_planes *x, int group) {
    return (vec)u8_repeat((bytes16)x->sums[group]);
}

/* These two include the scale that int8 has within its quantisation group. */
TW_INLINE vec with_lane_scales(const byte_planes *x, int group, vec y) {
#if TW_INT8_TOKENS
    return y * (vec)u8_repeat((bytes16)x->scales[group]);
#else
    (void)x, (void)group;
    return y;
#endif
}

TW_INLINE vec scaled_lane_sums(const byte_planes *x, int group) {
#if TW_INT8_TOKENS
    return (vec)u8_repeat((bytes16)x->scaled_sums[group]);
#else
    return lane_sums(x, group);
#endif
}

/* Whether a group's int16 sums start from -bias sum x. They may wrap around on the way, but end as
 * those of signed codes, which take a bit less. */
TW_TRAIT bool is_centred(tw_format format) {
    return scales_in_integers(format) && code_bias(format);
}

TW_INLINE u16vec first_pairs(tw_format format, const byte_planes *x, int group) {
#if TW_INT8_TOKENS && !TW_INT16_DOT
    const int bias = code_bias(format);
    if (is_centred(format)) {
        REQUIRE_TRAIT(order_of(format) == GROUPS_OF_16 && LARGEST_BIAS % bias == 0);
        return (u16vec)((i16vec)u8_repeat(x->offsets[group]) >> __builtin_ctz(LARGEST_BIAS / bias));
    }
#endif
    (void)format, (void)x, (void)group;
    return (u16vec){0};
}

/* Where a tile is in its rows, and the bytes that it prefetches: as many as a quantisation group
 * has, from each of LANE_ROWS addresses that are `apart` apart. */
typedef struct byte_cursor {
    const char *rows[LANE_ROWS];
    uintptr_t ahead, apart;
} byte_cursor;

/* Prefetches one of 16 shares, since a burst would fill the core's miss buffers and stall it. */
TW_INLINE void prefetch_share(tw_format format, const byte_cursor *at, int share) {
    const int lines = LANE_ROWS * (int)tw_ceil_div(tw_value_bytes(format, QUANT_GROUP), CACHE_LINE);
    TW_UNROLL
    for (int i = 0; i < (lines + 15) / 16; i++) {
        const int n = share * lines / 16 + i;
        const uintptr_t line = at->ahead + n % LANE_ROWS * at->apart + n / LANE_ROWS * CACHE_LINE;
        if (n < (share + 1) * lines / 16)
            __builtin_prefetch((const char *)line, 0, 3);
    }
}

/* A token's sums over a quantisation group so far, without common_scales. */
typedef struct group_sums {
    vec floats;
    ivec low, high; /* In their place, where int16 tokens have scales_in_integers. */
} group_sums;

/* Adds group g of each lane, whose low pairs have been widened. */
TW_INLINE void add_lane_group(tw_format format, const byte_cursor *at, int g, const byte_dot *dot,
                              const byte_planes *x, group_sums *to) {
    const int step = g * steps_in_group(order_of(format));
    if (scales_in_integers(format) && X_PLANES == 2) {
        to->low += dot->low;
        to->high +=
            i16_madd((i16vec)dot->high_pairs, (i16vec)lane_scale_words(format, at->rows, step, 2));
        return;
    }
    vec sums = finish_dot(dot), scales = vec_splat(1);
    if (!scales_in_integers(format)) {
        scales = lane_scales(format, at->rows, step);
        if (code_bias(format))
            sums = vec_fma(vec_splat((float)-(code_bias(format) << code_shift(format, step))),
                           lane_sums(x, g), sums);
    }
    scales = with_lane_scales(x, g, scales);
    to->floats = g ? vec_fma(sums, scales, to->floats) : sums * scales;
}

/* Adds `together` of each lane's groups, from `first`, to `sums`. The first tokens to pass unpack
 * the codes, and leave them in `codes` for the others. */
TW_INLINE void dot_lane_groups(tw_format format, const byte_cursor *at, int first, int together,
                               bool is_first, u8vec codes[STEPS][4], const byte_planes *const x[],
                               int tokens, group_sums sums[]) {
    const int steps = steps_in_group(order_of(format)), bits = code_bits(format);
    step_planes planes[2];
    byte_dot dots[2][MAX_TOKENS];
    TW_UNROLL
    for (int n = 0; n < 4 * steps * together; n++) {
        const int i = n % together, done = n / together;
        const int step = (first + i) * steps + done / 4, j = done % 4;
        if (is_first) {
            if (j == 0)
                load_step(format, at->rows, step, &planes[i]);
            codes[step][j] = lane_codes(format, &planes[i], step, j);
            prefetch_share(format, at, 4 * step + j);
        }
        TW_UNROLL
        for (int t = 0; t < tokens; t++) {
            if (done == 0)
                dots[i][t] = (byte_dot){.low_pairs = first_pairs(format, x[t], first + i)};
            add_plane_products(&dots[i][t], bits, codes[step][j], x[t], 4 * step + j);
            if (is_time_to_widen(bits - is_centred(format), done, 4 * steps))
                widen_low_pairs(&dots[i][t],
                                scales_in_integers(format)
                                    ? (i16vec)lane_scale_words(format, at->rows, step, 2)
                                    : (i16vec){0} + 1);
        }
    }
    TW_UNROLL
    for (int n = 0; n < together * tokens; n++) {
        const int i = n / tokens, t = n % tokens;
        add_lane_group(format, at, first + i, &dots[i][t], x[t], &sums[t]);
    }
}

/* sum_g min_g sum x, without common_mins. Q2_K has so many mins that it pays to multiply them as
 * int16, whenever the sums fit. */
TW_INLINE vec dot_mins(tw_format format, const byte_cursor *at, const int16_group *group,
                       const byte_planes *x) {
#if HAS_WIDENED_LOOP
    if (tw_layout_of(format).mins == TW_MINS_NIBBLES && __builtin_expect(group->sums_fit, 1)) {
        const bytes16 *sums = group->short_sums;
        return __builtin_convertvector(
            i16_madd(lane_min_words(format, at->rows, 0), (i16vec)u8_repeat(sums[0])) +
                i16_madd(lane_min_words(format, at->rows, 2), (i16vec)u8_repeat(sums[1])),
            vec);
    }
#endif
    (void)group;
    const int steps = steps_in_group(order_of(format));
    vec dot = lane_mins(format, at->rows, 0) * scaled_lane_sums(x, 0);
    TW_UNROLL
    for (int g = 1; g < STEPS / steps; g++)
        dot = vec_fma(lane_mins(format, at->rows, g * steps), scaled_lane_sums(x, g), dot);
    return dot;
}

/* Adds the dot products of quantisation group `number` to `acc`. */
TW_INLINE void dot_byte_group(tw_format format, int tokens, const gemv_args *args,
                              const byte_cursor *at, int number, vec acc[]) {
    const lane_order order = order_of(format);
    const int steps = steps_in_group(order), groups = STEPS / steps;
    const bool takes_words = !TW_INT16_DOT && code_bits(format) == 8;
    REQUIRE_TRAIT(!takes_words || order == GROUPS_OF_32);
    /* Several dot products advance together, to hide their latency: those of the tokens, and with
     * few tokens those of two groups. With 16 registers, 4 tokens would spill their sums, unless
     * each has only one, as with words or int8. */
    const int most = takes_words || TW_INT8_TOKENS ? 4
                     : VEC_REGISTERS == 16         ? (tokens > 2 ? 1 : 2)
                     : TW_INT16_DOT                ? 4
                                                   : 2;
    const int at_once = (int)tw_min(tokens, most);
    const int together = 2 * tokens <= most ? 2 : 1;
    const byte_planes *x[MAX_TOKENS];
    u8vec codes[STEPS][4];
    group_sums sums[MAX_TOKENS] = {{{0}}};
    TW_UNROLL
    for (int t = 0; t < tokens; t++)
        x[t] = &packed_group(args, t, number)->planes[takes_words ? WORD_PLANES : order];
    TW_UNROLL
    for (int first = 0; first < groups; first += together) {
        TW_UNROLL
        for (int t = 0; t < tokens; t += at_once)
            dot_lane_groups(format, at, first, together, t == 0, codes, &x[t], at_once, &sums[t]);
    }
    TW_UNROLL
    for (int t = 0; t < tokens; t++) {
        vec partial = scales_in_integers(format) && X_PLANES == 2
                          ? join_dot(sums[t].low, sums[t].high)
                          : sums[t].floats;
        if (has_common_scales(format))
            partial *= common_scales(format, at->rows, scales_in_integers(format) ? 2 : 4);
        if (tw_has_mins(format))
            partial = vec_fma(-common_mins(format, at->rows),
                              dot_mins(format, at, packed_group(args, t, number), x[t]), partial);
        acc[t] = vec_fma(partial, vec_splat(packed_group(args, t, number)->scale), acc[t]);
    }
}

/* The dot products of whole rows of at least 256 columns, [tokens][rows]. A partial last group is
 * taken as the row's last 256 columns, and x has zeros for those that were taken before. So the
 * loop needs no second body.
 */
TW_INLINE void dot_byte_rows(tw_format format, gemv_tile tile, const gemv_args *args,
                             const tw_weight_row rows[], int columns,
                             float results[MAX_TOKENS][MAX_ROWS]) {
    const int64_t bytes = tw_value_bytes(format, QUANT_GROUP);
    int64_t left = tw_value_bytes(format, columns) - bytes;
    uintptr_t ahead = (uintptr_t)rows[0].values + (uintptr_t)tile.bytes_ahead;
    byte_cursor at = {
        .apart = (uintptr_t)(tile.is_one_stream ? bytes : rows[1].values - rows[0].values)};
    TW_UNROLL
    for (int r = 0; r < LANE_ROWS; r++)
        at.rows[r] = rows[r].values;
    vec acc[MAX_TOKENS] = {{0}};
    for (int number = 0;; number++) {
        at.ahead = ahead + (uintptr_t)(ahead < tile.band_end ? 0 : tile.to_next);
        if (tile.is_one_stream && tile.tokens == 1) /* With more, it costs more than it saves. */
            touch_page(at.ahead, PAGES_AHEAD);
        dot_byte_group(format, tile.tokens, args, &at, number, acc);
        if (left <= 0)
            break;
        const int64_t step = has_short_blocks(format) ? tw_min(bytes, left) : bytes;
        left -= step;
        ahead += (uintptr_t)(tile.is_one_stream ? LANE_ROWS * bytes : bytes);
        TW_UNROLL
        for (int r = 0; r < LANE_ROWS; r++)
            at.rows[r] += step;
    }
    const ivec lanes = vec_lane_numbers() % 4;
    TW_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        const vec pairs = acc[t] + (vec)pick_lanes((u8vec)acc[t], lanes ^ 2);
        vec sums = pairs + (vec)pick_lanes((u8vec)pairs, lanes ^ 1);
        __asm__("" : "+m"(sums)); /* Loads are cheaper than extracts. */
        TW_UNROLL
        for (int r = 0; r < LANE_ROWS; r++)
            results[t][r] = sums[4 * r];
    }
}
