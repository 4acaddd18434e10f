#include "cuda/product/gemv_tokens.cuh"

#include "cuda/launch.cuh"
#include "cuda/pieces.cuh"

constexpr int WARPS = 4;

/* The column of value i of the row's n-th 16 bytes. */
static __device__ __forceinline__ int column_of(tw_format format, int n, int i) {
    if (!is_gguf(format))
        return n * OCTET + (is_interleaved(format) ? i / 2 + i % 2 * 4 : i);
    const int first = n / 4 * 32 + n % 4 * 4;
    return first + (format == TW_FORMAT_IQ4_XS ? i / 2 + i % 2 * 16 : i % 4 + i / 4 * 16);
}

/* By a warp. A span that is not finite gets a scale that is not. */
static __device__ __forceinline__ uint4 to_integers(const float (&x)[OCTET], float *scale) {
    constexpr float LARGEST = 32000, SMALLEST_TOP = 0x1p-110f;
    unsigned bits = __float_as_uint(SMALLEST_TOP);
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        bits = max(bits, __float_as_uint(x[i]) & 0x7fffffff);
    const float top = __uint_as_float(__reduce_max_sync(~0u, bits)), factor = LARGEST / top;
    if (threadIdx.x % WARP == 0)
        *scale = top / LARGEST;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < OCTET; i++) {
        const int value = __float2int_rn(x[i] * factor);
        words[i / 4] |= ((value + 128) >> 8 & 0xffu) << i % 4 * 8;
        words[2 + i / 4] |= (value & 0xffu) << i % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
}

/* A warp has a span. The grid is [spans, tokens]. */
static __global__ void __launch_bounds__(WARPS *WARP)
    pack_for_gemv_kernel(const __grid_constant__ product p, char *to) {
    const tw_format format = p.views[0].format;
    const int columns = p.views[0].columns, n = blockIdx.x * blockDim.x + threadIdx.x,
              token = blockIdx.y, within = token % TW_GPU_GEMV_TOKENS;
    const int octets = is_gguf(format) ? 1 : 16 / tw_layout_of(format).bits, piece = n / octets;
    to += token / TW_GPU_GEMV_TOKENS * gemv_packed_bytes(columns);
    uint4 *own = (uint4 *)to + (piece / 4 * octets + n % octets) * WARP + within * 4 + piece % 4;
    float *scales = (float *)(to + gemv_runs_bytes(columns));
    take_turn();
    if (n / WARP * SPAN >= columns)
        return;
    float x[OCTET];
    load_numbers(x, p.x, token, columns, [&](int i) { return column_of(format, n, i); });
    *own = is_gguf(format) ? to_integers(x, &scales[n / WARP * TW_GPU_GEMV_TOKENS + within])
                           : octet_from_floats(x, format == TW_FORMAT_FP16);
}

tw_status tw_cuda_pack_for_gemv(const tw_gpu *gpu, const product &p, char *to) {
    const dim3 grid(tw_ceil_div(p.views[0].columns, WARPS * SPAN), p.tokens);
    return launch_early(gpu, p.stream, pack_for_gemv_kernel, {grid, WARPS}, p, to);
}
