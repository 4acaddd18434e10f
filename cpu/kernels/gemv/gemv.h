/* The GEMV of linear, GLU and MoE: out [T][N] = epilogue(x [T][K] W^T), for W in any format. It is
 * memory-bound, and is chosen for few tokens, as in decoding (cpu/ops/gemm/gemm.c).
 *
 * Weights are read as they are stored, row-major, and are dequantised in registers. A register tile
 * is 2 or 4 rows by 1, 2 or 4 tokens, with a vector of float32 accumulators along K for each pair,
 * or in gemv_bytes.h 4 lanes of one. More tokens take further passes over the weights. There are
 * five kernels:
 *
 *     tw_gemv         float32 x, dequantised weights and FMA; any format (gemv.c)
 *     tw_gemv_int16   int16 x and the integers of GGUF blocks (gemv_int16.c)
 *     tw_gemv_int8    the same with int8 x, if the context allows it (gemv_int8.c)
 *     tw_gemv_grid    int16 x and the grid types, with a loop of its own (gemv_grid.c)
 *     tw_gemv_int4    int16 x and grouped int4, likewise (gemv_int4.c)
 *
 * A job's rows are cut into 2 or 4 bands, and a tile takes one row from each. Every band is then a
 * sequential stream, which keeps more memory requests in flight, and the rows share the loads of x.
 * Where one stream is faster (suits_one_stream), a tile takes adjacent rows. */
#pragma once

#include "cpu/kernels/gemv/gemv_int16.h"

/* Adds the dot products of the block at column `first` of each row to `acc`. */
TW_INLINE void dot_float_block(tw_format format, gemv_tile tile, const gemv_args *args,
                               const tw_weight_row rows[], int first,
                               vec acc[MAX_TOKENS][MAX_ROWS]) {
    /* Where one scale covers a whole block of e4m3, it is applied to the block's partial sums. */
    const tw_format_layout layout = tw_layout_of(format);
    const bool scales_last =
        layout.values == TW_FLOAT8_E4M3 &&
        (layout.scales == TW_DTYPE_NONE || layout.block_columns == block_columns(format));
    group_factors groups[MAX_ROWS];
    weight_block blocks[MAX_ROWS];
    vec scales[MAX_ROWS], partial[MAX_TOKENS][MAX_ROWS] = {{{0}}};
    vec(*to)[MAX_ROWS] = scales_last ? partial : acc;
    TW_UNROLL
    for (int r = 0; r < tile.rows; r++) {
        unpack_group_scales(format, rows[r], first, &groups[r]);
        blocks[r] = open_block(format, args->view, rows[r], first);
        prefetch_columns(format, tile, blocks[r].values, block_columns(format));
        scales[r] = blocks[r].scales[0];
        if (scales_last)
            blocks[r].scales[0] = blocks[r].scales[1] = vec_splat(1);
    }
    UNROLL_VEC_PAIRS
    for (int column = 0; column < block_columns(format); column += VEC_PAIR) {
        /* Hiding the pointer makes gcc reload a plane of high bits where it would spill it. */
        TW_UNROLL
        for (int r = 0; r < tile.rows; r++)
            if (VEC_REGISTERS == 16 && layout.high.bits)
                __asm__("" : "+r"(blocks[r].values));
        vec_pair w[MAX_ROWS];
        TW_UNROLL
        for (int r = 0; r < tile.rows; r++)
            w[r] = dequant_vec_pair(format, &blocks[r], &groups[r], column);
        TW_UNROLL
        for (int i = 0; i < 2 * tile.tokens; i++) {
            const int half = i / tile.tokens, t = i % tile.tokens;
            const vec x = vec_load((const float *)args->x[t] + first + column + half * LANES);
            TW_UNROLL
            for (int r = 0; r < tile.rows; r++)
                to[t][r] = vec_fma(w[r].half[half], x, to[t][r]);
        }
    }
    TW_UNROLL
    for (int i = 0; i < scales_last * tile.tokens * tile.rows; i++) {
        const int t = i / tile.rows, r = i % tile.rows;
        acc[t][r] = vec_fma(partial[t][r], scales[r], acc[t][r]);
    }
}

/* The tile's height: the rows in a vector of bytes, or else the most that leave enough registers
 * for dequantising. */
TW_INLINE int rows_at_once(tw_format format, bool int16, int tokens) {
    if (int16 && multiplies_bytes(format))
        return LANES / 4;
    const tw_format_layout layout = tw_layout_of(format);
    const int registers = layout.values == TW_FLOAT8_E4M3 && TW_BYTE_LOOKUP ? 16 : VEC_REGISTERS;
    const bool wide = int16 ? registers == 32 && tokens == 1
                            : !layout.block_bytes && 2 * MAX_ROWS * tokens <= registers;
    return wide && IS_TUNED ? MAX_ROWS : 2;
}

/* The rows must have a whole block of columns. */
TW_INLINE void gemv_rows(tw_format format, bool int16, int tokens, const gemv_args *given) {
    const gemv_args args = *given;
    const tw_weight_rows all = *args.rows;
    const int at_once = rows_at_once(format, int16, tokens);
    const int tiles = (int)tw_ceil_div(all.count, at_once), columns = vector_columns(args.view);
    if (columns < block_columns(format))
        __builtin_unreachable();
    const int64_t stride = args.view->values.row_stride;
    const bool takes_bytes = int16 && multiplies_bytes(format);
    const bool is_one_stream = takes_bytes && all.count % at_once == 0 &&
                               stride == tw_value_bytes(format, columns) &&
                               suits_one_stream(at_once * stride);
    /* The first tile's rows, and the rows from one tile to the next. Bands may overlap. */
    int starts[MAX_ROWS];
    const char *values[MAX_ROWS];
    TW_UNROLL
    for (int r = 0; r < at_once; r++) {
        starts[r] = is_one_stream ? r : (int)tw_min(r * tiles, all.count - tiles);
        values[r] = tw_weight_row_at(args.view, format, all.expert, all.first + starts[r]).values;
    }
    const int advance = is_one_stream ? at_once : 1;
    const int64_t step = advance * stride;
    const int64_t ahead = is_one_stream ? step + ONE_STREAM_AHEAD : bytes_ahead(int16, at_once);
    const int64_t to_next = args.next_offset ? args.next_offset - tiles * step : 0;
    for (int page = 0; page <= PAGES_AHEAD && is_one_stream && args.next_offset; page++)
        touch_page((uintptr_t)values[0] + (uintptr_t)args.next_offset, page);
    for (int i = 0; i < tiles; i++) {
        /* Past the end of its band, a row prefetches the same band of the next rows. The loop on
         * bytes finds the very column, and the others the nearest tile. */
        const bool is_ending = !takes_bytes && (tiles - i) * step <= ahead + step / 2;
        const gemv_tile tile = {at_once,
                                tokens,
                                ahead + (is_ending ? to_next : 0),
                                is_one_stream,
                                (uintptr_t)values[0] + (uintptr_t)(tiles * step),
                                to_next};
        tw_weight_row rows[MAX_ROWS];
        TW_UNROLL
        for (int r = 0; r < tile.rows; r++) {
            rows[r] = tw_weight_row_at(args.view, format, all.expert,
                                       all.first + starts[r] + i * advance);
            rows[r].values = values[r] + i * step; /* The same, in fewer instructions. */
        }
        float results[MAX_TOKENS][MAX_ROWS];
        if (int16) {
            dot_int16_rows(format, tile, &args, rows, columns, results);
        } else {
            vec acc[MAX_TOKENS][MAX_ROWS] = {{{0}}};
            for (int first = 0; first < columns; first += block_columns(format))
                dot_float_block(format, tile, &args, rows, first, acc);
            sum_tile(tile, acc, results);
        }
        TW_UNROLL
        for (int n = 0; n < tokens * tile.rows; n++) {
            const int t = n / tile.rows, r = n % tile.rows;
            args.acc[t][starts[r] + i * advance] = results[t][r];
        }
    }
}

TW_INLINE void gemv_for_tokens(tw_format format, bool int16, const gemv_args *args) {
    if (IS_TUNED && args->tokens == 1)
        gemv_rows(format, int16, 1, args);
    else if (IS_TUNED && args->tokens == 2)
        gemv_rows(format, int16, 2, args);
    else
        gemv_rows(format, int16, MAX_TOKENS, args);
}

typedef float gemv_scratch[2][MAX_TOKENS][TW_JOB_ROWS];

static inline uintptr_t first_address(const tw_weight_view *view, const tw_weight_rows *rows) {
    return (uintptr_t)view->values.data + (uintptr_t)(rows->expert * view->values.expert_stride) +
           (uintptr_t)((view->first_row + rows->first) * view->values.row_stride);
}

/* Finds the rows that follow one of a job's matrices. Rows of another shape would be cut into other
 * bands, and are left out. */
static inline void find_next_rows(gemv_args *args, const tw_gemm_job *job, int matrix) {
    const bool is_last = matrix + 1 == tw_matrices_in(&job->rows);
    const tw_weight_rows *rows = &job->rows, *next = is_last ? &job->next : rows;
    const tw_weight_view *from = rows->views[matrix], *to = next->views[is_last ? 0 : 1];
    const bool is_alike =
        to && next->count == rows->count && to->values.row_stride == from->values.row_stride;
    args->next_offset =
        is_alike ? (int64_t)(first_address(to, next) - first_address(from, rows)) : 0;
    args->next = (tw_weight_rows){{to}, next->expert, next->first, next->count};
}

static inline void gemv_run_job(const tw_gemm_job *job, gemv_scratch acc,
                                void (*gemv)(const gemv_args *), int64_t token_bytes) {
    for (int first = 0; first < job->out.count; first += MAX_TOKENS) {
        gemv_args args = {.rows = &job->rows,
                          .tokens = (int)tw_min(MAX_TOKENS, job->out.count - first)};
        for (int t = 0; t < MAX_TOKENS; t++)
            args.x[t] = job->packed + (first + tw_min(t, args.tokens - 1)) * token_bytes;
        for (int matrix = 0; matrix < 2 && job->rows.views[matrix]; matrix++) {
            args.view = job->rows.views[matrix];
            find_next_rows(&args, job, matrix);
            args.acc = acc[matrix];
            gemv(&args);
        }
        gemv_epilogue(job, &(tw_accumulators){
                               {acc[0][0], acc[1][0]}, first, args.tokens, 0, job->rows.count});
    }
}
