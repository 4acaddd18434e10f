/* One call of a public function. It is drawn valid, perhaps mutated, and only then given memory,
 * so whatever its tensors have come to say about that memory is true. */
#pragma once

#include "common/integers.h"
#include "common/tensor.h"
#include "tests/c/check.h"
#include "tests/fuzz/random.h"

enum { MOST_OPERANDS = 64, MOST_SCALARS = 48, MOST_HANDLES = 8, MOST_INDICES = 2048 };

/* A tensor among the arguments. An optional one is listed even if it is left out. */
typedef struct operand {
    const char *name;
    tw_tensor *tensor;
    bool written;
    const struct operand *in_place_of; /* An input that this output may be. */
    const bool *copied;                /* If true, the op reads a copy that was made earlier. */

    int64_t *indices, index_count; /* The contents in row-major order, or else they are random. */
    bool any_bits;                 /* Floats include NaN and infinity. */
    bool from_half;                /* Floats are at least 1/2 in magnitude. */
    uint8_t grid_number;           /* Unless it is 0, every byte is this number of a grid. */
    bool null_data;

    struct operand *host; /* Whose allocation it lies in, if not its own. */
    int64_t offset;       /* Of its lowest byte there. */

    char *memory, *before; /* Its own allocation, and what that held before the call. */
    char *writable;        /* For each byte, whether an output has an element there. */
    int64_t bytes;
} operand;

typedef enum scalar_kind {
    SCALAR_ENUM,
    SCALAR_INT32,
    SCALAR_INT64,
    SCALAR_FLOAT,
    SCALAR_BOOL,
    SCALAR_STRING,
    SCALAR_NAME /* No field, but messages may start with it. */
} scalar_kind;

typedef struct scalar {
    const char *name;
    void *field;
    scalar_kind kind;
    int enumerators;
} scalar;

/* Weights among the arguments. */
typedef struct handle {
    const char *name;
    const tw_weights **field;
    const struct handle *passed; /* Whose weights the field gets: its own, another's or none. */
    tw_weights_options options;  /* Of size 0 if there are none. */
    tw_weights *made;
} handle;

/* A struct that starts with its size. */
typedef struct sized_struct {
    const char *name;   /* NULL if the function has no such argument. */
    void *fields;       /* NULL if the library fills them in. */
    size_t known, size; /* Its sizeof, and what it claims. */
    bool optional, null;
    bool sets_newer_field;
} sized_struct;

typedef struct fuzz_call fuzz_call;

/* What the function is handed. */
typedef struct invocation {
    const fuzz_call *call;
    tw_context *context;
    const void *args;
    void *answer;
} invocation;

typedef struct fuzz_op {
    const char *name;
    void (*draw)(fuzz_call *c);
    tw_status (*invoke)(const invocation *i);
    bool is_op; /* A program can record it. */
} fuzz_op;

struct fuzz_call {
    const fuzz_op *op;
    tw_context_options context_options;
    bool ignores_context, null_context;
    sized_struct args, answer;
    bool makes_handle, null_result;

    /* Optional: parameters outside the structs, and what must be made once there is a context. */
    void *extra;
    tw_status (*prepare)(fuzz_call *c, tw_context *context);
    void (*release)(fuzz_call *c);

    operand operands[MOST_OPERANDS];
    scalar scalars[MOST_SCALARS];
    handle handles[MOST_HANDLES];
    int64_t indices[MOST_INDICES];
    int operand_count, scalar_count, handle_count, index_count;

    tw_dtype usual_float;
    bool dense;         /* Fast paths need all the tensors that way at once. */
    bool float_weights; /* No quantised formats. */
    bool may_be_unsupported;
    bool mutated;
    bool oversized; /* Too large to allocate or to run, so only the checks may see it. */
    bool overlaps;  /* An output shares bytes with itself or with another tensor. */
};

/* ops.c */
extern const fuzz_op fuzz_ops[];
extern const int fuzz_op_count;

/* draw.c */
fuzz_call *draw_call(const fuzz_op *op);
void free_call(fuzz_call *c);
void lay_out(const fuzz_call *c, operand *o);
void share_memory(operand *guest, operand *host, int64_t offset);

/* draw_large.c; the numbers go round its few calls. */
fuzz_call *draw_large_call(int number);

/* mutate.c */
void mutate(fuzz_call *c);

/* memory.c */
int axes_of(const tw_tensor *tensor);
bool has_elements(const tw_tensor *tensor);
void give_memory(fuzz_call *c);
void restore_memory(const fuzz_call *c);
bool wrote_nothing(const fuzz_call *c);
bool wrote_only_outputs(const fuzz_call *c);
uint64_t digest_memory(const fuzz_call *c);

typedef struct tally {
    long accepted, refused, oversized;
    long unavailable; /* Valid, but not in this build or on this machine. */
} tally;

/* run.c */
tw_status make_handles(fuzz_call *c, tw_context *context);
void destroy_handles(fuzz_call *c);
/* `granted` is for refuse_allocation_after. */
tw_status run_call(const fuzz_call *c, tw_context *context, long granted);
tw_status run_on_new_context(fuzz_call *c);
/* Gives an unmutated call its memory. Returns false, and counts the call, if it is too large. */
bool prepare_valid_call(fuzz_call *c, tally *counts, bool verbose);
/* Checks and counts an unmutated call's status, and returns whether the call ran. */
bool count_valid_call(const fuzz_call *c, tw_status status, tally *counts);
void check_refusal(const fuzz_call *c);
void print_call(const fuzz_call *c);

/* The tests, of one call each: arguments.c, allocations.c, replays.c and stacks.c */
void test_arguments(fuzz_call *c, tally *counts, bool verbose);
void test_allocations(fuzz_call *c, tally *counts, bool verbose);
void test_replays(fuzz_call *c, tally *counts, bool verbose);
void test_stacks(fuzz_call *c, tally *counts, bool verbose);
