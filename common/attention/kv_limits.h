/* kv_append's check that new keys and values fit the dynamic range of a quantised cache under their
 * scale. Also compiled as CUDA.
 *
 * Rounding within the range has the same relative error at any magnitude, so only the error of
 * numbers that underflow or saturate counts. For each head of a sequence, the norm of that error is
 * compared with the norm of the new rows and the last cached rows, since attention mixes them.
 * "Energy" below means a sum of squares. */
#pragma once

#include <float.h>

#include "common/attention/kv_quantise.h"
#include "common/attention/kv_rule.h"
#include "common/integers.h"

enum {
    TW_MEASURED_COLUMNS = 16, /* Rows are padded with zeros to a multiple of this. */
    TW_COMPARED_KEYS = 128,   /* How many cached rows join the comparison. */
    TW_FEWEST_KEYS = 8        /* A shorter sequence alone says too little about the scale. */
};

/* Statistics of some rows of one head. Numbers that are not finite are left out. */
typedef struct tw_quant_stats {
    float energy, error; /* Of the numbers and of their errors, in units of the scale. */
    float largest;       /* The largest magnitude, before division by the scale. */
} tw_quant_stats;

TW_CONSTANT bool tw_is_quantised(const tw_cache *cache) {
    return tw_layout_of(cache->k.format).bits < 16;
}

TW_PORTABLE float tw_largest_stored(tw_format format) {
    return format == TW_FORMAT_FP8     ? 448.f
           : format == TW_FORMAT_NVFP4 ? 6 * 448.f
                                       : 127 * TW_LARGEST_F16;
}

/* A maximum that, unlike fmaxf, is one instruction on any CPU. */
TW_PORTABLE float tw_larger(float a, float b) {
    return a > b ? a : b;
}

TW_PORTABLE tw_quant_stats tw_merge_quant_stats(tw_quant_stats a, tw_quant_stats b) {
    return (tw_quant_stats){a.energy + b.energy, a.error + b.error,
                            tw_larger(a.largest, b.largest)};
}

/* Uses four partial sums, so that it vectorises. */
TW_PORTABLE float tw_sum_of_squares(const float *x, int count) {
    float sums[4] = {0};
    for (int i = 0; i < count; i += TW_MEASURED_COLUMNS)
        for (int j = 0; j < 4; j++) {
            const float *own = &x[i + j];
            sums[j] += (own[0] * own[0] + own[4] * own[4]) + (own[8] * own[8] + own[12] * own[12]);
        }
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Saturation counts from here on, where its error exceeds the 1/16 that rounding to e4m3 may
 * cost. */
#define TW_SATURATED_E4M3 478.f

TW_PORTABLE float tw_fp8_range_error(float size) {
    /* Adding 2^14 rounds to the spacing of e4m3's subnormals. */
    const float under = size - ((size + 0x1p14f) - 0x1p14f);
    return tw_pick(size < 0x1p-6f, under, tw_pick(size > TW_SATURATED_E4M3, size - 448, 0));
}

/* A subnormal d is off by up to 2^-25, and a typical code of 32 multiplies that. The same error is
 * counted beside a normal d, where it is too small to matter. */
TW_PORTABLE float tw_q8_0_range_error(float size) {
    const float over = size - tw_largest_stored(TW_FORMAT_Q8_0);
    return tw_pick(over > 0, over, tw_pick(size < 0x1p-20f, size, 0x1p-20f));
}

/* The squared error of a block whose scale underflows or saturates. */
TW_PORTABLE float tw_nvfp4_range_error(const float sizes[16]) {
    const float wanted = tw_largest_of(sizes, 16) / 6;
    if (wanted >= 0x1p-6f && wanted <= TW_SATURATED_E4M3)
        return 0;
    const float step = tw_from_e4m3(tw_to_e4m3(wanted));
    float errors[16];
    for (int i = 0; i < 16; i++)
        errors[i] = sizes[i] - (step > 0 ? step * tw_from_e2m1(tw_to_e2m1(sizes[i] / step)) : 0);
    return tw_sum_of_squares(errors, 16);
}

/* The statistics of `count` numbers that are not yet divided by the scale. It overwrites `x`. */
TW_PORTABLE tw_quant_stats tw_measure_quant_stats(float *x, int count, float scale,
                                                  tw_format format) {
    int32_t largest = 0; /* Magnitudes compare as their bits do. */
    for (int i = 0; i < count; i++) {
        const float given = tw_pick(fabsf(x[i]) < INFINITY, fabsf(x[i]), 0);
        const int32_t bits = (int32_t)(tw_float_bits){given}.bits;
        largest = bits > largest ? bits : largest;
        /* The clamp keeps every square within float32's range. */
        const float size = given / fabsf(scale);
        x[i] = tw_pick(size > 0x1p30f, 0x1p30f, size + tw_pick(given > 0, 0x1p-40f, 0));
    }
    tw_quant_stats sums = {tw_sum_of_squares(x, count), 0,
                           (tw_float_bits){.bits = (uint32_t)largest}.value};
    if (format == TW_FORMAT_FP8) {
        for (int i = 0; i < count; i++)
            x[i] = tw_fp8_range_error(x[i]);
        sums.error = tw_sum_of_squares(x, count);
    } else if (format == TW_FORMAT_Q8_0) {
        for (int i = 0; i < count; i++)
            x[i] = tw_q8_0_range_error(x[i]);
        sums.error = tw_sum_of_squares(x, count);
    } else {
        for (int i = 0; i < count; i += 16)
            sums.error += tw_nvfp4_range_error(&x[i]);
    }
    return sums;
}

/* How much more energy the rows would need for their error to be acceptable. Relative errors of
 * 1/32 in FP8, 1/8 in NVFP4 and 1/192 in q8_0 keep the total within about 1.5 times that of
 * rounding alone, which is 2.7%, 9.5% and 0.53%. */
TW_PORTABLE float tw_missing_energy(tw_quant_stats sums, tw_format format) {
    const float ratio = format == TW_FORMAT_FP8 ? 32.f : format == TW_FORMAT_NVFP4 ? 8.f : 192.f;
    return sums.error * (ratio * ratio) - sums.energy;
}

/* One column of a quantised row, without the head's scale. */
TW_PORTABLE float tw_cached_number(const tw_head_rows *rows, tw_weight_row row, int column) {
    const tw_weight_view view = {{NULL, 0, 0, rows->values.column_stride},
                                 {NULL, 0, 0, rows->block_scales.column_stride}};
    return rows->format == TW_FORMAT_FP8     ? tw_weight_at(TW_FORMAT_FP8, &view, row, column)
           : rows->format == TW_FORMAT_NVFP4 ? tw_weight_at(TW_FORMAT_NVFP4, &view, row, column)
                                             : tw_weight_at(TW_FORMAT_Q8_0, &view, row, column);
}

/* The energy of the cached rows before the sequence's new ones, summed only until it reaches
 * `enough`. It skips NaNs, which a key mask may hide, and stops at a missing page, which appending
 * does not need. */
TW_PORTABLE float tw_cached_energy(const tw_cache *cache, bool is_value, const tw_kv_range *own,
                                   int head, float enough) {
    const tw_head_rows *rows = is_value ? &cache->v : &cache->k;
    const int dim = is_value ? cache->value_dim : cache->dim;
    const tw_kv_sequences *s = &cache->sequences;
    const int end = own->keys - own->tokens, first = (int)tw_max(end - TW_COMPARED_KEYS, 0);
    float energy = 0;
    for (int key = end - 1; key >= first && energy < enough; key--) {
        if (tw_has(&s->page_table) && tw_page_fault(s, own->number, key / s->page_keys).kind)
            break;
        const tw_key_place at = tw_place_key(s, own, key);
        const tw_weight_row row = {tw_head_at(&rows->values, at.page, at.row, head),
                                   tw_head_at(&rows->block_scales, at.page, at.row, head)};
        for (int i = 0; i < dim && energy < enough; i++) {
            const float x = tw_cached_number(rows, row, i);
            energy += x == x ? x * x : 0;
        }
    }
    return energy;
}

/* Judges one head of one sequence, and on a fault suggests a better scale. `number` counts the
 * heads of K and then those of V. `parts` [count][2 Hkv] covers all the sequence's new rows, and
 * `largest` [2 Hkv] covers the whole call. */
TW_PORTABLE tw_batch_fault tw_scale_fit_fault(const tw_cache *cache, const tw_kv_range *own,
                                              int number, const tw_quant_stats *parts,
                                              int64_t count, const float *largest) {
    const bool is_value = number >= cache->heads;
    const int head = number - is_value * cache->heads;
    const tw_head_rows *rows = is_value ? &cache->v : &cache->k;
    tw_quant_stats sums = {0};
    for (int64_t i = 0; i < count; i++)
        sums = tw_merge_quant_stats(sums, parts[i * 2 * cache->heads + number]);
    const float scale = fabsf(tw_head_scale(rows, head)), top = tw_largest_stored(rows->format);
    const bool saturates = sums.largest / scale > top;
    float of_all = 0;
    for (int i = 0; i < cache->heads; i++)
        of_all = tw_larger(of_all, largest[number - head + i]);
    /* A first token is an attention sink, whose values are nearly zero in some heads. */
    const bool is_early = own->keys < TW_FEWEST_KEYS && !saturates;
    const float nearby = own->keys == 1 ? of_all : largest[number];
    if (is_early && nearby > sums.largest)
        sums.energy += (nearby / scale) * (nearby / scale);
    float missing = tw_missing_energy(sums, rows->format);
    /* Outliers exceed any calibrated scale. A few cached rows are extrapolated to TW_COMPARED_KEYS,
     * so that an outlier fares the same early in a sequence as late. */
    const int cached = own->keys - own->tokens;
    if (saturates && tw_has(&rows->scales) && cached > 0 && cached < TW_COMPARED_KEYS)
        missing *= (float)cached / TW_COMPARED_KEYS;
    if (missing <= 0 || tw_cached_energy(cache, is_value, own, head, missing) >= missing)
        return (tw_batch_fault){TW_NO_FAULT};

    /* Leave headroom: later tokens may be twice as large, or a hundred times after a few small
     * ones. */
    const float target = is_early ? 4 : top / 2;
    /* Suggest one scale for all heads, unless each has its own or this head is far smaller. */
    const bool by_head =
        (tw_has(&rows->scales) && rows->scales.column_stride && cache->heads > 1) ||
        (!saturates && of_all / (is_early ? 8.f : 64.f) > largest[number]);
    const tw_float_bits advice = {
        tw_larger((by_head ? largest[number] : of_all) / target, 2 * FLT_MIN)};
    const tw_fault_kind kind = saturates                     ? TW_SCALE_TOO_SMALL
                               : advice.value < 0.9f * scale ? TW_SCALE_TOO_LARGE
                                                             : TW_NO_SCALE_FITS;
    return (tw_batch_fault){kind, own->number, advice.bits, head, is_value + 2 * by_head};
}
