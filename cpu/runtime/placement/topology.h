/* The CPUs that this process may use, grouped into cores and NUMA nodes by hwloc. */
#pragma once

#include <sched.h>
#include <stdint.h>

#include <tilewright/status.h>

/* An affinity mask for as many CPUs as Linux supports; use it with the CPU_*_S macros. */
typedef struct tw_cpu_mask {
    cpu_set_t sets[8192 / CPU_SETSIZE];
} tw_cpu_mask;

typedef struct tw_topology {
    int cpus;
    int cores, numa_nodes; /* 0 without hwloc, or if it knows none of the CPUs */
    /* The CPUs in the order that threads take them: one of every core, node after node, before
     * the second of any. NULL without hwloc. */
    int *places;
    int *place_nodes; /* The NUMA node of each, in the same allocation. */
    uint64_t node_mask;
    int64_t l2_bytes; /* Of one core. Without hwloc, that of a core with AMX. */
    struct hwloc_topology *machine;
} tw_topology;

/* The NUMA nodes in `mask`, or those nearest to a PCI device. With neither, all. Only a mask can
 * choose one that has no CPUs of its own. */
typedef struct tw_node_choice {
    uint64_t mask;
    const char *bus_id;
} tw_node_choice;

/* Call tw_topology_free even if this fails. */
tw_status tw_topology_read(const tw_cpu_mask *allowed, tw_node_choice nodes, tw_topology *topology);
void tw_topology_free(tw_topology *topology);
