/* Fetches cache lines that other cores hold. Asked for together, they arrive in about the time that
 * one takes. */
#pragma once

#include <stdint.h>

static inline void tw_prefetch_to_read(const void *data, int64_t bytes, int64_t step) {
    for (int64_t at = 0; at < bytes; at += step)
        __builtin_prefetch((const char *)data + at);
}

/* x86's baseline lacks PREFETCHW, so the builtin would only read. Older cores ignore it. */
static inline void tw_prefetch_to_write(const void *data, int64_t bytes, int64_t step) {
    for (int64_t at = 0; at < bytes; at += step)
#if defined(__x86_64__)
        __asm__ volatile("prefetchw %0" : : "m"(((const char *)data)[at]));
#else
        __builtin_prefetch((const char *)data + at, 1);
#endif
}
