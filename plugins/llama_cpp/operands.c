#include "operands.h"

static tw_dtype dtype_of(enum ggml_type type) {
    switch (type) {
    case GGML_TYPE_F32:
        return TW_FLOAT32;
    case GGML_TYPE_F16:
        return TW_FLOAT16;
    case GGML_TYPE_BF16:
        return TW_BFLOAT16;
    case GGML_TYPE_I32:
        return TW_INT32;
    case GGML_TYPE_I64:
        return TW_INT64;
    default:
        return ggml_is_quantized(type) ? TW_UINT8 : TW_DTYPE_NONE;
    }
}

tw_tensor axes_of(group *g, const tensor *t) {
    tw_tensor axes = {address_of(g, t), .rank = 4};
    if (!g->refusal)
        axes.dtype = is_in_bfloat16(g, t) ? TW_BFLOAT16 : dtype_of(t->type);
    if (!require(g, axes.dtype, "it has a type of integers"))
        return (tw_tensor){0};
    const bool in_blocks = ggml_is_quantized(t->type);
    const size_t element = in_blocks ? 1 : ggml_type_size(t->type);
    for (int i = 0; i < 4; i++) {
        require(g, t->nb[i] % element == 0, "a stride is not a whole number of elements");
        axes.shape[3 - i] = t->ne[i];
        axes.strides[3 - i] = (int64_t)(t->nb[i] / element);
    }
    if (in_blocks) {
        require(g, t->nb[0] == ggml_type_size(t->type), "quantised rows are not contiguous");
        axes.shape[3] = (int64_t)ggml_row_size(t->type, t->ne[0]);
        axes.strides[3] = 1;
    }
    return axes;
}

/* From the fastest axis on, `left` elements at `stride` have been merged and not yet given out. */
tw_tensor reshaped(group *g, tw_tensor t, int rank, const int64_t *shape) {
    static const char reason[] = "a tensor has another shape or layout than Tilewright takes";
    tw_tensor new = {t.data, t.dtype, rank};
    int64_t left = 1, stride = 1;
    int from = t.rank - 1;
    for (int axis = rank - 1; axis >= 0 && require(g, shape[axis] > 0, reason); axis--) {
        for (; left % shape[axis] && from >= 0; left *= t.shape[from--]) {
            if (left == 1)
                stride = t.strides[from];
            require(g, t.shape[from] == 1 || t.strides[from] == left * stride, reason);
        }
        require(g, left % shape[axis] == 0, reason);
        new.shape[axis] = shape[axis];
        new.strides[axis] = stride;
        left /= shape[axis];
        stride *= shape[axis];
    }
    while (from >= 0)
        left *= t.shape[from--];
    require(g, left == 1, reason);
    return new;
}

tw_tensor swapped(tw_tensor t, int axis) {
    tw_tensor new = t;
    for (int i = 0; i < 2; i++) {
        new.shape[axis + i] = t.shape[axis + 1 - i];
        new.strides[axis + i] = t.strides[axis + 1 - i];
    }
    return new;
}

tw_tensor rows_of(group *g, const tensor *t) {
    const tw_tensor axes = axes_of(g, t);
    return g->refusal ? axes : reshaped(g, axes, SHAPE(ggml_nrows(t), t->ne[0]));
}

tw_tensor vector_of(group *g, const tensor *t, int64_t length) {
    if (!t || !require(g, t->ne[0] == length && ggml_nrows(t) == 1, other_pattern))
        return (tw_tensor){0};
    return shaped(g, t, SHAPE(length));
}

tw_tensor temporary(group *g, tw_dtype dtype, int rank, const int64_t *shape) {
    size_t bytes = 4;
    for (int i = 0; i < rank; i++)
        bytes *= (size_t)shape[i];
    return tw_dense_tensor(arena_allocate(g, bytes), dtype, rank, shape);
}

tw_tensor counting(group *g, int64_t length, int64_t divisor, int64_t multiplier) {
    int32_t *numbers = allocate(g, (size_t)length * sizeof *numbers, NULL);
    for (int64_t i = 0; numbers && i < length; i++)
        numbers[i] = (int32_t)(i / divisor * multiplier);
    return tw_dense_tensor(numbers, TW_INT32, SHAPE(length));
}

static void destroy_weights(void *handle) {
    tw_weights_destroy(*(tw_weights **)handle);
}

static const tw_weights *borrow(group *g, const tw_weights_options *options) {
    tw_weights **handle = (tw_weights **)allocate(g, sizeof(tw_weights *), destroy_weights);
    if (handle && tw_weights_create(g->plan->workers.together, options, handle) != TW_OK)
        refuse_as_library(g);
    return handle ? *handle : NULL;
}

const tw_weights *weights_of(group *g, const tensor *t, bool is_stack) {
    const tw_tensor axes = axes_of(g, t);
    tw_weights_options options = {sizeof options};
    if (g->refusal ||
        !require(g, t->ne[3] == 1 && (is_stack || t->ne[2] == 1), "it is a batch of products") ||
        !require(g, under_views(t)->op == GGML_OP_NONE, "it multiplies two activations") ||
        !require(g, host_weight_format(t->type, &options), "Tilewright lacks its weights' type"))
        return NULL;
    options.data = reshaped(g, axes, 2 + is_stack, &axes.shape[2 - is_stack]);
    return borrow(g, &options);
}

/* A copy is an embedding lookup, with the source as its table. */
void copy_rows(group *g, tw_tensor to, tw_tensor from, int64_t repeats) {
    const tw_embedding_args lookup = {
        sizeof lookup, .ids = counting(g, to.shape[0], repeats, 1), .out = to,
        .weights = borrow(g, &(tw_weights_options){sizeof(tw_weights_options), from})};
    add_call(g, OP_embedding, &lookup);
}

tw_tensor rows_beside(group *g, const tensor *x, const tensor *out) {
    const tw_tensor rows = rows_of(g, x);
    if (g->refusal || !overlap(x, out) || (x->data == out->data && ggml_is_contiguous(x)))
        return rows;
    const tw_tensor copy = temporary(g, TW_FLOAT32, 2, rows.shape);
    copy_rows(g, copy, rows, 1);
    return copy;
}
