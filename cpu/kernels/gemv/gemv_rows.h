/* The arguments, tile shape and prefetching that the GEMV's float and int16 loops share. */
#pragma once

#include "cpu/kernels/dequant/dequant.h"
#include "cpu/kernels/gemm/gemm_kernel.h"

enum { MAX_TOKENS = TW_GEMV_TOKENS, MAX_ROWS = 4 };

/* A job's rows of one matrix, and up to MAX_TOKENS packed tokens. */
typedef struct gemv_args {
    const tw_weight_view *view;
    const tw_weight_rows *rows;
    /* The bytes from these rows to those that will be read next, or 0 if that is not known. */
    int64_t next_offset;
    tw_weight_rows next; /* Those rows, as a single matrix, if next_offset is not 0. */
    const char *x[MAX_TOKENS];
    int tokens;
    float (*acc)[TW_JOB_ROWS]; /* The results, [tokens][rows]. */
} gemv_args;

/* The register tile, and the prefetch distance from each row. */
typedef struct gemv_tile {
    int rows, tokens;
    int64_t bytes_ahead;
    bool is_one_stream; /* The rows are adjacent, and are prefetched in the order of memory. */
    /* For a loop that tests each prefetch: one past `band_end` in the first row's stream goes
     * `to_next` further, into the next rows. */
    uintptr_t band_end;
    int64_t to_next;
} gemv_tile;

/* Sums the lanes of each accumulator. */
TW_INLINE void sum_tile(gemv_tile tile, vec acc[MAX_TOKENS][MAX_ROWS],
                        float results[MAX_TOKENS][MAX_ROWS]) {
    TW_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        const vec4 four = vec_sum_four(acc[t]);
        TW_UNROLL
        for (int r = 0; r < tile.rows; r++)
            results[t][r] = four[r];
    }
}

/* Zen 5 is the only AMD core with VP2INTERSECT, and the compilers have no other name for it. */
#if TW_X86 && !TW_MATRIX_UNIT
#define IS_ZEN __builtin_cpu_is("amd")
#define IS_ZEN5 (IS_ZEN && __builtin_cpu_supports("avx512vp2intersect"))
#else
#define IS_ZEN false
#define IS_ZEN5 false
#endif

/* Up to Zen 4, prefetching more than 1 KiB in total over the rows stalls the demand loads. Without
 * VNNI the int16 loop is compute-bound there, so the distance does not matter. Zen 5 has five times
 * as many miss buffers, and needs them filled. On Xeons, the int16 loop is faster at 2 KiB. */
TW_INLINE int bytes_ahead(bool int16, int rows) {
    if (IS_ZEN5)
        return int16 ? 4096 : 8192 / rows;
    if (IS_ZEN)
        return !int16 || TW_INT16_DOT ? 1024 / rows : 1024;
    return int16 ? 2048 : 1024;
}

enum { ONE_STREAM_AHEAD = 6 << 10 }; /* Past the end of the tile. */

/* Zen 5 reads one stream faster than several, as long as a tile and the next fit in L1 beside x.
 * Xeons are slower that way. */
TW_INLINE bool suits_one_stream(int64_t tile_bytes) {
    return IS_ZEN5 && tile_bytes <= 14 << 10;
}

enum { SMALL_PAGE = 4096, PAGES_AHEAD = 2 };

/* Fetches the first line of a page, to have it in the TLB before the stream of prefetches gets
 * there. Mapped files have small pages, and in a virtual machine a walk would stall that stream. */
TW_INLINE void touch_page(uintptr_t address, int pages_later) {
    __builtin_prefetch((const char *)((address & -SMALL_PAGE) + pages_later * SMALL_PAGE), 0, 2);
}

/* The address `bytes` past the start of row `row`, for a loop that reads its rows in order. Past
 * the last of them, it is in the next rows. */
TW_INLINE uintptr_t ahead_of_row(const gemv_args *args, const char *values, int row,
                                 int64_t bytes) {
    const int64_t stride = args->view->values.row_stride;
    const bool jumps = args->next_offset && bytes >= (args->rows->count - row) * stride;
    return (uintptr_t)values +
           (uintptr_t)(bytes + (jumps ? args->next_offset - args->rows->count * stride : 0));
}

/* Prefetches ahead of the `columns` weights at `values`. */
TW_INLINE void prefetch_columns(tw_format format, gemv_tile tile, const char *values, int columns) {
    const char *ahead = (const char *)((uintptr_t)values + (uintptr_t)tile.bytes_ahead);
    TW_UNROLL
    for (int at = 0; at < tw_value_bytes(format, columns); at += CACHE_LINE)
        __builtin_prefetch(ahead + at, 0, 3);
}
