/* Valid calls of tw_moe, and of the functions of split experts. */
#include "common/error.h"
#include "tests/c/allocator.h"
#include "tests/fuzz/draw.h"

enum { MOST_EXPERTS = 4, MOST_TOKENS = 24, LONGEST_LIST = 2 * TW_MOE_MAX_EXPERTS };

static void draw_matrices(fuzz_call *c, tw_experts *a, int64_t E, int64_t gate_rows,
                          int64_t neurons, int64_t H) {
    WEIGHTS(gate, E, gate_rows, H);
    WEIGHTS(up, E, gate_rows > neurons ? 0 : neurons, H);
    WEIGHTS(down, E, neurons ? H : 0, neurons);
    ALSO_NAMED("experts");
}

/* With 0 neurons the experts are left out. */
static void draw_experts(fuzz_call *c, tw_experts *a, int64_t E, int64_t neurons, int64_t H) {
    draw_matrices(c, a, E, one_in(2) ? 2 * neurons : neurons, neurons, H);
}

static void draw_gating(fuzz_call *c, tw_gating *a, bool has_gate) {
    ENUM(activation, TW_GLU_RELU2);
    FLOAT(limit, 7);
    FLOAT(alpha, a->activation == TW_GLU_SILU ? 1.702f : 0);
    FLOAT(up_offset, has_gate ? 1 : 0);
    FLOAT(gate_cap, a->activation == TW_GLU_SITU ? 2 : 0);
    FLOAT(up_cap, a->activation == TW_GLU_SITU && has_gate ? 3 : 0);
}

static shape bias_shape(int64_t E, int64_t rows) {
    return E ? SHAPE(E, rows) : SHAPE(rows);
}

/* Experts with all that only the CPU takes. */
static void draw_full_experts(fuzz_call *c, tw_moe_args *a, int64_t E, int64_t neurons, int64_t H) {
    const bool fused = one_in(3), has_gate = fused || one_in(2);
    const int64_t gate_rows = (has_gate + fused) * neurons;
    draw_matrices(c, &a->experts, E, gate_rows, neurons, H);
    draw_gating(c, &a->gating, has_gate);
    INPUT(gate_bias, only_if(has_gate && one_in(2), any_float(c)), bias_shape(E, gate_rows));
    INPUT(up_bias, only_if(!fused && one_in(2), any_float(c)), bias_shape(E, neurons));
    INPUT(down_bias, maybe(any_float(c)), bias_shape(E, H));
}

static int64_t neurons_for(int64_t hidden) {
    const int64_t neurons = any_columns();
    return neurons * hidden <= 8192 ? neurons : size_up_to(8192 / hidden);
}

/* A `resident` and its count. */
typedef struct id_list {
    bool resident;
    int32_t resident_count, ids[MOST_EXPERTS];
    int32_t *memory;
} id_list;

static void draw_list(fuzz_call *c, id_list *a, int64_t E, int64_t most) {
    INTEGER(resident_count, (int32_t)between(0, most));
    FLAG(resident, a->resident_count || one_in(2));
    for (int64_t i = 0, first = between(0, E); i < a->resident_count; i++)
        INTEGER(ids[i], (int32_t)((first + i) % E));
}

/* Allocates exactly as many as the count has come to say. */
static const int32_t *pass_list(id_list *list, int32_t *count) {
    *count = (int32_t)tw_min(list->resident_count, LONGEST_LIST);
    list->memory = zeroed((size_t)tw_max(*count * (int64_t)sizeof(int32_t), 1));
    for (int i = 0; i < *count; i++)
        list->memory[i] = i < MOST_EXPERTS ? list->ids[i] : i;
    return list->resident ? list->memory : NULL;
}

typedef struct split_extra {
    tw_split_options *options, own_options; /* `options` may be the call's arguments. */
    id_list first, placed;
    bool host, split; /* Whether these are passed. */
    bool experts;     /* Whether tw_moe also gets them directly. */
    bool has_own_host;
    tw_context_options host_options;
    tw_context *own_host;
    tw_split *made;
} split_extra;

static tw_status prepare_options(fuzz_call *c, tw_context *context) {
    split_extra *s = c->extra;
    s->options->resident = pass_list(&s->first, &s->options->resident_count);
    if (s->has_own_host)
        TW_TRY(tw_context_create(&s->host_options, &s->own_host));
    s->options->host = !s->host ? NULL : s->has_own_host ? s->own_host : context;
    return TW_OK;
}

static tw_status prepare_split(fuzz_call *c, tw_context *context) {
    split_extra *s = c->extra;
    TW_TRY(prepare_options(c, context));
    refuse_allocation_after(c->oversized ? 0 : -1); /* There is nothing to copy from. */
    const tw_status status = tw_split_create(context, s->options, &s->made);
    refuse_allocation_after(-1);
    return status;
}

static void release_split(fuzz_call *c) {
    split_extra *s = c->extra;
    tw_split_destroy(s->made);
    tw_context_destroy(s->own_host);
    free(s->first.memory);
    free(s->placed.memory);
    s->made = NULL;
    s->own_host = NULL;
    s->first.memory = s->placed.memory = NULL;
}

static void draw_options(fuzz_call *c, tw_split_options *a, int64_t E, int64_t H,
                         bool any_resident) {
    a->size = sizeof *a;
    draw_experts(c, &a->experts, E, neurons_for(H), H);
    INTEGER(pass_tokens, (int32_t)tokens_up_to(MOST_TOKENS));
    FLOAT(streamed, 0.5f);
    /* What an expert takes is not known yet, so only a large budget is sure to hold any. */
    INTEGER(budget, one_in(2) ? 0 : any_resident ? INT64_MAX : size_up_to(1 << 17));
}

/* Without `options`, the handle is made before the call. */
static split_extra *draw_split(fuzz_call *c, tw_split_options *options, int64_t E, int64_t H) {
    split_extra *a = EXTRA(split_extra);
    a->options = options ? options : &a->own_options;
    a->has_own_host = one_in(2);
    a->host_options = any_context_options();
    draw_list(c, &a->first, E, E);
    draw_options(c, a->options, E, H, a->first.resident_count);
    FLAG(host, true);
    FLAG(split, true);
    c->prepare = options ? prepare_options : prepare_split;
    c->release = release_split;
    return a;
}

static tw_split *passed_split(const fuzz_call *c) {
    const split_extra *s = c->extra;
    return s->split ? s->made : NULL;
}

void draw_split_create(fuzz_call *c) {
    const int64_t E = between(1, MOST_EXPERTS);
    draw_split(c, OPTIONS(tw_split_options), E, any_columns());
    c->makes_handle = true;
}

tw_status invoke_split_create(const invocation *i) {
    RETURN_CREATED(tw_split, i->context, i->args);
}

static tw_status prepare_placing(fuzz_call *c, tw_context *context) {
    tw_split_place_args *a = c->args.fields;
    TW_TRY(prepare_split(c, context));
    a->resident = pass_list(&((split_extra *)c->extra)->placed, &a->resident_count);
    return TW_OK;
}

void draw_split_place(fuzz_call *c) {
    tw_split_place_args *a = ARGS(tw_split_place_args);
    const int64_t E = between(1, MOST_EXPERTS);
    split_extra *s = draw_split(c, NULL, E, any_columns());
    draw_list(c, &s->placed, E, s->first.resident_count);
    FLAG(forget, one_in(2));
    c->prepare = prepare_placing;
    c->ignores_context = true;
}

tw_status invoke_split_place(const invocation *i) {
    tw_split_info info = {.size = sizeof info};
    CHECK(tw_split_get_info(((split_extra *)i->call->extra)->made, NULL, &info) == TW_OK);
    int32_t before[TW_MOE_MAX_EXPERTS];
    const size_t bytes = (size_t)info.experts * sizeof *before;
    memcpy(before, info.slots, bytes);
    const tw_status status = tw_split_place(passed_split(i->call), i->args);
    CHECK(status == TW_OK || memcmp(before, info.slots, bytes) == 0);
    return status;
}

void draw_split_get_info(fuzz_call *c) {
    const int64_t E = between(1, MOST_EXPERTS);
    draw_split(c, NULL, E, size_up_to(16));
    ANSWER("info", tw_split_info);
    c->ignores_context = true;
}

tw_status invoke_split_get_info(const invocation *i) {
    return tw_split_get_info(passed_split(i->call), NULL, i->answer);
}

static tw_status prepare_split_moe(fuzz_call *c, tw_context *context) {
    const split_extra *s = c->extra;
    tw_moe_args *a = c->args.fields;
    TW_TRY(prepare_split(c, context));
    a->split = passed_split(c);
    a->experts = s->experts ? s->options->experts : (tw_experts){0};
    return TW_OK;
}

void draw_moe(fuzz_call *c) {
    tw_moe_args *a = ARGS(tw_moe_args);
    const bool split = one_in(2), shared = one_in(2), stacked = one_in(2);
    const int64_t T = tokens_up_to(MOST_TOKENS), H = any_columns(),
                  E = between(split, MOST_EXPERTS);
    const int64_t top_k = size_up_to(one_in(4) ? TW_MOE_MAX_TOP_K : 3);
    if (split) {
        add_scalar(c, (scalar){"experts", &draw_split(c, NULL, E, H)->experts, SCALAR_BOOL});
        c->prepare = prepare_split_moe;
    } else {
        draw_full_experts(c, a, E, neurons_for(H), H);
    }
    draw_experts(c, &a->shared, stacked, shared ? neurons_for(H) : 0, H);
    ALSO_NAMED("shared");
    int64_t ids[MOST_TOKENS * TW_MOE_MAX_TOP_K];
    for (int i = 0; i < T * top_k; i++)
        ids[i] = between(-1, E);
    operand *x = INPUT(x, any_float(c), SHAPE(T, H));
    INDICES(ids, true, SHAPE(T, top_k), ids);
    INPUT(weights, any_float(c), SHAPE(T, top_k));
    allow_in_place(OUTPUT(out, any_float(c), SHAPE(T, H)), x);
    INPUT(shared_gate, only_if(shared && one_in(2), any_float(c)),
          one_in(2) ? SHAPE(H) : SHAPE(1, H));
    KERNEL(TW_KERNEL_TILES);
    FLAG(precise, one_in(3));
}
