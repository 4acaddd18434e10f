#include "cpu/runtime/placement/pinning.h"

#include <pthread.h>
#include <stdatomic.h>

#include "common/integers.h"

/* Indexed by the CPU of a region's first place, so that different contexts avoid each other too. */
static atomic_bool claimed[8 * sizeof(tw_cpu_mask)];

static void forget_claims(void) {
    for (int cpu = 0; cpu < TW_COUNT(claimed); cpu++)
        atomic_store_explicit(&claimed[cpu], false, memory_order_relaxed);
}

__attribute__((constructor)) static void prepare_for_fork(void) {
    pthread_atfork(NULL, NULL, forget_claims);
}

static bool claim(const tw_topology *topology, int place) {
    return !atomic_exchange_explicit(&claimed[topology->places[place]], true, memory_order_relaxed);
}

void tw_claim_places(tw_pinning *pinning, const tw_topology *topology, int threads) {
    static _Thread_local int last;
    if (last % threads || last + threads > topology->cpus)
        last = 0;
    bool claims = claim(topology, last);
    for (int place = 0; !claims && place + threads <= topology->cpus; place += threads) {
        claims = claim(topology, place);
        last = claims ? place : last;
    }
    pinning->topology = topology;
    pinning->first = last;
    pinning->claims = claims;
    pinning->caller_is_bound = false;
}

/* If the system refuses, the thread works where it is. */
static void bind_thread(int cpu) {
    tw_cpu_mask mask = {0};
    CPU_SET_S(cpu, sizeof mask, mask.sets);
    sched_setaffinity(0, sizeof mask, mask.sets);
}

static bool runs_within(const tw_topology *topology) {
    const int cpu = sched_getcpu();
    for (int place = 0; place < topology->cpus; place++)
        if (topology->places[place] == cpu)
            return true;
    return false;
}

void tw_pin_thread(tw_pinning *pinning, int thread) {
    static _Thread_local int workers_cpu = -1, callers_cpu = -1;
    const tw_topology *topology = pinning->topology;
    const int cpu = topology->places[(pinning->first + thread) % topology->cpus];
    if (thread > 0) {
        if (cpu != workers_cpu)
            bind_thread(workers_cpu = cpu);
    } else if (cpu != callers_cpu || !runs_within(topology)) {
        pinning->caller_is_bound =
            sched_getaffinity(0, sizeof pinning->callers_mask, pinning->callers_mask.sets) == 0;
        if (pinning->caller_is_bound)
            bind_thread(callers_cpu = cpu);
    }
}

void tw_leave_places(const tw_pinning *pinning) {
    if (pinning->caller_is_bound)
        sched_setaffinity(0, sizeof pinning->callers_mask, pinning->callers_mask.sets);
    if (pinning->claims)
        atomic_store_explicit(&claimed[pinning->topology->places[pinning->first]], false,
                              memory_order_relaxed);
}
