#include "cpu/threads.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "config.h"
#include "cpu/cgroup.h"
#include "cpu/crew.h"
#include "cpu/float_mode.h"

#if TW_HAVE_OPENMP
#include <omp.h>

/* libgomp's workers do not survive a fork, and the child would wait for them for ever. Retiring
 * them first lets both processes start new ones. */
static void retire_workers(void) {
    omp_pause_resource_all(omp_pause_soft);
}

__attribute__((constructor)) static void prepare_for_fork(void) {
    pthread_atfork(retire_workers, NULL, NULL);
}

/* Under OMP_PROC_BIND the runtime has narrowed this thread to one place; its team has them all. */
static void add_openmp_places(tw_cpu_mask *mask) {
    if (omp_get_proc_bind() == omp_proc_bind_false)
        return;
    for (int place = 0; place < omp_get_num_places(); place++) {
        int cpus[8 * sizeof *mask];
        omp_get_place_proc_ids(place, cpus);
        for (int i = 0; i < omp_get_place_num_procs(place); i++)
            CPU_SET_S(cpus[i], sizeof *mask, mask->sets);
    }
}
#endif

static void cap_threads(tw_team *team, long limit, const char *reason) {
    if (limit > 0 && limit < team->threads) {
        team->threads = (int)limit;
        team->reason = reason;
    }
}

void tw_choose_thread_count(tw_team *team, const char *root) {
    const tw_topology *topology = &team->topology;
    const char *requested = getenv("OMP_NUM_THREADS");
    team->threads = topology->cores ? topology->cores : topology->cpus;
    team->reason = topology->cores ? "the physical cores in the affinity mask"
                                   : "the CPUs in the affinity mask";
    cap_threads(team, tw_cgroup_cpu_quota(root), "the cgroup's CPU quota");
    cap_threads(team, requested ? strtol(requested, NULL, 10) : 0, "OMP_NUM_THREADS");
    cap_threads(team, TW_MAX_THREADS, "TW_MAX_THREADS");
    cap_threads(team, !TW_HAVE_OPENMP && !team->executor, "built without OpenMP");
}

static tw_status read_nodes(const tw_context_options *options, tw_node_choice *nodes) {
    const tw_context *gpu = options->near;
    if (gpu && (options->node_mask || !gpu->backend->bus_id))
        return TW_FAIL(TW_INVALID_ARGUMENT, "near: expected a GPU's context, and no other nodes");
    *nodes = (tw_node_choice){options->node_mask, gpu ? gpu->backend->bus_id(gpu->self) : NULL};
    return TW_OK;
}

tw_status tw_team_init(tw_team *team, const tw_context_options *options) {
    const char *pinning = options->near          ? "near"
                          : options->node_mask   ? "node_mask"
                          : options->pin_threads ? "pin_threads"
                                                 : NULL;
    *team = (tw_team){.threads = options->threads,
                      .reason = "asked for",
                      .pinned = pinning != NULL,
                      .executor = options->executor,
                      .executor_data = options->executor_data};
    if (options->executor && pinning)
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s: an executor's threads are its own to pin",
                       pinning);
    if (options->threads < 0 || options->threads > TW_MAX_THREADS)
        return TW_FAIL(options->threads < 0 ? TW_INVALID_ARGUMENT : TW_UNSUPPORTED,
                       "threads: expected 1 to %d, or 0 for the default, got %d", TW_MAX_THREADS,
                       options->threads);
    if (options->threads > 1 && !TW_HAVE_OPENMP && !options->executor)
        return TW_FAIL(TW_UNSUPPORTED, "threads: this library was built without OpenMP");
    if (pinning && !TW_HAVE_HWLOC)
        return TW_FAIL(TW_UNSUPPORTED, "%s: this library was built without hwloc", pinning);

    tw_cpu_mask allowed;
    if (sched_getaffinity(0, sizeof allowed, allowed.sets) != 0)
        return TW_FAIL(TW_DEVICE_ERROR, "context: cannot read the affinity mask");
#if TW_HAVE_OPENMP
    add_openmp_places(&allowed);
#endif
    tw_node_choice nodes;
    TW_TRY(read_nodes(options, &nodes));
    TW_TRY(tw_topology_read(&allowed, nodes, &team->topology));
    if (pinning && !team->topology.cores)
        return TW_FAIL(TW_UNSUPPORTED, "%s: hwloc found no such core in the affinity mask",
                       pinning);
    if (options->threads == 0)
        tw_choose_thread_count(team, "");
    return TW_OK;
}

void tw_team_free(tw_team *team) {
    tw_topology_free(&team->topology);
}

/* If the system refuses, the thread works where it is. */
static void bind_thread(int cpu) {
    tw_cpu_mask mask = {0};
    CPU_SET_S(cpu, sizeof mask, mask.sets);
    sched_setaffinity(0, sizeof mask, mask.sets);
}

typedef struct team_run {
    const tw_team *team;
    tw_worker *worker;
    void *shared;
    int executor_threads;
    _Alignas(64) _Atomic int64_t claims;
} team_run;

/* Workers stay bound between runs. Thread 0 is the caller's, which does not. */
static void pin(const tw_team *team, int thread) {
    static _Thread_local int bound_cpu = -1;
    const int cpu = team->topology.places[thread % team->topology.cpus];
    if (thread == 0 || cpu != bound_cpu)
        bind_thread(bound_cpu = cpu);
}

static void run_as(team_run *run, int thread, int threads) {
    const tw_team *team = run->team;
    tw_cpu_mask callers_mask;
    const bool release = team->pinned && thread == 0 &&
                         sched_getaffinity(0, sizeof callers_mask, callers_mask.sets) == 0;
    if (release || (team->pinned && thread > 0))
        pin(team, thread);

    const tw_float_mode callers_mode = tw_get_float_mode();
    tw_set_float_mode(TW_KERNEL_FLOAT_MODE);
    run->worker(run->shared, &(tw_seat){thread, threads, .claims = &run->claims});
    tw_set_float_mode(callers_mode);

    if (release)
        sched_setaffinity(0, sizeof callers_mask, callers_mask.sets);
}

static void run_for_executor(void *job, int32_t thread) {
    team_run *run = job;
    run_as(run, thread, run->executor_threads);
}

void tw_team_run(const tw_team *team, int64_t jobs, tw_worker *worker, void *shared) {
    if (tw_crew_run(team, jobs, worker, shared))
        return;
    team_run run = {team, worker, shared, (int)tw_min(jobs, team->threads)};
    if (team->threads == 1 || jobs <= 1) {
        run_as(&run, 0, 1);
        return;
    }
    if (team->executor) {
        team->executor(team->executor_data, run_for_executor, &run, run.executor_threads);
        return;
    }
#if TW_HAVE_OPENMP
    /* Always the whole team: libgomp ends the threads that a smaller region leaves out. */
#pragma omp parallel num_threads(team->threads)
    run_as(&run, omp_get_thread_num(), omp_get_num_threads());
#endif
}

#if TW_HAVE_ONEDNN
/* oneDNN counts on getting every thread that it planned for. */
const char *tw_lending_obstacle(const tw_team *team) {
    if (team->executor)
        return "the context has an executor";
    if (team->threads > 1 && (omp_get_level() > 0 || omp_get_max_active_levels() == 0 ||
                              omp_get_thread_limit() < team->threads))
        return "OpenMP would supply fewer threads than the context has";
    return NULL;
}

static _Thread_local tw_float_mode own_mode;
static _Thread_local bool is_lent;

static void prepare_workers(const tw_team *team) {
#pragma omp parallel num_threads(team->threads)
    if (omp_get_thread_num() > 0) {
        is_lent = true;
        own_mode = tw_get_float_mode();
        tw_set_float_mode(TW_KERNEL_FLOAT_MODE);
        if (team->pinned)
            pin(team, omp_get_thread_num());
    }
}

/* A thread that was started during the loan gets the caller's mode, as it would have otherwise. */
static void restore_workers(const tw_team *team) {
    const tw_float_mode callers_mode = tw_get_float_mode();
#pragma omp parallel num_threads(team->threads)
    {
        tw_set_float_mode(is_lent ? own_mode : callers_mode);
        is_lent = false;
    }
}

void tw_team_lend(const tw_team *team, tw_worker *worker, void *shared) {
    const int threads = omp_get_max_threads(), dynamic = omp_get_dynamic();
    omp_set_num_threads(team->threads);
    omp_set_dynamic(false);
    if (team->threads > 1)
        prepare_workers(team);
    run_as(&(team_run){team, worker, shared}, 0, 1);
    if (team->threads > 1)
        restore_workers(team);
    omp_set_dynamic(dynamic);
    omp_set_num_threads(threads);
}
#endif
