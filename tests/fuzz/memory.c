/* Gives a call's tensors exactly the memory that they describe, and sees what was written. */
#include <math.h>

#include "tests/fuzz/call.h"

enum { MOST_ELEMENTS = 1 << 18, MOST_BYTES = 1 << 22, LONGEST_MUTATED_AXIS = 8192 };

int axes_of(const tw_tensor *tensor) {
    return (int)tw_min(tw_max(tensor->rank, 0), TW_MAX_RANK);
}

bool has_elements(const tw_tensor *tensor) {
    bool has = tw_given(tensor);
    for (int axis = 0; axis < axes_of(tensor); axis++)
        has &= tensor->shape[axis] > 0;
    return has;
}

/* In doubles, which no shape overflows and which are exact for all that is allocated. */
typedef struct extent {
    double elements, longest_axis;
    double bytes, below; /* From the lowest byte to the end, and to `data`. */
} extent;

static extent extent_of(const tw_tensor *t) {
    if (!has_elements(t))
        return (extent){0};
    const double width = (double)tw_dtype_bytes(t->dtype);
    extent e = {1, 1, width};
    for (int axis = 0; axis < axes_of(t); axis++) {
        const double size = (double)t->shape[axis];
        const double reach = (size - 1) * (double)t->strides[axis] * width;
        e.elements *= size;
        e.longest_axis = fmax(e.longest_axis, size);
        e.bytes += fabs(reach);
        e.below += fmax(-reach, 0);
    }
    return e;
}

/* Two long axes could make a right call so slow that it would pass for a hang. */
static bool is_oversized(const fuzz_call *c, extent e) {
    return e.elements > MOST_ELEMENTS || e.bytes > MOST_BYTES ||
           (c->mutated && e.longest_axis > LONGEST_MUTATED_AXIS);
}

static operand *owner_of(operand *o) {
    while (o->host)
        o = o->host;
    return o;
}

/* Goes through a tensor's elements in row-major order. */
typedef struct cursor {
    const tw_tensor *tensor;
    int64_t left, at; /* `at` is in bytes from the start of the allocation. */
    int64_t index[TW_MAX_RANK];
} cursor;

static cursor first_element(const operand *o) {
    const extent e = extent_of(o->tensor);
    return (cursor){o->tensor, (int64_t)e.elements, o->offset + (int64_t)e.below};
}

static void advance(cursor *p) {
    p->left--;
    for (int axis = axes_of(p->tensor) - 1; axis >= 0; axis--) {
        const int64_t step = tw_byte_stride(p->tensor, axis);
        p->at += step;
        if (++p->index[axis] < p->tensor->shape[axis])
            return;
        p->at -= step * p->index[axis];
        p->index[axis] = 0;
    }
}

/* Floats are never 0, so that they can be scales, and integers often are, so that they mask. */
static void store_random(char *to, tw_dtype dtype, bool from_half) {
    const uint64_t bits = random_bits();
    const float x = ((float)(bits % 256) - 127.5f) / 128;
    if (dtype == TW_FLOAT32 || dtype == TW_FLOAT16 || dtype == TW_BFLOAT16)
        tw_store_float(to, dtype, from_half ? (x + copysignf(1, x)) / 2 : x);
    else if (dtype == TW_BOOL || dtype == TW_INT32 || dtype == TW_INT64)
        memset(to, bits % 4 != 0, (size_t)tw_dtype_bytes(dtype));
    else
        *to = (char)(bits & 0xbf); /* Without that bit, no small float or GGUF scale is NaN. */
}

static void fill(const operand *o, char *memory) {
    enum { PERIOD = 4 * 67 }; /* Drawing every element would take most of the run. */
    const tw_dtype dtype = o->tensor->dtype;
    const int64_t width = tw_dtype_bytes(dtype), bytes = (int64_t)extent_of(o->tensor).bytes;
    const int64_t drawn = tw_min(bytes, PERIOD * width);
    char *start = memory + o->offset;
    for (int64_t at = 0; at < drawn; at += width) {
        store_random(start + at, dtype, o->from_half);
        for (int64_t i = 0; o->any_bits && i < width; i++)
            start[at + i] = (char)(one_in(2) ? random_bits() : one_in(2) ? 0xff : 0);
    }
    if (o->grid_number)
        memset(start, o->grid_number, (size_t)drawn);
    for (int64_t at = drawn; at < bytes; at += drawn)
        memcpy(start + at, start, (size_t)tw_min(drawn, bytes - at));

    int64_t n = 0;
    for (cursor p = first_element(o); o->index_count && p.left; advance(&p)) {
        const int64_t wide = o->indices[tw_min(n++, o->index_count - 1)];
        const int32_t narrow = (int32_t)wide;
        memcpy(memory + p.at, width == 8 ? (const void *)&wide : &narrow, (size_t)width);
    }
}

/* Returns whether the operand overlaps an earlier output. If it is an output, marks its bytes. */
static bool meets_outputs(operand *o) {
    char *writable = owner_of(o)->writable;
    const int64_t width = tw_dtype_bytes(o->tensor->dtype);
    bool meets = false;
    for (cursor p = first_element(o); writable && p.left; advance(&p))
        for (int64_t at = p.at; at < p.at + width; at++) {
            meets |= writable[at];
            writable[at] = (char)(writable[at] | o->written);
        }
    return meets;
}

static bool may_meet_outputs(const fuzz_call *c, const operand *input) {
    bool may = input->copied && *input->copied;
    for (const operand *o = c->operands; o < c->operands + c->operand_count; o++)
        may |= o->in_place_of == input && o->tensor->data == input->tensor->data;
    /* Weights that a mutation left out of the arguments may lie anywhere. */
    for (const handle *h = c->handles; h < c->handles + c->handle_count; h++)
        may |= input->copied == &h->options.repack && h->passed != h;
    return may;
}

static void allocate(fuzz_call *c) {
    operand *const end = c->operands + c->operand_count;
    for (operand *o = c->operands; o < end; o++) {
        operand *owner = owner_of(o);
        owner->bytes = tw_max(owner->bytes, o->offset + (int64_t)extent_of(o->tensor).bytes);
    }
    for (operand *o = c->operands; o < end; o++) {
        operand *owner = owner_of(o);
        const size_t bytes = (size_t)tw_max(owner->bytes, 1);
        if (!owner->memory) {
            CHECK((owner->memory = malloc(bytes)) && (owner->before = malloc(bytes)));
            memset(owner->memory, 0xa5, bytes);
        }
        if (o->written && !owner->writable)
            CHECK((owner->writable = calloc(bytes, 1)));
        fill(o, owner->memory);
        o->tensor->data =
            has_elements(o->tensor) ? owner->memory + first_element(o).at : owner->memory + bytes;
    }
    for (operand *o = c->operands; o < end; o++)
        if (o->bytes)
            memcpy(o->before, o->memory, (size_t)o->bytes);
}

void give_memory(fuzz_call *c) {
    operand *const end = c->operands + c->operand_count;
    for (operand *o = c->operands; o < end; o++)
        c->oversized |= is_oversized(c, extent_of(o->tensor));
    if (!c->oversized)
        allocate(c);
    for (operand *o = c->operands; o < end; o++) {
        /* Far enough apart to pass the check for overlap, and where any access faults. */
        if (c->oversized)
            o->tensor->data = (void *)((uintptr_t)(2 * (owner_of(o) - c->operands) + 1) << 58);
        if (c->oversized && o->grid_number) { /* The checks read a grid. */
            static int64_t numbers[UINT8_MAX + 1];
            o->tensor->data = memset(&numbers[o->grid_number], o->grid_number, sizeof *numbers);
            memset(o->tensor->strides, 0, sizeof o->tensor->strides);
        }
        const bool needs_none = !has_elements(o->tensor);
        const bool dangles = tw_given(o->tensor) ? one_in(2) : o->tensor->rank && one_in(2);
        if (o->null_data || (needs_none && !dangles))
            o->tensor->data = NULL;
    }
    for (operand *o = c->operands; o < end; o++)
        c->overlaps |= o->written && meets_outputs(o);
    for (operand *o = c->operands; o < end; o++)
        c->overlaps |= !o->written && !may_meet_outputs(c, o) && meets_outputs(o);
}

void restore_memory(const fuzz_call *c) {
    for (const operand *o = c->operands; o < c->operands + c->operand_count; o++)
        if (o->bytes)
            memcpy(o->memory, o->before, (size_t)o->bytes);
}

static bool is_unchanged(const operand *o) {
    return !o->bytes || memcmp(o->memory, o->before, (size_t)o->bytes) == 0;
}

bool wrote_nothing(const fuzz_call *c) {
    for (const operand *o = c->operands; o < c->operands + c->operand_count; o++)
        if (!is_unchanged(o))
            return false;
    return true;
}

bool wrote_only_outputs(const fuzz_call *c) {
    for (const operand *o = c->operands; o < c->operands + c->operand_count; o++)
        for (int64_t at = is_unchanged(o) ? o->bytes : 0; at < o->bytes; at++)
            if (!(o->writable && o->writable[at]) && o->memory[at] != o->before[at])
                return false;
    return true;
}

/* FNV-1a */
uint64_t digest_memory(const fuzz_call *c) {
    uint64_t digest = 0xcbf29ce484222325;
    for (const operand *o = c->operands; o < c->operands + c->operand_count; o++)
        for (int64_t at = 0; o->writable && at < o->bytes; at++)
            digest = (digest ^ (uint8_t)o->memory[at]) * 0x100000001b3;
    return digest;
}
