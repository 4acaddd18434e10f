/* Valid weights, and valid calls of tw_linear, tw_multi_linear and tw_glu. */
#include "common/formats/formats.h"
#include "tests/fuzz/draw.h"

int64_t any_columns(void) {
    return one_in(6) ? 256 * size_up_to(2) : one_in(2) ? 16 * size_up_to(10) : size_up_to(150);
}

static int columns_in_step(tw_format format) {
    const tw_format_layout layout = tw_layout_of(format);
    return layout.block_rows == 1 ? layout.block_columns : 1;
}

/* Few sizes suit the formats with large blocks, so those are favoured when they can be had. */
static tw_format any_format(int64_t columns) {
    for (;;) {
        const tw_format format = (tw_format)between(1, TW_LAST_FORMAT);
        const int step = columns_in_step(format);
        if (columns % step == 0 && (step > 1 || one_in(2)))
            return format;
    }
}

/* With 0 experts it is one matrix, and with 0 columns it has no last axis. */
static shape stack_of(int64_t experts, int64_t rows, int64_t columns) {
    shape stack = experts ? SHAPE(experts, rows, columns) : SHAPE(rows, columns);
    stack.rank -= columns == 0;
    return stack;
}

static void draw_weights(fuzz_call *c, tw_weights_options *a, int64_t E, int64_t N, int64_t K) {
    const tw_format format =
        c->float_weights ? (tw_format)between(TW_FORMAT_FP32, TW_FORMAT_BF16) : any_format(K);
    const tw_format_layout layout = tw_layout_of(format);
    const bool by_row = tw_has_row_scales(format),
               named = layout.block_bytes || layout.grouped || one_in(2);
    const bool one_scale = layout.tensor_scale && one_in(2);
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): every format's values have a dtype. */
    const int64_t length = tw_value_bytes(format, K) / tw_dtype_bytes(layout.values);
    const shape groups = stack_of(E, N, one_in(2) ? 1 : tw_ceil_div(K, layout.block_columns));
    operand *first =
        INPUT(data, named ? or_bytes(layout.values) : layout.values, stack_of(E, N, length));
    if (by_row)
        INPUT(scales, only_if(!one_scale, TW_FLOAT32), stack_of(E, N, between(0, 1)));
    else if (layout.grouped)
        INPUT(scales, one_in(2) ? TW_FLOAT32 : one_in(2) ? TW_FLOAT16 : TW_BFLOAT16, groups);
    else
        INPUT(scales, named ? or_bytes(layout.scales) : layout.scales,
              stack_of(E, tw_ceil_div(N, layout.block_rows), tw_ceil_div(K, layout.block_columns)));
    INPUT(tensor_scale, only_if(one_scale, TW_FLOAT32),
          one_in(2) ? (shape){0} : SHAPE(tw_max(E, 1)));
    INPUT(zeros, only_if(layout.grouped && one_in(2), TW_UINT8), groups);
    operand *last = INPUT(grid, only_if(tw_has_grid(format), TW_INT8),
                          SHAPE(tw_grid_entries(format), tw_grid_of(format).width));
    last->grid_number = tw_has_grid(format) ? (uint8_t)tw_grid_of(format).levels.numbers[1] : 1;
    SCALAR(SCALAR_ENUM, format, named ? format : TW_FORMAT_FROM_DTYPES, TW_LAST_FORMAT + 1);
    FLAG(repack, one_in(3));
    for (operand *o = first; o <= last; o++)
        o->copied = &a->repack;
}

void add_weights(fuzz_call *c, const char *name, const tw_weights **field, int64_t E, int64_t N,
                 int64_t K) {
    CHECK(c->handle_count < MOST_HANDLES);
    handle *h = &c->handles[c->handle_count++];
    *h = (handle){name, field, h, {.size = N ? sizeof h->options : 0}};
    if (N)
        draw_weights(c, &h->options, E, N, K);
}

void draw_weights_create(fuzz_call *c) {
    const int64_t E = between(0, 3), N = size_up_to(140);
    draw_weights(c, OPTIONS(tw_weights_options), E, N, any_columns());
    c->makes_handle = true;
    ALSO_NAMED("weights");
}

tw_status invoke_weights_create(const invocation *i) {
    RETURN_CREATED(tw_weights, i->context, i->args);
}

void draw_weights_get_info(fuzz_call *c) {
    const int64_t E = between(0, 3), N = size_up_to(8);
    add_weights(c, "weights", EXTRA(const tw_weights *), E, N, any_columns());
    c->ignores_context = true;
    ANSWER("info", tw_weights_info);
}

tw_status invoke_weights_get_info(const invocation *i) {
    return tw_weights_get_info(*(const tw_weights **)i->call->extra, i->answer);
}

static tw_dtype any_token_dtype(const fuzz_call *c) {
    return one_in(8) ? TW_FLOAT8_E4M3 : one_in(8) ? TW_INT8 : any_float(c);
}

void draw_linear(fuzz_call *c) {
    tw_linear_args *a = ARGS(tw_linear_args);
    const int64_t T = tokens_up_to(70), N = size_up_to(140), K = any_columns();
    KERNEL(TW_KERNEL_LIBRARY);
    c->may_be_unsupported = a->kernel == TW_KERNEL_LIBRARY;
    const bool for_library = c->may_be_unsupported && !one_in(4); /* Chance would seldom suit it. */
    if (for_library) {
        c->context_options = (tw_context_options){.size = sizeof c->context_options, .threads = 1};
        c->dense = c->float_weights = true;
    }
    WEIGHTS(weights, 0, N, K);
    c->usual_float = for_library ? c->handles[0].options.data.dtype : c->usual_float;
    INPUT(x, any_token_dtype(c), SHAPE(T, K));
    INPUT(x_scales, only_if(!for_library && one_in(2), TW_FLOAT32),
          one_in(2) ? SHAPE(T) : (shape){0});
    OUTPUT(out, any_float(c), SHAPE(T, N));
    INPUT(bias, maybe(any_float(c)), SHAPE(N));
    FLAG(precise, one_in(3));
    FLAG(tf32, one_in(2));
}

/* A call has room for the operands of only so many matrices. */
void draw_multi_linear(fuzz_call *c) {
    tw_multi_linear_args *a = ARGS(tw_multi_linear_args);
    const int64_t T = tokens_up_to(70), K = any_columns(), count = between(1, 4);
    INPUT(x, any_token_dtype(c), SHAPE(T, K));
    INPUT(x_scales, maybe(TW_FLOAT32), one_in(2) ? SHAPE(T) : (shape){0});
#define PROJECTION(i)                                                                              \
    do {                                                                                           \
        const int64_t N = (i) < count ? size_up_to(70) : 0;                                        \
        WEIGHTS(weights[i], 0, N, K);                                                              \
        OUTPUT(out[i], only_if(N, any_float(c)), SHAPE(T, N));                                     \
        INPUT(bias[i], only_if(N &&one_in(2), any_float(c)), SHAPE(N));                            \
    } while (0)
    PROJECTION(0);
    PROJECTION(1);
    PROJECTION(2);
    PROJECTION(3);
    PROJECTION(4);
#undef PROJECTION
    FLAG(precise, one_in(3));
    FLAG(tf32, one_in(2));
    ALSO_NAMED("out");
}

void draw_glu(fuzz_call *c) {
    tw_glu_args *a = ARGS(tw_glu_args);
    const int64_t T = tokens_up_to(70), N = size_up_to(70), K = any_columns();
    const bool fused = one_in(2);
    WEIGHTS(gate, 0, fused ? 2 * N : N, K);
    WEIGHTS(up, 0, fused ? 0 : N, K);
    INPUT(x, any_token_dtype(c), SHAPE(T, K));
    INPUT(x_scales, maybe(TW_FLOAT32), one_in(2) ? SHAPE(T) : (shape){0});
    OUTPUT(out, any_float(c), SHAPE(T, N));
    ENUM(activation, TW_GLU_RELU2);
    FLOAT(limit, 7);
    FLOAT(alpha, a->activation == TW_GLU_SILU ? 1.702f : 0);
    FLOAT(up_offset, 1);
    FLOAT(gate_cap, a->activation == TW_GLU_SITU ? 2 : 0);
    FLOAT(up_cap, a->activation == TW_GLU_SITU ? 3 : 0);
    KERNEL(TW_KERNEL_TILES);
    FLAG(precise, one_in(3));
    FLAG(tf32, one_in(2));
}
