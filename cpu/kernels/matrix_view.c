/* Copies matrix views between dtypes and layouts. Whole vectors move along whichever axis is dense,
 * and are transposed in registers if the two sides disagree. The tails move element by element, so
 * nothing outside either view is touched. */
#include "cpu/kernels/matrix_view.h"

#include "common/integers.h"

typedef struct extent {
    int rows, columns;
} extent;

TW_INLINE void convert_rows_as(const tw_matrix_view to, tw_dtype to_dtype,
                               const tw_matrix_view from, tw_dtype from_dtype, extent done) {
    for (int row = 0; row < done.rows; row++)
        for (int column = 0; column < done.columns; column += LANES)
            vec_store_as(tw_view_at(&to, row, column), to_dtype,
                         vec_load_as(tw_view_at(&from, row, column), from_dtype));
}

/* Both sides have dense rows. Returns the top-left corner that it copied, as copy_transposing
 * does. */
static extent copy_rows(const tw_matrix_view to, const tw_matrix_view from, extent all) {
    const int per_vector = (int)(sizeof(vec) / (size_t)to.column_stride);
    if (to.dtype == from.dtype && all.columns % per_vector == 0) {
        const int64_t bytes = all.columns * to.column_stride;
        for (int row = 0; row < all.rows; row++)
            for (int64_t i = 0; i < bytes; i += sizeof(vec))
                vec_store(tw_view_at(&to, row, 0) + i, vec_load(tw_view_at(&from, row, 0) + i));
        return all;
    }
    const extent done = {all.rows, all.columns / LANES * LANES};
    if (to.dtype == TW_FLOAT32 && from.dtype == TW_BFLOAT16)
        convert_rows_as(to, TW_FLOAT32, from, TW_BFLOAT16, done);
    else if (to.dtype == TW_BFLOAT16 && from.dtype == TW_FLOAT32)
        convert_rows_as(to, TW_BFLOAT16, from, TW_FLOAT32, done);
    else
        convert_rows_as(to, to.dtype, from, from.dtype, done);
    return done;
}

/* `to` has dense rows and `from` dense columns. */
TW_INLINE extent copy_transposing_as(const tw_matrix_view to, tw_dtype to_dtype,
                                     const tw_matrix_view from, tw_dtype from_dtype, extent all) {
    const extent done = {all.rows / LANES * LANES, all.columns / LANES * LANES};
    for (int column = 0; column < done.columns; column += LANES)
        for (int row = 0; row < done.rows; row += LANES) {
            vec square[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = vec_load_as(tw_view_at(&from, row, column + i), from_dtype);
            vec_transpose(square);
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                vec_store_as(tw_view_at(&to, row + i, column), to_dtype, square[i]);
        }
    return done;
}

static extent copy_transposing(const tw_matrix_view to, const tw_matrix_view from, extent all) {
    /* Recurrent states take these two paths, which is why they are specialised. */
    if (to.dtype == TW_FLOAT32 && from.dtype == TW_FLOAT32)
        return copy_transposing_as(to, TW_FLOAT32, from, TW_FLOAT32, all);
    if (to.dtype == TW_FLOAT32 && from.dtype == TW_BFLOAT16)
        return copy_transposing_as(to, TW_FLOAT32, from, TW_BFLOAT16, all);
    return copy_transposing_as(to, to.dtype, from, from.dtype, all);
}

static void copy_elements(const tw_matrix_view to, const tw_matrix_view from, extent done,
                          extent all) {
    for (int row = done.columns == all.columns ? done.rows : 0; row < all.rows; row++)
        for (int column = row < done.rows ? done.columns : 0; column < all.columns; column++)
            tw_store_float(tw_view_at(&to, row, column), to.dtype,
                           tw_load_float(tw_view_at(&from, row, column), from.dtype));
}

static void clear_outside(const tw_matrix_view to, extent keep) {
    for (int row = keep.columns == to.columns ? keep.rows : 0; row < to.rows; row++) {
        const int first = row < keep.rows ? keep.columns : 0;
        if (tw_view_has_dense_rows(&to))
            memset(tw_view_at(&to, row, first), 0,
                   (size_t)((to.columns - first) * to.column_stride));
        else
            for (int column = first; column < to.columns; column++)
                tw_store_float(tw_view_at(&to, row, column), to.dtype, 0);
    }
}

void copy_view(const tw_matrix_view *destination, const tw_matrix_view *source) {
    const bool flip = !tw_view_has_dense_rows(destination);
    const tw_matrix_view to = flip ? tw_view_transposed(*destination) : *destination;
    const tw_matrix_view from = flip ? tw_view_transposed(*source) : *source;
    const extent all = {(int)tw_min(to.rows, from.rows), (int)tw_min(to.columns, from.columns)};

    extent done = {0, 0};
    if (tw_view_has_dense_rows(&to) && tw_view_has_dense_rows(&from))
        done = copy_rows(to, from, all);
    else if (tw_view_has_dense_rows(&to) && from.row_stride == tw_dtype_bytes(from.dtype))
        done = copy_transposing(to, from, all);
    copy_elements(to, from, done, all);
    clear_outside(to, all);
}
