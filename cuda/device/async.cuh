/* Wrappers for the shared-memory instructions that every supported GPU has: cp.async, ldmatrix
 * and mbarriers. They take shared memory by its 32-bit address, from shared_address. */
#pragma once

#include <stdint.h>

static __device__ __forceinline__ unsigned shared_address(const void *pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

/* Returns the block's dynamic shared memory. A whole warp must call it. Without the shuffle, the
 * compiler rebuilds the address from a slow special register at every use. */
static __device__ __forceinline__ char *dynamic_shared() {
    extern __shared__ __align__(1024) char bytes[];
    return (char *)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(bytes), 0));
}

/* cp.async.cg: copies 16 bytes from global to shared memory, bypassing L1. */
static __device__ __forceinline__ void cp_async(unsigned to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
                 : "memory");
}

/* cp.async with ignore-src: copies BYTES if the source `exists`, and otherwise writes zeros. Only
 * 16 bytes can bypass L1. */
template <int BYTES, bool BYPASSES_L1 = BYTES == 16>
static __device__ __forceinline__ void cp_async_if(bool exists, unsigned to, const void *from) {
#define COPY(level)                                                                                \
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"                                 \
                 "  cp.async." level                                                               \
                 ".shared.global.L2::128B [%0], [%1], %3, absent; }" ::"r"(to),                    \
                 "l"(from), "r"((unsigned)exists), "n"(BYTES)                                      \
                 : "memory")
    if constexpr (BYPASSES_L1)
        COPY("cg");
    else
        COPY("ca");
#undef COPY
}

/* cp.async with src-size: writes BYTES, reading at most `left` and filling the rest with zeros. */
template <int BYTES>
static __device__ __forceinline__ void cp_async_up_to(unsigned to, const void *from, int left) {
    const int read = min(max(left, 0), BYTES);
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
                     "r"(read), "n"(BYTES)
                     : "memory");
}

/* cp.async.commit_group: makes a group of the thread's uncommitted copies. */
static __device__ __forceinline__ void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* cp.async.wait_group: waits for all of the thread's groups but the latest PENDING. */
template <int PENDING> static __device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* cp.async.wait_all: waits for all of the thread's copies, committed or not. */
static __device__ __forceinline__ void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* st.shared.v4: stores 16 bytes. */
static __device__ __forceinline__ void store_shared(unsigned to, uint4 w) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(w.x), "r"(w.y), "r"(w.z),
                 "r"(w.w)
                 : "memory");
}

/* ldmatrix.x4: loads four 8 x 8 matrices of 16-bit values as `mma` fragments. Lane 8 m + r gives
 * the address of row r of matrix m. */
static __device__ __forceinline__ uint4 ldmatrix(unsigned row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
    return m;
}

/* ldmatrix.x4.trans: as ldmatrix, with each matrix transposed. */
static __device__ __forceinline__ uint4 ldmatrix_trans(unsigned row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
    return m;
}

/* An mbarrier completes its phase when all arrivals and all expected bytes (the transaction
 * count) are in, and then starts the next. */
constexpr int MBARRIER_BYTES = 8;

/* mbarrier.init: sets the number of arrivals in each phase. */
static __device__ __forceinline__ void mbarrier_init(unsigned barrier, unsigned arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/* mbarrier.arrive: one arrival, which releases the thread's earlier writes. */
static __device__ __forceinline__ void mbarrier_arrive(unsigned barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
                 : "memory");
}

/* cp.async.mbarrier.arrive.noinc: arrives once the thread's copies so far have landed. */
static __device__ __forceinline__ void mbarrier_arrive_after_cp_async(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* cp.async.mbarrier.arrive: keeps the phase from completing until the thread's copies so far
 * have landed, without counting as an arrival. */
static __device__ __forceinline__ void mbarrier_track_cp_async(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Spins on mbarrier.try_wait (test_wait before sm_90) until the phase with this parity is
 * complete. A new barrier behaves as if it had just completed an odd phase. */
static __device__ __forceinline__ void mbarrier_wait(unsigned barrier, unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define WAIT "try_wait"
#else
#define WAIT "test_wait"
#endif
    asm volatile("{ .reg .pred over; again: mbarrier." WAIT ".parity.shared.b64 over, [%0], %1;"
                 "  @!over bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#undef WAIT
}
