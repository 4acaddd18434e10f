/* Valid contexts, and the calls that take little else. */
#include "tests/fuzz/draw.h"

static void execute_in_turn(void *data, void (*work)(void *, int32_t), void *job, int32_t count) {
    (void)data;
    for (int32_t i = count - 1; i >= 0; i--)
        work(job, i);
}

static struct {
    char text[256];
    const char *isas[16];
    int isa_count;
    bool has_openmp;
} build;

static void ask_build(void) {
    tw_context *context;
    tw_context_info info = {.size = sizeof info};
    CHECK(tw_context_create(NULL, &context) == TW_OK);
    CHECK(tw_context_get_info(context, &info) == TW_OK);
    snprintf(build.text, sizeof build.text, "%s", info.available_isas);
    for (char *isa = strtok(build.text, " "); isa; isa = strtok(NULL, " "))
        build.isas[build.isa_count++] = isa;
    build.has_openmp = strstr(info.built_with, "openmp");
    tw_context_destroy(context);
}

/* An executor cuts the work as threads do, but costs less and repeats exactly. */
tw_context_options any_context_options(void) {
    if (!build.isa_count)
        ask_build();
    tw_context_options options = {.size = sizeof options, .threads = 1};
    options.isa = build.isas[between(0, build.isa_count - 1)];
    options.round_activations = one_in(3) ? TW_ROUND_TO_INT8 : 0;
    if (one_in(2)) {
        options.executor = execute_in_turn;
        options.threads = (int32_t)between(2, 5);
    } else if (one_in(8) && build.has_openmp) {
        options.threads = 2;
    }
    return options;
}

typedef struct context_extra {
    bool near; /* A CPU's context, where only a GPU's will do. */
} context_extra;

static tw_status prepare_near(fuzz_call *c, tw_context *context) {
    ((tw_context_options *)c->args.fields)->near =
        ((context_extra *)c->extra)->near ? context : NULL;
    return TW_OK;
}

void draw_context_create(fuzz_call *c) {
    tw_context_options *a = OPTIONS(tw_context_options);
    *a = c->context_options;
    c->args.optional = c->ignores_context = c->makes_handle = true;
    SCALAR(SCALAR_ENUM, device.type, TW_DEVICE_CPU, TW_DEVICE_CUDA + 1);
    INTEGER(device.index, 0);
    SCALAR(SCALAR_STRING, isa, one_in(2) ? a->isa : NULL, 0);
    INTEGER(threads, one_in(2) ? a->threads : 0);
    FLAG(pin_threads, !a->executor && one_in(3));
    INTEGER(node_mask, !a->executor && one_in(3));
    c->may_be_unsupported = a->pin_threads || a->node_mask;
    add_scalar(c, (scalar){"near", &EXTRA(context_extra)->near, SCALAR_BOOL});
    c->prepare = prepare_near;
}

tw_status invoke_context_create(const invocation *i) {
    RETURN_CREATED(tw_context, i->args);
}

void draw_context_get_info(fuzz_call *c) {
    ANSWER("info", tw_context_info);
}

tw_status invoke_context_get_info(const invocation *i) {
    return tw_context_get_info(i->context, i->answer);
}

static char pages[5 << 20]; /* More than two stripes. */

typedef struct bind_extra {
    bool data;
    int64_t bytes;
} bind_extra;

void draw_bind_memory(fuzz_call *c) {
    bind_extra *a = EXTRA(bind_extra);
    INTEGER(bytes, tokens_up_to(sizeof pages));
    FLAG(data, a->bytes || one_in(2));
    c->may_be_unsupported = true;
}

/* The bytes either exist, or pass the end of the address space. */
tw_status invoke_bind_memory(const invocation *i) {
    const bind_extra *a = i->call->extra;
    const int64_t bytes = tw_max(tw_min(a->bytes, sizeof pages), -4096);
    const tw_status status = tw_bind_memory(i->context, a->data ? pages : NULL, (size_t)bytes);
    CHECK(status != TW_OK || bytes == 0 || (bytes > 0 && a->data));
    return status;
}

void draw_batch_status(fuzz_call *c) {
    (void)c;
}

tw_status invoke_batch_status(const invocation *i) {
    return tw_batch_status(i->context, NULL);
}

void draw_release_scratch(fuzz_call *c) {
    (void)c;
}

tw_status invoke_release_scratch(const invocation *i) {
    return tw_release_scratch(i->context, NULL);
}
