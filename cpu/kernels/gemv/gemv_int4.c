/* The GEMV of gemv.h on int16 tokens, for grouped int4. It multiplies bytes as gemv_bytes.h does.
 * With x's scale s, and g running over each 32 columns:
 *
 *     dot += s sum_g scale_g (256 code . hi + code . lo - zero_g sum x)
 *
 * The tile is LANES / 4 adjacent rows by 1, 2 or 4 tokens. A step takes 128 columns, and transposes
 * them so that each of a row's 4 lanes is one g. A byte holds neighbouring weights, so the tokens
 * are packed with the even columns of each 8 before the odd ones. The scales and zero points of a
 * batch of rows are widened to float32 beforehand, which hides their dtype and strides.
 *
 * It is chosen on 8 lanes or more, if all the matrices are int4 and the tokens may be rounded. */
#include "cpu/kernels/gemv/gemv.h"
#include "cpu/kernels/kernels.h"

#if HAS_BYTE_LOOP
enum {
    STEP = 128,
    STEP_BYTES = STEP / 2,
    BATCH_GROUPS = 1024,
    /* Longer rows are cut into K blocks, so that a batch always has a tile. */
    K_BLOCK_GROUPS = BATCH_GROUPS / LANE_ROWS,
    K_BLOCK_STEPS = 256,
};

static int64_t int4_token_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(int16_group);
}

/* Orders the columns so that GROUPS_OF_32 has step n in its vectors from 8 n on. */
static void gemv_pack_int4(char *packed, const tw_token_rows *x, int first) {
    int16_group *group = (int16_group *)packed + first / QUANT_GROUP;
    const tw_matrix_view from = tw_view_columns(tw_token_row(x, 0), first, QUANT_GROUP);
    _Alignas(64) float staged[QUANT_GROUP], ordered[QUANT_GROUP];
    const float *plain = stage_row(staged, QUANT_GROUP, &from);
#pragma GCC unroll 1
    for (int g = 0; g < 8; g++)
        for (int eight = 0; eight < 32; eight += 8) {
            const float *own = &plain[32 * g + eight];
            const vec4 halves[] = {{own[0], own[2], own[4], own[6]},
                                   {own[1], own[3], own[5], own[7]}};
            memcpy(&ordered[LANE_COLUMN_32(g / 4 * 2, g % 4) + eight], halves, sizeof halves);
        }
    const quantiser q = find_quantiser(ordered, QUANT_GROUP, ordered);
    group->scale = q.scale;
    pack_byte_planes(group->planes, q);
}

/* A step loads four factors from `group` on, and one of these shuffles gives each lane its own.
 * Shuffle n > 0 has n lanes in the first group. Only groups of 32 put more than two in a step. */
#define FLOAT(i) 4 * (i), 4 * (i) + 1, 4 * (i) + 2, 4 * (i) + 3
#define FLOATS(a, b, c) {FLOAT(0), FLOAT(a), FLOAT(b), FLOAT(c)}
static const bytes16 lane_groups[] = {FLOATS(1, 2, 3), FLOATS(1, 1, 1), FLOATS(0, 1, 1),
                                      FLOATS(0, 0, 1), FLOATS(0, 0, 0)};

typedef struct step_groups {
    uint16_t group, shuffle;
} step_groups;

/* Some rows of a K block, with the factors of their groups as [rows][groups]. */
typedef struct batch {
    _Alignas(64) float scales[BATCH_GROUPS + LANES], zeros[BATCH_GROUPS + LANES];
    step_groups steps[K_BLOCK_STEPS];
    tw_weight_row row;
    int first_row, rows, first_column, columns, groups;
} batch;

static void find_groups(batch *b, int size) {
    b->groups = (b->first_column + b->columns - 1) / size - b->first_column / size + 1;
    int group = 0, left = size - b->first_column % size;
    for (int n = 0; n * STEP < b->columns; n++) {
        b->steps[n] =
            (step_groups){(uint16_t)group, (uint16_t)(size == 32 ? 0 : tw_min(left / 32, 4))};
        for (left -= STEP; left <= 0; left += size)
            group++;
    }
}

/* The rows of a plane's [rows][count] that must be taken apart: one, if they are contiguous. */
static int runs_in(const tw_weight_plane *plane, int rows, int count) {
    return plane->row_stride == count * plane->column_stride ? 1 : rows;
}

static void widen_factors(batch *b, const tw_weight_view *view) {
    const int group = b->first_column / view->group_columns, all = b->rows * b->groups;
    const tw_weight_plane *scales = &view->scales, *zeros = &view->zeros;
    int runs = runs_in(scales, b->rows, b->groups);
    const tw_matrix_view from = {.data = (char *)b->row.scales + group * scales->column_stride,
                                 .dtype = view->scale_dtype,
                                 .row_stride = scales->row_stride,
                                 .column_stride = scales->column_stride,
                                 .rows = runs,
                                 .columns = all / runs};
    const tw_matrix_view to = tw_dense_view(b->scales, TW_FLOAT32, all / runs, runs, all / runs);
    copy_view(&to, &from);
    if (!b->row.zeros) { /* The first batch is the largest, and the others keep its zeros. */
        for (int i = 0; b->first_row == 0 && i < all; i += LANES)
            vec_store(&b->zeros[i], vec_splat((float)tw_layout_of(TW_FORMAT_INT4).bias));
        return;
    }
    runs = runs_in(zeros, b->rows, b->groups);
    for (int run = 0, count = all / runs; run < runs; run++) {
        const char *bytes = b->row.zeros + run * zeros->row_stride + group * zeros->column_stride;
        float *floats = &b->zeros[run * count];
        int i = 0;
        for (; zeros->column_stride == 1 && i + LANES <= count; i += LANES)
            vec_store(&floats[i], __builtin_convertvector(ivec_load_bytes(bytes + i) & 0xff, vec));
        for (; i < count; i++)
            floats[i] = (uint8_t)bytes[i * zeros->column_stride];
    }
}

/* gcc deletes the call of a function that only prefetches, unless it has inlined it first. */
TW_INLINE void prefetch_plane(const char *first, const tw_weight_plane *plane, int groups) {
    const int64_t bytes = LANE_ROWS * groups * tw_min(plane->column_stride, sizeof(float));
    for (int64_t at = 0; first && runs_in(plane, LANE_ROWS, groups) == 1 && at < bytes;
         at += CACHE_LINE)
        __builtin_prefetch((const char *)((uintptr_t)first + (uintptr_t)at), 0, 3);
}

/* Prefetches the contiguous factors of the tile that is a batch after the one at row `first`. */
TW_INLINE void prefetch_factors(const gemv_args *args, const batch *b, int first) {
    const tw_weight_rows *rows = args->rows;
    const tw_weight_view *view = args->view;
    int row = b->first_row + b->rows + first;
    if (row >= rows->count) {
        if (!args->next_offset || args->next.views[0]->format != TW_FORMAT_INT4)
            return;
        row -= rows->count, rows = &args->next, view = rows->views[0];
    }
    const tw_weight_row ahead =
        tw_weight_row_at(view, TW_FORMAT_INT4, rows->expert, rows->first + row);
    prefetch_plane(ahead.scales, &view->scales, b->groups);
    prefetch_plane(ahead.zeros, &view->zeros, b->groups);
}

/* Copies the part of a step that ends each row, and pads it with zeros. */
static __attribute__((noinline)) void copy_last_step(char to[][STEP_BYTES], const batch *b,
                                                     int64_t stride, int first) {
    memset(to, 0, LANE_ROWS * sizeof *to);
    for (int r = 0; r < LANE_ROWS && first + r < b->rows; r++)
        memcpy(to[r],
               b->row.values + (first + r) * stride +
                   (b->first_column + b->columns / STEP * STEP) / 2,
               (size_t)(b->columns % STEP / 2));
}

/* Adds the dot products of step `number` of the row, whose bytes are at `rows`. */
TW_INLINE void dot_int4_step(int tokens, const gemv_args *args, unsigned number,
                             const char *const rows[], vec scales, vec zeros, vec acc[]) {
    uvec nibbles[4];
    u8_load_transposed(nibbles, rows, (const int[]){0, 16, 32, 48}, 16);
    TW_UNROLL
    for (int t = 0; t < tokens; t++) {
        const int16_group *group = packed_group(args, t, (int)(number / 2));
        const byte_planes *x = &group->planes[GROUPS_OF_32];
        byte_dot dot = {0};
        TW_UNROLL
        for (int j = 0; j < 8; j++)
            add_products(&dot, 4, j, 8, (u8vec)(nibbles[j / 2] >> j % 2 * 4 & 0x0f0f0f0f), x,
                         (int)(number % 2) * 8 + j);
        const vec sums = vec_fma(-zeros, lane_sums(x, (int)(number % 2)), finish_dot(&dot));
        acc[t] = vec_fma(sums * scales, vec_splat(group->scale), acc[t]);
    }
}

/* Adds the dot products of the tile at row `first` of a batch to the results. */
TW_INLINE void dot_int4_tile(int tokens, const gemv_args *args, const batch *b, int first) {
    const int64_t stride = args->view->values.row_stride, tile_bytes = LANE_ROWS * stride;
    const char *values[LANE_ROWS], *factors[LANE_ROWS];
    TW_UNROLL
    for (int r = 0; r < LANE_ROWS; r++) {
        const int row = (int)tw_min(first + r, b->rows - 1);
        values[r] = b->row.values + row * stride + b->first_column / 2;
        factors[r] = (const char *)&b->scales[row * b->groups];
    }
    /* A later tile is prefetched, in the order of memory or else row by row. */
    const bool is_one_stream = stride == b->columns / 2 && suits_one_stream(tile_bytes);
    const uintptr_t apart = is_one_stream ? STEP_BYTES : (uintptr_t)stride;
    const bool looks_further = is_one_stream || tile_bytes < ONE_STREAM_AHEAD / 2;
    uintptr_t ahead = ahead_of_row(args, values[0], b->first_row + first,
                                   tile_bytes + (looks_further ? ONE_STREAM_AHEAD : 0));
    _Alignas(64) char last[LANE_ROWS][STEP_BYTES];
    if (b->columns % STEP)
        copy_last_step(last, b, stride, first);
    const size_t whole = (size_t)b->columns / STEP, steps = (size_t)tw_ceil_div(b->columns, STEP);
    const unsigned first_step = (unsigned)b->first_column / STEP;
    vec acc[MAX_TOKENS] = {{0}};
    for (size_t n = 0; n < steps; n++) {
        u8vec shuffle = u8_repeat(lane_groups[b->steps[n].shuffle]);
        if (__builtin_expect(n == whole, 0)) {
            /* The factors past the end of the row are another row's, and may not be finite. */
            shuffle |= (u8vec)(vec_lane_numbers() % 4 * 32 >= b->columns % STEP);
            for (int r = 0; r < LANE_ROWS; r++)
                values[r] = last[r];
        }
        const char *own[LANE_ROWS];
        TW_UNROLL
        for (int r = 0; r < LANE_ROWS; r++) {
            __builtin_prefetch((const char *)(ahead + r * apart), 0, 3);
            own[r] = factors[r] + b->steps[n].group * sizeof(float);
        }
        ahead += is_one_stream ? LANE_ROWS * STEP_BYTES : STEP_BYTES;
        dot_int4_step(tokens, args, first_step + (unsigned)n, values,
                      (vec)u8_shuffle(u8_load_rows(own, 0), shuffle),
                      (vec)u8_shuffle(u8_load_rows(own, offsetof(batch, zeros)), shuffle), acc);
        TW_UNROLL
        for (int r = 0; r < LANE_ROWS; r++)
            values[r] += STEP_BYTES;
    }
    const ivec lanes = vec_lane_numbers() % 4;
    TW_UNROLL
    for (int t = 0; t < tokens; t++) {
        const vec pairs = acc[t] + (vec)pick_lanes((u8vec)acc[t], lanes ^ 2);
        const vec sums = pairs + (vec)pick_lanes((u8vec)pairs, lanes ^ 1);
        float *results = &args->acc[t][b->first_row + first];
        for (int r = 0; r < LANE_ROWS && first + r < b->rows; r++)
            results[r] = (b->first_column ? results[r] : 0) + sums[4 * r];
    }
}

static void gemv_int4(const gemv_args *args) {
    const tw_weight_view *view = args->view;
    const int size = view->group_columns;
    const int k_block = view->columns / size <= K_BLOCK_GROUPS
                            ? view->columns
                            : (K_BLOCK_GROUPS - 2) * size / STEP * STEP;
    batch b;
    for (b.first_column = 0; b.first_column < view->columns; b.first_column += b.columns) {
        b.columns =
            (int)tw_min(tw_min(k_block, K_BLOCK_STEPS * STEP), view->columns - b.first_column);
        find_groups(&b, size);
        for (b.first_row = 0; b.first_row < args->rows->count; b.first_row += b.rows) {
            b.rows =
                (int)tw_min(K_BLOCK_GROUPS / b.groups * LANE_ROWS, args->rows->count - b.first_row);
            b.row = tw_weight_row_at(view, TW_FORMAT_INT4, args->rows->expert,
                                     args->rows->first + b.first_row);
            widen_factors(&b, view);
            for (int first = 0; first < b.rows; first += LANE_ROWS) {
                prefetch_factors(args, &b, first);
                if (IS_TUNED && args->tokens == 1)
                    dot_int4_tile(1, args, &b, first);
                else if (IS_TUNED && args->tokens == 2)
                    dot_int4_tile(2, args, &b, first);
                else
                    dot_int4_tile(MAX_TOKENS, args, &b, first);
            }
        }
    }
}

static void gemv_int4_job(const tw_gemm_job *job, void *scratch) {
    gemv_run_job(job, scratch, gemv_int4, int4_token_bytes(job->rows.views[0]->columns));
}

const tw_gemm_kernel TW_PER_ISA(tw_gemv_int4) = {1, int4_token_bytes, gemv_pack_int4,
                                                 sizeof(gemv_scratch), gemv_int4_job};
#endif
