/* The microkernels' operand type, and the dot product that accumulates it in a 32-bit lane.
 *
 *     operand    chosen by            accumulators   on x86
 *     int8       TW_INT_OPERANDS 8    int32          VPDPBUSD, or TDPBSSD on the matrix unit
 *                and no VNNI          two int16      VPMADDUBSW and an add
 *     int16      TW_INT_OPERANDS 16   int32          VPMADDWD and an add, or VPDPWSSD
 *     bfloat16   TW_BF16_DOT          float32        VDPBF16PS, or TDPBF16PS on the matrix unit
 *     float32    otherwise            float32        FMA
 *
 * TW_BF16_DOT comes with the ISA, and a source file asks for integers by defining TW_INT_OPERANDS
 * as their bits. C then holds the bits of int32 values, so it cannot be scaled. */
#pragma once

#include "cpu/simd/simd.h"

#ifndef TW_INT_OPERANDS
#define TW_INT_OPERANDS 0
#endif

/* m, n and depth are multiples of BLOCK. LANE_DEPTH neighbours along K share one lane. */
#if TW_INT_OPERANDS == 8
typedef int8_t operand;
typedef ivec acc_vec;
enum { BLOCK = TW_MATRIX_UNIT ? 32 : 16, LANE_DEPTH = 4 };
/* VPDPBUSD takes A as unsigned, so it is stored plus A_BIAS. The caller subtracts A_BIAS times the
 * sum of each column of B. */
enum { A_BIAS = TW_MATRIX_UNIT ? 0 : 128 };
#define OPERAND_DTYPE TW_INT8
#if TW_INT16_DOT
#define OPERAND_DOT(a, b, acc) u8_dot((u8vec)(a), (u8vec)(b), acc)
#else
#define OPERAND_DOT(a, b, acc) (ivec) u8_add_pairs((u16vec)(acc), (u8vec)(a), (u8vec)(b))
#endif
#elif TW_INT_OPERANDS == 16
typedef int16_t operand;
typedef ivec acc_vec;
enum { BLOCK = 16, LANE_DEPTH = 2 };
#define OPERAND_DTYPE TW_DTYPE_NONE
#define OPERAND_DOT(a, b, acc) i16_dot((i16vec)(a), (i16vec)(b), acc)
#elif TW_BF16_DOT
typedef uint16_t operand;
typedef vec acc_vec;
enum { BLOCK = 32, LANE_DEPTH = 2 };
#define OPERAND_DTYPE TW_BFLOAT16
#define OPERAND_DOT bf16x2_dot
#else
typedef float operand;
typedef vec acc_vec;
enum { BLOCK = 16, LANE_DEPTH = 1 };
#define OPERAND_DTYPE TW_FLOAT32
#define OPERAND_DOT vec_fma
#endif

/* The depth of one step of microkernel_k_block: a row of a tile, or 32 on vectors. */
enum { K_TILE = TW_MATRIX_UNIT ? 64 / sizeof(operand) : 32 };

/* In each lane, acc plus the dot product of the LANE_DEPTH operands of a and of b. */
TW_INLINE acc_vec lanes_dot(vec a, vec b, acc_vec acc) {
    return OPERAND_DOT(a, b, acc);
}
