/* Defines the operations of the matrix unit, which has eight tile registers of 16 rows by 64 bytes.
 * This software model of AMX lets the tile kernels be tested on any processor. Like the
 * hardware, it traps on a tile that the thread has not configured or whose shape does not fit. */
#pragma once

#include "cpu/simd/tile_config.h"

typedef struct tile_registers {
    tile_config config;
    uint32_t data[8][16][LANES];
} tile_registers;

/* One for all the files of an ISA, since thread-local variables come out of each thread's stack. */
extern _Thread_local tile_registers tw_tile_model;

static inline void tile_model_require(bool condition) {
    if (!condition)
        __builtin_trap();
}

/* Only whole tiles are modelled. */
static inline void tile_model_check(int tile) {
    const tile_config *config = &tw_tile_model.config;
    tile_model_require(config->palette == 1 && tile < 8 && config->rows[tile] == 16 &&
                       config->row_bytes[tile] == 64);
}

static inline void tile_model_check_dot(int c, int a, int b) {
    tile_model_check(a);
    tile_model_check(b);
    tile_model_check(c);
    tile_model_require(a != b && a != c && b != c);
}

static inline void tiles_release(void) {
    memset(&tw_tile_model, 0, sizeof tw_tile_model);
}

static inline void tiles_configure(const tile_config *config) {
    for (int i = 0; i < 14; i++)
        tile_model_require(!config->reserved[i]);
    for (int tile = 8; tile < 16; tile++)
        tile_model_require(!config->rows[tile] && !config->row_bytes[tile]);
    tiles_release();
    tw_tile_model.config = *config;
}

static inline void tile_zero(int tile) {
    tile_model_check(tile);
    memset(tw_tile_model.data[tile], 0, sizeof tw_tile_model.data[tile]);
}

/* Rows are `stride` bytes apart. */
static inline void tile_load(int tile, const void *from, int64_t stride) {
    tile_model_check(tile);
    for (int row = 0; row < 16; row++)
        memcpy(tw_tile_model.data[tile][row], (const char *)from + row * stride, 64);
}

/* As tile_load, with a hint that the rows should not displace anything in L1. */
static inline void tile_load_nt(int tile, const void *from, int64_t stride) {
    tile_load(tile, from, stride);
}

static inline void tile_store(int tile, void *to, int64_t stride) {
    tile_model_check(tile);
    for (int row = 0; row < 16; row++)
        memcpy((char *)to + row * stride, tw_tile_model.data[tile][row], 64);
}

/* C += A B on bfloat16, with B in VNNI2 layout: c[m][n] += the sum over p of a[m][p] . b[p][n],
 * where each of those is a bf16x2. The products are added in float32, in any order. */
static inline void tile_dot(int c, int a, int b) {
    tile_model_check_dot(c, a, b);
    for (int m = 0; m < 16; m++) {
        vec sum = vec_load(tw_tile_model.data[c][m]);
        for (int p = 0; p < 16; p++)
            sum = bf16x2_dot(vec_broadcast(&tw_tile_model.data[a][m][p]),
                             vec_load(tw_tile_model.data[b][p]), sum);
        vec_store(tw_tile_model.data[c][m], sum);
    }
}

/* The same on signed bytes, four to an element, with an int32 C that wraps around. */
static inline void tile_dot_int8(int c, int a, int b) {
    tile_model_check_dot(c, a, b);
    for (int m = 0; m < 16; m++) {
        uvec sum = (uvec)vec_load(tw_tile_model.data[c][m]);
        for (int k = 0; k < 64; k++) {
            const ivec row =
                (ivec)((uvec)vec_load(tw_tile_model.data[b][k / 4]) << (24 - k % 4 * 8));
            sum += (uvec)((row >> 24) * ((const int8_t *)tw_tile_model.data[a][m])[k]);
        }
        vec_store(tw_tile_model.data[c][m], (vec)sum);
    }
}
