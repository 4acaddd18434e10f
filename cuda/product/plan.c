/* Times are in cycles of a multiprocessor, and the rates are Hopper's. */
#include "cuda/product/plan.h"

enum {
    MULTIPLY_ADDS = 2048, /* In a cycle */
    SHARED_BYTES = 18,    /* From memory in a cycle, when all multiprocessors read, */
    LONE_BYTES = 32,      /* and when few do. */
    TILE_START = 5000,
    GEMV_START = 10000, /* With packing */
    LAUNCH = 4000,
    FINISH_START = 6000,
    MOST_SPLITS = 16,
};

static double larger(double a, double b) {
    return a > b ? a : b;
}

static double weight_bytes(tw_format format) {
    return (double)tw_value_bytes(format, TW_SPLIT_STEP) / TW_SPLIT_STEP;
}

static bool is_decoded(tw_format format) {
    return tw_layout_of(format).bits < 16;
}

static int next_tile(int tile_tokens, bool wgmma) {
    const int next = tile_tokens * (wgmma ? 2 : 4);
    return next <= 256 ? next : 0;
}

/* For each weight of a tile, while the multiprocessor has `tiles`. As measured, that is the longest
 * of the products, the instructions that make their operands, and one warp's trip round its loop.
 */
static double tile_work(int tile_tokens, bool wgmma, int tiles) {
    const double products = (wgmma ? 1.05 : 2.5) * tile_tokens / MULTIPLY_ADDS;
    return larger(larger(products, 0.1) * tiles, 0.125);
}

static double reading(tw_gpu_shape s) {
    return weight_bytes(s.format) * s.rows * s.columns / (SHARED_BYTES * s.multiprocessors);
}

static tw_gpu_plan plan_gemv(tw_gpu_shape s) {
    const int64_t passes = tw_ceil_div(s.tokens, TW_GPU_GEMV_TOKENS),
                  blocks = tw_ceil_div(s.rows, TW_WARP_ROWS) * passes;
    const int64_t groups = tw_ceil_div(s.rows, TW_WARP_ROWS),
                  wave = tw_max(TW_GEMV_RESIDENT * s.multiprocessors / passes, 1);
    const double work =
        (double)tw_ceil_div(blocks, s.multiprocessors) * TW_WARP_ROWS * s.columns *
        larger(is_decoded(s.format) ? 0.075 : 0, weight_bytes(s.format) / LONE_BYTES);
    return (tw_gpu_plan){
        TW_KERNEL_GEMV,
        .workers = (int)tw_min(groups, tw_round_up(tw_ceil_div(groups, TW_GEMV_WARPS), wave)),
        .splits = 1,
        .cycles = GEMV_START + larger(work, reading(s)),
    };
}

/* The multiprocessors take tiles in waves, so the last wave costs as much however empty it is. */
static tw_gpu_plan plan_tiles(tw_gpu_shape s, int tile_tokens, int parts) {
    const int split_columns = (int)tw_round_up(tw_ceil_div(s.columns, parts), TW_SPLIT_STEP),
              splits = (int)tw_ceil_div(s.columns, split_columns);
    const int64_t tiles =
        tw_ceil_div(s.rows, TW_TILE_ROWS) * tw_ceil_div(s.tokens, tile_tokens) * splits;
    const int64_t each = tw_ceil_div(tiles, s.multiprocessors),
                  together = tw_resident_tiles(tile_tokens, s.wgmma);
    double working = 0;
    for (int64_t wave = 1; wave <= together; wave++) { /* Whole waves, and what they leave. */
        const int64_t count = wave == together ? each / together : each % together == wave;
        working += (double)count * (TILE_START + (double)TW_TILE_ROWS * split_columns *
                                                     tile_work(tile_tokens, s.wgmma, (int)wave));
    }
    const double summing = FINISH_START + 2.0 * sizeof(float) * splits * s.tokens * s.rows /
                                              (SHARED_BYTES * s.multiprocessors);
    return (tw_gpu_plan){
        parts > 1 ? TW_KERNEL_SPLIT_K : TW_KERNEL_TILES,
        .tile_tokens = tile_tokens,
        .splits = splits,
        .split_columns = split_columns,
        .cycles = larger(working, TILE_START + reading(s)) + (parts > 1 ? summing : 0),
    };
}

static void consider(tw_gpu_plan *best, tw_gpu_plan other, tw_product_kernel wanted) {
    if ((wanted == TW_KERNEL_AUTOMATIC || wanted == other.kernel) && other.cycles < best->cycles)
        *best = other;
}

tw_gpu_plan tw_plan_tail(tw_gpu_shape s, tw_product_kernel wanted) {
    tw_gpu_plan best = {.cycles = INFINITY};
    for (int tile_tokens = 32; tile_tokens; tile_tokens = next_tile(tile_tokens, s.wgmma))
        for (int parts = 1; parts <= MOST_SPLITS; parts++)
            consider(&best, plan_tiles(s, tile_tokens, parts), wanted);
    return best;
}

/* The rows that make whole waves, and then the others. */
static tw_gpu_plan plan_with_tail(tw_gpu_shape s, int tile_tokens, tw_product_kernel wanted) {
    const int64_t token_tiles = tw_ceil_div(s.tokens, tile_tokens),
                  waves = tw_ceil_div(s.rows, TW_TILE_ROWS) * token_tiles / s.multiprocessors;
    tw_gpu_shape head = s, tail = s;
    head.rows = (int)(waves * s.multiprocessors / token_tiles / 2 * 2 * TW_TILE_ROWS);
    tail.rows -= head.rows;
    if (!head.rows || tail.rows <= 0)
        return (tw_gpu_plan){.cycles = INFINITY};
    tw_gpu_plan plan = plan_tiles(head, tile_tokens, 1);
    plan.tail_rows = tail.rows;
    plan.cycles += LAUNCH + tw_plan_tail(tail, wanted).cycles;
    return plan;
}

tw_gpu_plan tw_plan_product(tw_gpu_shape s, tw_product_kernel wanted) {
    tw_gpu_plan best = {.cycles = INFINITY};
    consider(&best, plan_gemv(s), wanted);
    if (best.kernel != TW_KERNEL_GEMV || s.tokens > TW_GPU_GEMV_TOKENS) {
        consider(&best, tw_plan_tail(s, wanted), wanted);
        for (int tile_tokens = 128; tile_tokens && wanted != TW_KERNEL_GEMV;
             tile_tokens = next_tile(tile_tokens, s.wgmma))
            consider(&best, plan_with_tail(s, tile_tokens, wanted), wanted);
    }
    const double products =
        (double)s.tokens * s.rows * s.columns / (MULTIPLY_ADDS * s.multiprocessors);
    best.efficiency = larger(products, reading(s)) / best.cycles;
    return best;
}

/* Counts scatter, so on average an expert's last tile is half empty. */
int tw_plan_expert_tile(double tokens, bool wgmma) {
    int best = 0;
    double least = INFINITY;
    for (int tile_tokens = 32; tile_tokens; tile_tokens = next_tile(tile_tokens, wgmma)) {
        const int together = tw_resident_tiles(tile_tokens, wgmma);
        const double cycles = larger(1, tokens / tile_tokens + 0.5) *
                              tile_work(tile_tokens, wgmma, together) / together;
        if (cycles < least) {
            least = cycles;
            best = tile_tokens;
        }
    }
    return best;
}
