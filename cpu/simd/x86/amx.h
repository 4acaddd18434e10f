/* The operations of generic/matrix_unit.h on AMX-BF16 and AMX-INT8.
 *
 * The tile instructions are inline assembly because gcc's intrinsics do not declare the memory
 * they read, so gcc deletes the stores that fill it. Tile numbers must be literals. */
#pragma once

#include "cpu/simd/tile_config.h"

TW_INLINE void tiles_configure(const tile_config *config) {
    __asm__ volatile("ldtilecfg %0" ::"m"(*config));
}

TW_INLINE void tiles_release(void) {
    __asm__ volatile("tilerelease");
}

#define tile_zero(tile) __asm__ volatile("tilezero %%tmm" #tile ::)

#define tile_load(tile, from, stride)                                                              \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride))        \
                     : "memory")

#define tile_load_nt(tile, from, stride)                                                           \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride))      \
                     : "memory")

#define tile_store(tile, to, stride)                                                               \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride))      \
                     : "memory")

#define tile_dot(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)

#define tile_dot_int8(c, a, b) __asm__ volatile("tdpbssd %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)
