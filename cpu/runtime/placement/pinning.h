/* Binds the threads of a pinned team's parallel region to consecutive places of its topology. */
#pragma once

#include <stdbool.h>

#include "cpu/runtime/placement/topology.h"

typedef struct tw_pinning {
    const tw_topology *topology;
    int first;   /* Thread 0's place. */
    bool claims; /* Whether other regions keep away from these places. */
    bool caller_is_bound;
    tw_cpu_mask callers_mask;
} tw_pinning;

/* Takes the places of this thread's last region. If a concurrent region has them, it takes the
 * first `threads` that are free, if there are any. */
void tw_claim_places(tw_pinning *pinning, const tw_topology *topology, int threads);

/* Workers stay bound between regions. Thread 0 is the caller's own thread, so it is bound only
 * for a region in which its place is new or it has strayed from the topology's CPUs. Otherwise the
 * scheduler keeps it on the one core that has no worker, and no system call is made. */
void tw_pin_thread(tw_pinning *pinning, int thread);

/* Restores the caller's affinity mask, and releases the places. */
void tw_leave_places(const tw_pinning *pinning);
