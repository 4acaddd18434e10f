#include "cpu/topology.h"

#include <stdbool.h>
#include <stdlib.h>

#include "common/error.h"
#include "config.h"

#if TW_HAVE_HWLOC
#include <hwloc.h>

/* The n-th CPU of `object` that is allowed, or -1. */
static int nth_allowed_cpu(hwloc_obj_t object, const tw_cpu_mask *allowed, int n) {
    for (int cpu = -1; (cpu = hwloc_bitmap_next(object->cpuset, cpu)) >= 0;)
        if (CPU_ISSET_S(cpu, sizeof *allowed, allowed->sets) && n-- == 0)
            return cpu;
    return -1;
}

static void describe(hwloc_topology_t machine, const tw_cpu_mask *allowed, tw_topology *topology) {
    for (hwloc_obj_t node = NULL;
         (node = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node));)
        topology->numa_nodes += nth_allowed_cpu(node, allowed, 0) >= 0;

    const int depth = hwloc_get_type_or_below_depth(machine, HWLOC_OBJ_CORE);
    int placed = 0;
    for (int sibling = 0, before = -1; placed > before; sibling++) {
        before = placed;
        for (hwloc_obj_t core = NULL; (core = hwloc_get_next_obj_by_depth(machine, depth, core));) {
            const int cpu = nth_allowed_cpu(core, allowed, sibling);
            if (cpu >= 0)
                topology->places[placed++] = cpu;
        }
        if (sibling == 0)
            topology->cores = placed;
    }
    if (placed > 0)
        topology->cpus = placed;
}

static tw_status add_hwloc(const tw_cpu_mask *allowed, tw_topology *topology) {
    hwloc_topology_t machine;
    topology->places = calloc((size_t)topology->cpus, sizeof *topology->places);
    if (!topology->places || hwloc_topology_init(&machine) != 0)
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory for the topology");
    /* Otherwise discovery moves this thread over every CPU in turn. */
    hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (hwloc_topology_load(machine) == 0)
        describe(machine, allowed, topology);
    hwloc_topology_destroy(machine);
    return TW_OK;
}
#endif

tw_status tw_topology_read(const tw_cpu_mask *allowed, tw_topology *topology) {
    *topology = (tw_topology){.cpus = CPU_COUNT_S(sizeof *allowed, allowed->sets)};
#if TW_HAVE_HWLOC
    TW_TRY(add_hwloc(allowed, topology));
#endif
    return TW_OK;
}

void tw_topology_free(tw_topology *topology) {
    free(topology->places);
}
