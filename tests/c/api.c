/* Tests the calls that only a C caller can make, and that the library allocates only when it
 * should. */
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "tests/c/allocator.h"
#include "tests/c/check.h"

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
    CHECK_INVALID(args.batch.phase = (tw_phase)(state + 1), "phase");
    CHECK(tw_batch_status(context, NULL) == TW_OK);
    CHECK(tw_batch_status(NULL, NULL) == TW_INVALID_ARGUMENT);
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
    CHECK_INVALID(args.beta_activation = (tw_beta_activation)(int)-state, "beta_activation:");
    CHECK_INVALID(args.batch.pad_slot = 3, "pad_slot:");

    tw_gdn_args endless =
        valid_args(); /* For the sanitizer: its T is also the number of sequences. */
    endless.q = tw_dense_tensor(&one, TW_FLOAT32, 1, (int64_t[]){INT64_MAX});
    CHECK(refused(tw_gdn_decode(context, &endless), TW_INVALID_ARGUMENT, "q:"));

    const tw_gdn_args args = valid_args();
    CHECK(refused(tw_gdn_prefill(NULL, &args), TW_INVALID_ARGUMENT, "context:"));
    CHECK(refused(tw_gdn_prefill(context, NULL), TW_INVALID_ARGUMENT, "args:"));
    CHECK(refused(tw_context_create(NULL, NULL), TW_INVALID_ARGUMENT, "context:"));
    CHECK(refused(tw_context_get_info(context, NULL), TW_INVALID_ARGUMENT, "info:"));
    CHECK(computed(tw_gdn_prefill(context, &args)));
}

/* For the sanitizer: a filter of one tap has empty states, so there may be any number of them. */
static void test_endless_pool(tw_context *context) {
    const int64_t slots[] = {INT64_MAX - 1, 0};
    const int32_t bounds[] = {0, 1, 2};
    float x[] = {2, 4}, y[2] = {0};
    const tw_causal_conv1d_args args = {
        .size = sizeof args,
        .x = tw_dense_tensor(x, TW_FLOAT32, 2, (int64_t[]){2, 1}),
        .weight = tw_dense_tensor(&half, TW_FLOAT32, 2, (int64_t[]){1, 1}),
        .state = tw_dense_tensor(NULL, TW_FLOAT32, 3, (int64_t[]){INT64_MAX, 1, 0}),
        .out = tw_dense_tensor(y, TW_FLOAT32, 2, (int64_t[]){2, 1}),
        .batch = {tw_dense_tensor(bounds, TW_INT32, 1, (int64_t[]){3}),
                  tw_dense_tensor(slots, TW_INT64, 1, (int64_t[]){2})},
        .activation = TW_CONV_IDENTITY};
    CHECK(tw_causal_conv1d(context, &args) == TW_OK && y[0] == 1 && y[1] == 2);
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
    const long before = allocator.requests;
    for (int call = 0; call < 3; call++) {
        const tw_gdn_args args = valid_args();
        CHECK(computed(tw_gdn_prefill(context, &args)));
    }
    CHECK(before > 0 && allocator.requests == before);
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
    args.shared.down = weights;
    CHECK(refused(tw_moe(context, &args), TW_INVALID_ARGUMENT, "shared.gate:"));

    CHECK(refused(tw_weights_get_info(NULL, &info), TW_INVALID_ARGUMENT, "weights:"));
    CHECK(refused(tw_weights_create(context, &options, NULL), TW_INVALID_ARGUMENT, "weights:"));
    tw_weights_options scaled = options; /* For the sanitizer: the rank helps to choose a format. */
    scaled.scales = options.data;
    scaled.data.rank = INT32_MIN;
    scaled.data.dtype = TW_INT8;
    CHECK(refused(tw_weights_create(context, &scaled, &none), TW_INVALID_ARGUMENT, "data:"));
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

/* Two experts with gate = up = down = 1. The first token takes the one with a copy, and the next
 * pass the other. */
static void test_split(tw_context *context) {
    float stack[] = {1, 1}, x[] = {1, 1}, outs[] = {-1, -1};
    const int32_t ids[] = {0, 1};
    const int64_t sizes[] = {2, 1, 1};
    const tw_weights_options stacked = {sizeof stacked,
                                        tw_dense_tensor(stack, TW_FLOAT32, 3, sizes)};
    tw_weights *weights;
    tw_context *host;
    CHECK(tw_weights_create(context, &stacked, &weights) == TW_OK);
    CHECK(tw_context_create(NULL, &host) == TW_OK);
    const tw_split_options options = {
        sizeof options,  host, {weights, weights, weights}, .resident = ids, .resident_count = 1,
        .pass_tokens = 1};
    tw_moe_args moe = {.size = sizeof moe,
                       .x = tw_dense_tensor(x, TW_FLOAT32, 2, sizes),
                       .ids = tw_dense_tensor(ids, TW_INT32, 2, sizes),
                       .weights = tw_dense_tensor(x, TW_FLOAT32, 2, sizes),
                       .out = tw_dense_tensor(outs, TW_FLOAT32, 2, sizes)};
    CHECK(tw_split_create(context, &options, &moe.split) == TW_OK);
    out = -1;
    state = 2;
    CHECK_REFUSED(tw_moe, moe, args.out.data = stack, "out:");

    refuse_allocation_after(0); /* The host's scratch, since `context` has enough. */
    CHECK(tw_moe(context, &moe) == TW_OUT_OF_MEMORY && strstr(tw_last_error(), "the host's"));
    CHECK(outs[0] == -1 && outs[1] == -1);
    CHECK(tw_moe(context, &moe) == TW_OK && outs[0] > 0.73f && outs[1] == outs[0]);
    tw_split_destroy(moe.split);
    tw_context_destroy(host);
    tw_weights_destroy(weights);
}

/* One Q8_0 block with d = 0.5 and q = 4, 0, 0..., so its product with x = 1, 0, 0... is 2. */
static void test_gemms(tw_context *context) {
    uint8_t block[34] = {0x00, 0x38, 4};
    const float x[32] = {1};
    const int64_t ones[] = {1, 1};
    const tw_weights_options options = {
        .size = sizeof options,
        .data = tw_dense_tensor(block, TW_UINT8, 2, (int64_t[]){1, sizeof block}),
        .format = TW_FORMAT_Q8_0,
        .repack = true};
    tw_weights *weights;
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
        const long before = allocator.requests;
        for (int kernel = TW_KERNEL_AUTOMATIC; kernel <= TW_KERNEL_TILES; kernel++) {
            linear.kernel = glu.kernel = (tw_product_kernel)kernel;
            CHECK(tw_linear(context, &linear) == TW_OK && out == 2.5f);
            CHECK(tw_glu(context, &glu) == TW_OK && fabsf(out - 3.5231883f) < 1e-6f);
        }
        CHECK(round == 0 || allocator.requests == before);
    }

    out = -1;
    state = 2;
    CHECK_REFUSED(tw_linear, linear, args.size = 8, "args.size:");
    CHECK_REFUSED(tw_linear, linear, args.weights = NULL, "weights:");
    CHECK_REFUSED(tw_linear, linear, args.out.data = NULL, "out:");
    CHECK_REFUSED(tw_linear, linear, args.kernel = (tw_product_kernel)(state + 4), "kernel:");
    CHECK_REFUSED(tw_glu, glu, args.gate = NULL, "gate:");
    CHECK_REFUSED(tw_glu, glu, args.activation = (tw_glu_activation)(state + 4), "activation:");
    CHECK_REFUSED(tw_glu, glu, args.limit = NAN, "limit:");
    CHECK_REFUSED(tw_glu, glu, args.alpha = INFINITY, "alpha:");
    CHECK_REFUSED(tw_glu, glu, args.up_offset = NAN, "up_offset:");
    CHECK(refused(tw_linear(NULL, &linear), TW_INVALID_ARGUMENT, "context:"));
    CHECK(refused(tw_glu(context, NULL), TW_INVALID_ARGUMENT, "args:"));
    tw_weights_destroy(weights);
}

/* More key heads than threads, so that one runs out of jobs while another has one to share. */
enum { THREADS = 3, KEY_HEADS = 5, HEADS = 10, DIM = 24, WIDTH = 4, MOST_TOKENS = 1000 };
enum { KEYS = KEY_HEADS * DIM, VALUES = HEADS * DIM, CHANNELS = 2 * KEYS + VALUES };
enum { WINDOW_FLOATS = CHANNELS * (WIDTH - 1), STATE_FLOATS = VALUES * DIM };

static float noise[MOST_TOKENS * CHANNELS]; /* Every input is a view of it. */
static float written[WINDOW_FLOATS + STATE_FLOATS + MOST_TOKENS * CHANNELS];
static float expected_written[sizeof written / sizeof(float)];

#define FLOATS(data, ...)                                                                          \
    tw_dense_tensor(data, TW_FLOAT32, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),          \
                    (int64_t[]){__VA_ARGS__})
#define WINDOW FLOATS(written, 1, CHANNELS, WIDTH - 1)
#define STATE FLOATS(written + WINDOW_FLOATS, 1, HEADS, DIM, DIM)
#define OUT(...) FLOATS(written + WINDOW_FLOATS + STATE_FLOATS, __VA_ARGS__)

typedef tw_status sequence_op(tw_context *context, int tokens);

static tw_status decode(tw_context *context, int tokens) {
    const int32_t bounds[] = {0, tokens};
    const tw_gdn_args args = {.size = sizeof args,
                              .q = FLOATS(noise, tokens, KEY_HEADS, DIM),
                              .k = FLOATS(noise + 1, tokens, KEY_HEADS, DIM),
                              .v = FLOATS(noise + 2, tokens, HEADS, DIM),
                              .g = FLOATS(noise + 3, tokens, HEADS),
                              .beta = FLOATS(noise + 4, tokens, HEADS),
                              .state = STATE,
                              .out = OUT(tokens, HEADS, DIM),
                              .a_log = FLOATS(noise, HEADS),
                              .batch.cu_seqlens =
                                  tw_dense_tensor(bounds, TW_INT32, 1, (int64_t[]){2}),
                              .beta_activation = TW_BETA_SIGMOID,
                              .l2norm = true};
    return tw_gdn_decode(context, &args);
}

static tw_status convolve(tw_context *context, int tokens) {
    const tw_causal_conv1d_args args = {.size = sizeof args,
                                        .x = FLOATS(noise, tokens, CHANNELS),
                                        .weight = FLOATS(noise + 1, CHANNELS, WIDTH),
                                        .state = WINDOW,
                                        .out = OUT(tokens, CHANNELS)};
    return tw_causal_conv1d(context, &args);
}

static tw_status normalise(tw_context *context, int tokens) {
    const tw_gated_rmsnorm_args args = {.size = sizeof args,
                                        .x = FLOATS(noise, tokens, HEADS, DIM),
                                        .gate = FLOATS(noise + 1, tokens, HEADS, DIM),
                                        .weight = FLOATS(noise + 2, DIM),
                                        .out = OUT(tokens, HEADS, DIM)};
    return tw_gated_rmsnorm(context, &args);
}

static tw_status layer(tw_context *context, int tokens) {
    const tw_gdn_layer_args args = {.size = sizeof args,
                                    .qkv = FLOATS(noise, tokens, CHANNELS),
                                    .z = FLOATS(noise + 1, tokens, VALUES),
                                    .b = FLOATS(noise + 2, tokens, HEADS),
                                    .a = FLOATS(noise + 3, tokens, HEADS),
                                    .conv_state = WINDOW,
                                    .state = STATE,
                                    .out = OUT(tokens, VALUES),
                                    .conv_weight = FLOATS(noise + 4, CHANNELS, WIDTH),
                                    .a_log = FLOATS(noise + 5, HEADS),
                                    .norm_weight = FLOATS(noise + 6, DIM)};
    return tw_gdn_layer(context, &args);
}

static void fill_noise(void) {
    for (uint32_t i = 0; i < sizeof noise / sizeof(float); i++)
        noise[i] = (float)(i * i * 2654435761u >> 24) / 128 - 1;
}

static tw_status run_from_zero(sequence_op *op, tw_context *context, int tokens) {
    memset(written, 0, sizeof written);
    return op(context, tokens);
}

static bool wrote_nothing(void) {
    const unsigned char *bytes = (const unsigned char *)written;
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, sizeof written - 1) == 0;
}

static bool wrote_expected_bits(void) {
    return memcmp((const char *)written, (const char *)expected_written, sizeof written) == 0;
}

static void set_expected(sequence_op *op, tw_context *context, int tokens) {
    CHECK(run_from_zero(op, context, tokens) == TW_OK && !wrote_nothing());
    for (size_t i = 0; i < sizeof written / sizeof(float); i++)
        CHECK(isfinite(expected_written[i] = written[i]));
}

/* A new context's scratch is all NaN, while `used` has what other calls left there. */
static void test_scratch_of(sequence_op *op, tw_context *used, int tokens) {
    set_expected(op, used, tokens);
    tw_context *fresh;
    CHECK(tw_context_create(NULL, &fresh) == TW_OK);
    CHECK(run_from_zero(op, fresh, tokens) == TW_OK && wrote_expected_bits());
    const long before = allocator.requests;
    CHECK(op(fresh, tokens) == TW_OK && allocator.requests == before);
    tw_context_destroy(fresh);
}

/* Two equal keys, so the output is the mean of the values. */
static void test_attention(tw_context *context) {
    float keys[2] = {1, 0}, values[2] = {4, 0};
    const int64_t row[] = {1, 1, 1}, rows[] = {2, 1, 1};
    const tw_kv_append_args append = {.size = sizeof append,
                                      .new_k = tw_dense_tensor(&(float){1}, TW_FLOAT32, 3, row),
                                      .new_v = tw_dense_tensor(&(float){2}, TW_FLOAT32, 3, row),
                                      .cache = {tw_dense_tensor(keys, TW_FLOAT32, 3, rows),
                                                tw_dense_tensor(values, TW_FLOAT32, 3, rows)}};
    const tw_attention_args attention = {.size = sizeof attention,
                                         .q = append.new_v,
                                         .out = tw_dense_tensor(&out, TW_FLOAT32, 3, row),
                                         .cache = append.cache};
    for (int round = 0; round < 2; round++) {
        const long before = allocator.requests;
        CHECK(tw_kv_append(context, &append) == TW_OK);
        CHECK(tw_attention(context, &attention) == TW_OK && out == 3);
        CHECK(round == 0 || allocator.requests == before);
    }

    out = -1;
    state = 2;
    CHECK_REFUSED(tw_attention, attention, args.size = 8, "args.size:");
    CHECK_REFUSED(tw_attention, attention, args.q.rank = 99, "q:");
    CHECK_REFUSED(tw_attention, attention, args.cache.k.dtype = (tw_dtype)(state + 99), "k:");
    CHECK_REFUSED(tw_attention, attention, args.cache.v.data = NULL, "v:");
    CHECK_REFUSED(tw_attention, attention, args.scale = INFINITY, "scale:");
    CHECK_REFUSED(tw_kv_append, append, args.new_k.shape[0] = -1, "new_k:");
}

static void test_scratch_of_sequence_ops(tw_context *context) {
    sequence_op *const ops[] = {decode, convolve, normalise, layer};
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
        test_scratch_of(ops[i], context, 1);
        test_scratch_of(ops[i], context, 70); /* A chunk and part of another. */
    }
}

typedef struct part {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t i;
} part;

static void *run_part(void *own) {
    const part *p = own;
    p->work(p->job, p->i);
    return NULL;
}

static void execute_at_once(void *calls, void (*work)(void *, int32_t), void *job, int32_t count) {
    pthread_t threads[THREADS];
    part parts[THREADS];
    ++*(int *)calls;
    for (int32_t i = 0; i < count; i++) {
        parts[i] = (part){work, job, i};
        CHECK(pthread_create(&threads[i], NULL, run_part, &parts[i]) == 0);
    }
    for (int32_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

/* A part that waited for one that has not started would hang here. */
static void execute_in_turn(void *calls, void (*work)(void *, int32_t), void *job, int32_t count) {
    ++*(int *)calls;
    for (int32_t i = count - 1; i >= 0; i--)
        work(job, i);
}

/* Whether work is stolen depends on timing, so this is repeated. */
static void test_long_layer_under(tw_executor *executor, tw_context *usual, int rounds) {
    int calls = 0;
    const tw_context_options options = {
        .size = sizeof options, .threads = THREADS, .executor = executor, .executor_data = &calls};
    tw_context *context;
    CHECK(tw_context_create(&options, &context) == TW_OK);
    set_expected(layer, usual, MOST_TOKENS);
    for (int round = 0; round < rounds; round++)
        CHECK(run_from_zero(layer, context, MOST_TOKENS) == TW_OK && wrote_expected_bits());
    CHECK(calls >= rounds);
    tw_context_destroy(context);
}

int main(void) {
    tw_context *context;
    CHECK(tw_context_create(NULL, &context) == TW_OK);
    test_bad_fields(context);
    test_caller_with_newer_headers(context);
    test_no_allocation_after_warm_up(context);
    test_endless_pool(context);
    test_weights(context);
    test_split(context);
    test_gemms(context);
    test_attention(context);
    fill_noise();
    test_scratch_of_sequence_ops(context);
    test_long_layer_under(execute_at_once, context, 8);
    test_long_layer_under(execute_in_turn, context, 1);
    tw_context_destroy(context);
    return EXIT_SUCCESS;
}
