/* The table of kernels that each ISA fills in. A kernel never allocates or schedules. */
#pragma once

#include "common/gdn.h"
#include "cpu/kernels/block.h"

/* Rows of the state S [V, K] evolve independently, and are worked on in strips of this many.
 * The strips of a key head are numbered through all the value heads that read it. */
enum { TW_GDN_STRIP = 32 };

/* The most that one job may touch, which bounds a thread's scratch. */
enum { TW_GDN_JOB_HEADS = 4, TW_GDN_JOB_STRIPS = 16 };

/* Some strips of one key head, through one whole sequence. */
typedef struct tw_gdn_job {
    const tw_gdn_problem *problem;
    int64_t first_token;
    int64_t slot; /* Negative for padding, which only zeroes the output. */
    int tokens;
    int key_head, first_strip, strips;
    bool has_state;
} tw_gdn_job;

typedef struct tw_kernels {
    int64_t (*gdn_scratch_bytes)(int key_dim, int strips);
    void (*gdn_prefill)(const tw_gdn_job *job, void *scratch);
} tw_kernels;

#ifdef TW_ISA
#define gdn_scratch_bytes_kernel TW_PER_ISA(tw_gdn_scratch_bytes)
#define gdn_prefill_kernel TW_PER_ISA(tw_gdn_prefill)
int64_t gdn_scratch_bytes_kernel(int key_dim, int strips);
void gdn_prefill_kernel(const tw_gdn_job *job, void *scratch);
#endif
