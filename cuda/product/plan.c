/* Times are in cycles of a multiprocessor, and the rates are measured on Hopper. */
#include "cuda/product/plan.h"

enum {
    MULTIPLY_ADDS = 2048, /* In a cycle */
    MEMORY_BYTES = 18,    /* In a cycle, when all multiprocessors read, */
    L2_BYTES = 46,        /* and from L2. */
    START = 6000,         /* Of a kernel, */
    TAIL_START = 12000,   /* and more of one that has another before it. */
    TILE_START = 1000,
    FINISH_START = 6000,
    MOST_SPLITS = 16,
};

static double larger(double a, double b) {
    return a > b ? a : b;
}

/* Memory and products overlap, but not perfectly. */
static double overlapped(double a, double b) {
    return larger(a, b) + (a + b - larger(a, b)) / 8;
}

static double weight_bytes(tw_format format) {
    return (double)tw_value_bytes(format, TW_SPLIT_STEP) / TW_SPLIT_STEP;
}

static int next_tile(int tile_tokens, bool wgmma) {
    const int next = tile_tokens * (wgmma ? 2 : 4);
    return next <= 256 ? next : 0;
}

/* For each weight of a tile, while the multiprocessor has `tiles`: the longest of the products, the
 * copies, the instructions that decode, and one warp's trip round its loop. */
static double tile_work(tw_format format, int tile_tokens, bool wgmma, int tiles) {
    const bool decodes = tw_layout_of(format).bits < 16;
    const double products = (!wgmma ? 2.5 : decodes ? 1.15 : 1.03) * tile_tokens / MULTIPLY_ADDS;
    const double token_bytes =
        2.0 * tile_tokens / TW_TILE_ROWS / tw_tile_cluster(tile_tokens, wgmma);
    const double copies = (weight_bytes(format) + token_bytes) / L2_BYTES;
    const double decoding = decodes ? 0.065 + 0.8 * (products < 0.06 ? products : 0.06) : 0;
    return larger(larger(larger(products, copies), decoding) * tiles, 0.08);
}

/* For each weight and 8 tokens. */
static double gemv_work(tw_format format) {
    const int bits = tw_layout_of(format).bits;
    return bits > 5 ? 0.057 : bits == 5 || format == TW_FORMAT_IQ4_XS ? 0.046 : 0.039;
}

static double reading(tw_gpu_shape s) {
    return weight_bytes(s.format) * s.rows * s.columns / (MEMORY_BYTES * s.multiprocessors);
}

static double multiplying(tw_gpu_shape s) {
    return (double)s.tokens * s.rows * s.columns / (MULTIPLY_ADDS * s.multiprocessors);
}

/* Writing float32 sums and reading them again. */
static double summing(tw_gpu_shape s, int splits) {
    return 2.0 * sizeof(float) * splits * s.tokens * s.rows / (MEMORY_BYTES * s.multiprocessors);
}

/* Gate and up apart. Its tiles come in so many sizes that none is much padded. */
static tw_gpu_plan plan_library(tw_gpu_shape s) {
    return (tw_gpu_plan){
        TW_KERNEL_LIBRARY,
        .splits = 1,
        .cycles =
            START + 1.04 * overlapped(multiplying(s), reading(s)) + FINISH_START + summing(s, 1),
    };
}

static tw_gpu_plan plan_gemv(tw_gpu_shape s) {
    const int64_t passes = tw_ceil_div(s.tokens, TW_GPU_GEMV_TOKENS),
                  groups = tw_ceil_div(s.rows, TW_WARP_ROWS),
                  wave = tw_max(TW_GEMV_RESIDENT * s.multiprocessors / passes, 1);
    const double work = (double)tw_ceil_div(groups * passes, s.multiprocessors) * TW_WARP_ROWS *
                        s.columns * gemv_work(s.format);
    return (tw_gpu_plan){
        TW_KERNEL_GEMV,
        .workers = (int)tw_min(groups, tw_round_up(tw_ceil_div(groups, TW_GEMV_WARPS), wave)),
        .splits = 1,
        .cycles = START + overlapped(work, reading(s)),
    };
}

/* The multiprocessors take tiles in waves, and the last one is no quicker for being mostly empty.
 */
static tw_gpu_plan plan_tiles(tw_gpu_shape s, int tile_tokens, int parts) {
    const int split_columns = (int)tw_round_up(tw_ceil_div(s.columns, parts), TW_SPLIT_STEP),
              splits = (int)tw_ceil_div(s.columns, split_columns);
    const int64_t cluster = tw_tile_cluster(tile_tokens, s.wgmma),
                  together = tw_resident_tiles(tile_tokens, s.wgmma),
                  wave = together * s.multiprocessors;
    const int64_t tiles = tw_round_up(tw_ceil_div(s.rows, TW_TILE_ROWS), cluster) *
                          tw_ceil_div(s.tokens, tile_tokens) * splits;
    const double weights = (double)TW_TILE_ROWS * tw_min(split_columns, s.columns);
    double cycles = START;
    for (int last = 0; last < 2; last++) {
        const int64_t size = last ? tiles % wave : wave, count = last ? size > 0 : tiles / wave;
        const double work = weights * tile_work(s.format, tile_tokens, s.wgmma,
                                                (int)tw_ceil_div(size, s.multiprocessors));
        cycles += (double)count * (TILE_START + 8 * tile_tokens +
                                   overlapped(work, reading(s) * (double)size / (double)tiles));
    }
    if (parts > 1) /* A tail is finished while the other rows are multiplied. */
        cycles += s.is_tail ? summing(s, splits) / 4 : FINISH_START + summing(s, splits);
    return (tw_gpu_plan){
        parts > 1 ? TW_KERNEL_SPLIT_K : TW_KERNEL_TILES,
        .tile_tokens = tile_tokens,
        .splits = splits,
        .split_columns = split_columns,
        .cycles = cycles,
    };
}

static void consider(tw_gpu_plan *best, tw_gpu_plan other, tw_product_kernel wanted) {
    if ((wanted == TW_KERNEL_AUTOMATIC || wanted == other.kernel) && other.cycles < best->cycles)
        *best = other;
}

static tw_gpu_plan plan_any_tiles(tw_gpu_shape s, tw_product_kernel wanted) {
    tw_gpu_plan best = {.cycles = INFINITY};
    for (int tile_tokens = 32; tile_tokens; tile_tokens = next_tile(tile_tokens, s.wgmma))
        for (int parts = 1; parts <= MOST_SPLITS; parts++)
            consider(&best, plan_tiles(s, tile_tokens, parts), wanted);
    return best;
}

tw_gpu_plan tw_plan_tail(tw_gpu_shape s, tw_product_kernel wanted) {
    s.is_tail = true;
    return plan_any_tiles(s, wanted);
}

/* The rows that make whole waves, and then the others. */
static tw_gpu_plan plan_with_tail(tw_gpu_shape s, int tile_tokens, tw_product_kernel wanted) {
    const int64_t token_tiles = tw_ceil_div(s.tokens, tile_tokens),
                  cluster = tw_tile_cluster(tile_tokens, s.wgmma),
                  wave = (int64_t)tw_resident_tiles(tile_tokens, s.wgmma) * s.multiprocessors,
                  waves = tw_ceil_div(s.rows, TW_TILE_ROWS) * token_tiles / wave;
    tw_gpu_shape head = s, tail = s;
    head.rows = (int)(waves * wave / token_tiles / cluster * cluster * TW_TILE_ROWS);
    tail.rows -= head.rows;
    if (!head.rows || tail.rows <= 0)
        return (tw_gpu_plan){.cycles = INFINITY};
    tw_gpu_plan plan = plan_tiles(head, tile_tokens, 1);
    plan.tail_rows = tail.rows;
    plan.cycles += tw_plan_tail(tail, wanted).cycles + TAIL_START;
    return plan;
}

tw_gpu_plan tw_plan_product(tw_gpu_shape s, tw_product_kernel wanted) {
    tw_gpu_plan best = {.cycles = INFINITY};
    consider(&best, plan_gemv(s), wanted);
    if (wanted != TW_KERNEL_GEMV &&
        (best.kernel != TW_KERNEL_GEMV || s.tokens > TW_GPU_GEMV_TOKENS)) {
        consider(&best, plan_any_tiles(s, wanted), wanted);
        if (s.suits_library)
            consider(&best, plan_library(s), wanted);
        for (int tile_tokens = 32; tile_tokens; tile_tokens = next_tile(tile_tokens, s.wgmma))
            consider(&best, plan_with_tail(s, tile_tokens, wanted), wanted);
    }
    best.efficiency = larger(multiplying(s), reading(s)) / best.cycles;
    return best;
}

/* Counts scatter, so on average an expert's last tile is half empty. */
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
