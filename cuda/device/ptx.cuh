/* Wrappers for PTX instructions that CUDA C does not offer directly: fast maths, global loads
 * and stores, mma.sync, named barriers, programmatic dependent launch and clusters. It also has
 * the barriers against compiler optimisations. See async.cuh, hopper.cuh and wgmma.cuh for the
 * rest. */
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

/* ex2.approx.ftz: 2^x in one MUFU.EX2, within 2 ulp. Denormal results become zero. */
static __device__ __forceinline__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* rcp.approx.ftz: 1 / x in one MUFU.RCP, within 1 ulp. Denormal results become zero. */
static __device__ __forceinline__ float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

static __device__ __forceinline__ float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

/* min.NaN and max.NaN: unlike fminf and fmaxf, these return NaN if either argument is NaN. */
static __device__ __forceinline__ float min_or_nan(float a, float b) {
    float y;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
}

static __device__ __forceinline__ float max_or_nan(float a, float b) {
    float y;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
}

/* Returns its argument, but hides that from the compiler. The value is computed by this point,
 * and nothing derived from it earlier is kept in registers for later. */
static __device__ __forceinline__ uint4 opaque(uint4 w) {
    asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w));
    return w;
}

static __device__ __forceinline__ unsigned opaque(unsigned x) {
    asm volatile("" : "+r"(x));
    return x;
}

/* Reads %laneid again at each call, so that nothing derived from it is hoisted out of a loop. */
static __device__ __forceinline__ unsigned fresh_lane() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

constexpr int CACHE_LINE = 128;

/* prefetch.global.L2 and .L1: start fetching the cache line that holds `address`. */
static __device__ __forceinline__ void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

static __device__ __forceinline__ void prefetch_to_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/* ld.global.L1::no_allocate: a streaming load that bypasses L1. L2 fetches the whole line. */
static __device__ __forceinline__ uint4 load_once(const uint4 *from) {
    uint4 w;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(from)
                 : "memory");
    return w;
}

/* Predicated ld.global. The result is undefined if not `wanted`, which saves clearing it. */
static __device__ __forceinline__ uint4 load_if(bool wanted, const uint4 *from) {
    uint4 w;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                 "  @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(from), "r"((unsigned)wanted)
                 : "memory");
    return w;
}

/* Predicated ld.global. The result is zero if not `wanted`. */
static __device__ __forceinline__ uint4 load_or_zeros(bool wanted, const uint4 *from) {
    uint4 w = {};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                 "  @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w)
                 : "l"(from), "r"((unsigned)wanted));
    return w;
}

/* Predicated st.global. It has no branch, so ptxas can schedule it among the MMAs around it. */
static __device__ __forceinline__ void store_if(bool wanted, void *to, uint32_t word) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to),
                 "r"(word), "r"((unsigned)wanted)
                 : "memory");
}

/* prmt: each nibble of `choice` picks one of the 8 bytes of a and b. Adding 8 to a nibble fills
 * the result byte with the picked byte's sign. */
static __device__ __forceinline__ uint32_t prmt(uint32_t a, uint32_t b, uint32_t choice) {
    uint32_t y;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(choice));
    return y;
}

/* cvt.f16x2.e4m3x2, emulated before sm_89: converts the low or the high two FP8 values of a word
 * to half2. Passing the whole word saves a shift. */
static __device__ __forceinline__ uint32_t halves_from_e4m3(uint32_t four, bool high) {
    uint32_t pairs[2];
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(four));
#else /* As in tw_from_e4m3. A NaN's seven set bits carry into the eighth when 1 is added. */
    const uint32_t two = prmt(four, 0, high ? 0xb3a2 : 0x9180), times_256 = 0x5c005c00;
    const uint32_t nan = (((two & 0x007f007f) + 0x00010001) & 0x00800080) * 0xfc;
    asm("mul.f16x2 %0, %1, %2;"
        : "=r"(pairs[high])
        : "r"((two << 7 & 0xbf80bf80) | nan), "r"(times_256));
#endif
    return pairs[high];
}

/* lop3: the bits of a where the mask has ones, and of b elsewhere. */
static __device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
    uint32_t y;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(y) : "r"(a), "r"(mask), "r"(b));
    return y;
}

/* dp2a: c plus the dot product of two int16 with the low or the HIGH two unsigned bytes. */
template <bool HIGH>
static __device__ __forceinline__ int dp2a(uint32_t pair, uint32_t bytes, int c) {
    if constexpr (HIGH)
        asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(pair), "r"(bytes));
    else
        asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(pair), "r"(bytes));
    return c;
}

/* mma.sync.m16n8k16: c [16, 8] += a [16, 16] b [16, 8], for half or nv_bfloat16 operands.
 * Lane 4 g + q holds these fragments, in which a word is two neighbours along K:
 *     a: x and z of row g, y and w of row g + 8
 *     b: x and y of column g
 *     c: x and y at row g, columns 2 q and 2 q + 1; z and w likewise at row g + 8 */
template <typename T> static __device__ __forceinline__ void mma(float4 &c, uint4 a, uint2 b) {
#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "           \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                               \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (std::is_same_v<T, half>)
        MMA("f16");
    else
        MMA("bf16");
#undef MMA
}

/* mma.sync.m16n8k32 for int8, with int32 accumulators. A word is four neighbours along K. */
static __device__ __forceinline__ void mma_int8(int4 &c, uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/* mma.sync.m16n8k16 for int8. */
static __device__ __forceinline__ void mma_int8(int4 &c, uint2 a, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
        : "r"(a.x), "r"(a.y), "r"(b));
}

/* bar.sync: __syncthreads among `warps` of the block's warps. `barrier` is from 1 to 15. */
static __device__ __forceinline__ void named_barrier_sync(unsigned barrier, unsigned warps) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

/* bar.arrive: counts towards a named barrier without waiting for it. */
static __device__ __forceinline__ void named_barrier_arrive(unsigned barrier, unsigned warps) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

/* Makes the compiler compute the address by this point, instead of just before its use. */
template <typename T> static __device__ __forceinline__ void pin(T *&address) {
    asm volatile("" : "+l"(address));
}

/* Programmatic dependent launch (PDL): from sm_90, launch_pdl lets a kernel start while the
 * previous kernel of its stream is still running. On older GPUs these functions do nothing. */

/* griddepcontrol.wait: waits until the previous kernel has ended and its writes are visible. */
static __device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* griddepcontrol.launch_dependents: the next kernel may start once every block has called this
 * or exited. It orders no memory accesses. */
static __device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

static __device__ __forceinline__ void pdl_wait_and_trigger() {
    pdl_wait();
    pdl_trigger();
}

/* st.release.gpu and ld.acquire.gpu: writes before the store are visible after a load that reads
 * its value, even in another kernel. */
static __device__ __forceinline__ void store_release(uint64_t *to, uint64_t x) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(x) : "memory");
}

static __device__ __forceinline__ uint64_t load_acquire(const uint64_t *from) {
    uint64_t x;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(from) : "memory");
    return x;
}

/* Thread block clusters exist from sm_90. Kernels are never launched with one on older GPUs. */

/* barrier.cluster.arrive and .wait: every thread of the cluster calls both. Stores before the
 * arrival are visible after the wait. */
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

/* mapa: the address of the same shared variable in block `rank` of the cluster. */
template <typename T>
static __device__ __forceinline__ T *cluster_map_shared(T *shared, unsigned rank) {
#if __CUDA_ARCH__ >= 900
    return (T *)__cluster_map_shared_rank(shared, rank);
#else
    (void)rank;
    return shared;
#endif
}
