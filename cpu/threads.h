/* A context's team of threads. All of OpenMP is behind this header. */
#pragma once

#include <tilewright/context.h>

#include "cpu/topology.h"

typedef struct tw_team {
    tw_topology topology;
    int threads;
    const char *reason; /* For that many. */
    bool pinned;
    tw_executor *executor; /* NULL for OpenMP. */
    void *executor_data;
} tw_team;

/* Call tw_team_free even if this fails. */
tw_status tw_team_init(tw_team *team, const tw_context_options *options);
void tw_team_free(tw_team *team);

/* The default for team->topology. `root` is as in cgroup.h. */
void tw_choose_thread_count(tw_team *team, const char *root);

typedef void tw_worker(void *shared, int thread);

/* Runs `worker` on each thread, or only on the caller's if there is a single job. OpenMP may
 * supply fewer threads than asked for, so workers claim jobs from a counter. Inside a worker,
 * arithmetic rounds to nearest and flushes denormals, whatever the caller had set. */
void tw_team_run(const tw_team *team, int64_t jobs, tw_worker *worker, void *shared);
