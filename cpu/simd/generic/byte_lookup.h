/* Defines the lookups in tables of bfloat16, which dequantise FP8 and FP4, and the other operations
 * that permute bytes. It also emulates them. */
#pragma once

/* Lays out 128 bfloat16 as a table: all their low bytes, then all their high bytes. */
static inline void bf16x2_make_table(uint8_t table[256], const vec entries[4]) {
    for (int i = 0; i < 256; i++)
        table[i % 2 * 128 + i / 2] = ((const uint8_t *)entries)[i];
}

/* Looks up 32 codes of one byte: the low 7 bits choose an entry, and the top bit negates it. The
 * codes are the first (0) or last (1) `half` of 64 bytes, all of which may be read. Both halves
 * together cost little more than one. The results are in the order of bf16x2_concatenate, or if
 * `interleaved` in that of bf16x2_interleave. */
static inline vec bf16x2_look_up(const uint8_t *table, const void *from, int half,
                                 bool interleaved) {
    u16vec found = {0};
    for (int i = 0; i < 32; i++) {
        const int code =
            ((const uint8_t *)from)[32 * half + (interleaved ? i % 2 * 16 + i / 2 : i)];
        found[i] = (uint16_t)(table[code & 127] | (table[code | 128] ^ (code & 128)) << 8);
    }
    return (vec)found;
}

/* bf16x2_look_up with one shuffle fewer. It takes the even (0) or the odd (1) runs of 8 among the
 * 64 codes. */
static inline vec bf16x2_look_up_runs(const uint8_t *table, const void *from, int odd) {
    uint8_t codes[32];
    for (int i = 0; i < 32; i++)
        codes[i] = ((const uint8_t *)from)[i / 8 * 16 + 8 * odd + i % 8];
    return bf16x2_look_up(table, codes, 0, false);
}

/* Looks up the 32 nibbles of 16 bytes, the low nibble of each first. The first 16 nibbles choose
 * from the 16 bfloat16 at `first`, and the rest from those at `second`. */
static inline vec bf16x2_look_up_nibbles(const void *first, const void *second, const void *from) {
    uint16_t tables[2][16];
    memcpy(tables[0], first, sizeof tables[0]);
    memcpy(tables[1], second, sizeof tables[1]);
    u16vec found = {0};
    for (int i = 0; i < 32; i++)
        found[i] = tables[i / 16][((const uint8_t *)from)[i / 2] >> i % 2 * 4 & 15];
    return (vec)found;
}

/* Multiplies 32 int8 by 2^24 and by `scale` in float32, and rounds the products toward zero. */
static inline vec bf16x2_scale_int8(const void *from, float scale) {
    u16vec products = {0};
    for (int i = 0; i < 32; i++)
        products[i] =
            (uint16_t)((tw_float_bits){(float)((const int8_t *)from)[i] * 0x1p24f * scale}.bits >>
                       16);
    return (vec)products;
}
