/* The steps of kv_append, between which qk_rope launches its own kernel. The call must have tokens
 * and sequences. */
#pragma once

#include "cuda/attention/jobs.cuh"

/* A graph's replay cannot raise an error, and attention would read whatever a refused append left
 * in the new rows. So those rows become NaN, unless the fault record is watched. Rows that collide
 * may hold earlier keys, so outside a graph they are left alone. */
enum refusal : unsigned { WRITES_NOTHING = 1, WRITES_NAN = 2 };

struct check_state {
    /* Counts finished jobs, and in its upper half those that failed the range check by
     * themselves. */
    unsigned long long finished;
    unsigned refusals;
};

struct append_call : tw_append_problem {
    job_list list;
    int fragments;              /* Of APPEND_COLUMNS each, in a head */
    const check_state *checked; /* NULL if there was nothing to check. */
};

int64_t tw_append_scratch_bytes(const tw_gpu *gpu, const tw_append_problem *p);

/* Launches the kernels that can refuse the call, and fills in `call`. They read the new rows only
 * if the cache is quantised. */
tw_status tw_check_append(const tw_gpu *gpu, const tw_append_problem *p, char *scratch,
                          append_call *call);

tw_status tw_write_append(const tw_gpu *gpu, const append_call &call);
