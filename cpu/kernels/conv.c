/* The causal convolution of some channels of one sequence.
 *
 * Weights and states are stored with a channel's few values together, so they are turned into rows
 * of float32 with one channel in each column. Inputs are copied below the history in such rows, a
 * batch at a time, and every output is then W rows times W rows. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/runs.h"

enum { COLUMNS = TW_CONV_CHANNELS, BATCH = 16 };

typedef float row[COLUMNS];

static tw_block block_of(row *rows, int count, int columns) {
    return tw_dense_block(rows, TW_FLOAT32, COLUMNS, count, columns);
}

/* The part's [taps][channels] of a weight, or of one slot of the pool. */
static tw_block taps_of(const tw_conv_part *part, const tw_tensor *tensor, char *data) {
    const int64_t step = tw_byte_stride(tensor, tensor->rank - 2);
    return (tw_block){data + part->channel * step,
                      tensor->dtype,
                      tw_byte_stride(tensor, tensor->rank - 1),
                      step,
                      (int)tensor->shape[tensor->rank - 1],
                      part->x.columns};
}

/* Compilers vectorise these loops for a constant count. */
TW_INLINE void unzip(row *restrict rows, const float *restrict flat, int count, int columns) {
    for (int c = 0; c < columns; c++)
        for (int j = 0; j < count; j++)
            // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): filled by vectors
            rows[j][c] = flat[c * count + j];
}

TW_INLINE void zip(float *restrict flat, row *restrict rows, int count, int columns) {
    for (int c = 0; c < columns; c++)
        for (int j = 0; j < count; j++)
            flat[c * count + j] = rows[j][c];
}

/* The usual layouts, for which copy_block would go element by element. */
static bool is_zipped(const tw_block *taps) {
    return (taps->rows == 3 || taps->rows == 4) &&
           taps->row_stride == tw_dtype_bytes(taps->dtype) &&
           taps->column_stride == taps->rows * taps->row_stride && taps->columns % RUN == 0;
}

/* Pads the rows with zeros to whole runs. */
static void load_taps(row *rows, const tw_block *taps) {
    if (!is_zipped(taps)) {
        const tw_block to = block_of(rows, taps->rows, (int)tw_round_up(taps->columns, RUN));
        copy_block(&to, taps);
        return;
    }
    _Alignas(64) float flat[4 * COLUMNS];
    for (int i = 0; i < taps->rows * taps->columns; i += LANES)
        vec_store(&flat[i], vec_load_as(taps->data + i * taps->row_stride, taps->dtype));
    if (taps->rows == 3)
        unzip(rows, flat, 3, taps->columns);
    else
        unzip(rows, flat, 4, taps->columns);
}

static void store_taps(const tw_block *taps, row *rows) {
    if (!is_zipped(taps)) {
        const tw_block from = block_of(rows, taps->rows, taps->columns);
        copy_block(taps, &from);
        return;
    }
    _Alignas(64) float flat[4 * COLUMNS];
    if (taps->rows == 3)
        zip(flat, rows, 3, taps->columns);
    else
        zip(flat, rows, 4, taps->columns);
    for (int i = 0; i < taps->rows * taps->columns; i += LANES)
        vec_store_as(taps->data + i * taps->row_stride, taps->dtype, vec_load(&flat[i]));
}

/* Returns its length. */
static int load_initial_state(row *rows, const tw_conv_part *part) {
    const tw_tensor *pool = part->conv->state;
    const int length = (int)pool->shape[2];
    if (part->sequence->initial_slot < 0 || length == 0) {
        memset(rows, 0, (size_t)length * sizeof(row));
    } else {
        const tw_block state = taps_of(part, pool, tw_element(pool, part->sequence->initial_slot));
        load_taps(rows, &state);
    }
    return length;
}

static void load_inputs(row *rows, const tw_conv_part *part, int first, int count) {
    const tw_block to = block_of(rows, count, (int)tw_round_up(part->x.columns, RUN));
    const tw_block from = tw_block_rows(part->x, first, count);
    copy_block(&to, &from);
}

/* The `count` inputs before token `end`. Those before token 0 lie before `state_end`. */
static void load_window(row *rows, const tw_conv_part *part, row *state_end, int end, int count) {
    const int old = (int)tw_max(count - end, 0);
    if (old)
        memcpy(rows, state_end - old, (size_t)old * sizeof(row));
    load_inputs(rows + old, part, end - (count - old), count - old);
}

typedef struct filter {
    _Alignas(64) row weights[TW_CONV_MAX_WIDTH];
    row bias, inputs[TW_CONV_MAX_WIDTH - 1 + BATCH];
    bool silu;
} filter;

/* With a `dtype`, `out` has it and is in runs. `next` is prefetched. */
TW_INLINE void filter_as(const filter *f, int width, const tw_block out, tw_dtype dtype,
                         const tw_block next) {
    const bool silu = f->silu;
    for (int t = 0; t < out.rows; t++)
        for (int column = 0; column < out.columns; column += RUN) {
            if (t < next.rows)
                prefetch_run(&next, dtype ? dtype : next.dtype, t, column);
            run y;
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                const int c = column + i * LANES;
                vec sum = vec_load(&f->bias[c]);
                for (int j = 0; j < width; j++)
                    sum = vec_fma(vec_load(&f->weights[j][c]), vec_load(&f->inputs[t + j][c]), sum);
                y.half[i] = silu ? sum * vec_quick_sigmoid(sum) : sum;
            }
            run_store(&out, dtype ? dtype : out.dtype, dtype || is_in_runs(&out), t, column, y);
        }
}

void TW_PER_ISA(tw_convolve)(const tw_conv_part *part, const tw_block *out, int first) {
    const tw_conv *conv = part->conv;
    filter f;
    f.silu = conv->activation == TW_CONV_SILU;
    const tw_block weights = taps_of(part, conv->weight, conv->weight->data);
    const int width = weights.rows, history = width - 1;
    load_taps(f.weights, &weights);
    const tw_matrix bias = tw_matrix_of(conv->bias);
    const tw_block ours = block_of(&f.bias, 1, (int)tw_round_up(out->columns, RUN));
    const tw_block given =
        !bias.data ? tw_empty_block
                   : tw_block_columns(tw_matrix_block(&bias, 1, part->channel + out->columns),
                                      part->channel, out->columns);
    copy_block(&ours, &given);
    _Alignas(64) row state[TW_CONV_MAX_STATE];
    const int length = first < history ? load_initial_state(state, part) : 0;
    load_window(f.inputs, part, state + length, first, history);

    for (int done = 0; done < out->rows;) {
        const tw_block rows = tw_block_rows(*out, done, BATCH);
        if (done)
            memmove(f.inputs, f.inputs + BATCH, (size_t)history * sizeof(row));
        load_inputs(f.inputs + history, part, first + done, rows.rows);
        done += rows.rows;
        const tw_block next = tw_block_rows(part->x, first + done, BATCH);
        if (width == 4 && is_in_runs(out) && out->dtype == TW_BFLOAT16)
            filter_as(&f, 4, rows, TW_BFLOAT16, next);
        else if (width == 4 && is_in_runs(out) && out->dtype == TW_FLOAT32)
            filter_as(&f, 4, rows, TW_FLOAT32, next);
        else
            filter_as(&f, width, rows, TW_DTYPE_NONE, next);
    }
}

void TW_PER_ISA(tw_save_windows)(const tw_conv_part *part) {
    const tw_tensor *pool = part->conv->state;
    const tw_sequence *sequence = part->sequence;
    const int length = (int)pool->shape[2];
    _Alignas(64) row state[TW_CONV_MAX_STATE], window[TW_CONV_MAX_STATE];
    if (sequence->checkpoints[0].tokens < length)
        load_initial_state(state, part);
    for (int i = 0; i < sequence->checkpoint_count && length > 0; i++) {
        const tw_checkpoint *at = &sequence->checkpoints[i];
        const tw_block slot = taps_of(part, pool, tw_element(pool, at->slot));
        load_window(window, part, state + length, at->tokens, length);
        store_taps(&slot, window);
    }
}
