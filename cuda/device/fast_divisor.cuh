/* Division by a number that the host knows, as a multiplication and a shift, like CUTLASS's
 * FastDivmod. A GPU has no integer divider, and the general sequence is a chain of about 25
 * dependent instructions. */
#pragma once

#include <stdint.h>

/* Exact for divisors and dividends below 2^31. */
struct fast_divisor {
    int divisor;
    uint32_t multiplier, shift = 31;

    explicit fast_divisor(int divisor) : divisor(divisor) {
        while (1ll << (shift - 31) < divisor)
            shift++;
        multiplier = (uint32_t)(((1ull << shift) + divisor - 1) / divisor);
    }

    __device__ int quotient(uint32_t n) const { return (int)((uint64_t)n * multiplier >> shift); }
    __device__ int remainder(uint32_t n) const { return (int)(n - quotient(n) * divisor); }
};
