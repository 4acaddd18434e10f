/* Tests the choice among the GPU's GEMM kernels, which needs no GPU. */
#include "cuda/gemm/plan.h"
#include "tests/c/check.h"

static tw_gpu_plan on_hopper(tw_format format, int tokens, int columns, int rows) {
    return tw_plan_gemm((tw_gpu_shape){format, tokens, columns, rows, 132, true},
                        TW_KERNEL_AUTOMATIC);
}

static void check_real_shapes(tw_format format) {
    CHECK(on_hopper(format, 1, 4096, 28672).kernel == TW_KERNEL_GEMV);
    CHECK(on_hopper(format, tw_gemv_tokens(format), 14336, 4096).workers > 132);
    CHECK(on_hopper(format, 128, 14336, 1024).kernel == TW_KERNEL_SPLIT_K);
    CHECK(on_hopper(format, 32, 5120, 34816).tile_tokens == 32);
    CHECK(on_hopper(format, 512, 8192, 1024).kernel == TW_KERNEL_SPLIT_K);
    CHECK(on_hopper(format, 512, 5120, 34816).first_split_row == 4 * 132 / 2 * TW_TILE_ROWS);
    const tw_gpu_plan large = on_hopper(format, 2048, 4096, 28672);
    CHECK(large.kernel == TW_KERNEL_TILES && large.tile_tokens == 256 && large.efficiency > 0.7);
    CHECK(tw_plan_expert_tile(format, 2, true) <= 64 &&
          tw_plan_expert_tile(format, 2000, true) >= 128);
}

static void check_the_library_takes_what_tiles_would_pad(void) {
    tw_gpu_shape s = {TW_FORMAT_BF16, 300, 4096, 28672, 132, true, .suits_library = true};
    CHECK(tw_plan_gemm(s, TW_KERNEL_AUTOMATIC).kernel == TW_KERNEL_LIBRARY);
    CHECK(tw_plan_gemm(s, TW_KERNEL_TILES).kernel == TW_KERNEL_TILES);
    s.tokens = 512;
    CHECK(tw_plan_gemm(s, TW_KERNEL_AUTOMATIC).kernel == TW_KERNEL_TILES);
}

static void check_dense_tiles_fill_the_last_wave(void) {
    tw_gpu_shape s = {TW_FORMAT_BF16, 512, 5120, 34816, 132, true, true, .suits_dense = true};
    tw_gpu_plan plan = tw_plan_gemm(s, TW_KERNEL_AUTOMATIC);
    CHECK(plan.dense && plan.tile_tokens == 128 && plan.splits == 1);
    s.tokens = 2048;
    plan = tw_plan_gemm(s, TW_KERNEL_AUTOMATIC);
    CHECK(plan.dense && plan.tile_tokens == 256);
    CHECK(!tw_plan_gemm(s, TW_KERNEL_SPLIT_K).dense);
    s.tokens = 64;
    CHECK(!tw_plan_gemm(s, TW_KERNEL_AUTOMATIC).dense);
}

static void check_can_be_launched(tw_gpu_shape s, tw_product_kernel wanted) {
    const tw_gpu_plan plan = tw_plan_gemm(s, wanted);
    CHECK(wanted == TW_KERNEL_AUTOMATIC || plan.kernel == wanted);
    CHECK(plan.efficiency > 0 && plan.efficiency <= 1);
    if (plan.kernel == TW_KERNEL_GEMV) {
        const int64_t groups = tw_ceil_div(s.rows, TW_WARP_ROWS);
        CHECK(plan.workers <= groups && (int64_t)plan.workers * TW_GEMV_JOBS >= groups &&
              plan.splits == 1);
        return;
    }
    const int tile = plan.tile_tokens;
    CHECK(tile == 32 || tile == 128 || (s.wgmma && (tile == 64 || tile == 256)));
    CHECK(plan.split_columns % (1 << tw_k_tile_shift(s.format)) == 0 &&
          tw_ceil_div(s.columns, plan.split_columns) == plan.splits);
    CHECK((plan.kernel == TW_KERNEL_SPLIT_K) == (plan.first_split_row == 0));
    CHECK(plan.first_split_row == s.rows
              ? plan.splits == 1
              : plan.first_split_row % (TW_TILE_ROWS * tw_tile_cluster(tile, s.wgmma)) == 0);
}

int main(void) {
    const int sizes[] = {1, 7, 9, 255, 257, 4096, 1 << 20};
    const tw_product_kernel kernels[] = {TW_KERNEL_AUTOMATIC, TW_KERNEL_GEMV, TW_KERNEL_TILES,
                                         TW_KERNEL_SPLIT_K};
    const int n = TW_COUNT(sizes);
    check_the_library_takes_what_tiles_would_pad();
    check_dense_tiles_fill_the_last_wave();
    for (int format = TW_FORMAT_FP16; format <= TW_LAST_FORMAT; format++) {
        check_real_shapes(format);
        for (int i = 0; i < 2 * n * n * (n - 1); i++)
            for (int k = 0; k < TW_COUNT(kernels); k++)
                check_can_be_launched((tw_gpu_shape){format, sizes[i / 2 / n / n],
                                                     sizes[i / 2 / n % n], sizes[i / 2 % n],
                                                     i % 2 ? 132 : 1, i % 3},
                                      kernels[k]);
    }
    return 0;
}
