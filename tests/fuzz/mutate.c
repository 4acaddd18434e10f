/* Changes to a call that has no memory yet. Any of them may leave it valid. */
#include <float.h>
#include <math.h>

#include "tests/fuzz/call.h"

/* Near `usual`, or at or beside a power of two, as the library's limits and the types' are. */
static int64_t edge_near(int64_t usual) {
    static const int powers[] = {4, 5, 6, 8, 10, 12, 16, 20, 24, 30, 31, 32, 55, 56, 62, 63};
    static const int64_t ends[] = {INT32_MIN, INT32_MAX, INT64_MIN, INT64_MAX};
    if (one_in(3))
        return (int64_t)((uint64_t)usual + (one_in(2) ? 1 : UINT64_MAX));
    if (one_in(3))
        return one_in(2) ? 0 : between(-2, 4);
    if (one_in(4))
        return ANY_OF(ends);
    uint64_t edge = UINT64_C(1) << ANY_OF(powers);
    edge += one_in(4) ? (uint64_t)usual : (uint64_t)between(-1, 1); /* A cast would hide the top. */
    return (int64_t)(one_in(6) ? -edge : edge);
}

/* Mostly one that is given. */
static operand *any_operand(fuzz_call *c) {
    operand *o = &c->operands[between(0, c->operand_count - 1)];
    return tw_given(o->tensor) ? o : &c->operands[between(0, c->operand_count - 1)];
}

static int any_axis(const tw_tensor *t) {
    return (int)between(0, (one_in(16) ? TW_MAX_RANK : tw_max(axes_of(t), 1)) - 1);
}

static void change_size(fuzz_call *c, operand *o) {
    int64_t *size = &o->tensor->shape[any_axis(o->tensor)];
    *size = edge_near(*size);
    if (one_in(2))
        lay_out(c, o);
}

/* One wrong size fails the first comparison. To get further, it changes wherever it occurs, and so
 * may its multiples and a count of bounds. */
static void change_size_everywhere(fuzz_call *c, operand *chosen) {
    const int64_t old = chosen->tensor->shape[any_axis(chosen->tensor)];
    const uint64_t changed = (uint64_t)edge_near(old);
    const bool multiples = old > 1 && one_in(2), all = !one_in(4);
    for (operand *o = c->operands; o < c->operands + c->operand_count; o++) {
        const tw_tensor before = *o->tensor;
        const bool bounds = strncmp(o->name, "cu_", 3) == 0;
        for (int axis = 0; axis < axes_of(&before); axis++) {
            const int64_t size = (int64_t)((uint64_t)before.shape[axis] - bounds);
            if ((size == old || (multiples && size % old == 0)) && (all || one_in(2)))
                o->tensor->shape[axis] =
                    (int64_t)(changed * (uint64_t)(multiples ? size / old : 1) + bounds);
        }
        if (memcmp(before.shape, o->tensor->shape, sizeof before.shape) != 0)
            lay_out(c, o);
    }
}

static void change_rank(fuzz_call *c, operand *o) {
    tw_tensor *t = o->tensor;
    const int old = axes_of(t);
    t->rank = (int32_t)(one_in(2) ? between(0, TW_MAX_RANK + 1) : edge_near(t->rank));
    if (one_in(2)) {
        for (int axis = old; axis < axes_of(t); axis++)
            t->shape[axis] = 1;
        lay_out(c, o);
    }
}

static void change_stride(fuzz_call *c, operand *o) {
    (void)c;
    tw_tensor *t = o->tensor;
    for (int64_t times = one_in(4) ? TW_MAX_RANK : 1; times > 0; times--) {
        int64_t *stride = &t->strides[any_axis(t)];
        *stride = one_in(4) ? t->strides[any_axis(t)] : edge_near(*stride);
    }
}

static void change_type(fuzz_call *c, operand *o) {
    (void)c;
    tw_tensor *t = o->tensor;
    if (!one_in(4))
        t->dtype = (tw_dtype)(one_in(4) ? edge_near(t->dtype) : between(0, TW_INT8 + 1));
    else if (one_in(2))
        t->device.type = (tw_device_type)edge_near(t->device.type);
    else
        t->device.index = (int32_t)edge_near(t->device.index);
}

/* As if never initialised. Sizes that are read before the rank is checked show up here. */
static void scramble(fuzz_call *c, operand *o) {
    (void)c;
    tw_tensor *t = o->tensor;
    t->rank = one_in(2) ? t->rank : (int32_t)edge_near(t->rank);
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        t->shape[axis] = edge_near(t->shape[axis]);
        t->strides[axis] = one_in(2) ? 0 : edge_near(t->strides[axis]);
    }
}

static void remove_part(fuzz_call *c, operand *o) {
    (void)c;
    if (one_in(8))
        *o->tensor = tw_dense_tensor(NULL, o->tensor->dtype, o->tensor->rank, NULL);
    else if (one_in(2))
        *o->tensor = (tw_tensor){0};
    o->null_data = true;
}

static void copy_description(fuzz_call *c, operand *o) {
    const operand *model = any_operand(c);
    *o->tensor = *model->tensor;
    o->indices = model->indices;
    o->index_count = model->index_count;
}

static void alias(fuzz_call *c, operand *o) {
    operand *other = any_operand(c);
    for (int tries = 0; tries < 3 && !other->written; tries++)
        other = any_operand(c);
    if (one_in(4))
        *o->tensor = *other->tensor;
    share_memory(o, other, other->offset + (one_in(2) ? 0 : size_up_to(4096)));
}

/* Makes two tensors of one shape the halves of packed rows, or misses that by a byte. */
static void interleave(fuzz_call *c, operand *o) {
    tw_tensor *t = o->tensor;
    for (operand *other = c->operands; other < c->operands + c->operand_count; other++) {
        if (other == o || memcmp(other->tensor->shape, t->shape, sizeof t->shape) != 0 ||
            t->strides[0] <= 0 || t->strides[0] > INT16_MAX)
            continue;
        const int64_t half = t->strides[0] * tw_dtype_bytes(t->dtype);
        t->strides[0] *= 2;
        *other->tensor = *t;
        share_memory(other, o, tw_max(o->offset + half + between(-1, 1), 0));
        return;
    }
}

static void change_contents(fuzz_call *c, operand *o) {
    o->any_bits = true;
    for (int tries = 0; tries < 8 && !o->index_count; tries++)
        o = any_operand(c);
    if (!o->index_count)
        return;
    int64_t *index = &o->indices[between(0, o->index_count - 1)];
    const tw_tensor *sized = any_operand(c)->tensor;
    const uint64_t size = (uint64_t)sized->shape[one_in(2) ? 0 : any_axis(sized)];
    *index = one_in(4)   ? c->indices[between(0, c->index_count - 1)]
             : one_in(2) ? (int64_t)(size - one_in(2))
                         : edge_near(*index);
}

/* An empty tensor needs no memory however long its other axes are, so the kernels get to see it. */
static void stretch_empty(fuzz_call *c, operand *o) {
    for (int tries = 0; tries < 8 && (!tw_given(o->tensor) || has_elements(o->tensor)); tries++)
        o = any_operand(c);
    const int axis = any_axis(o->tensor);
    o->tensor->shape[axis] = edge_near(o->tensor->shape[axis]);
    o->tensor->strides[axis] = 0;
    if (one_in(2))
        change_contents(c, o);
}

static void change_tensor(fuzz_call *c) {
    static void (*const changes[])(fuzz_call *, operand *) = {change_size,
                                                              change_size_everywhere,
                                                              change_size_everywhere,
                                                              stretch_empty,
                                                              change_rank,
                                                              change_stride,
                                                              change_type,
                                                              scramble,
                                                              remove_part,
                                                              copy_description,
                                                              alias,
                                                              interleave,
                                                              change_contents,
                                                              change_contents};
    operand *o = any_operand(c);
    ANY_OF(changes)(c, o);
}

static void change_scalar(const scalar *s) {
    static const float floats[] = {NAN,     -NAN,     INFINITY,     -INFINITY, -0.0f,
                                   FLT_MAX, -FLT_MAX, FLT_TRUE_MIN, -1,        1};
    static char long_string[1000];
    static const char *const strings[] = {NULL, "", "amx", "sm_90", "avx2 ", "%s%n", long_string};
    switch (s->kind) {
    case SCALAR_ENUM:
        *(int *)s->field =
            (int)(one_in(2) ? between(0, s->enumerators) : edge_near(s->enumerators));
        break;
    case SCALAR_INT32:
        *(int32_t *)s->field = (int32_t)edge_near(*(int32_t *)s->field);
        break;
    case SCALAR_INT64:
        *(int64_t *)s->field = edge_near(*(int64_t *)s->field);
        break;
    case SCALAR_FLOAT:
        *(float *)s->field = ANY_OF(floats);
        break;
    case SCALAR_BOOL:
        *(bool *)s->field ^= true;
        break;
    case SCALAR_STRING:
        memset(long_string, 'x', sizeof long_string - 1);
        *(const char **)s->field = ANY_OF(strings);
        break;
    case SCALAR_NAME:
        break;
    }
}

static void change_struct(sized_struct *s) {
    const int64_t known = (int64_t)s->known;
    s->size = (size_t)(one_in(3)   ? edge_near(known)
                       : one_in(2) ? between(0, known)
                                   : known + between(-16, 64));
    if (s->size < s->known) /* No caller's struct ends within a pointer. */
        s->size -= s->size % sizeof(void *);
    s->sets_newer_field = s->fields && s->size > s->known && one_in(2);
}

static void change_parameter(fuzz_call *c) {
    sized_struct *s = one_in(2) ? &c->args : &c->answer;
    if (one_in(8))
        c->null_context = !c->ignores_context;
    else if (one_in(8))
        c->null_result = c->makes_handle;
    else if (s->name && one_in(8))
        s->null = true;
    else if (s->name)
        change_struct(s);
}

static void change_handle(fuzz_call *c) {
    handle *h = &c->handles[between(0, c->handle_count - 1)];
    h->passed = one_in(3) ? NULL : &c->handles[between(0, c->handle_count - 1)];
}

void mutate(fuzz_call *c) {
    c->mutated = true;
    for (int64_t changes = one_in(2) ? 1 : between(2, 5); changes > 0; changes--) {
        if (c->handle_count && one_in(12))
            change_handle(c);
        else if (c->operand_count && !one_in(4))
            change_tensor(c);
        else if (c->scalar_count && !one_in(3))
            change_scalar(&c->scalars[between(0, c->scalar_count - 1)]);
        else
            change_parameter(c);
    }
}
