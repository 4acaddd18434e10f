/* One seeded stream of random numbers. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Each call starts afresh, so that it can be repeated without those before it. */
void seed_random(uint64_t seed, uint64_t call_number);

uint64_t random_bits(void);
int64_t between(int64_t least, int64_t most);
bool one_in(int64_t cases);

/* From 1 to `most`: usually small, and often at or beside a power of two. */
int64_t size_up_to(int64_t most);

#define ANY_OF(array) ((array)[between(0, sizeof(array) / sizeof *(array) - 1)])
