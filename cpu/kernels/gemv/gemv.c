/* The GEMV of gemv.h on float32 tokens, for weights in any format and layout. */
#include "cpu/kernels/gemv/gemv.h"

#include "cpu/kernels/dequant/tail.h"

/* An odd number of cache lines per token keeps the tokens in different cache sets. */
static int64_t float_token_bytes(int columns) {
    return (tw_ceil_div(columns * (int64_t)sizeof(float), CACHE_LINE) | 1) * CACHE_LINE;
}

static void gemv_pack_float(char *packed, const tw_token_rows *x, int first) {
    const tw_matrix_view from = tw_view_columns(tw_token_row(x, 0), first, TW_PACK_COLUMNS);
    const tw_matrix_view to = tw_dense_view((float *)packed + first, TW_FLOAT32, 0, 1,
                                            (int)tw_round_up(from.columns, LANES));
    copy_view(&to, &from);
}

/* Adds the dot products of the columns past vector_columns. */
static void add_tails(const gemv_args *args) {
    const int first = vector_columns(args->view);
    for (int i = 0; i < args->rows->count && first < args->view->columns; i++) {
        const tw_weight_row row = tw_weight_row_at(args->view, args->view->format,
                                                   args->rows->expert, args->rows->first + i);
        vec acc[MAX_TOKENS] = {{0}};
        for (int column = first; column < args->view->columns; column += TAIL_COLUMNS) {
            float weights[TAIL_COLUMNS];
            dequant_tail(weights, args->view, row, column);
            for (int k = 0; k < tw_min(TAIL_COLUMNS, args->view->columns - column); k += LANES)
                for (int t = 0; t < MAX_TOKENS; t++)
                    acc[t] = vec_fma(vec_load(&weights[k]),
                                     vec_load((const float *)args->x[t] + column + k), acc[t]);
        }
        const vec4 four = vec_sum_four(acc);
        for (int t = 0; t < args->tokens; t++)
            args->acc[t][i] += four[t];
    }
}

static void gemv_float(const gemv_args *args) {
    if (vector_columns(args->view) == 0) {
        for (int t = 0; t < args->tokens; t++)
            memset(args->acc[t], 0, args->rows->count * sizeof(float));
    } else if (tw_layout_of(args->view->format).cpu == TW_CPU_INT16) {
        /* These formats seldom take the float loop, so one instance serves any token count. */
        WITH_FORMAT(INT16_CASES, args->view->format, gemv_rows, false, MAX_TOKENS, args)
    } else {
        WITH_FORMAT(FLOAT_CASES, args->view->format, gemv_for_tokens, false, args)
    }
    add_tails(args);
}

static void gemv_float_job(const tw_gemm_job *job, void *scratch) {
    gemv_run_job(job, scratch, gemv_float, float_token_bytes(job->rows.views[0]->columns));
}

const tw_gemm_kernel TW_PER_ISA(tw_gemv) = {1, float_token_bytes, gemv_pack_float,
                                            sizeof(gemv_scratch), gemv_float_job};
