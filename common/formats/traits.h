/* The list of weight formats and their traits, much like ggml's type traits table. The scalar
 * definition (tw_weight_at), both backends' dispatch and their fast dequantisers are all generated
 * from this list or specialised by these traits. Also compiled as CUDA.
 *
 * A format whose traits the dequantisers already understand needs only a row. A new kind of code,
 * scale or min needs a value in the enums below and a case in gguf.h. That format can start as
 * SCALAR and GENERAL; a fast path that is asked for a trait which it lacks fails to compile. */
#pragma once

#include <tilewright/weights.h>

#include "common/dtype.h"

/* A function of a format's traits. It is always inlined, so that a constant format folds away. */
#define TW_TRAIT TW_CONSTANT __attribute__((always_inline))

typedef enum tw_cpu_support {
    TW_CPU_SCALAR, /* Every weight goes through tw_weight_at. */
    TW_CPU_FLOAT,  /* The GEMV and GEMM dequantise to float vectors. */
    TW_CPU_INT16,  /* They can also multiply a GGUF block's integers by int16 activations. */
    TW_CPU_STAGED, /* They dequantise through L1, and it has an int16 GEMV of its own. */
} tw_cpu_support;

typedef enum tw_cuda_support {
    TW_CUDA_GENERAL,  /* The general kernels, through tw_weight_at, or cuBLASLt for dense floats. */
    TW_CUDA_FUSED,    /* The GEMV, the tiled GEMM and warp decode have a main loop for it. */
    TW_CUDA_UNPACKED, /* It is unpacked to bytes, 32 weights at a time, for a shared main loop. */
} tw_cuda_support;

/* How a GGUF weight's stored bits, its code, become the integer q. */
typedef enum tw_code_kind {
    TW_CODES_UNSIGNED, /* q = code - bias */
    TW_CODES_INT8,     /* q is a signed byte. */
    TW_CODES_IQ4,      /* q = TW_IQ4_CODEBOOK[code] */
    TW_CODES_E2M1,     /* q = TW_E2M1_CODEBOOK[code], which is twice the e2m1 value. */
    TW_CODES_GRID,     /* q comes from the weights' grid, as grids.h describes. */
} tw_code_kind;

/* How the integer scale of each group within a GGUF block is stored. */
typedef enum tw_group_scale_kind {
    TW_GROUP_SCALES_NONE,    /* The block is one group, with a scale of 1. */
    TW_GROUP_SCALES_INT8,    /* A signed byte each. */
    TW_GROUP_SCALES_PACKED6, /* 8 scales and 8 mins of 6 bits in 12 bytes: tw_unpack_packed6. */
    TW_GROUP_SCALES_SPLIT6,  /* 8 scales of 4 + 2 bits in 6 bytes: tw_unpack_split6. */
    TW_GROUP_SCALES_PLANES6, /* 16 scales of 4 + 2 bits in 12 bytes: tw_unpack_planes6. */
    TW_GROUP_SCALES_NIBBLES, /* A byte each, with the scale in its low half and the min above. */
    TW_GROUP_SCALES_ODD,     /* 2 s + 1, where grids.h places s. */
} tw_group_scale_kind;

typedef enum tw_min_kind {
    TW_MINS_NONE,
    TW_MINS_PACKED6, /* Subtract dmin times the group's min, which is packed with its scale. */
    TW_MINS_NIBBLES, /* Likewise. */
    TW_MINS_ADDED,   /* The block's min is -1, so dmin is added. */
} tw_min_kind;

/* How a GGUF block's factor d is stored. */
typedef enum tw_d_kind {
    TW_D_FLOAT16,
    TW_D_E8M0,        /* 2^(byte - 127). GGUF has no NaN here. */
    TW_D_UE4M3,       /* An unsigned e4m3 for each 16 weights, in which 0x7f is 0. */
    TW_D_TOP_NIBBLES, /* A float16 in the top nibbles of four uint16, the lowest first. */
} tw_d_kind;

/* Where a GGUF block stores `bits` bits of each code. From byte `at`, `width` consecutive weights
 * take the lowest bits of `width` consecutive bytes. The next `width` weights take the next bits of
 * the same bytes, and so on until those bytes are full. */
typedef struct tw_bit_plane {
    int at, bits, width;
} tw_bit_plane;

typedef struct tw_group_scales {
    tw_group_scale_kind kind;
    int at, columns; /* Their first byte in the block, and the weights that share each one. */
} tw_group_scales;

typedef struct tw_format_layout {
    tw_cpu_support cpu;
    tw_cuda_support cuda;
    const char *name;
    tw_dtype values, scales;       /* `scales` is TW_DTYPE_NONE without a tensor of block scales. */
    int bits;                      /* Per value, not counting scales. */
    int block_rows, block_columns; /* The values that share a block scale. */
    int block_bytes;               /* The size of a GGUF block, and 0 in the other formats. */
    /* Whether the format takes a float32 for each row, or one for each matrix. A format that takes
     * both needs exactly one of them. Kernels apply either to the accumulators. */
    bool row_scales, tensor_scale;
    /* Whether the view gives the group size, which is a multiple of block_columns, the scales'
     * dtype and perhaps zero points. */
    bool grouped;

    /* The inside of a GGUF block, whose weights are d (scale q) - dmin min. */
    int d_at; /* The byte offset of d. */
    tw_d_kind d_kind;
    int d_shift; /* d is the stored number over 2^d_shift, which makes scale and q integers. */
    tw_bit_plane low, high; /* A code is low | high << low.bits. Without `high`, its bits are 0. */
    tw_code_kind codes;
    int bias;
    tw_group_scales groups;
    tw_min_kind mins;
    int dmin_at; /* The byte offset of the float16 dmin, if there are mins. */
} tw_format_layout;

/* clang-format off */
/* The three families. PLAIN has one value per element, SCALED has a second tensor of block scales,
 * and GGUF has blocks of bytes that hold their own scales. */
#define TW_PLAIN(NAME, VALUES, BITS) \
    .name = (NAME), .values = (VALUES), .bits = (BITS), .block_rows = 1, .block_columns = 1
#define TW_SCALED(NAME, VALUES, BITS, SCALES, ROWS, COLUMNS) \
    .name = (NAME), .values = (VALUES), .scales = (SCALES), .bits = (BITS), \
    .block_rows = (ROWS), .block_columns = (COLUMNS)
#define TW_GGUF(NAME, BITS, COLUMNS, BYTES) \
    .name = (NAME), .values = TW_UINT8, .bits = (BITS), \
    .block_rows = 1, .block_columns = (COLUMNS), .block_bytes = (BYTES)
/* A GGUF format with a row in TW_GRIDS, and a scale for each COLUMNS weights. */
#define TW_GRID(COLUMNS) .codes = TW_CODES_GRID, .groups = {TW_GROUP_SCALES_ODD, 0, (COLUMNS)}

/* Expands X(A, format, CPU support, CUDA support, traits...) for each format. A is passed through.
 * The traits are designated initialisers, which C++ needs in the order of tw_format_layout. */
#define TW_FORMATS(X, A) \
    X(A, TW_FORMAT_FP32, FLOAT, GENERAL, TW_PLAIN("fp32", TW_FLOAT32, 32)) \
    X(A, TW_FORMAT_FP16, FLOAT, FUSED, TW_PLAIN("fp16", TW_FLOAT16, 16)) \
    X(A, TW_FORMAT_BF16, FLOAT, FUSED, TW_PLAIN("bf16", TW_BFLOAT16, 16)) \
    X(A, TW_FORMAT_FP8, FLOAT, FUSED, TW_PLAIN("fp8", TW_FLOAT8_E4M3, 8), \
      .row_scales = true, .tensor_scale = true) \
    X(A, TW_FORMAT_INT8, FLOAT, FUSED, TW_PLAIN("int8", TW_INT8, 8), \
      .row_scales = true, .tensor_scale = true) \
    X(A, TW_FORMAT_BLOCK_FP8, FLOAT, FUSED, \
      TW_SCALED("block_fp8", TW_FLOAT8_E4M3, 8, TW_FLOAT32, 128, 128)) \
    X(A, TW_FORMAT_MXFP8, FLOAT, FUSED, \
      TW_SCALED("mxfp8", TW_FLOAT8_E4M3, 8, TW_FLOAT8_E8M0, 1, 32)) \
    X(A, TW_FORMAT_MXFP4, FLOAT, FUSED, \
      TW_SCALED("mxfp4", TW_FLOAT4_E2M1_X2, 4, TW_FLOAT8_E8M0, 1, 32)) \
    X(A, TW_FORMAT_NVFP4, FLOAT, FUSED, \
      TW_SCALED("nvfp4", TW_FLOAT4_E2M1_X2, 4, TW_FLOAT8_E4M3, 1, 16), .tensor_scale = true) \
    X(A, TW_FORMAT_Q8_0, INT16, FUSED, TW_GGUF("q8_0", 8, 32, 34), \
      .d_at = 0, .low = {2, 8, 32}, .codes = TW_CODES_INT8) \
    X(A, TW_FORMAT_Q4_K, INT16, FUSED, TW_GGUF("q4_k", 4, 256, 144), \
      .d_at = 0, .low = {16, 4, 32}, .codes = TW_CODES_UNSIGNED, \
      .groups = {TW_GROUP_SCALES_PACKED6, 4, 32}, .mins = TW_MINS_PACKED6, .dmin_at = 2) \
    X(A, TW_FORMAT_Q5_K, INT16, FUSED, TW_GGUF("q5_k", 5, 256, 176), \
      .d_at = 0, .low = {48, 4, 32}, .high = {16, 1, 32}, .codes = TW_CODES_UNSIGNED, \
      .groups = {TW_GROUP_SCALES_PACKED6, 4, 32}, .mins = TW_MINS_PACKED6, .dmin_at = 2) \
    X(A, TW_FORMAT_Q6_K, INT16, FUSED, TW_GGUF("q6_k", 6, 256, 210), \
      .d_at = 208, .low = {0, 4, 64}, .high = {128, 2, 32}, .codes = TW_CODES_UNSIGNED, \
      .bias = 32, .groups = {TW_GROUP_SCALES_INT8, 192, 16}) \
    X(A, TW_FORMAT_IQ4_XS, INT16, FUSED, TW_GGUF("iq4_xs", 4, 256, 136), \
      .d_at = 0, .low = {8, 4, 16}, .codes = TW_CODES_IQ4, \
      .groups = {TW_GROUP_SCALES_SPLIT6, 2, 32}) \
    X(A, TW_FORMAT_Q4_0, INT16, FUSED, TW_GGUF("q4_0", 4, 32, 18), \
      .d_at = 0, .low = {2, 4, 16}, .codes = TW_CODES_UNSIGNED, .bias = 8) \
    X(A, TW_FORMAT_Q4_1, INT16, UNPACKED, TW_GGUF("q4_1", 4, 32, 20), \
      .d_at = 0, .low = {4, 4, 16}, .codes = TW_CODES_UNSIGNED, \
      .mins = TW_MINS_ADDED, .dmin_at = 2) \
    X(A, TW_FORMAT_Q5_0, INT16, UNPACKED, TW_GGUF("q5_0", 5, 32, 22), \
      .d_at = 0, .low = {6, 4, 16}, .high = {2, 1, 1}, .codes = TW_CODES_UNSIGNED, .bias = 16) \
    X(A, TW_FORMAT_Q5_1, INT16, UNPACKED, TW_GGUF("q5_1", 5, 32, 24), \
      .d_at = 0, .low = {8, 4, 16}, .high = {4, 1, 1}, .codes = TW_CODES_UNSIGNED, \
      .mins = TW_MINS_ADDED, .dmin_at = 2) \
    X(A, TW_FORMAT_Q2_K, INT16, UNPACKED, TW_GGUF("q2_k", 2, 256, 84), \
      .d_at = 80, .low = {16, 2, 32}, .codes = TW_CODES_UNSIGNED, \
      .groups = {TW_GROUP_SCALES_NIBBLES, 0, 16}, .mins = TW_MINS_NIBBLES, .dmin_at = 82) \
    X(A, TW_FORMAT_Q3_K, INT16, UNPACKED, TW_GGUF("q3_k", 3, 256, 110), \
      .d_at = 108, .low = {32, 2, 32}, .high = {0, 1, 32}, .codes = TW_CODES_UNSIGNED, \
      .bias = 4, .groups = {TW_GROUP_SCALES_PLANES6, 96, 16}) \
    X(A, TW_FORMAT_IQ4_NL, INT16, UNPACKED, TW_GGUF("iq4_nl", 4, 32, 18), \
      .d_at = 0, .low = {2, 4, 16}, .codes = TW_CODES_IQ4) \
    X(A, TW_FORMAT_GGUF_MXFP4, INT16, UNPACKED, TW_GGUF("gguf_mxfp4", 4, 32, 17), \
      .d_at = 0, .d_kind = TW_D_E8M0, .d_shift = 1, .low = {1, 4, 16}, .codes = TW_CODES_E2M1) \
    X(A, TW_FORMAT_GGUF_NVFP4, INT16, UNPACKED, TW_GGUF("gguf_nvfp4", 4, 64, 36), \
      .d_at = 0, .d_kind = TW_D_UE4M3, .d_shift = 1, .low = {4, 4, 8}, .codes = TW_CODES_E2M1) \
    X(A, TW_FORMAT_IQ1_S, STAGED, UNPACKED, TW_GGUF("iq1_s", 1, 256, 50), \
      .d_at = 0, .d_shift = 3, TW_GRID(32)) \
    X(A, TW_FORMAT_IQ1_M, STAGED, UNPACKED, TW_GGUF("iq1_m", 1, 256, 56), \
      .d_at = 48, .d_kind = TW_D_TOP_NIBBLES, .d_shift = 3, TW_GRID(16)) \
    X(A, TW_FORMAT_IQ2_XXS, STAGED, UNPACKED, TW_GGUF("iq2_xxs", 2, 256, 66), \
      .d_at = 0, .d_shift = 3, TW_GRID(32)) \
    X(A, TW_FORMAT_IQ2_XS, STAGED, UNPACKED, TW_GGUF("iq2_xs", 2, 256, 74), \
      .d_at = 0, .d_shift = 3, TW_GRID(16)) \
    X(A, TW_FORMAT_IQ2_S, STAGED, UNPACKED, TW_GGUF("iq2_s", 2, 256, 82), \
      .d_at = 0, .d_shift = 3, TW_GRID(16)) \
    X(A, TW_FORMAT_IQ3_XXS, STAGED, UNPACKED, TW_GGUF("iq3_xxs", 3, 256, 98), \
      .d_at = 0, .d_shift = 2, TW_GRID(32)) \
    X(A, TW_FORMAT_IQ3_S, STAGED, UNPACKED, TW_GGUF("iq3_s", 3, 256, 110), \
      .d_at = 0, TW_GRID(32)) \
    X(A, TW_FORMAT_INT4, STAGED, UNPACKED, TW_SCALED("int4", TW_UINT8, 4, TW_FLOAT16, 1, 32), \
      .grouped = true, .bias = 8)
/* clang-format on */

/* Formats are numbered from 1 without gaps. */
#define TW_COUNT_FORMAT(...) +1 /* NOLINT(bugprone-macro-parentheses) */
enum { TW_LAST_FORMAT = 0 TW_FORMATS(TW_COUNT_FORMAT, ) };

#define TW_TRAITS(CPU, CUDA, ...) {.cpu = TW_CPU_##CPU, .cuda = TW_CUDA_##CUDA, __VA_ARGS__}

/* Format 0 marks an absent matrix, such as the gate of a missing shared expert. */
#define TW_NO_TRAITS TW_TRAITS(SCALAR, GENERAL, TW_PLAIN("none", TW_DTYPE_NONE, 0))

#ifdef __CUDACC__
/* A switch, because device code cannot index a constexpr table at run time. */
TW_TRAIT tw_format_layout tw_layout_of(tw_format format) {
    switch (format) {
#define TW_TRAITS_CASE(A, FORMAT, ...)                                                             \
    case FORMAT:                                                                                   \
        return TW_TRAITS(__VA_ARGS__);
        TW_FORMATS(TW_TRAITS_CASE, )
    case TW_FORMAT_FROM_DTYPES:
    case TW_FORMAT_W8A8: /* Its views are INT8. */
        break;
    }
    return TW_NO_TRAITS;
}
#else
#define TW_TRAITS_ENTRY(A, FORMAT, ...) [FORMAT] = TW_TRAITS(__VA_ARGS__),
static const tw_format_layout tw_format_table[TW_LAST_FORMAT + 1] = {TW_NO_TRAITS,
                                                                     TW_FORMATS(TW_TRAITS_ENTRY, )};

TW_TRAIT tw_format_layout tw_layout_of(tw_format format) {
    return tw_format_table[format];
}
#endif

TW_TRAIT bool tw_is_gguf(tw_format format) {
    return tw_layout_of(format).block_bytes;
}

TW_TRAIT bool tw_is_unpacked_on_cuda(tw_format format) {
    return tw_layout_of(format).cuda == TW_CUDA_UNPACKED;
}

/* Whether the weights are scaled integers, beside which operands of any dtype may be rounded. */
TW_TRAIT bool tw_has_integer_codes(tw_format format) {
    return tw_is_gguf(format) || tw_layout_of(format).grouped;
}

TW_TRAIT bool tw_has_row_scales(tw_format format) {
    return tw_layout_of(format).row_scales;
}

TW_TRAIT bool tw_has_group_scales(tw_format format) {
    return tw_layout_of(format).groups.kind != TW_GROUP_SCALES_NONE;
}

TW_TRAIT bool tw_has_grid(tw_format format) {
    return tw_layout_of(format).codes == TW_CODES_GRID;
}

/* The weights of a GGUF block that share one d. */
TW_TRAIT int tw_d_columns(tw_format format) {
    return tw_layout_of(format).d_kind == TW_D_UE4M3 ? 16 : tw_layout_of(format).block_columns;
}

TW_TRAIT bool tw_has_mins(tw_format format) {
    return tw_layout_of(format).mins != TW_MINS_NONE;
}

/* The size of the values of `columns` weights, rounded down to whole bytes or GGUF blocks. */
TW_TRAIT int64_t tw_value_bytes(tw_format format, int64_t columns) {
    const tw_format_layout layout = tw_layout_of(format);
    return layout.block_bytes
               ? (int64_t)((uint64_t)columns / layout.block_columns) * layout.block_bytes
               : (int64_t)((uint64_t)columns * layout.bits / 8);
}

/* The format of a tensor of activations or of a KV cache, or 0 if its dtype alone names none. The
 * API lets uint8 stand for e4m3 there. */
TW_TRAIT tw_format tw_plain_format(tw_dtype dtype) {
    return dtype == TW_FLOAT32                            ? TW_FORMAT_FP32
           : dtype == TW_FLOAT16                          ? TW_FORMAT_FP16
           : dtype == TW_BFLOAT16                         ? TW_FORMAT_BF16
           : dtype == TW_FLOAT8_E4M3 || dtype == TW_UINT8 ? TW_FORMAT_FP8
                                                          : TW_FORMAT_FROM_DTYPES;
}
