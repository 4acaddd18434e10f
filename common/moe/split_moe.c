/* tw_moe over split experts: cuts a call into passes, and runs their host side. */
#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/moe/split.h"
#include "common/tensor.h"

static tw_tensor rows_of(void *data, tw_dtype dtype, int tokens, int columns) {
    return tw_dense_tensor(data, dtype, 2, (int64_t[]){tokens, columns});
}

/* Adds a pass to the routing counts, and returns whether any pair is the host's. */
static bool count_pairs(tw_split *split, int pairs) {
    bool any_on_host = false;
    for (int i = 0; i < pairs; i++) {
        const int id = split->buffers.host_ids[i];
        any_on_host |= id >= 0;
        if (id != -1)
            split->counts[id >= 0 ? id : -2 - id]++;
    }
    return any_on_host;
}

void tw_run_host_side(void *handle) {
    tw_split *split = handle;
    const tw_split_buffers *b = &split->buffers;
    const tw_split_header header = *b->header;
    const int hidden = split->source.down->view.rows;
    const tw_moe_args args = {
        sizeof args,
        .x = rows_of(b->x, header.dtype, header.tokens, hidden),
        .ids = rows_of(b->host_ids, TW_INT32, header.tokens, header.top_k),
        .weights = rows_of(b->weights, TW_FLOAT32, header.tokens, header.top_k),
        .out = rows_of(b->host_sums, TW_FLOAT32, header.tokens, hidden),
        .experts = split->source,
        .kernel = header.kernel,
        .precise = header.precise,
    };
    const bool runs = count_pairs(split, header.tokens * header.top_k) || header.reserves;
    const tw_status status = runs ? tw_moe(split->host, &args) : TW_OK;
    if (status != TW_OK)
        __atomic_store_n(&split->host_status, status, __ATOMIC_RELAXED);
    if (status != TW_OK || !runs) /* All ones is a NaN. */
        memset(b->host_sums, runs ? 0xff : 0, sizeof(float) * header.tokens * hidden);
}

tw_status tw_take_host_status(tw_split *split) {
    if (__atomic_load_n(split->buffers.missed, __ATOMIC_RELAXED)) {
        __atomic_store_n(split->buffers.missed, 0, __ATOMIC_RELAXED);
        return TW_FAIL(TW_DEVICE_ERROR,
                       "split: the host did not answer an earlier call in time, which gave NaN");
    }
    const tw_status status = __atomic_exchange_n(&split->host_status, TW_OK, __ATOMIC_RELAXED);
    if (status == TW_OK)
        return TW_OK;
    return TW_FAIL(status, "split: the host's experts %s, in this call or an earlier one",
                   status == TW_OUT_OF_MEMORY ? "had no memory for scratch" : "were refused");
}

static void use_buffers(tw_moe_problem *p, int32_t *ids, float *sums) {
    const int64_t top_k = p->banks[TW_ROUTED].top_k;
    p->ids = (tw_matrix){(char *)ids, top_k * (int64_t)sizeof *ids, sizeof *ids, TW_INT32};
    p->out = (tw_matrix){(char *)sums, p->hidden * (int64_t)sizeof *sums, sizeof *sums, TW_FLOAT32};
}

static void make_streamed_side(const tw_split *split, tw_moe_problem *p) {
    tw_expert_bank *bank = &p->banks[TW_ROUTED];
    tw_view_gate_up(split->source.gate, split->source.up, &bank->gate, &bank->up);
    bank->down = split->source.down->view;
    /* A grid need not be pinned, since the device has a copy. */
    tw_weight_view *views[] = {&bank->gate, &bank->up, &bank->down};
    const tw_weights *copies[] = {split->copied.gate,
                                  split->copied.up ? split->copied.up : split->copied.gate,
                                  split->copied.down};
    for (int i = 0; i < TW_COUNT(views); i++)
        if (tw_has_grid(views[i]->format))
            views[i]->grid = copies[i]->view.grid;
    bank->experts = split->streamed > 0 ? split->experts : 0;
    p->across_bus = true;
    p->banks[TW_SHARED] = (tw_expert_bank){0};
    p->shared_gate = (tw_matrix){0};
    use_buffers(p, split->buffers.streamed_ids, split->buffers.streamed_sums);
}

static void make_device_side(const tw_split *split, tw_moe_problem *p) {
    const int top_k = p->banks[TW_ROUTED].top_k;
    use_buffers(p, split->buffers.device_ids, split->buffers.device_sums);
    if (!split->copy_count) { /* Kernels expect routed experts, even if no id names one. */
        p->banks[TW_ROUTED] = p->banks[TW_SHARED];
        p->banks[TW_ROUTED].top_k = top_k;
    }
}

/* The sides are made in place, since a problem is large and a caller's stack may be small. */
static void make_sides(const tw_split *split, tw_split_pass *pass) {
    pass->device_side = pass->streamed_side = pass->whole;
    make_device_side(split, &pass->device_side);
    make_streamed_side(split, &pass->streamed_side);
}

tw_status tw_check_split_sources(const tw_split *split, const tw_tensor *out) {
    const tw_weights *sources[] = {split->source.gate, split->source.up, split->source.down};
    for (int i = 0; i < TW_COUNT(sources); i++)
        if (sources[i] && tw_overlaps_weights(out, sources[i]))
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "out: is written, but its memory overlaps split's weights");
    return TW_OK;
}

static tw_status run_passes(tw_context *context, tw_split *split, const tw_moe_problem *p,
                            tw_split_pass *pass) {
    tw_moe_problem *whole = &pass->whole;
    const int64_t most = whole->tokens;
    TW_TRY(tw_take_host_status(split));
    for (int64_t first = 0; first < p->tokens; first += most) {
        whole->tokens = tw_min(most, p->tokens - first);
        whole->x.data = tw_matrix_at(&p->x, first, 0);
        whole->ids.data = tw_matrix_at(&p->ids, first, 0);
        whole->weights.data = tw_matrix_at(&p->weights, first, 0);
        whole->out.data = tw_matrix_at(&p->out, first, 0);
        make_sides(split, pass);
        pass->streamed_share = split->streamed;
        pass->header = (tw_split_header){(int)whole->tokens,
                                         p->banks[TW_ROUTED].top_k,
                                         p->x.dtype,
                                         p->kernel,
                                         p->precise,
                                         .reserves = first == 0 && most < p->tokens &&
                                                     split->copy_count < split->experts};
        pass->buffers = split->buffers;
        pass->is_first = first == 0;
        TW_TRY(context->backend->split_pass(context->self, pass));
    }
    return TW_OK;
}

tw_status tw_split_moe(tw_context *context, tw_split *split, const tw_moe_problem *p) {
    tw_split_pass pass = {*p, .experts = split->experts, .split = split};
    pass.whole.tokens = tw_even_part(p->tokens, split->pass_tokens);
    if (p->choice) { /* Explains the device side, or else the streamed side. */
        make_sides(split, &pass);
        const tw_moe_problem *sides[] = {&pass.streamed_side, &pass.device_side};
        TW_EXPLAIN(p->choice, TW_KERNEL_AUTOMATIC, false, "every expert is on the host");
        for (int i = 0; i < TW_COUNT(sides); i++)
            if (sides[i]->banks[TW_ROUTED].experts)
                TW_TRY(context->backend->moe(context->self, sides[i]));
        return TW_OK;
    }
    pthread_mutex_lock(&split->calls);
    const tw_status status = run_passes(context, split, p, &pass);
    pthread_mutex_unlock(&split->calls);
    return status;
}
