#include "tests/fuzz/random.h"

static uint64_t state;

void seed_random(uint64_t seed, uint64_t call_number) {
    state = seed;
    state = random_bits() + call_number;
    state = random_bits();
}

/* SplitMix64 */
uint64_t random_bits(void) {
    uint64_t x = state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

int64_t between(int64_t least, int64_t most) {
    return least + (int64_t)(random_bits() % (uint64_t)(most - least + 1));
}

bool one_in(int64_t cases) {
    return between(1, cases) == 1;
}

int64_t size_up_to(int64_t most) {
    const int64_t power = INT64_C(1) << between(0, 63 - __builtin_clzll((uint64_t)most));
    const int64_t size = one_in(3)   ? power
                         : one_in(2) ? power + between(-1, 1)
                                     : between(power, 2 * power);
    return size < 1 ? 1 : size > most ? most : size;
}
