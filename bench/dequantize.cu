/* The first half of a peer: GGUF blocks to a bfloat16 matrix, for cuBLAS to multiply by. */
#include "cuda/pieces.cuh"

constexpr int THREADS = 256;

template <tw_format FORMAT>
static __global__ void dequantize_kernel(const char *blocks, uint4 *to, unsigned pieces) {
    const unsigned own = blockIdx.x * THREADS + threadIdx.x;
    if (own >= pieces)
        return;
    gguf_piece<FORMAT> piece;
    piece.load(piece.skip({blocks}, own));
    to[2 * own] = piece.octet(0);
    to[2 * own + 1] = piece.octet(1);
}

/* `format` counts from Q8_0. */
extern "C" int dequantize(int format, const char *blocks, uint4 *to, unsigned weights,
                          cudaStream_t stream) {
    const decltype(&dequantize_kernel<TW_FORMAT_Q8_0>) kernels[] = {
        dequantize_kernel<TW_FORMAT_Q8_0>, dequantize_kernel<TW_FORMAT_Q4_K>,
        dequantize_kernel<TW_FORMAT_Q5_K>, dequantize_kernel<TW_FORMAT_Q6_K>,
        dequantize_kernel<TW_FORMAT_IQ4_XS>};
    const unsigned pieces = weights / piece_columns(TW_FORMAT_Q8_0);
    kernels[format]<<<tw_ceil_div(pieces, THREADS), THREADS, 0, stream>>>(blocks, to, pieces);
    return cudaGetLastError();
}
