/* Dispatch for the kernels that read weights one by one, through tw_weight_at. */
#pragma once

#include "common/formats/formats.h"

/* Calls the lambda template `use` with the format as a constant, and with a copy of the view that
 * holds that constant. `use` should take the view by value, so that its traits fold away. Looking
 * up a run-time format's traits costs a jump table and a load from global memory. */
template <typename Use>
static __device__ __forceinline__ void with_constant_format(tw_weight_view view, Use use) {
    switch (view.format) {
#define CASE(A, FORMAT, ...)                                                                       \
    case FORMAT:                                                                                   \
        view.format = FORMAT;                                                                      \
        return use.template operator()<FORMAT>(view);
        TW_FORMATS(CASE, )
#undef CASE
    default:
        __builtin_unreachable();
    }
}
