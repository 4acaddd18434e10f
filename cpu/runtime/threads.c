#include "cpu/runtime/threads.h"

#include <stdlib.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/stack.h"
#include "config.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/placement/cgroup.h"
#include "cpu/runtime/placement/pinning.h"
#include "cpu/runtime/region.h"
#include "cpu/runtime/spinning_team.h"
#include "cpu/runtime/tile_state.h"

#if TW_HAVE_OPENMP
#include <omp.h>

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
    /* Even a query starts LLVM's OpenMP, which may then bind the calling thread. */
    if (!options->executor || options->threads == 0)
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

typedef struct parallel_region {
    const tw_team *team;
    tw_task *task;
    void *shared;
    int executor_threads;
    tw_pinning pinning; /* If the team is pinned. */
    _Alignas(64) _Atomic int64_t claims;
} parallel_region;

/* Sets the fields one by one, since clearing the padding would be a noticeable part of a small
 * call. */
static void begin_region(parallel_region *region, const tw_team *team, tw_task *task,
                         void *shared) {
    region->team = team;
    region->task = task;
    region->shared = shared;
    atomic_init(&region->claims, 0);
    if (team->pinned)
        tw_claim_places(&region->pinning, &team->topology, team->threads);
}

static void end_region(const parallel_region *region) {
    if (region->team->pinned)
        tw_leave_places(&region->pinning);
}

typedef struct thread_part {
    const parallel_region *region;
    tw_worker worker;
} thread_part;

/* What a thread gets back after its part of a region. */
typedef struct thread_mode {
    tw_float_mode floats;
    tile_config tiles;
} thread_mode;

static void enter_kernel_mode(const tw_team *team, thread_mode *saved) {
    saved->floats = tw_get_float_mode();
    saved->tiles.palette = 0;
    if (team->uses_tiles)
        tw_save_tile_config(&saved->tiles);
    tw_set_float_mode(TW_KERNEL_FLOAT_MODE);
}

static void leave_kernel_mode(const thread_mode *saved) {
    tw_restore_tile_config(&saved->tiles);
    tw_set_float_mode(saved->floats);
}

static void work_in_kernel_mode(void *own) {
    thread_part *t = own;
    thread_mode callers_mode;
    enter_kernel_mode(t->region->team, &callers_mode);
    t->region->task(t->region->shared, &t->worker);
    leave_kernel_mode(&callers_mode);
}

static void run_thread(void *job, int thread, int threads) {
    parallel_region *region = job;
    thread_part own = {region, {thread, threads, .claims = &region->claims}};
    if (region->team->pinned)
        tw_pin_thread(&region->pinning, thread);
#if TW_HAVE_OPENMP
    if (thread > 0 && !region->team->executor && tw_workers_have_stack()) {
        work_in_kernel_mode(&own);
        return;
    }
#endif
    tw_call_with_stack(TW_KERNEL_STACK, work_in_kernel_mode, &own);
}

static void run_for_executor(void *job, int32_t thread) {
    run_thread(job, thread, ((parallel_region *)job)->executor_threads);
}

void tw_parallel(const tw_team *team, int64_t jobs, tw_task *task, void *shared) {
    if (tw_spinning_parallel(team, jobs, task, shared))
        return;
    parallel_region region;
    begin_region(&region, team, task, shared);
    region.executor_threads = (int)tw_min(jobs, team->threads);
    if (team->threads == 1 || jobs <= 1)
        run_thread(&region, 0, 1);
    else if (team->executor)
        team->executor(team->executor_data, run_for_executor, &region, region.executor_threads);
#if TW_HAVE_OPENMP
    else /* Always the whole team: libgomp ends the threads that a smaller region leaves out. */
        tw_run_region(team->threads, run_thread, &region);
#endif
    end_region(&region);
}

#if TW_HAVE_ONEDNN
static _Thread_local thread_mode own_mode;
static _Thread_local bool is_lent;

static void prepare_worker(void *job, int thread, int threads) {
    (void)threads;
    parallel_region *region = job;
    if (thread == 0)
        return;
    is_lent = true;
    enter_kernel_mode(region->team, &own_mode);
    if (region->team->pinned)
        tw_pin_thread(&region->pinning, thread);
}

/* A thread that was started while the team was lent gets the caller's mode, as it would have
 * otherwise. */
static void restore_worker(void *callers_mode, int thread, int threads) {
    (void)thread, (void)threads;
    leave_kernel_mode(is_lent ? &own_mode : callers_mode);
    is_lent = false;
}

static void lend_workers(const tw_team *team, tw_task *task, void *shared) {
    parallel_region region;
    begin_region(&region, team, task, shared);
    tw_run_region(team->threads, prepare_worker, &region);
    run_thread(&region, 0, 1);
    end_region(&region);
    tw_run_region(team->threads, restore_worker, &(thread_mode){tw_get_float_mode()});
}

/* oneDNN counts on getting every thread that it planned for. */
const char *tw_team_lend(const tw_team *team, tw_task *task, void *shared) {
    const int threads = omp_get_max_threads(), dynamic = omp_get_dynamic();
    const char *why_not = NULL;
    if (team->threads > 1) {
        omp_set_dynamic(false);
        why_not = tw_start_workers(team->threads);
    }
    if (!why_not) {
        omp_set_num_threads(team->threads);
        lend_workers(team, task, shared);
        omp_set_num_threads(threads);
    }
    omp_set_dynamic(dynamic);
    return why_not;
}
#endif
