/* The arguments and entry points of the GPU's GEMM kernels, which compute
 *
 *     out [tokens, rows] = x [tokens, K] W^T + bias         for linear
 *     out [tokens, rows] = act(x W_gate^T) * (x W_up^T)     for a GLU
 *
 * with optional scales for each token and each row. linear.cu chooses among them.
 *
 * gemv.cu and gemm_tiles.cuh swap the operands and compute out^T = W x^T. The weights are then
 * the MMA's A operand, which comes from registers, so they are dequantised on the way from
 * shared memory and never written back. A warp owns 16 weight rows. In the `mma` layout, lane 4
 * g + q holds row g (its "top" row) and row g + 8 (its "bottom" row). In a GLU these are the
 * same row of gate and of up, so one thread has both factors of an output. */
#pragma once

#include "common/dense/linear.h"
#include "cuda/backend.cuh"
#include "cuda/device/warp.cuh"

extern "C" {
#include "cuda/gemm/plan.h"
}

/* Consecutive rows of x and out that use the same expert. Outside MoE the expert is 0. */
struct token_tile {
    int expert, first, count;
};

/* The token tiles of a grouped GEMM. */
struct token_tiles {
    int count;
    token_tile all[1]; /* There are `count` of them. */
};

/* The flags through which a GEMM that is still running hands its partial sums to the epilogue
 * kernel. Each block that has partial sums stores the tag after them, with release order.
 * Scratch is not cleared beforehand, so every launch has a new tag. A CUDA graph replays the
 * same tag, so the epilogue kernel ends by clearing the flags. */
struct partial_flags {
    uint64_t *per_block;
    uint64_t tag;
    int count;
};

/* The first `direct_rows` weight rows are accumulated over all of K and go through the fused
 * epilogue to `out`. The other rows leave unscaled partial sums, one [tokens, rows] matrix for
 * each split of K, for tw_cuda_epilogue to reduce. In a GLU, a token's partial sums for up
 * follow all those for gate. Only tw_cuda_gemm can have rows of both kinds in one launch. */
struct gemm_args {
    tw_weight_view views[2]; /* The weights of the top rows and of the bottom rows. */
    bool gated;              /* The views are gate and up. Otherwise they are the same. */
    tw_gating gating;
    tw_matrix x, x_scales, out, bias, partials;
    int tokens, direct_rows;
    int splits, split_columns;
    int64_t split_stride;
    partial_flags flags;       /* Used only if overlaps_epilogue. */
    const token_tiles *groups; /* In device memory. NULL unless the GEMM is grouped. */
    void *stream;
};

/* `up` may be NULL. */
static inline gemm_args gemm_args_of(const tw_weight_view &weights, const tw_weight_view *up,
                                     const tw_gating &gating, void *stream) {
    return {.views = {weights, up ? *up : weights},
            .gated = up != nullptr,
            .gating = gating,
            .direct_rows = weights.rows,
            .splits = 1,
            .split_columns = weights.columns,
            .stream = stream};
}

TW_CONSTANT int partial_rows(const gemm_args &p) {
    return p.views[0].rows - p.direct_rows;
}

/* The index of up's first partial sum in a token's row. They are read four at a time. */
TW_CONSTANT int partial_width(const gemm_args &p) {
    return (partial_rows(p) + 3) & -4;
}

/* With rows of both kinds, the split-K tiles are scheduled first, and the epilogue kernel
 * reduces them while the GEMM works on the direct rows. */
TW_CONSTANT bool overlaps_epilogue(const gemm_args &p) {
    return p.direct_rows && partial_rows(p);
}

/* A row of views[0] and a row of views[1]. Either may be out of range. */
struct row_pair {
    int top, bottom;
};

/* A row that is out of range is clamped to the last one. */
static __device__ __forceinline__ const char *row_values(const tw_weight_view &view, int expert,
                                                         int row) {
    return view.values.data + expert * view.values.expert_stride +
           (view.first_row + min(row, view.rows - 1)) * view.values.row_stride;
}

/* The largest `bytes_of(format)` among the formats with this support. */
template <typename Bytes> constexpr int max_over_formats(tw_cuda_support support, Bytes bytes_of) {
    int most = 0;
    for (int format = 1; format <= TW_LAST_FORMAT; format++)
        if (tw_layout_of((tw_format)format).cuda == support)
            most = (int)tw_max(most, bytes_of((tw_format)format));
    return most;
}

/* Whether every element has its natural alignment. */
static inline bool is_aligned(const tw_matrix &m) {
    return ((intptr_t)m.data | m.row_stride | m.column_stride) % tw_dtype_bytes(m.dtype) == 0;
}

/* The dtype in which the tensor cores would take x and these weights. It is TW_DTYPE_NONE if
 * that rounding is not allowed, or if the weights' layout cannot be copied in K tiles. */
tw_dtype tw_cuda_operands(const tw_weight_view &view, tw_dtype x);

/* The arguments of tw_cuda_pack, which copies tokens to dense rows, padded with zeros to a
 * multiple of 8 columns. */
struct pack_args {
    tw_matrix from, to;
    int tokens, columns;
    /* Optional, [tokens][copies]: the rows of `to` that each token is scattered to, or -1. */
    const int *places;
    int copies;
};

/* The layout of pack_args::to. The caller sets `data`. */
static inline tw_matrix packed_rows(tw_dtype dtype, int columns) {
    const int64_t size = tw_dtype_bytes(dtype);
    return {nullptr, size * tw_round_up(columns, 8), size, dtype};
}

tw_status tw_cuda_pack(const tw_gpu *gpu, void *stream, const pack_args &p);

/* These need an aligned `out`, and x in the operands' dtype and laid out as if packed. With GGUF
 * or int4 weights, the GEMV takes x in any float dtype. */
tw_status tw_cuda_gemv(const tw_gpu *gpu, const gemm_args &p, int workers);
tw_status tw_cuda_gemm(const tw_gpu *gpu, const gemm_args &p, int tile_tokens);
/* Those two hand TW_CUDA_UNPACKED formats to these. */
tw_status tw_cuda_gemv_unpacked(const tw_gpu *gpu, const gemm_args &p);
tw_status tw_cuda_gemm_unpacked(const tw_gpu *gpu, const gemm_args &p, int tile_tokens);
/* The number of tw_cuda_gemm's blocks that write partial sums, and so the number of flags. */
int tw_cuda_partial_blocks(const tw_gpu *gpu, const gemm_args &p, int tile_tokens);
tw_status tw_cuda_glu_dense(const tw_gpu *gpu, const gemm_args &p, int tile_tokens);
bool tw_cuda_suits_glu_dense(const tw_gpu *gpu, const tw_linear_problem &p);

/* Multiplies by one matrix in any layout, without tensor cores, into float32 partial sums. */
tw_status tw_cuda_general(const tw_gpu *gpu, const gemm_args &p);

/* Reduces float32 or int32 partial sums, and applies the epilogue into an `out` of any layout. */
tw_status tw_cuda_epilogue(const tw_gpu *gpu, const gemm_args &p);

/* cuBLASLt multiplies by one matrix. The obstacle says why it cannot take these operands, or is
 * NULL. Partial sums of int8 operands are int32. tw_cuda_cublaslt returns TW_UNSUPPORTED if it
 * has no algorithm for the call; with a NULL workspace it only checks that, and launches
 * nothing. */
constexpr int64_t LT_WORKSPACE_BYTES = 4 << 20;
const char *tw_cuda_cublaslt_obstacle(const tw_gpu *gpu, const tw_weight_view &view,
                                      const tw_matrix &x);
tw_status tw_cuda_open_cublaslt(const tw_gpu *gpu); /* Allocates its handle, on first use. */
bool tw_cuda_cublaslt_fuses_epilogue(const tw_gpu *gpu, const gemm_args &p);
tw_status tw_cuda_cublaslt(const tw_gpu *gpu, const gemm_args &p, bool tf32, char *workspace);
