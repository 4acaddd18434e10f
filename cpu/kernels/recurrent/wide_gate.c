#include "cpu/kernels/recurrent/wide_gate.h"

/* The factors' logarithms are added, since a factor may leave float64's range too. Below -40,
 * softplus(x) is exp(x) to the last bit. */
float tw_wide_softplus_gate(double a_log, double x, double least, double most) {
    const double step = fmax(x, 0) + log1p(exp(-fabs(x)));
    const double log_step = step < least  ? log(least)
                            : step > most ? log(most)
                            : x < -40     ? x
                                          : log(step);
    return (float)-exp(a_log + log_step);
}

/* The rate stays finite, so that it gives 0 with an x of 0. At e^700 any other x saturates. */
float tw_wide_bounded_gate(double a_log, double x, double lower_bound) {
    const double rate = exp(a_log > 700 ? 700 : a_log);
    return (float)(lower_bound / (1 + exp(-rate * x)));
}
