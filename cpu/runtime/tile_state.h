/* The thread's AMX tile configuration. Kernels load their own and release the tiles afterwards. But
 * other code on the thread may configure them only once, as ggml does, and its next tile
 * instruction would then fault. So a region puts back the configuration that it found. What the
 * tiles held is not kept. Only a processor with AMX has these instructions. */
#pragma once

#include "cpu/simd/tile_config.h"

#if defined(__x86_64__)
static inline void tw_save_tile_config(tile_config *config) {
    __asm__ volatile("sttilecfg %0" : "=m"(*config));
}

/* Palette 0 means that the tiles were released. */
static inline void tw_restore_tile_config(const tile_config *config) {
    if (config->palette)
        __asm__ volatile("ldtilecfg %0" ::"m"(*config));
}

#else

static inline void tw_save_tile_config(tile_config *config) {
    (void)config;
}

static inline void tw_restore_tile_config(const tile_config *config) {
    (void)config;
}

#endif
