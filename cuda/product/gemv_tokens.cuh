/* Tokens as the GEMV's lanes load them. Each 8 tokens are a run of [8 tokens][4 lanes] of 16 bytes
 * for every 32 columns, up to a multiple of SPAN.
 *
 * Beside GGUF weights they are 16-bit integers, split into a high and a low signed byte: a lane has
 * its 8 high bytes and then its 8 low ones. The float32 scales [spans][8 tokens] follow the runs.
 * Otherwise a lane has the octets that meet its pieces. */
#pragma once

#include "cuda/product/product.cuh"

constexpr int SPAN = 256;

TW_CONSTANT int64_t gemv_runs_bytes(int columns) {
    return tw_round_up(columns, SPAN) * TW_GPU_GEMV_TOKENS * 2;
}

/* Of 8 tokens. */
TW_CONSTANT int64_t gemv_packed_bytes(int columns) {
    return gemv_runs_bytes(columns) +
           tw_round_up(tw_ceil_div(columns, SPAN) * TW_GPU_GEMV_TOKENS * sizeof(float), 128);
}

tw_status tw_cuda_pack_for_gemv(const tw_gpu *gpu, const product &p, char *to);
