/* What only a C caller can do to the API, and when the library allocates. */
#include <math.h>
#include <string.h>

#include "tests/check.h"

/* The linker sends the library's allocations here. Number `failing` of them is refused. */
static int allocations, failing = -1;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t), *__wrap_calloc(size_t, size_t), *__wrap_aligned_alloc(size_t, size_t);

void *__wrap_malloc(size_t bytes) {
    return allocations++ == failing ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return allocations++ == failing ? NULL : __real_calloc(count, bytes);
}

/* This is scratch, so it comes full of NaN. */
void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
    void *memory = allocations++ == failing ? NULL : __real_aligned_alloc(alignment, bytes);
    return memory ? memset(memory, 0xff, bytes) : NULL;
}
// NOLINTEND(bugprone-reserved-identifier)

static float one = 1, half = 0.5f, zero = 0, state, out;

/* One token of one number: S = 2 + 0.5 (1 - 2) = 1.5, and that is also the output. */
static tw_gdn_args valid_args(void) {
    const int64_t ones[] = {1, 1, 1, 1};
    state = 2;
    out = -1;
    return (tw_gdn_args){
        .size = sizeof(tw_gdn_args),
        .q = tw_dense_tensor(&one, TW_FLOAT32, 3, ones),
        .k = tw_dense_tensor(&one, TW_FLOAT32, 3, ones),
        .v = tw_dense_tensor(&one, TW_FLOAT32, 3, ones),
        .g = tw_dense_tensor(&zero, TW_FLOAT32, 2, ones),
        .beta = tw_dense_tensor(&half, TW_FLOAT32, 2, ones),
        .state = tw_dense_tensor(&state, TW_FLOAT32, 4, ones),
        .out = tw_dense_tensor(&out, TW_FLOAT32, 3, ones),
    };
}

static bool computed(tw_status status) {
    return status == TW_OK && state == 1.5f && out == 1.5f;
}

static bool refused(tw_status status, tw_status expected, const char *name) {
    return status == expected && strncmp(tw_last_error(), name, strlen(name)) == 0 && state == 2 &&
           out == -1;
}

#define CHECK_INVALID(change, name)                                                                \
    do {                                                                                           \
        tw_gdn_args args = valid_args();                                                           \
        change;                                                                                    \
        CHECK(refused(tw_gdn_prefill(context, &args), TW_INVALID_ARGUMENT, name));                 \
    } while (0)

static void test_bad_fields(tw_context *context) {
    CHECK_INVALID(args.size = 0, "args.size:");
    CHECK_INVALID(args.size = SIZE_MAX, "args.size:");
    CHECK_INVALID(args.k = (tw_tensor){0}, "k:");
    CHECK_INVALID(args.v.data = NULL, "v:");
    CHECK_INVALID(args.g.dtype = (tw_dtype)strlen("not one of the dtypes"), "g:");
    CHECK_INVALID(args.q.rank = 1000, "q:");
    CHECK_INVALID(args.q.shape[0] = -1, "q:");
    CHECK_INVALID(args.beta.device.type = TW_DEVICE_CUDA, "beta:");
    CHECK_INVALID(args.batch.slots.data = &zero, "slots:");
    CHECK_INVALID((args.state.shape[0] = 3, args.state.strides[0] = INT64_MAX), "state:");
    CHECK_INVALID((args.state.shape[0] = 2, args.state.strides[0] = INT64_MIN), "state:");
    CHECK_INVALID(args.scale = NAN, "scale:");
    CHECK_INVALID(args.pairing = (tw_head_pairing)(TW_PAIRING_TILED + state), "pairing:");
    CHECK_INVALID(args.beta_activation = (tw_beta_activation)-state, "beta_activation:");
    CHECK_INVALID(args.batch.pad_slot = 3, "pad_slot:");

    const tw_gdn_args args = valid_args();
    CHECK(refused(tw_gdn_prefill(NULL, &args), TW_INVALID_ARGUMENT, "context:"));
    CHECK(refused(tw_gdn_prefill(context, NULL), TW_INVALID_ARGUMENT, "args:"));
    CHECK(refused(tw_context_create(NULL, NULL), TW_INVALID_ARGUMENT, "context:"));
    CHECK(refused(tw_context_get_info(context, NULL), TW_INVALID_ARGUMENT, "info:"));
    CHECK(computed(tw_gdn_prefill(context, &args)));
}

static void test_caller_with_newer_headers(tw_context *context) {
    struct {
        tw_gdn_args args;
        int64_t future;
    } newer;
    memset(&newer, 0, sizeof newer);
    newer.args = valid_args();
    newer.args.size = sizeof newer;
    newer.future = 1;
    CHECK(refused(tw_gdn_prefill(context, &newer.args), TW_UNSUPPORTED, "args:"));
    newer.future = 0;
    CHECK(computed(tw_gdn_prefill(context, &newer.args)));

    struct {
        tw_context_info info;
        int64_t future;
    } answer = {{.size = sizeof answer}, 7};
    CHECK(tw_context_get_info(context, &answer.info) == TW_OK);
    CHECK(answer.future == 0 && answer.info.threads >= 1);
}

static void test_no_allocation_after_warm_up(tw_context *context) {
    const int before = allocations;
    for (int call = 0; call < 3; call++) {
        const tw_gdn_args args = valid_args();
        CHECK(computed(tw_gdn_prefill(context, &args)));
    }
    CHECK(before > 0 && allocations == before);
}

static void test_each_allocation_failing(void) {
    for (failing = 0;; failing++) {
        const tw_gdn_args args = valid_args();
        tw_context *context;
        allocations = 0;
        tw_status status = tw_context_create(NULL, &context);
        CHECK((status == TW_OK) == (context != NULL));
        if (status == TW_OK)
            status = tw_gdn_prefill(context, &args);
        tw_context_destroy(context);
        if (allocations <= failing) {
            CHECK(computed(status) && failing >= 3);
            return;
        }
        CHECK(refused(status, TW_OUT_OF_MEMORY, "context:"));
    }
}

/* One expert with gate = up = down = 1, taken at half weight: out = silu(1) / 2. */
static void test_weights(tw_context *context) {
    const int64_t ones[] = {1, 1, 1};
    tw_weights_options options = {.size = sizeof options,
                                  .data = tw_dense_tensor(&one, TW_FLOAT32, 3, ones)};
    tw_weights *weights, *none;
    CHECK(tw_weights_create(context, &options, &weights) == TW_OK);
    tw_weights_info info = {.size = sizeof info};
    CHECK(tw_weights_get_info(weights, &info) == TW_OK);
    CHECK(info.experts == 1 && info.format == TW_FORMAT_FP32 && info.size == sizeof info);

    const int32_t id = 0;
    tw_moe_args args = {.size = sizeof args,
                        .x = tw_dense_tensor(&one, TW_FLOAT32, 2, ones),
                        .ids = tw_dense_tensor(&id, TW_INT32, 2, ones),
                        .weights = tw_dense_tensor(&half, TW_FLOAT32, 2, ones),
                        .out = tw_dense_tensor(&out, TW_FLOAT32, 2, ones),
                        .experts = {weights, weights, weights}};
    CHECK(tw_moe(context, &args) == TW_OK && fabsf(out - 0.36552929f) < 1e-7f);
    out = -1;
    state = 2;
    args.shared.up = weights;
    CHECK(refused(tw_moe(context, &args), TW_INVALID_ARGUMENT, "shared.gate:"));

    CHECK(refused(tw_weights_get_info(NULL, &info), TW_INVALID_ARGUMENT, "weights:"));
    CHECK(refused(tw_weights_create(context, &options, NULL), TW_INVALID_ARGUMENT, "weights:"));
    failing = allocations;
    CHECK(refused(tw_weights_create(context, &options, &none), TW_OUT_OF_MEMORY, "weights:"));
    options.data.dtype = (tw_dtype)77;
    CHECK(tw_weights_create(context, &options, &none) == TW_INVALID_ARGUMENT);
    options.format = (tw_format)77;
    CHECK(refused(tw_weights_create(context, &options, &none), TW_INVALID_ARGUMENT, "format:"));
    CHECK(!none);
    tw_weights_destroy(weights);
    tw_weights_destroy(NULL);
}

#define CHECK_REFUSED(op, good, change, name)                                                      \
    do {                                                                                           \
        op##_args args = (good);                                                                   \
        change;                                                                                    \
        CHECK(refused(op(context, &args), TW_INVALID_ARGUMENT, name));                             \
    } while (0)

/* One Q8_0 block with d = 0.5 and q = 4, 0, 0..., so its product with x = 1, 0, 0... is 2. */
static void test_products(tw_context *context) {
    uint8_t block[34] = {0x00, 0x38, 4};
    const float x[32] = {1};
    const int64_t ones[] = {1, 1};
    const tw_weights_options options = {
        .size = sizeof options,
        .data = tw_dense_tensor(block, TW_UINT8, 2, (int64_t[]){1, sizeof block}),
        .format = TW_FORMAT_Q8_0,
        .repack = true};
    tw_weights *weights;
    failing = allocations; /* The handle, after the copy has been made. */
    CHECK(tw_weights_create(context, &options, &weights) == TW_OUT_OF_MEMORY);
    CHECK(tw_weights_create(context, &options, &weights) == TW_OK);
    memset(block, 0xff, sizeof block);
    tw_weights_info info = {.size = sizeof info};
    CHECK(tw_weights_get_info(weights, &info) == TW_OK);
    CHECK(info.columns == 32 && info.owned_bytes >= 34);

    tw_linear_args linear = {.size = sizeof linear,
                             .x = tw_dense_tensor(x, TW_FLOAT32, 2, (int64_t[]){1, 32}),
                             .out = tw_dense_tensor(&out, TW_FLOAT32, 2, ones),
                             .bias = tw_dense_tensor(&half, TW_FLOAT32, 1, ones),
                             .weights = weights,
                             .precise = true};
    tw_glu_args glu = {.size = sizeof glu,
                       .x = linear.x,
                       .out = linear.out,
                       .gate = weights,
                       .up = weights,
                       .precise = true};
    for (int round = 0; round < 2; round++) {
        const int before = allocations;
        for (int kernel = TW_KERNEL_AUTOMATIC; kernel <= TW_KERNEL_TILES; kernel++) {
            linear.kernel = glu.kernel = (tw_product_kernel)kernel;
            CHECK(tw_linear(context, &linear) == TW_OK && out == 2.5f);
            CHECK(tw_glu(context, &glu) == TW_OK && fabsf(out - 3.5231883f) < 1e-6f);
        }
        CHECK(round == 0 || allocations == before);
    }

    out = -1;
    state = 2;
    CHECK_REFUSED(tw_linear, linear, args.size = 8, "args.size:");
    CHECK_REFUSED(tw_linear, linear, args.weights = NULL, "weights:");
    CHECK_REFUSED(tw_linear, linear, args.out.data = NULL, "out:");
    CHECK_REFUSED(tw_linear, linear, args.kernel = (tw_product_kernel)(state + 2), "kernel:");
    CHECK_REFUSED(tw_glu, glu, args.gate = NULL, "gate:");
    CHECK_REFUSED(tw_glu, glu, args.activation = (tw_glu_activation)(state + 1), "activation:");
    CHECK_REFUSED(tw_glu, glu, args.limit = NAN, "limit:");
    CHECK_REFUSED(tw_glu, glu, args.alpha = INFINITY, "alpha:");
    CHECK_REFUSED(tw_glu, glu, args.up_offset = NAN, "up_offset:");
    CHECK(refused(tw_linear(NULL, &linear), TW_INVALID_ARGUMENT, "context:"));
    CHECK(refused(tw_glu(context, NULL), TW_INVALID_ARGUMENT, "args:"));

    tw_context *fresh;
    CHECK(tw_context_create(NULL, &fresh) == TW_OK);
    failing = allocations;
    CHECK(refused(tw_glu(fresh, &glu), TW_OUT_OF_MEMORY, "context:"));
    CHECK(tw_glu(fresh, &glu) == TW_OK);
    tw_context_destroy(fresh);
    tw_weights_destroy(weights);
}

int main(void) {
    tw_context *context;
    CHECK(tw_context_create(NULL, &context) == TW_OK);
    test_bad_fields(context);
    test_caller_with_newer_headers(context);
    test_no_allocation_after_warm_up(context);
    test_weights(context);
    test_products(context);
    tw_context_destroy(context);
    test_each_allocation_failing();
    return EXIT_SUCCESS;
}
