/* Instructions that CUDA C does not offer directly. */
#pragma once

/* 2^x in one MUFU.EX2, within 2 ulp. Denormal results become zero. */
static __device__ __forceinline__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* The same bits, but the compiler no longer knows it, and so keeps nothing derived from them. */
static __device__ __forceinline__ uint4 opaque(uint4 w) {
    asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w));
    return w;
}

static __device__ __forceinline__ void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Clusters exist from sm_90. Older GPUs are never launched with one. */

/* Every thread of the cluster arrives, then waits. Stores before the one are seen after the other.
 */
static __device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

static __device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

/* The same shared variable in another block of the cluster. */
template <typename T> static __device__ __forceinline__ T *in_block(T *shared, unsigned rank) {
#if __CUDA_ARCH__ >= 900
    return (T *)__cluster_map_shared_rank(shared, rank);
#else
    (void)rank;
    return shared;
#endif
}
