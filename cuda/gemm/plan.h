/* Chooses the kernel, tile and split of K for a GEMM on the GPU, by a cost model. It is plain C, so
 * that it can be tested without a GPU. */
#pragma once

#include <tilewright/linear.h>

#include "common/formats/formats.h"
#include "common/integers.h"
#include "cuda/dequant/k_tile_shift.h"

enum {
    TW_WARP_ROWS = 16, /* Rows of weights. In a GLU, 8 of gate and 8 of up. */
    TW_TILE_WARPS = 8,
    TW_TILE_ROWS = TW_TILE_WARPS * TW_WARP_ROWS,
    TW_DENSE_ROWS = 176, /* The rows of a tile of glu_dense.cu. */
    TW_GPU_GEMV_TOKENS = 8,
    TW_UNPACKED_GEMV_TOKENS = 4,
    TW_GEMV_WARPS = 8,
    TW_GEMV_JOBS = 16,    /* The most groups of TW_WARP_ROWS rows in a block. */
    TW_GEMV_RESIDENT = 2, /* Blocks per multiprocessor. */
};

/* The tokens that the GEMV takes past the weights at once. */
TW_CONSTANT int tw_gemv_tokens(tw_format format) {
    return tw_is_unpacked_on_cuda(format) ? TW_UNPACKED_GEMV_TOKENS : TW_GPU_GEMV_TOKENS;
}

/* Blocks per multiprocessor. Two small tiles run together, to keep enough loads in flight. */
TW_CONSTANT int tw_resident_tiles(int tile_tokens, bool wgmma) {
    return wgmma && tile_tokens <= 64 ? 2 : 1;
}

/* The cluster size. Large tiles are limited by L2 bandwidth, so two blocks multicast their tokens.
 */
TW_CONSTANT int tw_tile_cluster(int tile_tokens, bool wgmma) {
    return wgmma && tile_tokens >= 128 ? 2 : 1;
}

typedef struct tw_gpu_shape {
    tw_format format;
    int tokens, columns;
    int rows; /* In a fused GLU, of gate and up together. */
    int multiprocessors;
    bool wgmma;
    bool suits_library; /* A GLU that cuBLASLt could take. */
    bool suits_dense;   /* A GLU that glu_dense.cu could take. */
} tw_gpu_shape;

typedef struct tw_gpu_plan {
    tw_product_kernel kernel; /* Never TW_KERNEL_GENERAL. */
    int workers;              /* GEMV: the blocks that share the rows, for each 8 tokens. */
    int tile_tokens;
    bool dense; /* Whether the kernel is that of glu_dense.cu. */
    /* Rows from `first_split_row` on are split along K. For split-K that is all rows, and for tiles
     * it is those that would leave the last wave mostly empty. */
    int first_split_row, splits, split_columns;
    double cycles;     /* The estimated time. */
    double efficiency; /* The roofline time as a share of `cycles`. */
} tw_gpu_plan;

/* The plan with the lowest estimate, among all kernels or for the `wanted` one. */
tw_gpu_plan tw_plan_gemm(tw_gpu_shape shape, tw_product_kernel wanted);

/* The tokens per tile of a grouped GEMM whose experts average `tokens` tokens. */
int tw_plan_expert_tile(tw_format format, double tokens, bool wgmma);
