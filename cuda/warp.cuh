/* Reductions within a warp. Every lane takes part. */
#pragma once

constexpr int WARP = 32;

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

/* The sum of this lane's x and those of the lanes before it. */
template <typename T> static __device__ __forceinline__ T lanes_running_sum(T x) {
    for (unsigned step = 1; step < WARP; step *= 2) {
        const T before = __shfl_up_sync(~0u, x, step);
        x += threadIdx.x % WARP >= step ? before : 0;
    }
    return x;
}

/* Through a shuffle, so that the compiler knows that all lanes have the same. */
static __device__ __forceinline__ unsigned own_warp() {
    return __shfl_sync(~0u, threadIdx.x / WARP, 0);
}
