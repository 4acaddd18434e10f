/* Depthwise causal conv1d, for up to TW_CONV_CHANNELS channels of one sequence:
 *
 *     out[t][c] = activation(bias[c] + sum over j < W of weight[c][j] x[t - (W - 1) + j][c])
 *
 * Tensors have any float dtype, and arithmetic is float32, vectorised over channels. Weights [C][W]
 * and states [C][L] keep a channel's taps together, so they are first transposed to float32 rows
 * with a channel in each column. Tokens are taken 4 at a time across all the channels, so that
 * memory is read nearly in order.
 *
 * Width 4 on dense bfloat16 or float32 rows keeps a sliding window in registers, and everything
 * else takes convolve_rows. tw_causal_conv1d and the GDN layer both use this kernel. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/recurrent/job.h"
#include "cpu/kernels/vec_pair.h"

enum { COLUMNS = TW_CONV_CHANNELS, TOKEN_TILE = 4, ROWS_AHEAD = 16 };

typedef float row[COLUMNS];

static tw_matrix_view view_of_rows(row *rows, int count, int columns) {
    return tw_dense_view(rows, TW_FLOAT32, COLUMNS, count, columns);
}

/* A [taps][channels] view of the part's channels in the weight, or in one slot of the state
 * pool. */
static tw_matrix_view taps_of(const tw_conv_part *part, const tw_tensor *tensor, char *data) {
    const int64_t step = tw_byte_stride(tensor, tensor->rank - 2);
    return (tw_matrix_view){data + part->channel * step,
                            tensor->dtype,
                            tw_byte_stride(tensor, tensor->rank - 1),
                            step,
                            (int)tensor->shape[tensor->rank - 1],
                            part->x.columns};
}

/* Compilers vectorise these loops for a constant count. */
TW_INLINE void deinterleave(row *restrict rows, const float *restrict flat, int count,
                            int columns) {
    for (int c = 0; c < columns; c++)
        for (int j = 0; j < count; j++)
            // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): filled by vectors
            rows[j][c] = flat[c * count + j];
}

TW_INLINE void interleave(float *restrict flat, row *restrict rows, int count, int columns) {
    for (int c = 0; c < columns; c++)
        for (int j = 0; j < count; j++)
            flat[c * count + j] = rows[j][c];
}

/* Whether the layout is the usual dense [channels][3 or 4], which copy_view would transpose element
 * by element. */
static bool is_interleaved(const tw_matrix_view *taps) {
    return (taps->rows == 3 || taps->rows == 4) &&
           taps->row_stride == tw_dtype_bytes(taps->dtype) &&
           taps->column_stride == taps->rows * taps->row_stride && taps->columns % VEC_PAIR == 0;
}

/* Transposes the taps into float32 rows, padded with zeros to whole vector pairs. */
static void load_taps(row *rows, const tw_matrix_view *taps) {
    if (!is_interleaved(taps)) {
        const tw_matrix_view to =
            view_of_rows(rows, taps->rows, (int)tw_round_up(taps->columns, VEC_PAIR));
        copy_view(&to, taps);
        return;
    }
    _Alignas(64) float flat[4 * COLUMNS];
    for (int i = 0; i < taps->rows * taps->columns; i += LANES)
        vec_store(&flat[i], vec_load_as(taps->data + i * taps->row_stride, taps->dtype));
    if (taps->rows == 3)
        deinterleave(rows, flat, 3, taps->columns);
    else
        deinterleave(rows, flat, 4, taps->columns);
}

static void store_taps(const tw_matrix_view *taps, row *rows) {
    if (!is_interleaved(taps)) {
        const tw_matrix_view from = view_of_rows(rows, taps->rows, taps->columns);
        copy_view(taps, &from);
        return;
    }
    _Alignas(64) float flat[4 * COLUMNS];
    if (taps->rows == 3)
        interleave(flat, rows, 3, taps->columns);
    else
        interleave(flat, rows, 4, taps->columns);
    for (int i = 0; i < taps->rows * taps->columns; i += LANES)
        vec_store_as(taps->data + i * taps->row_stride, taps->dtype, vec_load(&flat[i]));
}

/* Loads the inputs that came before the sequence, and returns their number L. */
static int load_initial_state(row *rows, const tw_conv_part *part) {
    const tw_tensor *pool = part->conv->state;
    const int length = (int)pool->shape[2];
    if (part->sequence->initial_slot < 0 || length == 0) {
        memset(rows, 0, (size_t)length * sizeof(row));
    } else {
        const tw_matrix_view state =
            taps_of(part, pool, tw_element(pool, part->sequence->initial_slot));
        load_taps(rows, &state);
    }
    return length;
}

static void load_inputs(row *rows, const tw_conv_part *part, int first, int count) {
    const tw_matrix_view to =
        view_of_rows(rows, count, (int)tw_round_up(part->x.columns, VEC_PAIR));
    const tw_matrix_view from = tw_view_rows(part->x, first, count);
    copy_view(&to, &from);
}

/* Loads the `count` inputs before token `end`. Inputs before token 0 come from the initial state,
 * whose rows end at `state_end`. */
static void load_window(row *rows, const tw_conv_part *part, row *state_end, int end, int count) {
    const int old = (int)tw_max(count - end, 0);
    if (old)
        memcpy(rows, state_end - old, (size_t)old * sizeof(row));
    load_inputs(rows + old, part, end - (count - old), count - old);
}

typedef struct filter {
    _Alignas(64) row weights[TW_CONV_MAX_WIDTH];
    row bias, inputs[TW_CONV_MAX_WIDTH - 1 + TOKEN_TILE];
    bool silu;
} filter;

TW_INLINE vec activate(bool silu, tw_dtype dtype, vec sum) {
    return silu ? sum * vec_sigmoid_for(dtype, sum) : sum;
}

/* The general path, for any width and layout. It first copies `x` after the W - 1 earlier
 * inputs. */
static void convolve_rows(filter *f, int width, const tw_matrix_view *out,
                          const tw_matrix_view *x) {
    const int history = width - 1;
    const tw_matrix_view staged =
        view_of_rows(f->inputs + history, x->rows, (int)tw_round_up(x->columns, VEC_PAIR));
    copy_view(&staged, x);
    for (int t = 0; t < out->rows; t++)
        for (int column = 0; column < out->columns; column += VEC_PAIR) {
            vec_pair y;
            for (int i = 0; i < 2; i++) {
                const int c = column + i * LANES;
                vec sum = vec_load(&f->bias[c]);
                for (int j = 0; j < width; j++)
                    sum = vec_fma(vec_load(&f->weights[j][c]), vec_load(&f->inputs[t + j][c]), sum);
                y.half[i] = activate(f->silu, out->dtype, sum);
            }
            vec_pair_store(out, out->dtype, is_in_vec_pairs(out), t, column, y);
        }
    memmove(f->inputs, f->inputs + out->rows, (size_t)history * sizeof(row));
}

/* The path for width 4, with the window in registers. It gives the same bits as convolve_rows. Both
 * views have dense rows of whole vector pairs, and their dtypes are passed as constants. */
TW_INLINE void convolve_width4_as(filter *f, const tw_matrix_view out, tw_dtype dtype,
                                  const tw_matrix_view x, tw_dtype x_dtype) {
    const bool silu = f->silu;
    for (int column = 0; column < out.columns; column += VEC_PAIR) {
        vec_pair window[4], weights[4], bias;
        memcpy(&bias, &f->bias[column], sizeof bias);
        for (int j = 0; j < 4; j++)
            for (int i = 0; i < 2; i++) {
                weights[j].half[i] = vec_load(&f->weights[j][column + i * LANES]);
                window[j].half[i] = j < 3 ? vec_load(&f->inputs[j][column + i * LANES]) : (vec){0};
            }
        for (int t = 0; t < out.rows; t++) {
            prefetch_to_l2(&x, x_dtype, t + ROWS_AHEAD, column);
            prefetch_to_l1(&x, x_dtype, t + TOKEN_TILE, column);
            prefetch_to_l1(&out, dtype, t + TOKEN_TILE, column);
            window[3] = vec_pair_load(&x, x_dtype, true, t, column);
            vec_pair y = bias;
            TW_UNROLL
            for (int i = 0; i < 2; i++) {
                TW_UNROLL
                for (int j = 0; j < 4; j++) {
                    y.half[i] = vec_fma(weights[j].half[i], window[j].half[i], y.half[i]);
                    window[j].half[i] = window[j < 3 ? j + 1 : j].half[i];
                }
                y.half[i] = activate(silu, dtype, y.half[i]);
            }
            vec_pair_store(&out, dtype, true, t, column, y);
        }
        for (int j = 0; j < 3; j++)
            for (int i = 0; i < 2; i++)
                vec_store(&f->inputs[j][column + i * LANES], window[j].half[i]);
    }
}

void TW_PER_ISA(tw_convolve)(const tw_conv_part *part, const tw_matrix_view *out, int first) {
    const tw_conv *conv = part->conv;
    filter f;
    f.silu = conv->activation == TW_CONV_SILU;
    const tw_matrix_view weights = taps_of(part, conv->weight, conv->weight->data);
    const int width = weights.rows, history = width - 1;
    load_taps(f.weights, &weights);
    const tw_matrix bias = tw_matrix_of(conv->bias);
    const tw_matrix_view staged_bias =
        view_of_rows(&f.bias, 1, (int)tw_round_up(out->columns, VEC_PAIR));
    const tw_matrix_view given =
        !bias.data ? tw_empty_view
                   : tw_view_columns(tw_view_of(&bias, 1, part->channel + out->columns),
                                     part->channel, out->columns);
    copy_view(&staged_bias, &given);
    _Alignas(64) row state[TW_CONV_MAX_STATE];
    const int length = first < history ? load_initial_state(state, part) : 0;
    load_window(f.inputs, part, state + length, first, history);

    const bool width4 = width == 4 && is_in_vec_pairs(out) && is_in_vec_pairs(&part->x);
    for (int done = 0; done < out->rows; done += TOKEN_TILE) {
        const tw_matrix_view rows = tw_view_rows(*out, done, TOKEN_TILE);
        const tw_matrix_view x = tw_view_rows(part->x, first + done, rows.rows);
        if (width4 && x.dtype == TW_BFLOAT16 && rows.dtype == TW_BFLOAT16)
            convolve_width4_as(&f, rows, TW_BFLOAT16, x, TW_BFLOAT16);
        else if (width4 && x.dtype == TW_FLOAT32 && rows.dtype == TW_FLOAT32)
            convolve_width4_as(&f, rows, TW_FLOAT32, x, TW_FLOAT32);
        else if (TW_BF16_DOT && width4 && x.dtype == TW_FLOAT32 && rows.dtype == TW_BFLOAT16)
            convolve_width4_as(&f, rows, TW_BFLOAT16, x, TW_FLOAT32);
        else
            convolve_rows(&f, width, &rows, &x);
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
        const tw_matrix_view slot = taps_of(part, pool, tw_element(pool, at->slot));
        load_window(window, part, state + length, at->tokens, length);
        store_taps(&slot, window);
    }
}
