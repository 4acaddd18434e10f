/* Decides whether the fused GEMM and GEMV can take some weights, and in which 16-bit dtype the
 * tensor cores then multiply them. */
#include "cuda/dequant/k_tile.cuh"
#include "cuda/dequant/sub_block.cuh"
#include "cuda/gemm/gemm.cuh"

static bool has_k_tiles(const tw_weight_view &view) {
    const tw_format_layout layout = tw_layout_of(view.format);
    const auto aligned = [](tw_weight_plane plane, int64_t bytes) {
        return ((intptr_t)plane.data | plane.expert_stride | plane.row_stride) % bytes == 0;
    };
    return layout.cuda == TW_CUDA_FUSED &&
           view.values.column_stride == tw_dtype_bytes(layout.values) &&
           aligned(view.values, k_tile_layout_of(view.format).alignment) &&
           (layout.scales == TW_DTYPE_NONE ||
            (aligned(view.scales, 4) &&
             (view.scales.column_stride == tw_dtype_bytes(layout.scales) ||
              view.columns <= layout.block_columns)));
}

tw_dtype tw_cuda_operands(const tw_weight_view &view, tw_dtype x) {
    const tw_format_layout layout = tw_layout_of(view.format);
    x = tw_widened(x);
    if (!has_k_tiles(view) && !can_unpack(view))
        return TW_DTYPE_NONE;
    if (layout.bits == 16)
        return x == layout.values ? x : TW_DTYPE_NONE;
    return tw_has_integer_codes(view.format) || x != TW_FLOAT32 ? TW_BFLOAT16 : TW_DTYPE_NONE;
}
