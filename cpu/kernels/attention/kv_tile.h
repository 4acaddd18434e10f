/* Decode attention's KV tile: the address of each of its rows in the paged cache, and the
 * prefetcher that brings those rows into L2 while the tile before is multiplied. */
#pragma once

#include "cpu/kernels/attention/rows.h"

enum {
    MAX_KV_TILE = MAX_LISTED_KEYS,
    KEY_BLOCK = 32 /* A tile's length is padded to a multiple of this. */
};

/* The rows of K or of V, for the job's first KV head. The padding repeats the last key. */
typedef struct row_addresses {
    const char *values[MAX_KV_TILE], *scales[MAX_KV_TILE];
} row_addresses;

/* Those rows from some key on, moved to some head and column. */
typedef struct row_window {
    const row_addresses *addresses;
    int64_t first_key, value_offset, scale_offset;
} row_window;

TW_INLINE row_window window_at(tw_format format, row_window w, int key, unsigned column) {
    return (row_window){w.addresses, w.first_key + key,
                        w.value_offset + tw_value_bytes(format, column),
                        w.scale_offset + column / 16};
}

TW_INLINE tw_weight_row row_in(tw_format format, row_window w, int key) {
    const row_addresses *at = w.addresses;
    return (tw_weight_row){
        at->values[w.first_key + key] + w.value_offset,
        format == TW_FORMAT_NVFP4 ? at->scales[w.first_key + key] + w.scale_offset : NULL};
}

typedef struct kv_tile {
    key_list list;
    row_addresses k, v;
} kv_tile;

typedef struct byte_range {
    uintptr_t start, end;
} byte_range;

/* Prefetches a tile's K or V in address order, a few cache lines at a call. A long burst would fill
 * the core's miss buffers and stall it. */
typedef struct tile_prefetcher {
    byte_range left; /* Of the current range. */
    int next, count;
    int lines_per_call, bytes_per_call;
    byte_range ranges[2 * MAX_KV_TILE];
} tile_prefetcher;

TW_INLINE void prefetch_some_lines(tile_prefetcher *f) {
    byte_range left = f->left;
    for (int i = f->lines_per_call; i > 0; i--, left.start += CACHE_LINE) {
        if (__builtin_expect(left.start >= left.end, 0)) {
            if (f->next == f->count)
                break;
            left = f->ranges[f->next++];
            f->left.end = left.end;
        }
        __builtin_prefetch((const char *)left.start, 0, 2);
    }
    f->left.start = left.start;
}

/* It is out of line, since few calls reach the end of a range. */
static __attribute__((noinline, unused)) void prefetch_across_ranges(tile_prefetcher *f) {
    prefetch_some_lines(f);
}

/* prefetch_some_lines in a third of the instructions. `most` is a constant, and should be at least
 * lines_per_call. That many lines are prefetched, of which the next call may repeat the last. */
TW_INLINE void prefetch_unrolled(tile_prefetcher *f, int most) {
    const uintptr_t start = f->left.start;
    if (__builtin_expect(start + most * CACHE_LINE > f->left.end, 0)) {
        prefetch_across_ranges(f);
        return;
    }
    TW_UNROLL
    for (int i = 0; i < most; i++)
        __builtin_prefetch((const char *)start + i * CACHE_LINE, 0, 2);
    f->left.start = start + f->bytes_per_call;
}

/* Finds the listed rows of a plane, and adds `bytes` of each to the prefetcher's ranges. Returns
 * the number of cache lines. */
static int locate_plane(const char **rows, tile_prefetcher *f, const tw_head_plane *plane,
                        int64_t bytes, const tw_attention_job *job, const key_list *list) {
    const int64_t stride = plane->row_stride;
    int64_t lines = 0;
    for (int key = 0, run = 0, count; key < list->count; key += count) {
        const tw_key_place at = list->places[key];
        const char *first = tw_head_at(plane, at.page, at.row, job->first_head);
        count = list->run_ends[run++] - key;
        for (int64_t i = 0, offset = 0; i < count; i++, offset += stride)
            rows[key + i] = first + offset;
        const int adjacent = stride == bytes ? count : 1;
        for (int i = 0; i < count; i += adjacent) {
            const uintptr_t row = (uintptr_t)rows[key + i];
            const byte_range range = {row & -(uintptr_t)CACHE_LINE, row + adjacent * bytes};
            f->ranges[f->count++] = range;
            lines += tw_ceil_div((int64_t)(range.end - range.start), CACHE_LINE);
        }
    }
    for (int key = list->count; key % KEY_BLOCK; key++)
        rows[key] = rows[key - 1];
    return (int)lines;
}

static void clear_prefetcher(tile_prefetcher *f) {
    f->left = (byte_range){0};
    f->next = f->count = f->lines_per_call = f->bytes_per_call = 0;
}

/* Finds the listed rows, and spreads their prefetches over `calls` calls of prefetch_some_lines. */
static void locate_rows(row_addresses *rows, tile_prefetcher *f, const tw_head_rows *from, int dim,
                        const tw_attention_job *job, const key_list *list, int calls) {
    clear_prefetcher(f);
    int lines = 0;
    if (from->format == TW_FORMAT_NVFP4)
        lines +=
            locate_plane(rows->scales, f, &from->block_scales, job->heads * dim / 16, job, list);
    const int64_t bytes =
        (job->heads - 1) * from->values.head_stride + tw_value_bytes(from->format, dim);
    lines += locate_plane(rows->values, f, &from->values, bytes, job, list);
    f->bytes_per_call = (int)tw_ceil_div(lines * CACHE_LINE, calls);
    f->lines_per_call = (int)tw_ceil_div(lines, calls);
}
