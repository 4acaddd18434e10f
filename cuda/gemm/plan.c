/* The cost model: a roofline with launch costs and wave quantisation. Times are in cycles of one
 * multiprocessor, and the rates were measured on Hopper. */
#include "cuda/gemm/plan.h"

enum {
    MULTIPLY_ADDS = 2048, /* Per cycle, on the tensor cores. */
    MEMORY_BYTES = 18,    /* Per cycle, when all multiprocessors read DRAM. */
    L2_BYTES = 46,        /* The same from L2. */
    START = 6000,         /* The cost of starting a kernel. */
    TILE_START = 1000,
    EPILOGUE_START = 6000,
    MOST_SPLITS = 16,
};

static double larger(double a, double b) {
    return a > b ? a : b;
}

/* Memory traffic and computation overlap, but not perfectly. */
static double overlapped(double a, double b) {
    return larger(a, b) + (a + b - larger(a, b)) / 8;
}

static double weight_bytes(tw_format format) {
    return (double)tw_value_bytes(format, 256) / 256;
}

static int next_tile(int tile_tokens, bool wgmma) {
    const int next = tile_tokens * (wgmma ? 2 : 4);
    return next <= 256 ? next : 0;
}

/* Cycles per weight of a tile, while the multiprocessor runs `tiles` of them: the longest of the
 * MMAs, the copies, the dequantising, and the latency of one warp's main loop. */
static double tile_work(tw_format format, int tile_tokens, bool wgmma, int tiles) {
    const bool dequantises = tw_layout_of(format).bits < 16;
    const double mma = (!wgmma ? 2.5 : dequantises ? 1.15 : 1.03) * tile_tokens / MULTIPLY_ADDS;
    const double token_bytes =
        2.0 * tile_tokens / TW_TILE_ROWS / tw_tile_cluster(tile_tokens, wgmma);
    const double copies = (weight_bytes(format) + token_bytes) / L2_BYTES;
    const double alone = tw_is_unpacked_on_cuda(format) ? 0.1 : 0.065;
    const double dequant = dequantises ? alone + 0.8 * (mma < 0.06 ? mma : 0.06) : 0;
    return larger(larger(larger(mma, copies), dequant) * tiles, 0.08);
}

/* Cycles per weight for tw_gemv_tokens. GGUF blocks without group scales cost what Q8_0 does,
 * whatever their bits, since they convert and scale their accumulators every 32 columns. */
static double gemv_work(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    if (layout.cuda == TW_CUDA_UNPACKED)
        return 0.07;
    if (layout.bits > 5 || (tw_is_gguf(format) && !tw_has_group_scales(format)))
        return 0.057;
    return layout.bits == 5 || layout.codes == TW_CODES_IQ4 ? 0.046 : 0.039;
}

static double memory_cycles(tw_gpu_shape s) {
    return weight_bytes(s.format) * s.rows * s.columns / (MEMORY_BYTES * s.multiprocessors);
}

static double mma_cycles(tw_gpu_shape s) {
    return (double)s.tokens * s.rows * s.columns / (MULTIPLY_ADDS * s.multiprocessors);
}

/* Writing float32 partial sums and reading them back. */
static double reduction_cycles(tw_gpu_shape s, int splits) {
    return 2.0 * sizeof(float) * splits * s.tokens * s.rows / (MEMORY_BYTES * s.multiprocessors);
}

/* cuBLASLt multiplies gate and up separately. It has so many tile sizes that padding is negligible.
 */
static tw_gpu_plan plan_library(tw_gpu_shape s) {
    return (tw_gpu_plan){
        TW_KERNEL_LIBRARY,
        .first_split_row = s.rows,
        .splits = 1,
        .cycles = START + 1.04 * overlapped(mma_cycles(s), memory_cycles(s)) + EPILOGUE_START +
                  reduction_cycles(s, 1),
    };
}

static tw_gpu_plan plan_gemv(tw_gpu_shape s) {
    const int64_t passes = tw_ceil_div(s.tokens, tw_gemv_tokens(s.format)),
                  groups = tw_ceil_div(s.rows, TW_WARP_ROWS),
                  wave = tw_max(TW_GEMV_RESIDENT * s.multiprocessors / passes, 1);
    /* The warps wait for each other, so a partial K block saves only about half its share. */
    const int64_t padded_columns =
        tw_round_up(s.columns, TW_GEMV_WARPS << tw_k_tile_shift(s.format));
    const double work = (double)tw_ceil_div(groups * passes, s.multiprocessors) * TW_WARP_ROWS *
                        (double)(s.columns + padded_columns) / 2 * gemv_work(s.format);
    return (tw_gpu_plan){
        TW_KERNEL_GEMV,
        .workers = (int)tw_min(groups, tw_round_up(tw_ceil_div(groups, TW_GEMV_JOBS), wave)),
        .first_split_row = s.rows,
        .splits = 1,
        .cycles = START + overlapped(work, memory_cycles(s)),
    };
}

static int64_t wave_of(tw_gpu_shape s, int tile_tokens) {
    return (int64_t)tw_resident_tiles(tile_tokens, s.wgmma) * s.multiprocessors;
}

/* Wave quantisation: a last wave that is mostly empty takes nearly as long as a full one. */
static double waves(tw_gpu_shape s, int tile_tokens, int splits, int split_columns) {
    const int64_t wave = wave_of(s, tile_tokens),
                  tiles = tw_round_up(tw_ceil_div(s.rows, TW_TILE_ROWS),
                                      tw_tile_cluster(tile_tokens, s.wgmma)) *
                          tw_ceil_div(s.tokens, tile_tokens) * splits;
    double cycles = 0;
    for (int last = 0; last < 2 && tiles; last++) {
        const int64_t size = last ? tiles % wave : wave, count = last ? size > 0 : tiles / wave;
        const double work =
            (double)TW_TILE_ROWS * split_columns *
            tile_work(s.format, tile_tokens, s.wgmma, (int)tw_ceil_div(size, s.multiprocessors));
        cycles +=
            (double)count * (TILE_START + 8 * tile_tokens +
                             overlapped(work, memory_cycles(s) * (double)size / (double)tiles));
    }
    return cycles;
}

static int rows_in_whole_waves(tw_gpu_shape s, int tile_tokens) {
    const int64_t token_tiles = tw_ceil_div(s.tokens, tile_tokens), wave = wave_of(s, tile_tokens),
                  cluster = tw_tile_cluster(tile_tokens, s.wgmma),
                  tiles = s.rows / TW_TILE_ROWS * token_tiles / wave * wave;
    return (int)(tiles / token_tiles / cluster * cluster * TW_TILE_ROWS);
}

static tw_gpu_plan plan_tiles(tw_gpu_shape s, int tile_tokens, int first_split_row, int parts) {
    const int split_columns =
                  (int)tw_round_up(tw_ceil_div(s.columns, parts), 1 << tw_k_tile_shift(s.format)),
              splits = (int)tw_ceil_div(s.columns, split_columns);
    tw_gpu_shape whole = s, split = s;
    whole.rows = first_split_row;
    split.rows -= first_split_row;
    /* If some rows are not split, the partial sums are reduced while those are multiplied, and slow
     * them. */
    const double epilogue = whole.rows ? 1.5 * reduction_cycles(split, splits)
                                       : EPILOGUE_START + reduction_cycles(split, splits);
    return (tw_gpu_plan){
        whole.rows ? TW_KERNEL_TILES : TW_KERNEL_SPLIT_K,
        .tile_tokens = tile_tokens,
        .first_split_row = first_split_row,
        .splits = splits,
        .split_columns = split_columns,
        .cycles = START + waves(whole, tile_tokens, 1, s.columns) +
                  waves(split, tile_tokens, splits, split_columns) + epilogue,
    };
}

/* The 256-token tile has too few stages to hide DRAM's latency from the first block to read its
 * rows. */
static tw_gpu_plan plan_dense_tiles(tw_gpu_shape s, int tile_tokens) {
    const int64_t pairs = tw_ceil_div(s.tokens, 2 * tile_tokens),
                  tiles = 2 * pairs * tw_ceil_div(s.rows, TW_DENSE_ROWS);
    const double slowing = tile_tokens == 128 ? 1.05 : 1.02 + 0.05 / (double)pairs;
    const double work = (double)tw_ceil_div(tiles, s.multiprocessors) * slowing * tile_tokens *
                        TW_DENSE_ROWS * s.columns / MULTIPLY_ADDS;
    return (tw_gpu_plan){
        TW_KERNEL_TILES, .tile_tokens = tile_tokens,
        .dense = true,   .first_split_row = s.rows,
        .splits = 1,     .cycles = START + overlapped(work, memory_cycles(s)),
    };
}

static void consider(tw_gpu_plan *best, tw_gpu_plan other, tw_product_kernel wanted) {
    if ((wanted == TW_KERNEL_AUTOMATIC || wanted == other.kernel) && other.cycles < best->cycles)
        *best = other;
}

tw_gpu_plan tw_plan_gemm(tw_gpu_shape s, tw_product_kernel wanted) {
    tw_gpu_plan best = {.cycles = INFINITY};
    consider(&best, plan_gemv(s), wanted);
    const bool settled = best.kernel == TW_KERNEL_GEMV && s.tokens <= tw_gemv_tokens(s.format);
    if (s.suits_library && !settled)
        consider(&best, plan_library(s), wanted);
    for (int tile_tokens = 128; tile_tokens <= 256 && s.suits_dense && !settled; tile_tokens *= 2)
        consider(&best, plan_dense_tiles(s, tile_tokens), wanted);
    for (int tile_tokens = 32; tile_tokens && !settled;
         tile_tokens = next_tile(tile_tokens, s.wgmma)) {
        const int whole = rows_in_whole_waves(s, tile_tokens);
        consider(&best, plan_tiles(s, tile_tokens, s.rows, 1), wanted);
        for (int parts = 2; parts <= MOST_SPLITS; parts++) {
            consider(&best, plan_tiles(s, tile_tokens, 0, parts), wanted);
            if (whole && whole < s.rows)
                consider(&best, plan_tiles(s, tile_tokens, whole, parts), wanted);
        }
    }
    best.efficiency = larger(mma_cycles(s), memory_cycles(s)) / best.cycles;
    return best;
}

/* Token counts vary, so on average an expert's last tile is half empty. */
int tw_plan_expert_tile(tw_format format, double tokens, bool wgmma) {
    int best = 0;
    double least = INFINITY;
    for (int tile_tokens = 32; tile_tokens; tile_tokens = next_tile(tile_tokens, wgmma)) {
        const int together = tw_resident_tiles(tile_tokens, wgmma);
        const double cycles = larger(1, tokens / tile_tokens + 0.5) *
                              tile_work(format, tile_tokens, wgmma, together) / together;
        if (cycles < least) {
            least = cycles;
            best = tile_tokens;
        }
    }
    return best;
}
