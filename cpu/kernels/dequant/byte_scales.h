/* Lookup tables for numbers that are stored in one byte, so that a scale costs a kernel only loads.
 */
#pragma once

#include "common/formats/formats.h"

/* The CPU kernels read e4m3 bits as float16, whose exponent bias is larger by 8. Multiplying by
 * this restores the value. */
#define TW_E4M3_BIAS_SCALE 0x1p8f

TW_TRAIT bool tw_has_byte_scales(tw_format format) {
    const tw_dtype scales = tw_layout_of(format).scales;
    return scales == TW_FLOAT8_E8M0 || scales == TW_FLOAT8_E4M3;
}

/* Whether a GGUF format's d is one byte. */
TW_TRAIT bool tw_has_byte_d(tw_format format) {
    const tw_d_kind kind = tw_layout_of(format).d_kind;
    return kind == TW_D_E8M0 || kind == TW_D_UE4M3;
}

/* The value of each scale byte, for the formats that have byte scales or a byte d. If a format's
 * values are e4m3, the entries include TW_E4M3_BIAS_SCALE. */
extern float tw_byte_scales[TW_LAST_FORMAT + 1][256] __attribute__((visibility("hidden")));

/* The 128 magnitudes of e4m3. */
extern float tw_e4m3_magnitudes[128] __attribute__((visibility("hidden")));

/* The same divided by TW_E4M3_BIAS_SCALE, as a bfloat16 table for bf16x2_look_up: 128 low bytes,
 * then 128 high bytes. */
extern _Alignas(64) uint8_t tw_e4m3_table[256] __attribute__((visibility("hidden")));

/* That table without the division. */
extern _Alignas(64) uint8_t tw_fp8_table[256] __attribute__((visibility("hidden")));

/* For each scale byte of NVFP4, its products with the 16 values of e2m1. bfloat16 holds them
 * exactly. */
extern _Alignas(64) uint16_t tw_nvfp4_tables[256][16] __attribute__((visibility("hidden")));
