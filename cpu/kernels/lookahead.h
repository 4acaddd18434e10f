/* Prefetching rows that lie too far apart for the hardware to follow, a few lines at a time so
 * that the requests never fill the core's miss buffers and stall the work between them. */
#pragma once

#include "common/integers.h"
#include "cpu/kernels/block.h"

enum { CACHE_LINE = 64, LOOKAHEAD_LINES = 256 };

/* Walks several blocks together, row by row. */
typedef struct lookahead {
    struct {
        const char *first;
        int64_t stride;
    } lines[LOOKAHEAD_LINES]; /* One entry per cache line of a row. */
    int count;
    int row, line, end_row; /* The next line to fetch, and where to stop. */
} lookahead;

static inline void lookahead_add(lookahead *ahead, const tw_block *block) {
    if (block->columns > 1 && !tw_block_has_dense_rows(block))
        return;
    const int64_t bytes = block->columns * tw_dtype_bytes(block->dtype);
    for (int64_t offset = 0; offset < bytes && ahead->count < LOOKAHEAD_LINES;) {
        const char *line = block->data + offset;
        offset += CACHE_LINE - (int64_t)((uintptr_t)line % CACHE_LINE);
        ahead->lines[ahead->count].first = line;
        ahead->lines[ahead->count++].stride = block->row_stride;
    }
}

static inline void lookahead_aim(lookahead *ahead, int first_row, int end_row) {
    ahead->row = first_row;
    ahead->line = 0;
    ahead->end_row = end_row;
}

TW_INLINE void lookahead_fetch(lookahead *ahead, int lines) {
#ifndef X_HINT
#define X_HINT 2
#endif
    int row = ahead->row, line = ahead->line;
    for (; lines > 0 && row < ahead->end_row; lines--) {
        __builtin_prefetch(ahead->lines[line].first + row * ahead->lines[line].stride, 0, X_HINT);
        if (++line == ahead->count) {
            line = 0;
            row++;
        }
    }
    ahead->row = row;
    ahead->line = line;
}
