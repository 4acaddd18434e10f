/* Creates split experts, and chooses and uploads the experts that have a copy on the device. Every
 * slot for a copy always holds one. */
#include "common/moe/split.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/tensor.h"

enum { ALIGNMENT = 256, LARGEST_PAGE = 64 << 10, PLANES = 4 };
enum { DEFAULT_PASS_TOKENS = 512, MOST_PASS_TOKENS = 65536 };

/* One of the tensors behind gate, up and down, and its copies. */
typedef struct plane {
    tw_tensor from, *to; /* `from` has an axis for the experts, even if they share the tensor. */
    int64_t expert_bytes;
} plane;

static tw_tensor by_expert(tw_tensor tensor, const tw_weights *owner, int experts) {
    if (tensor.rank == 0 || tensor.shape[0] != owner->experts) {
        tensor.rank = 1;
        tensor.shape[0] = experts;
        tensor.strides[0] = 0;
    }
    return tensor;
}

static int list_planes(tw_split *split, plane planes[]) {
    const tw_weights *sources[] = {split->source.gate, split->source.up, split->source.down};
    int count = 0;
    for (int m = 0; m < TW_EXPERT_MATRICES; m++) {
        const tw_weights *source = sources[m];
        tw_weights *copy = &split->copies[m];
        if (!source)
            continue;
        const plane own[PLANES] = {{source->data, &copy->data},
                                   {source->scales, &copy->scales},
                                   {source->tensor_scale, &copy->tensor_scale},
                                   {source->zeros, &copy->zeros}};
        for (const plane *p = own; p < own + PLANES; p++) {
            if (!tw_given(&p->from))
                continue;
            plane made = {by_expert(p->from, source, split->experts), p->to,
                          tw_dtype_bytes(p->from.dtype)};
            for (int axis = 1; axis < made.from.rank; axis++)
                made.expert_bytes *= made.from.shape[axis];
            planes[count++] = made;
        }
    }
    return count;
}

/* With a NULL `base` it only counts the bytes. */
static void *bump_allocate(char *base, int64_t *used, int64_t bytes) {
    char *at = base ? base + *used : NULL;
    *used += tw_round_up(bytes, ALIGNMENT);
    return at;
}

/* Sizes the device's and the pinned memory and, once they are allocated, places the buffers in
 * them. Between passes the pinned memory, from the header on, also stages the uploads of
 * experts. */
static void lay_out(tw_split *split, const plane planes[], int count) {
    tw_split_memory *m = &split->memory;
    tw_split_buffers *b = &split->buffers;
    const int64_t pairs = (int64_t)sizeof(int32_t) * split->pass_tokens * TW_MOE_MAX_TOP_K;
    const int64_t rows =
        (int64_t)sizeof(float) * split->pass_tokens * split->source.down->view.rows;
    m->device_bytes = m->pinned_bytes = 0;
    b->lock = bump_allocate(m->device, &m->device_bytes, sizeof *b->lock);
    b->slots = bump_allocate(m->device, &m->device_bytes, sizeof split->slots);
    b->device_ids = bump_allocate(m->device, &m->device_bytes, pairs);
    b->device_sums = bump_allocate(m->device, &m->device_bytes, rows);
    b->streamed_ids = bump_allocate(m->device, &m->device_bytes, pairs);
    b->streamed_sums = bump_allocate(m->device, &m->device_bytes, split->streamed > 0 ? rows : 0);
    b->rung = bump_allocate(m->pinned, &m->pinned_bytes, sizeof *b->rung);
    b->missed = bump_allocate(m->pinned, &m->pinned_bytes, sizeof *b->missed);
    b->header = bump_allocate(m->pinned, &m->pinned_bytes, sizeof *b->header);
    const int64_t staging_at = m->pinned_bytes - ALIGNMENT;
    b->x = bump_allocate(m->pinned, &m->pinned_bytes, rows);
    b->host_ids = bump_allocate(m->pinned, &m->pinned_bytes, pairs);
    b->weights = bump_allocate(m->pinned, &m->pinned_bytes, pairs);
    b->host_sums = bump_allocate(m->pinned, &m->pinned_bytes, rows);
    for (const plane *p = planes; p < planes + count; p++) {
        tw_tensor shaped = p->from;
        shaped.shape[0] = split->copy_count;
        *p->to = tw_dense_tensor(
            bump_allocate(m->device, &m->device_bytes, split->copy_count * p->expert_bytes),
            shaped.dtype, shaped.rank, shaped.shape);
        p->to->device = split->context->device;
        m->pinned_bytes = tw_max(m->pinned_bytes, staging_at + p->expert_bytes);
    }
    const tw_weights *sources[] = {split->source.gate, split->source.up, split->source.down};
    for (int i = 0; i < TW_EXPERT_MATRICES; i++) {
        if (!sources[i] || !tw_given(&sources[i]->grid))
            continue;
        const int64_t *shape = sources[i]->grid.shape, bytes = shape[0] * shape[1];
        split->copies[i].grid =
            tw_dense_tensor(bump_allocate(m->device, &m->device_bytes, bytes), TW_INT8, 2, shape);
        split->copies[i].grid.device = split->context->device;
        m->pinned_bytes = tw_max(m->pinned_bytes, staging_at + bytes);
    }
    m->pinned_bytes = tw_round_up(m->pinned_bytes, LARGEST_PAGE);
}

static const tw_weights *describe_copy(tw_split *split, int matrix, const tw_weights *source) {
    if (!source)
        return NULL;
    tw_weights *copy = &split->copies[matrix];
    copy->experts = tw_max(split->copy_count, 1);
    copy->view = (tw_weight_view){
        .format = source->view.format, .rows = source->view.rows, .columns = source->view.columns};
    tw_view_tensors(copy);
    return copy;
}

static tw_status upload(const tw_split *split, tw_upload what) {
    return split->context->backend->upload(split->context->self, &what);
}

static tw_status copy_expert(tw_split *split, int expert, int slot, void *stream) {
    plane planes[TW_EXPERT_MATRICES * PLANES];
    const int count = list_planes(split, planes);
    char *staged = (char *)split->buffers.header;
    for (const plane *p = planes; p < planes + count; p++) {
        tw_tensor one = p->from;
        one.data = tw_element(&p->from, expert);
        one.shape[0] = 1;
        tw_gather(staged, &one);
        TW_TRY(upload(split, (tw_upload){(char *)p->to->data + slot * p->expert_bytes, staged,
                                         p->expert_bytes, stream}));
    }
    return TW_OK;
}

static tw_status copy_grids(tw_split *split, void *stream) {
    const tw_weights *sources[] = {split->source.gate, split->source.up, split->source.down};
    char *staged = (char *)split->buffers.header;
    for (int i = 0; i < TW_EXPERT_MATRICES; i++) {
        const tw_tensor *to = &split->copies[i].grid;
        if (!sources[i] || !tw_given(to))
            continue;
        tw_gather(staged, &sources[i]->grid);
        TW_TRY(upload(split, (tw_upload){to->data, staged, to->shape[0] * to->shape[1], stream}));
    }
    return TW_OK;
}

static tw_status read_resident(const int32_t *resident, int count, int experts, bool named[]) {
    TW_TRY(tw_check_size("resident", "count", count, 0, INT32_MAX));
    if (count && !resident)
        return TW_FAIL(TW_INVALID_ARGUMENT, "resident: expected %d experts, got NULL", count);
    for (int i = 0; i < count; i++) {
        const int id = resident[i];
        if (id < 0 || id >= experts || named[id])
            return TW_FAIL(TW_INVALID_ARGUMENT,
                           "resident: expected distinct experts from 0 to %d, got %d", experts - 1,
                           id);
        named[id] = true;
    }
    return TW_OK;
}

static tw_status check_room(const tw_split *split, int count) {
    if (count <= split->copy_count)
        return TW_OK;
    return TW_FAIL(TW_INVALID_ARGUMENT,
                   "resident: there is room for %d experts of %" PRId64 " bytes, got %d",
                   split->copy_count, split->expert_bytes, count);
}

/* In a tie, an expert that already has a copy wins. */
static int next_most_used(const tw_split *split, const bool chosen[]) {
    int best = -1;
    for (int64_t e = 0, best_merit = -1; e < split->experts; e++) {
        const int64_t merit = 2 * split->counts[e] + (split->slots[e] >= 0);
        if (!chosen[e] && merit > best_merit) {
            best_merit = merit;
            best = (int)e;
        }
    }
    return best;
}

/* Adds the most used experts to the `count` chosen ones, and uploads those that lack a copy. */
static tw_status place(tw_split *split, bool chosen[], int count, bool refresh, void *stream) {
    if (refresh)
        TW_TRY(copy_grids(split, stream));
    for (; count < split->copy_count; count++)
        chosen[next_most_used(split, chosen)] = true;
    bool taken[TW_MOE_MAX_EXPERTS] = {0};
    for (int e = 0; e < split->experts; e++) {
        if (!chosen[e] || refresh)
            split->slots[e] = -1;
        else if (split->slots[e] >= 0)
            taken[split->slots[e]] = true;
    }
    for (int e = 0, slot = 0; e < split->experts; e++) {
        if (!chosen[e] || split->slots[e] >= 0)
            continue;
        while (taken[slot])
            slot++;
        TW_TRY(copy_expert(split, e, slot, stream));
        split->slots[e] = slot++;
    }
    return upload(split,
                  (tw_upload){split->buffers.slots, split->slots, sizeof split->slots, stream});
}

static tw_status check_options(const tw_split_options *o) {
    if (!o->host || o->host->device.type != TW_DEVICE_CPU)
        return TW_FAIL(TW_INVALID_ARGUMENT, "host: expected a CPU's context");
    TW_TRY(tw_check_experts(o->host->device, o->experts));
    if (!o->experts.down->experts)
        return TW_FAIL(TW_INVALID_ARGUMENT, "experts: expected stacks [E, N, K], got matrices");
    if (!(o->streamed >= 0 && o->streamed <= 1))
        return TW_FAIL(TW_INVALID_ARGUMENT, "streamed: expected 0 to 1, got %g", o->streamed);
    TW_TRY(tw_check_size("budget", "bytes", o->budget, 0, INT64_MAX));
    return tw_check_size("pass_tokens", "T", o->pass_tokens, 0, MOST_PASS_TOKENS);
}

/* Checks both ends of each expert, since experts may have been pinned one by one. */
static tw_status check_pinned(const tw_context *context, const tw_tensor *tensor) {
    int64_t ends[] = {0, 0}; /* The offsets of an expert's lowest and highest elements. */
    for (int axis = 1; axis < tensor->rank; axis++)
        ends[tensor->strides[axis] > 0] += (tensor->shape[axis] - 1) * tw_byte_stride(tensor, axis);
    for (int expert = 0; expert < tensor->shape[0] && context->backend->check_pinned; expert++)
        for (int i = 0; i < TW_COUNT(ends); i++)
            TW_TRY(context->backend->check_pinned(context->self,
                                                  (char *)tw_element(tensor, expert) + ends[i]));
    return TW_OK;
}

static tw_status init_split(tw_split *split, const tw_split_options *o) {
    bool chosen[TW_MOE_MAX_EXPERTS] = {0};
    TW_TRY(read_resident(o->resident, o->resident_count, split->experts, chosen));
    plane planes[TW_EXPERT_MATRICES * PLANES];
    const int count = list_planes(split, planes);
    for (int i = 0; i < count; i++)
        split->expert_bytes += planes[i].expert_bytes;
    split->copy_count =
        o->budget ? (int)tw_min(o->budget / tw_max(split->expert_bytes, 1), split->experts)
                  : o->resident_count;
    TW_TRY(check_room(split, o->resident_count));

    lay_out(split, planes, count);
    tw_split_memory *memory = &split->memory;
    memory->pinned = aligned_alloc(LARGEST_PAGE, (size_t)memory->pinned_bytes);
    if (!memory->pinned)
        return TW_FAIL(TW_OUT_OF_MEMORY, "split: no memory for %" PRId64 " bytes",
                       memory->pinned_bytes);
    TW_TRY(split->context->backend->open_split(split->context->self, memory));
    for (int i = 0; i < count && split->streamed > 0; i++)
        TW_TRY(check_pinned(split->context, &planes[i].from));
    lay_out(split, planes, count);
    split->copied = (tw_experts){describe_copy(split, 0, o->experts.gate),
                                 describe_copy(split, 1, o->experts.up),
                                 describe_copy(split, 2, o->experts.down)};
    memset(split->slots, -1, sizeof split->slots);
    *split->buffers.rung = *split->buffers.missed = 0;
    static const tw_split_lock unlocked;
    TW_TRY(upload(split, (tw_upload){split->buffers.lock, &unlocked, sizeof unlocked, NULL}));
    TW_TRY(place(split, chosen, o->resident_count, true, NULL));
    if (split->context->device.type == TW_DEVICE_CPU)
        return TW_OK;
    split->doorbell = (tw_doorbell){split->buffers.rung, tw_run_host_side, split};
    return split->host->backend->listen(split->host->self, &split->doorbell);
}

tw_status tw_split_create(tw_context *context, const tw_split_options *options, tw_split **split) {
    if (!split)
        return TW_FAIL(TW_INVALID_ARGUMENT, "split: expected a pointer, got NULL");
    *split = NULL;
    tw_split_options o;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("options", options, TW_SIZE_THROUGH(tw_split_options, budget), &o,
                          sizeof o));
    TW_TRY(check_options(&o));
    TW_TRY(tw_refuse_recorder("context", context));
    TW_TRY(tw_refuse_recorder("host", o.host));
    tw_split *made = calloc(1, sizeof *made);
    if (!made)
        return TW_FAIL(TW_OUT_OF_MEMORY, "split: out of memory");
    pthread_mutex_init(&made->calls, NULL);
    made->context = context;
    made->host = o.host;
    made->streamed = o.streamed;
    made->source = o.experts;
    made->experts = (int)o.experts.down->experts;
    made->pass_tokens = o.pass_tokens ? o.pass_tokens : DEFAULT_PASS_TOKENS;
    const tw_status status = init_split(made, &o);
    if (status == TW_OK)
        *split = made;
    else
        tw_split_destroy(made);
    return status;
}

void tw_split_destroy(tw_split *split) {
    if (!split)
        return;
    split->context->backend->close_split(split->context->self, &split->memory);
    split->host->backend->stop_listening(split->host->self, &split->doorbell);
    free(split->memory.pinned);
    pthread_mutex_destroy(&split->calls);
    free(split);
}

static tw_status check_split(const tw_split *split) {
    return split ? TW_OK : TW_FAIL(TW_INVALID_ARGUMENT, "split: expected a handle, got NULL");
}

static tw_status hold_lock(const tw_split *split, bool takes, void *stream) {
    const tw_context *context = split->context;
    return context->backend->hold_split
               ? context->backend->hold_split(context->self, &(tw_split_hold){split, takes, stream})
               : TW_OK;
}

static tw_status place_between_passes(tw_split *split, bool chosen[],
                                      const tw_split_place_args *a) {
    TW_TRY(hold_lock(split, true, a->stream));
    const tw_status status =
        __atomic_load_n(split->buffers.rung, __ATOMIC_ACQUIRE)
            ? TW_FAIL(TW_DEVICE_ERROR, "split: the host has not yet answered an earlier call")
            : place(split, chosen, a->resident_count, a->refresh != 0, a->stream);
    if (status == TW_OK && a->forget)
        memset(split->counts, 0, sizeof split->counts);
    const tw_status released = hold_lock(split, false, a->stream);
    return status == TW_OK ? released : status;
}

tw_status tw_split_place(tw_split *split, const tw_split_place_args *args) {
    tw_split_place_args a;
    bool chosen[TW_MOE_MAX_EXPERTS] = {0};
    TW_TRY(check_split(split));
    TW_TRY(
        tw_read_struct("args", args, TW_SIZE_THROUGH(tw_split_place_args, forget), &a, sizeof a));
    TW_TRY(read_resident(a.resident, a.resident_count, split->experts, chosen));
    TW_TRY(check_room(split, a.resident_count));
    pthread_mutex_lock(&split->calls);
    const tw_status status = place_between_passes(split, chosen, &a);
    pthread_mutex_unlock(&split->calls);
    return status;
}

tw_status tw_split_get_info(const tw_split *split, void *stream, tw_split_info *info) {
    TW_TRY(check_split(split));
    TW_TRY(upload(split, (tw_upload){.stream = stream}));
    const tw_split_info ours = {.counts = split->counts,
                                .slots = split->slots,
                                .experts = split->experts,
                                .copies = split->copy_count,
                                .expert_bytes = split->expert_bytes};
    return tw_write_struct("info", info, TW_SIZE_THROUGH(tw_split_info, expert_bytes), &ours,
                           sizeof ours);
}
