/* The table of kernels that each ISA fills in. A kernel never allocates or schedules. */
#pragma once

#include "common/gdn.h"
#include "common/integers.h"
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

typedef struct tw_kernels {
    /* Takes a job a few chunks further and returns its new tokens_done. Nothing in `scratch`
     * outlives the step. */
    int (*gdn_prefill_step)(const tw_gdn_job *job, void *scratch);
    const int64_t *gdn_scratch_bytes;
} tw_kernels;

#ifdef TW_ISA
int TW_PER_ISA(tw_gdn_prefill_step)(const tw_gdn_job *job, void *scratch);
extern const int64_t TW_PER_ISA(tw_gdn_scratch_bytes);
#endif
