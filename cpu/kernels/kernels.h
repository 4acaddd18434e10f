/* The table of kernels that each ISA fills in. A kernel never allocates or schedules. */
#pragma once

#include "common/gdn.h"
#include "common/integers.h"
#include "common/softmax.h"
#include "cpu/kernels/block.h"

/* Rows of the state S [V, K] evolve independently, and are worked on in strips of this many.
 * The strips of a key head are numbered through all the value heads that read it. */
enum { TW_GDN_STRIP = 32, TW_LARGEST_BLOCK = 32 };

/* The most that one job may touch, which bounds a thread's scratch. */
enum { TW_GDN_JOB_HEADS = 4, TW_GDN_JOB_STRIPS = 16 };

static inline int tw_gdn_strip_floats(int key_dim) {
    return TW_GDN_STRIP * (int)tw_round_up(key_dim, TW_LARGEST_BLOCK);
}

/* Some strips of one key head, through one sequence. */
typedef struct tw_gdn_job {
    const tw_gdn_problem *problem;
    int64_t first_token;
    int64_t slot; /* Negative for padding, which only zeroes the output. */
    int tokens, tokens_done;
    int key_head, first_strip, strips;
    bool has_state;
    bool stream_output; /* It is too large to stay in cache. */
    float *carry;       /* [strips][tw_gdn_strip_floats]: the state between steps */
} tw_gdn_job;

/* Some columns of one row of a softmax. */
typedef struct tw_softmax_piece {
    const tw_softmax_problem *problem;
    tw_softmax_row row;
    int first, count;
    uintptr_t next_input; /* As much again is prefetched from here. */
    bool stream_output;
} tw_softmax_piece;

enum { TW_SOFTMAX_PLAIN_ROWS = 8 };

typedef struct tw_moments {
    float max, sum; /* sum = the sum of exp(y - max) */
} tw_moments;

typedef struct tw_kernels {
    /* Takes a job a few chunks further and returns its new tokens_done. Nothing in `scratch`
     * outlives the step. */
    int (*gdn_prefill_step)(const tw_gdn_job *job, void *scratch);
    const int64_t *gdn_scratch_bytes;

    /* `y` has room for the piece rounded up to 32 columns, and links the two calls. */
    tw_moments (*softmax_gather)(const tw_softmax_piece *piece, float *y);
    void (*softmax_emit)(const tw_softmax_piece *piece, float *y, tw_moments own, tw_moments all);
    /* Both halves, for up to TW_SOFTMAX_PLAIN_ROWS whole rows along the first axis. They are dense,
     * a multiple of 32 long, and have no mask and no logarithm. `y` has room for all. */
    void (*softmax_plain_rows)(const tw_softmax_piece *first, int rows, float *y);
    void (*finish_streaming)(void); /* A thread calls it after its last streamed piece. */
} tw_kernels;

#ifdef TW_ISA
int TW_PER_ISA(tw_gdn_prefill_step)(const tw_gdn_job *job, void *scratch);
extern const int64_t TW_PER_ISA(tw_gdn_scratch_bytes);
tw_moments TW_PER_ISA(tw_softmax_gather)(const tw_softmax_piece *piece, float *y);
void TW_PER_ISA(tw_softmax_emit)(const tw_softmax_piece *piece, float *y, tw_moments own,
                                 tw_moments all);
void TW_PER_ISA(tw_softmax_plain_rows)(const tw_softmax_piece *piece, int rows, float *y);
#endif
