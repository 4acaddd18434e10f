/* Stochastic rounding of a recurrent state to 16 bits. Also compiled as CUDA.
 *
 * Rounding to nearest loses every decay or update of less than half a unit in the last place, and
 * does so at each token. Adding uniform noise to the bits that are dropped, and then truncating, is
 * unbiased and leaves a representable value unchanged.
 *
 * The noise is a 16-bit Weyl sequence along the elements, seeded by a hash of a checksum of their
 * bits, so results are deterministic. A hash of each element alone would not do: under a steady
 * decay, an element that was once rounded back to its old value would keep it for ever. With a
 * checksum, the state sticks only if none of a few hundred elements moves in one step.
 *
 * That can still happen if the decay is very slow, and if the token then repeats, so does the
 * noise. So in a slow step of the recurrent form, the lowest bits of 16 stored elements hold a
 * counter that is added to the checksum. Each of its bits is set half of the time, so those
 * elements stay unbiased, and only lose one bit of precision. */
#pragma once

#include <stdbool.h>

#include "common/dtype.h"

enum { TW_WEYL_STEP = 40503 }; /* 2^16 over the golden ratio */

enum { TW_COUNTER_BITS = 16 }; /* The counter advances by TW_WEYL_STEP. */

/* Whether the decay may be under a bfloat16's unit in the last place. A step that leaves the state
 * as it is does not count. */
TW_PORTABLE bool tw_is_slow_step(float decay, float beta) {
    return decay > 1 - 0x1p-7f && (decay != 1 || beta != 0);
}

/* The bits of a float32's significand that a 16-bit dtype drops. */
TW_CONSTANT int tw_dropped_bits(tw_dtype dtype) {
    return dtype == TW_BFLOAT16 ? 16 : 13;
}

/* The Weyl sequence with a fixed seed, for an ordered dither. */
TW_CONSTANT uint32_t tw_ordered_noise(int i) {
    return (0x8000 + (uint32_t)i * TW_WEYL_STEP) & 0xffff;
}

/* The sequence's seed: two rounds of multiplicative hashing, each after an xor-shift. */
TW_PORTABLE uint32_t tw_first_noise(uint32_t checksum) {
    const uint32_t golden = 0x9e3779b9, once = (checksum ^ checksum >> 16) * golden;
    return (once ^ once >> 15) * golden >> 16;
}
