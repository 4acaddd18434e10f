/* What the loops of the GEMV share, whether they multiply floats or words. */
#pragma once

#include "cpu/kernels/decode.h"
#include "cpu/kernels/multiplier.h"

enum { TOKENS = TW_GEMV_TOKENS, STRETCHES = 4 };
/* Pairs without tiles are mostly Zen's, where a longer reach holds up the loads themselves. */
enum { BYTES_AHEAD = TW_PAIRS && !TW_TILES ? 256 : 1024 };

/* One matrix's rows of a job, times some tokens. */
typedef struct dots {
    const tw_weight_view *view;
    const tw_weight_rows *rows;
    const char *x[TOKENS];
    int tokens;
    float (*sums)[TW_JOB_ROWS]; /* [tokens] */
} dots;

/* How many rows and tokens are in registers at once. */
typedef struct shape {
    int rows, tokens;
} shape;

TW_INLINE void prefetch_block(tw_format format, const weight_block *block) {
    TW_UNROLL
    for (int at = 0; at < tw_value_bytes(format, block_columns(format)); at += CACHE_LINE)
        __builtin_prefetch((const char *)((uintptr_t)block->values + BYTES_AHEAD + at), 0, 3);
}
