/* The instructions of sm_90a: the tensor memory accelerator (TMA), and wgmma. Call them only where
 * IS_HOPPER. */
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "cuda/async.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool IS_HOPPER = true;
#else
constexpr bool IS_HOPPER = false;
#endif

/* Shows new barriers to the TMA, and after a cluster barrier to the other blocks. */
static __device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::
                     : "memory");
}

static __device__ __forceinline__ void barrier_arrive_in_block(unsigned barrier, unsigned rank) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
                 "r"(rank)
                 : "memory");
}

static __device__ __forceinline__ void barrier_arrive_expecting(unsigned barrier, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

static __device__ __forceinline__ void barrier_expect(unsigned barrier, unsigned bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

static __device__ __forceinline__ void prefetch_map(const CUtensorMap *map) {
    if constexpr (IS_HOPPER)
        asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* A box from tw_map_boxes, to the same place and barrier in each of the cluster's `blocks`. */
static __device__ __forceinline__ void copy_box(unsigned to, const CUtensorMap *map, int3 at,
                                                unsigned barrier, unsigned blocks) {
#define COPY "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX " [%0], [%1, {%2, %3, %4}], [%5]"
#define OPERANDS "r"(to), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
    if (blocks > 1)
        asm volatile(COPY ".multicast::cluster" BOX ", %6;" ::OPERANDS,
                     "h"((uint16_t)((1 << blocks) - 1))
                     : "memory");
    else
        asm volatile(COPY BOX ";" ::OPERANDS : "memory");
#undef COPY
#undef BOX
#undef OPERANDS
}

/* By each thread that wrote to shared memory, before the barrier that leads to store_box. */
static __device__ __forceinline__ void publish_to_tma() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

static __device__ __forceinline__ void store_box(const CUtensorMap *map, int3 at, unsigned from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 "cp.async.bulk.commit_group;" ::"l"(map),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
                 : "memory");
}

/* Until the thread's boxes have left shared memory. */
static __device__ __forceinline__ void wait_for_stored_boxes() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* load_matrices backwards, and transposed: lane 8 m + r names the place of matrix m's column r. */
static __device__ __forceinline__ void store_matrices_turned(unsigned row, uint4 m) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
        : "memory");
}

/* Whole warpgroups trade registers. */
template <int REGISTERS> static __device__ __forceinline__ void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> static __device__ __forceinline__ void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* A right operand at that address, in rows of 128 bytes whose 16-byte parts are swizzled: part p of
 * row r is at p ^ r % 8. The first row is aligned to 1024. */
static __device__ __forceinline__ uint64_t swizzled_operand(unsigned address) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32,
                       UNUSED = 1 << 16;
    return SWIZZLE_128 | EIGHT_ROWS_APART | UNUSED | (address & 0x3ffff) >> 4;
}

static __device__ __forceinline__ void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

static __device__ __forceinline__ void wgmma_end() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* For all groups of products but the latest. Until then they own their left operands. */
static __device__ __forceinline__ void wgmma_wait_for_earlier() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

/* For all of them. Until then they own their sums. */
template <int BLOCKS> static __device__ __forceinline__ void wgmma_wait(float4 (&c)[BLOCKS]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < BLOCKS; i++)
        asm volatile("" : "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)::"memory");
}

/* held = fresh, given a mask of all ones that the assembler cannot see through. It would merge a
 * plain copy with its source, which is written while earlier products still read `held`. */
static __device__ __forceinline__ void replace_operand(uint4 &held, uint4 fresh, uint32_t ones) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm volatile("lop3.b32 %0, %1, %2, %0, 0xe2;"
                     : "+r"((&held.x)[i])
                     : "r"((&fresh.x)[i]), "r"(ones));
}

/* clang-format off */
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define THIRTY TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define OPERANDS_4 "{" TEN() "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20"
#define OPERANDS_8 "{" THIRTY "%30, %31}, {%32, %33, %34, %35}, %36"
#define OPERANDS_16 "{" SIXTY "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68"
#define OPERANDS_32 "{" SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
    "%120, %121, %122, %123, %124, %125, %126, %127}, {%128, %129, %130, %131}, %132"
#define SUMS_1(i) "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define WGMMA_OF(type, n, blocks) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " " OPERANDS_##blocks ", 1, 1, 1, 0;" \
                 : SUMS_##blocks(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define WGMMA(n, blocks) \
    if constexpr (BLOCKS == blocks && std::is_same_v<T, half>) WGMMA_OF("f16", n, blocks); \
    else if constexpr (BLOCKS == blocks) WGMMA_OF("bf16", n, blocks)
/* clang-format on */

/* `mma` for BLOCKS blocks of 8 columns, by four warps that each bring their own 16 rows. */
template <typename T, int BLOCKS>
static __device__ __forceinline__ void wgmma(float4 (&c)[BLOCKS], uint4 a, uint64_t b) {
    static_assert(BLOCKS == 4 || BLOCKS == 8 || BLOCKS == 16 || BLOCKS == 32);
    WGMMA(32, 4);
    WGMMA(64, 8);
    WGMMA(128, 16);
    WGMMA(256, 32);
}
