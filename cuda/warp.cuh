/* Reductions within a warp. Every lane takes part. */
#pragma once

enum { WARP = 32 };

/* Butterflies over aligned groups of `lanes` lanes. */
template <typename T> static __device__ __forceinline__ T lanes_max(T x, int lanes) {
    for (int step = 1; step < lanes; step *= 2)
        x = max(x, __shfl_xor_sync(~0u, x, step));
    return x;
}

static __device__ __forceinline__ float lanes_sum(float x, int lanes) {
    for (int step = 1; step < lanes; step *= 2)
        x += __shfl_xor_sync(~0u, x, step);
    return x;
}
