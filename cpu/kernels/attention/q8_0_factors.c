#include "cpu/kernels/attention/q8_0_factors.h"

#include <pthread.h>

#include "common/dtype.h"

/* Truncation to bfloat16 takes this fraction off a number on average, so it is added beforehand.
 * The error is then within 6% of that of rounding to nearest, in the root mean square. The
 * fraction is less than any unit in the last place, so exact products stay exact. */
#define TRUNCATION_BIAS 0x1.6ap-9f

float tw_q8_0_factors[UINT16_MAX + 1];

static void fill_factors(void) {
    for (int d = 0; d <= UINT16_MAX; d++)
        tw_q8_0_factors[d] = tw_from_f16((uint16_t)d) * (1 + TRUNCATION_BIAS) * 0x1p-24f;
}

void tw_prepare_q8_0_factors(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_factors);
}
