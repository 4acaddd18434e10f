/* A group is some nodes of a graph that a rule replaces with Tilewright calls. The calls run where
 * its last node stood. Only that node's result, and those marked with `keep`, reach ggml's memory.
 * The others are never made, or are made in the plan's arena.
 *
 * A rule that meets something it cannot take refuses the group. Every function here accepts NULL
 * for a tensor and refuses then, so a rule tests for NULL only before it looks inside one. */
#pragma once

#include "plan.h"

enum { MAX_MEMBERS = 128, MAX_SPARE_RANGES = 16 };

typedef struct byte_range {
    uintptr_t start, end;
} byte_range;

/* See spare.h. */
typedef struct spare_memory {
    int count;
    byte_range ranges[MAX_SPARE_RANGES];
} spare_memory;

typedef struct member {
    int node;
    bool is_kept, is_bfloat16;
    char *moved_to; /* In the arena, or NULL. */
} member;

typedef struct group {
    plan *plan;
    int last;
    const char *refusal; /* The first, or NULL. */
    int count;
    size_t arena_bytes;
    spare_memory spare; /* It serves as more of the arena, and is used first. */
    call *calls;
    hook *guards, *preparations, *task;
    member members[MAX_MEMBERS]; /* Views too. */
} group;

/* The refusal of a rule that is simply not meant for these nodes. It is not reported. */
extern const char other_pattern[];

/* Refuses the group unless `holds`. Returns whether the group is still good. */
static inline bool require(group *g, bool holds, const char *reason) {
    if (!holds && !g->refusal)
        g->refusal = reason;
    return holds && !g->refusal;
}

/* Refuses the group with the library's last error. */
void refuse_as_library(group *g);

static inline const tensor *source(const tensor *node, int number) {
    return node ? node->src[number] : NULL;
}

/* The tensor under any views. */
const tensor *under_views(const tensor *t);

/* The tensor whose memory `t` lies in, which for a node that works in place is not that node. */
static inline const tensor *owner_of(const tensor *t) {
    return t->view_src ? t->view_src : t;
}

static inline bool comes_from(const tensor *t, enum ggml_op op) {
    return t && under_views(t)->op == op;
}

/* Whether `t` has all of the elements of `whole`, in the same order. */
bool is_all_of(const tensor *t, const tensor *whole);

/* A node's number, or -1 if it is not in this graph. */
int number_of(const group *g, const tensor *t);

/* Whether two tensors share any of ggml's memory. */
bool overlap(const tensor *a, const tensor *b);

/* Adds the node of this op that `t` is any view of, and returns it. */
const tensor *take_viewed(group *g, const tensor *t, enum ggml_op op);

/* The same, but `t` must have all of the node's elements in order, and they must be float32. */
const tensor *take(group *g, const tensor *t, enum ggml_op op);

/* Takes a UNARY node, and returns its input. */
const tensor *take_unary(group *g, const tensor *t, enum ggml_unary_op op);

/* Says that the calls make a member's result where ggml expects it. */
void keep(group *g, const tensor *node);

/* Gives a member's result a place in the arena. Views of it then lie there too. */
void move_to_arena(group *g, const tensor *node);

/* Stores a result in the arena as bfloat16, which halves the bytes between two calls. */
void keep_in_bfloat16(group *g, const tensor *node);

/* Does so for a product's input or output if AMX would round such values anyway: in a prompt, and
 * unless the weights are float32. */
void prefer_bfloat16(group *g, const tensor *node, const tensor *product);

/* `t` may be a view. */
bool is_in_arena(group *g, const tensor *t);
bool is_in_bfloat16(group *g, const tensor *t);

/* The address of a tensor's first element. The views that lead to it join the group. */
char *address_of(group *g, const tensor *t);

char *arena_allocate(group *g, size_t bytes);

/* As plan_allocate, and refuses the group if that fails. */
void *allocate(group *g, size_t bytes, void (*release)(void *memory));

/* The nearest node before number `before` that writes into `owner`'s memory, or -1. */
int find_writer(const group *g, const tensor *owner, int before);

/* Whether `t` holds its final values before any node of the graph has run. */
bool is_input(const group *g, const tensor *t);

/* Whether `t` is a dense float32 weight of the model, which can be read while planning. */
bool is_constant(const tensor *t);

/* Appends a call, with a copy of its arguments. Their first field is their size. */
void add_call(group *g, library_op op, const void *arguments);

/* Adds a hook to one of the group's lists, with a copy of its data. */
void add_hook(group *g, hook **list, bool (*run)(void *data), const void *data, size_t bytes);

/* Puts the group into the plan, unless it is unsafe or `checker` refuses a call. */
void commit(group *g, const char *rule, tw_context *checker);
