/* Checks the activation of tw_glu and of tw_moe's experts. */
#include "common/dense/linear.h"
#include "common/error.h"

static tw_status check_cap(const char *name, float cap, tw_glu_activation activation) {
    if (cap == 0)
        return TW_OK;
    if (cap < 0 || !isnormal(cap))
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: expected a finite, positive number, got %g", name,
                       cap);
    return activation == TW_GLU_SITU ? TW_OK
                                     : TW_FAIL(TW_INVALID_ARGUMENT, "%s: only SiTU has one", name);
}

tw_status tw_read_gating(tw_gating given, tw_gating *gating) {
    TW_TRY(tw_check_enum("activation", "tw_glu_activation", given.activation, TW_GLU_RELU2));
    if (!(given.limit >= 0))
        return TW_FAIL(TW_INVALID_ARGUMENT, "limit: expected a positive number, got %g",
                       given.limit);
    TW_TRY(tw_check_finite("alpha", given.alpha));
    if (given.alpha != 0 && given.activation != TW_GLU_SILU)
        return TW_FAIL(TW_INVALID_ARGUMENT, "alpha: only SiLU has one");
    TW_TRY(tw_check_finite("up_offset", given.up_offset));
    TW_TRY(check_cap("gate_cap", given.gate_cap, given.activation));
    TW_TRY(check_cap("up_cap", given.up_cap, given.activation));
    *gating = (tw_gating){given.activation,
                          given.limit == 0 ? INFINITY : given.limit,
                          given.alpha == 0 ? 1 : given.alpha,
                          given.up_offset,
                          given.gate_cap == 0 ? 4 : given.gate_cap,
                          given.up_cap == 0 ? 25 : given.up_cap};
    return TW_OK;
}
