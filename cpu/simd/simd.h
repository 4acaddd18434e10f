/* The SIMD layer that the kernels are written on. `vec` is a compiler vector, so arithmetic and
 * comparisons are plain operators. Each ISA's header adds the operations that have no operator.
 * The headers in generic/ define what those mean, and tests/c/simd.c holds every ISA to them.
 *
 * Memory may be unaligned. Kernels run with denormals flushed (cpu/runtime/float_mode.h), so
 * arithmetic may take or give a denormal as zero. Arithmetic and float16 conversions may give any
 * NaN for a NaN. Otherwise all ISAs give the same bits, unless a generic header says how they
 * differ.
 *
 * The build compiles each kernel once for each row of cpu/isa/meson.build, with these macros:
 *
 *     TW_ISA          The suffix of its external names.
 *     TW_LANES        The floats in a vector: 4, 8 or 16.
 *     TW_SIMD_HEADER  The ISA's header.
 *     TW_NATIVE       1 if that header uses the ISA's own instructions, 0 if it is generic.
 *     TW_EMULATED     1 for the generic twin of a native ISA, which is only for tests.
 *
 * and a flag of 0 or 1 for each capability. None implies another.
 *
 *     TW_BF16_DOT     GEMMs take bfloat16 operands, two to a lane, as with VDPBF16PS. The header
 *                     has the operations of generic/bf16x2.h.
 *     TW_BYTE_LOOKUP  Bytes can be looked up in a table of 128, as with AVX512-VBMI, which is how
 *                     FP8 is dequantised. The header has those of generic/byte_lookup.h.
 *     TW_INT16_DOT    i16_dot is one instruction, as with VNNI. So is u8_dot, which
 *                     generic/uint8.h puts under this flag.
 *     TW_INT16_GEMM   int16 beats the ISA's other operands, so GGUF weights get an int16 GEMM.
 *     TW_MATRIX_UNIT  GEMMs run on tile registers, as with AMX. The header has the operations of
 *                     generic/matrix_unit.h.
 *     TW_X86          Kernels may use x86 assembly constraints and builtins.
 */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "common/dtype.h"

#if !defined(TW_BF16_DOT) || !defined(TW_BYTE_LOOKUP) || !defined(TW_INT16_DOT) ||                 \
    !defined(TW_INT16_GEMM) || !defined(TW_MATRIX_UNIT) || !defined(TW_X86) ||                     \
    !defined(TW_NATIVE) || !defined(TW_EMULATED)
#error "This file needs the arguments of a row of cpu/isa/meson.build."
#elif TW_LANES != 4 && TW_LANES != 8 && TW_LANES != 16
#error "TW_LANES must be 4, 8 or 16."
#elif (TW_BF16_DOT || TW_BYTE_LOOKUP) && TW_LANES != 16
#error "The kernels under TW_BF16_DOT and TW_BYTE_LOOKUP are written for 16 lanes."
#elif TW_INT16_DOT && TW_LANES < 8
#error "The kernels under TW_INT16_DOT are written for 8 or 16 lanes."
#elif TW_MATRIX_UNIT && !TW_BF16_DOT
#error "TW_MATRIX_UNIT needs TW_BF16_DOT, whose operations pack the tiles."
#elif TW_INT16_GEMM && TW_BF16_DOT
#error "TW_INT16_GEMM cannot be combined with TW_BF16_DOT."
#elif TW_X86 && !TW_NATIVE
#error "TW_X86 needs a native SIMD header."
#endif

#define TW_PASTE_(name, isa) name##_##isa
#define TW_PASTE(name, isa) TW_PASTE_(name, isa)
#define TW_PER_ISA(name) TW_PASTE(name, TW_ISA)

/* Emulated and sanitized builds would take minutes to compile if unrolled and specialised. */
#ifdef __SANITIZE_ADDRESS__
#define IS_SPECIALISED 0
#else
#define IS_SPECIALISED (!TW_EMULATED)
#endif
#if IS_SPECIALISED
#define TW_INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* It would apply a count before inlining, and leave the arrays in memory. */
#define TW_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TW_UNROLL _Pragma("GCC unroll 32")
#endif
#else
#define TW_INLINE static inline
#define TW_UNROLL
#endif

enum { LANES = TW_LANES };

typedef float vec __attribute__((vector_size(4 * TW_LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * TW_LANES))); /* A comparison gives 0 or -1. */
typedef uint32_t uvec __attribute__((vector_size(4 * TW_LANES)));
typedef int16_t i16vec __attribute__((vector_size(4 * TW_LANES)));
typedef uint16_t u16vec __attribute__((vector_size(4 * TW_LANES)));
typedef uint8_t u8vec __attribute__((vector_size(4 * TW_LANES)));
typedef int8_t bytes16 __attribute__((vector_size(16)));
typedef float vec4 __attribute__((vector_size(16)));

TW_INLINE vec vec_load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

TW_INLINE void vec_store(void *to, vec x) {
    memcpy(to, &x, sizeof x);
}

TW_INLINE vec vec_splat(float x) {
    return x - (vec){0};
}

TW_INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* Copies the 4 bytes at `from` into every lane, bit for bit. */
TW_INLINE vec vec_broadcast(const void *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)((uvec){0} + bits);
}

TW_INLINE ivec vec_lane_numbers(void) {
#if TW_LANES == 16
    return (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif TW_LANES == 8
    return (ivec){0, 1, 2, 3, 4, 5, 6, 7};
#else
    return (ivec){0, 1, 2, 3};
#endif
}

/* All ones in lane `lane`, which may be outside the vector. */
TW_INLINE ivec vec_lane_mask(int lane) {
    return vec_lane_numbers() == lane;
}

/* Rounds each lane as tw_to_bf16 does, into its low half. */
TW_INLINE uvec vec_round_bf16(vec x) {
    const uvec bits = (uvec)x, nan = (uvec)((ivec)(bits & 0x7fffffff) > 0x7f800000);
    return ((nan & (bits | 0x400000)) | (~nan & (bits + 0x7fff + (bits >> 16 & 1)))) >> 16;
}

/* Widens the low (0) or high (1) bfloat16 of each lane. */
TW_INLINE vec bf16x2_widen(int half, vec x) {
    return (vec)(half ? (uvec)x & 0xffff0000 : (uvec)x << 16);
}

#include TW_SIMD_HEADER

#if TW_MATRIX_UNIT
/* Configures eight whole tiles, which start as zero. A thread calls this each time it starts work,
 * since another library may have released the tiles. */
TW_INLINE void tiles_acquire(void) {
    static const tile_config whole_tiles = {
        .palette = 1,
        .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
        .rows = {16, 16, 16, 16, 16, 16, 16, 16},
    };
    tiles_configure(&whole_tiles);
}
#endif

#if TW_LANES >= 8
/* sums + u8_madd, which wraps around. */
TW_INLINE u16vec u8_add_pairs(u16vec sums, u8vec a, u8vec b) {
    sums += (u16vec)u8_madd(a, b);
#if TW_X86
    __asm__("" : "+v"(sums)); /* gcc would regroup the sums, and spill. */
#endif
    return sums;
}
#endif

TW_INLINE vec vec_load_as(const void *from, tw_dtype dtype) {
    return dtype == TW_FLOAT32    ? vec_load(from)
           : dtype == TW_BFLOAT16 ? vec_load_bf16(from)
                                  : vec_load_f16(from);
}

TW_INLINE void vec_store_as(void *to, tw_dtype dtype, vec x) {
    if (dtype == TW_FLOAT32)
        vec_store(to, x);
    else if (dtype == TW_BFLOAT16)
        vec_store_bf16(to, x);
    else
        vec_store_f16(to, x);
}

TW_INLINE void vec_put(void *to, vec x, bool stream) {
    if (stream)
        vec_stream(to, x);
    else
        vec_store(to, x);
}

/* Stores 2 LANES elements as `dtype`. With `stream`, the conditions of vec_stream apply. */
TW_INLINE void vec_store_two_as(void *to, tw_dtype dtype, vec first, vec second, bool stream) {
    if (dtype == TW_FLOAT32) {
        vec_put(to, first, stream);
        vec_put((char *)to + sizeof(vec), second, stream);
#if TW_BF16_DOT
    } else if (dtype == TW_BFLOAT16) {
        vec_put(to, bf16x2_concatenate(first, second), stream);
#endif
    } else {
        vec_put(to, vec_concatenate(dtype, first, second), stream);
    }
}
