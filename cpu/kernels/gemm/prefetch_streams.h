/* Software prefetch of the GEMM's weights into L2, a few cache lines at a time between steps of
 * other work. Several streams advance together, which keeps more requests in flight than one. */
#pragma once

#include "common/integers.h"
#include "cpu/kernels/matrix_view.h"

/* Beside a matrix unit, the bookkeeping of more than two streams costs more than they gain. */
enum { VALUE_STREAMS = TW_MATRIX_UNIT ? 2 : 4 };
enum { MOST_STREAMS = VALUE_STREAMS + 4 }; /* Two matrices may have scales and zero points. */

typedef struct stream {
    uintptr_t next, row_end;
    int64_t stride, row_bytes;
    int lines, burst; /* The cache lines that are left, and those in one advance. */
} stream;

typedef struct streams {
    stream all[MOST_STREAMS];
    int count;
} streams;

/* Adds a stream of `rows` rows of `bytes` each, spread over `advances` calls of streams_advance. */
static inline void streams_add(streams *ahead, const char *first, int64_t stride, int rows,
                               int64_t bytes, int advances) {
    if (rows <= 0)
        return;
    if (stride == bytes) {
        bytes *= rows;
        rows = 1;
    }
    const int64_t offset = (int64_t)((uintptr_t)first % CACHE_LINE);
    const int64_t row_bytes = tw_round_up(offset + bytes, CACHE_LINE);
    const int lines = (int)(rows * row_bytes / CACHE_LINE);
    ahead->all[ahead->count++] = (stream){(uintptr_t)first,
                                          (uintptr_t)first + (uintptr_t)row_bytes,
                                          stride,
                                          row_bytes,
                                          lines,
                                          (int)tw_ceil_div(lines, advances)};
}

TW_INLINE void streams_advance(streams *ahead) {
    for (stream *s = ahead->all; s < ahead->all + ahead->count; s++) {
        const int lines = (int)tw_min(s->burst, s->lines);
        uintptr_t next = s->next;
        for (int i = 0; i < lines; i++) {
            __builtin_prefetch((const char *)next, 0, 2);
            next += CACHE_LINE;
            if (next == s->row_end) {
                s->row_end += (uintptr_t)s->stride;
                next = s->row_end - (uintptr_t)s->row_bytes;
            }
        }
        s->next = next;
        s->lines -= lines;
    }
}
