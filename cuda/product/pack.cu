/* Tokens to 16-bit operands. A thread makes an octet. */
#include "cuda/launch.cuh"
#include "cuda/product/decode.cuh"

constexpr int WARPS = 4;

static __device__ __forceinline__ uint4 read_octet(const packing &p, int token, int octet) {
    const int first = octet * OCTET;
    const char *from = tw_matrix_at(&p.from, token, first);
    if (p.from.dtype == p.to.dtype && p.from.column_stride == sizeof(half) &&
        (uintptr_t)from % sizeof(uint4) == 0 && first + OCTET <= p.columns)
        return *(const uint4 *)from;
    float x[OCTET];
    load_numbers(x, p.from, token, p.columns, [&](int i) { return first + i; });
    return octet_from_floats(x, p.to.dtype == TW_FLOAT16);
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
    if (!p.places) {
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
    x = tw_widened(x);
    if (!has_steps(view))
        return TW_DTYPE_NONE;
    if (layout.bits == 16)
        return x == layout.values ? x : TW_DTYPE_NONE;
    return layout.block_bytes || x != TW_FLOAT32 ? TW_BFLOAT16 : TW_DTYPE_NONE;
}
