/* The SIMD operations as functions from bytes to bytes, so that one program can call those of every
 * ISA. simd_operations.c wraps them, and simd.c checks them. */
#pragma once

#include <stdbool.h>

/* What the input is made of, which decides its edge values. */
typedef enum simd_input { BYTES, HALVES, BFLOAT16S, FLOATS } simd_input;

/* One call of an operation, with its output and that of its generic form. */
typedef struct simd_call {
    int lanes, out_bytes;
    const void *in, *out, *generic;
} simd_call;

/* Whether the output is one that the generic header allows. */
typedef bool simd_contract(const simd_call *call);

simd_contract same_bits, same_floats, same_float16s, is_fma, is_reciprocal, is_rough_reciprocal,
    is_exponent_split, is_largest, are_sums, same_rounded_int16s, same_rounded_planes,
    same_rounded_int8s, is_bf16_dot, is_tile_dot;

typedef struct simd_operation {
    const char *names; /* Those that `run` calls, separated by spaces. */
    void (*run)(char *out, const char *in, int variant);
    simd_input input;
    int in_bytes, out_bytes;
    simd_contract *holds;
    int variants;                    /* Of its other arguments. 0 means 1. */
    float lowest, highest;           /* If they differ, most floats are drawn between them. */
    int in_alignment, out_alignment; /* 0 for none. */
} simd_operation;

typedef struct simd_operations {
    int lanes;
    bool bf16_dot, matrix_unit, int16_dot, int16_gemm;
    const simd_operation *first;
    int count;
} simd_operations;
