/* The stochastic rounding of common/recurrent/stochastic.h, on vectors. */
#pragma once

#include <math.h>

#include "common/recurrent/stochastic.h"
#include "cpu/kernels/vec_pair.h"

/* A Weyl sequence in each 32-bit lane. The low half of the lane is the noise for both vectors of
 * the next vector pair, and the high half is zero. */
typedef struct dither {
    u16vec noise, step;
} dither;

TW_INLINE dither start_dither(uint32_t checksum) {
    const uvec noise = (uvec)vec_lane_numbers() * TW_WEYL_STEP + tw_first_noise(checksum);
    return (dither){(u16vec)(noise & 0xffff),
                    (u16vec)((uvec){0} + (LANES * TW_WEYL_STEP & 0xffff))};
}

TW_INLINE uint32_t sum_lanes(uvec x) {
    uint32_t sum = 0;
    for (int i = 0; i < LANES; i++)
        sum += x[i];
    return sum;
}

/* Rounds to a value that float16 holds. Its denormals are spaced like its smallest normal numbers,
 * so they are moved among those while they are rounded. */
TW_INLINE vec dither_to_float16(vec x, uvec noise) {
    const int dropped = tw_dropped_bits(TW_FLOAT16);
    const uvec sign = (uvec)x & 0x80000000;
    const vec magnitude = (vec)((uvec)x ^ sign), smallest_normal = vec_splat(0x1p-14f);
    const vec offset = vec_select(magnitude < smallest_normal, smallest_normal, (vec){0});
    const uvec sum = (uvec)(magnitude + offset) + (noise >> (16 - dropped));
    return (vec)((uvec)((vec)(sum >> dropped << dropped) - offset) | sign);
}

/* Stores a vector pair in 16 bits: adds noise to the bits that are dropped, and truncates. The
 * carry could turn a NaN with a full payload into a zero, so the caller must keep such NaNs out. A
 * pair for bfloat16 is in the order of vec_pair_unzip, which needs no shuffle. */
TW_INLINE void store_dithered(void *to, tw_dtype dtype, vec_pair x, dither *d) {
    const uvec noise = (uvec)d->noise;
    const uvec sums[2] = {(uvec)x.half[0] + noise, (uvec)x.half[1] + noise};
    d->noise += d->step;
    vec_store(to, dtype == TW_BFLOAT16 ? (vec)(sums[0] >> 16 | (sums[1] & 0xffff0000))
                                       : vec_concatenate(dtype, dither_to_float16(x.half[0], noise),
                                                         dither_to_float16(x.half[1], noise)));
}

/* The first elements of a 16-bit strip's first row hold its counter. This copies them out or in. */
TW_INLINE void copy_counter_elements(const tw_matrix_view *strip, uint16_t *elements, bool out) {
    char *first = tw_view_at(strip, 0, 0);
    if (strip->columns >= TW_COUNTER_BITS && strip->column_stride == sizeof *elements) {
        memcpy(out ? (char *)elements : first, out ? first : (char *)elements,
               TW_COUNTER_BITS * sizeof *elements);
        return;
    }
    for (int i = 0; i < tw_min(strip->columns, TW_COUNTER_BITS); i++) {
        char *stored = tw_view_at(strip, 0, i), *own = (char *)&elements[i];
        memcpy(out ? own : stored, out ? stored : own, sizeof *elements);
    }
}

static inline uint32_t read_counter(const tw_matrix_view strip) {
    uint16_t elements[TW_COUNTER_BITS] = {0};
    copy_counter_elements(&strip, elements, true);
    uint32_t counter = 0;
#pragma GCC unroll 1
    for (int i = 0; i < TW_COUNTER_BITS; i++)
        counter |= (elements[i] & 1u) << i;
    return counter;
}

static inline void write_counter(const tw_matrix_view strip, uint32_t counter) {
    uint16_t elements[TW_COUNTER_BITS] = {0};
    copy_counter_elements(&strip, elements, true);
#pragma GCC unroll 1
    for (int i = 0; i < TW_COUNTER_BITS; i++)
        elements[i] = (uint16_t)((elements[i] & ~1u) | (counter >> i & 1));
    copy_counter_elements(&strip, elements, false);
}

TW_INLINE uint32_t checksum_of(const float *x, int count) {
    uvec sums[2] = {{0}};
    for (int i = 0; i < count; i += VEC_PAIR) {
        sums[0] += (uvec)vec_load(&x[i]);
        sums[1] += (uvec)vec_load(&x[i + LANES]);
    }
    return sum_lanes(sums[0] + sums[1]);
}

TW_INLINE void round_rows_as(const tw_matrix_view to, tw_dtype dtype, const tw_matrix_view from,
                             uint32_t checksum) {
    dither noise = start_dither(checksum);
    for (int row = 0; row < from.rows; row++)
        for (int column = 0; column < from.columns; column += VEC_PAIR) {
            vec_pair x = vec_pair_load(&from, TW_FLOAT32, true, row, column);
            for (int i = 0; i < 2; i++)
                x.half[i] = vec_select(x.half[i] <= INFINITY, x.half[i], vec_splat(NAN));
            store_dithered(tw_view_at(&to, row, 0) + column * sizeof(uint16_t), dtype,
                           dtype == TW_BFLOAT16 ? vec_pair_unzip(x) : x, &noise);
        }
}

/* Rounds `from`, whose float32 rows are dense and whole vector pairs, into `to`, which has a 16-bit
 * dtype and any layout. There is one checksum for every `rows` rows. `buffer` has room for `from`
 * in 16 bits. */
static inline void round_stochastically(const tw_matrix_view *to, const tw_matrix_view *from,
                                        int rows, const uint32_t *checksums, uint16_t *buffer) {
    const bool direct = tw_view_has_dense_rows(to) && to->columns == from->columns;
    const tw_matrix_view dense =
        direct ? *to : tw_dense_view(buffer, to->dtype, from->columns, from->rows, from->columns);
    for (int first = 0; first < from->rows; first += rows) {
        const tw_matrix_view some = tw_view_rows(dense, first, rows),
                             source = tw_view_rows(*from, first, rows);
        if (to->dtype == TW_BFLOAT16)
            round_rows_as(some, TW_BFLOAT16, source, *checksums++);
        else
            round_rows_as(some, TW_FLOAT16, source, *checksums++);
    }
    if (!direct)
        copy_view(to, &dense);
}
