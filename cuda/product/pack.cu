/* Tokens to 16-bit operands. A thread makes an octet.
 *
 * For the GEMV, each 8 tokens are [K / 32][8][4 lanes], and lane q's octet is its pairs of two
 * products: columns 2 q, 2 q + 8, 2 q + 16 and 2 q + 24. */
#include "cuda/launch.cuh"
#include "cuda/product/decode.cuh"

constexpr int WARPS = 4;

static __device__ __forceinline__ uint4 read_octet(const packing &p, int token, int octet) {
    const int first = p.for_gemv ? octet / 4 * 32 + octet % 4 * 2 : octet * OCTET,
              apart = p.for_gemv ? 8 : 2;
    const char *from = tw_matrix_at(&p.from, token, first);
    if (!p.for_gemv && p.from.dtype == p.to.dtype && p.from.column_stride == sizeof(half) &&
        (uintptr_t)from % sizeof(uint4) == 0 && first + OCTET <= p.columns)
        return *(const uint4 *)from;
    float x[OCTET];
#pragma unroll
    for (int i = 0; i < OCTET; i++) {
        const int offset = i / 2 * apart + i % 2;
        x[i] = first + offset < p.columns
                   ? load_float(from + offset * p.from.column_stride, p.from.dtype)
                   : 0;
    }
    const auto pair = [&](int i) {
        return p.to.dtype == TW_FLOAT16 ? same_bits<uint32_t>(__floats2half2_rn(x[i], x[i + 1]))
                                        : pair_from_floats({x[i], x[i + 1]});
    };
    return {pair(0), pair(2), pair(4), pair(6)};
}

/* The grid is [octets, tokens]. */
static __global__ void __launch_bounds__(WARPS *WARP)
    pack_kernel(const __grid_constant__ packing p) {
    const int octet = blockIdx.x * blockDim.x + threadIdx.x, token = blockIdx.y;
    take_turn();
    if (octet >= p.to.row_stride / (int)sizeof(uint4))
        return;
    const uint4 x = read_octet(p, token, octet);
    const auto row = [&](int number) { return (uint4 *)tw_matrix_at(&p.to, number, 0); };
    if (p.for_gemv) {
        const int within = token % TW_GPU_GEMV_TOKENS;
        row(token - within)[octet / 4 * WARP + within * 4 + octet % 4] = x;
    } else if (!p.places) {
        row(token)[octet] = x;
    } else {
        for (int copy = 0; copy < p.copies; copy++)
            if (const int place = p.places[token * p.copies + copy]; place >= 0)
                row(place)[octet] = x;
    }
}

tw_status tw_cuda_pack(const tw_gpu *gpu, void *stream, const packing &p) {
    const dim3 grid(tw_ceil_div(p.to.row_stride / sizeof(uint4), WARPS * WARP), p.tokens);
    return launch_early(gpu, stream, pack_kernel, {grid, WARPS}, p);
}

static bool has_steps(const tw_weight_view &view) {
    const tw_format_layout layout = tw_layout_of(view.format);
    const auto aligned = [](tw_weight_plane plane, int64_t bytes) {
        return ((intptr_t)plane.data | plane.expert_stride | plane.row_stride) % bytes == 0;
    };
    return view.format != TW_FORMAT_FP32 &&
           view.values.column_stride == tw_dtype_bytes(layout.values) &&
           aligned(view.values, step_layout_of(view.format).alignment) &&
           (layout.scales == TW_DTYPE_NONE ||
            (aligned(view.scales, 4) &&
             (view.scales.column_stride == tw_dtype_bytes(layout.scales) ||
              view.columns <= layout.block_columns)));
}

tw_dtype tw_cuda_operands(const tw_weight_view &view, tw_dtype x) {
    const tw_format_layout layout = tw_layout_of(view.format);
    if (!has_steps(view))
        return TW_DTYPE_NONE;
    if (layout.bits == 16)
        return x == layout.values ? x : TW_DTYPE_NONE;
    return layout.block_bytes || x != TW_FLOAT32 ? TW_BFLOAT16 : TW_DTYPE_NONE;
}
