/* A context's team of threads. Ops reach OpenMP only through this header. */
#pragma once

#include <stdatomic.h>

#include <tilewright/context.h>

#include "cpu/runtime/placement/topology.h"

typedef struct tw_team {
    tw_topology topology;
    int threads;
    const char *reason; /* Why there are that many. */
    bool pinned;
    bool uses_tiles;       /* Whether its kernels use AMX (tile_state.h). */
    tw_executor *executor; /* NULL for OpenMP. */
    void *executor_data;
    struct tw_spinning_team *spinning; /* If not NULL, regions are its stages (spinning_team.h). */
} tw_team;

/* Call tw_team_free even if this fails. */
tw_status tw_team_init(tw_team *team, const tw_context_options *options);
void tw_team_free(tw_team *team);

/* Sets the default number of threads for team->topology. `root` is as in cgroup.h. */
void tw_choose_thread_count(tw_team *team, const char *root);

/* A thread's NUMA node, or -1 unless the team is pinned to several. Concurrent regions take other
 * places (pinning.h), so this is only good for speed. */
static inline int tw_node_of_thread(const tw_team *team, int thread) {
    const tw_topology *topology = &team->topology;
    return team->pinned && topology->numa_nodes > 1 ? topology->place_nodes[thread % topology->cpus]
                                                    : -1;
}

/* The least work that is worth a job of its own, given that for a region of OpenMP. A spinning
 * team starts a stage in a fraction of the time. */
static inline int64_t tw_job_grain(const tw_team *team, int64_t for_region) {
    return team->spinning ? (for_region + 7) / 8 : for_region;
}

/* One thread's part in a parallel region. */
typedef struct tw_worker {
    int thread, threads;
    bool started;
    _Atomic int64_t *claims;
} tw_worker;

/* Returns the number of the thread's next job, from a shared counter. The first is the thread's own
 * number, so that a small call which is repeated finds its data in the same core's cache. */
static inline int64_t tw_claim_job(tw_worker *worker) {
    if (worker->started)
        return worker->threads + (*worker->claims)++;
    worker->started = true;
    return worker->thread;
}

typedef void tw_task(void *shared, tw_worker *worker);

/* A parallel region: runs `task` on each thread, or only on the caller's if there is a single job.
 * OpenMP may supply fewer threads than asked for, so workers claim jobs until none is left. Inside
 * the task, arithmetic rounds to nearest and flushes denormals, whatever the caller had set, and
 * there is TW_KERNEL_STACK of stack. */
void tw_parallel(const tw_team *team, int64_t jobs, tw_task *task, void *shared);

/* Lends the team to another OpenMP library, such as oneDNN. `task` runs on the caller's thread, and
 * the regions that it opens get the team's threads, pinning and float mode. The team must have no
 * executor. The caller's OpenMP settings are restored afterwards. Returns NULL, or else why the
 * team cannot be lent now, and then `task` has not run. */
const char *tw_team_lend(const tw_team *team, tw_task *task, void *shared);
