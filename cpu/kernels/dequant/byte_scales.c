#include "cpu/kernels/dequant/byte_scales.h"

float tw_byte_scales[TW_LAST_FORMAT + 1][256];
float tw_e4m3_magnitudes[128];
_Alignas(64) uint8_t tw_e4m3_table[256], tw_fp8_table[256];
_Alignas(64) uint16_t tw_nvfp4_tables[256][16];

static void set_entry(uint8_t table[256], int code, float value) {
    const uint16_t bits = tw_to_bf16(value);
    table[code] = (uint8_t)bits;
    table[128 + code] = (uint8_t)(bits >> 8);
}

/* The priority runs this before a program's own constructors, which may already call ops. */
__attribute__((constructor(101))) static void fill_byte_tables(void) {
    for (int format = 1; format <= TW_LAST_FORMAT; format++) {
        const tw_format_layout layout = tw_layout_of(format);
        for (int byte = 0; byte < 256 && tw_has_byte_scales(format); byte++)
            tw_byte_scales[format][byte] =
                tw_load_number((char[sizeof(float)]){(char)byte}, layout.scales, 0) *
                (layout.values == TW_FLOAT8_E4M3 ? TW_E4M3_BIAS_SCALE : 1);
        for (int byte = 0; byte < 256 && tw_has_byte_d(format); byte++)
            tw_byte_scales[format][byte] =
                tw_gguf_d(format, (tw_gguf_block){(char[]){(char)byte}, 0}, 0);
    }
    for (int code = 0; code < 128; code++) {
        tw_e4m3_magnitudes[code] = tw_from_e4m3((uint8_t)code);
        set_entry(tw_e4m3_table, code, tw_e4m3_magnitudes[code] / TW_E4M3_BIAS_SCALE);
        set_entry(tw_fp8_table, code, tw_e4m3_magnitudes[code]);
    }
    for (int byte = 0; byte < 256; byte++)
        for (int code = 0; code < 16; code++)
            tw_nvfp4_tables[byte][code] =
                tw_to_bf16(tw_load_number((char[sizeof(float)]){(char)code}, TW_FLOAT4_E2M1_X2, 0) *
                           tw_byte_scales[TW_FORMAT_NVFP4][byte]);
}
