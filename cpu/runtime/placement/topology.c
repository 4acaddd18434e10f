#include "cpu/runtime/placement/topology.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "config.h"

#if TW_HAVE_HWLOC
#include <hwloc.h>

enum { MOST_NODES = 64 };

/* The n-th CPU of `object` that is allowed, or -1. */
static int nth_allowed_cpu(hwloc_obj_t object, const tw_cpu_mask *allowed, int n) {
    for (int cpu = -1; (cpu = hwloc_bitmap_next(object->cpuset, cpu)) >= 0;)
        if (CPU_ISSET_S(cpu, sizeof *allowed, allowed->sets) && n-- == 0)
            return cpu;
    return -1;
}

static uint64_t bit_of(hwloc_obj_t node) {
    return node->os_index < MOST_NODES ? (uint64_t)1 << node->os_index : 0;
}

static hwloc_obj_t next_node(hwloc_topology_t machine, hwloc_obj_t node) {
    return hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node);
}

/* Some nodes have no CPUs, such as a GPU's memory on Grace Hopper, and hwloc assigns them the
 * nearest ones. It does not label all such nodes, but Linux numbers them after the CPUs' own nodes.
 */
static bool is_main_memory(hwloc_topology_t machine, hwloc_obj_t node) {
    if (node->subtype && strcmp(node->subtype, "GPUMemory") == 0)
        return false;
    for (hwloc_obj_t other = NULL; (other = next_node(machine, other));)
        if (other->os_index < node->os_index &&
            hwloc_bitmap_intersects(other->cpuset, node->cpuset))
            return false;
    return true;
}

static tw_status find_nodes_near(hwloc_topology_t machine, const char *bus_id, uint64_t *mask) {
    hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(machine, bus_id);
    if (!device)
        return TW_FAIL(TW_UNSUPPORTED, "near: hwloc finds no PCI device %s", bus_id);
    hwloc_const_cpuset_t cpus = hwloc_get_non_io_ancestor_obj(machine, device)->cpuset;
    *mask = 0;
    for (hwloc_obj_t node = NULL; (node = next_node(machine, node));)
        if (hwloc_bitmap_intersects(node->cpuset, cpus) && is_main_memory(machine, node))
            *mask |= bit_of(node);
    return *mask ? TW_OK
                 : TW_FAIL(TW_UNSUPPORTED, "near: this process has no NUMA node near %s", bus_id);
}

/* Takes the CPUs of other nodes out of `allowed`. */
static tw_status keep_to_nodes(hwloc_topology_t machine, uint64_t mask, tw_cpu_mask *allowed) {
    tw_cpu_mask kept = {0};
    for (int n = 0; n < MOST_NODES; n++) {
        if (!(mask >> n & 1))
            continue;
        hwloc_obj_t node = hwloc_get_numanode_obj_by_os_index(machine, n);
        if (!node)
            return TW_FAIL(TW_INVALID_ARGUMENT, "node_mask: this process has no NUMA node %d", n);
        for (int cpu = -1; (cpu = hwloc_bitmap_next(node->cpuset, cpu)) >= 0;)
            CPU_SET_S(cpu, sizeof kept, kept.sets);
    }
    CPU_AND_S(sizeof kept, allowed->sets, allowed->sets, kept.sets);
    return TW_OK;
}

/* The first of the topology's nodes that has this CPU, or -1. */
static int node_of_cpu(const tw_topology *topology, int cpu) {
    for (hwloc_obj_t node = NULL; (node = next_node(topology->machine, node));)
        if (topology->node_mask & bit_of(node) && hwloc_bitmap_isset(node->cpuset, cpu))
            return (int)node->os_index;
    return -1;
}

/* Some cores share their L2 with a few others. */
static void read_l2_size(tw_topology *topology) {
    hwloc_topology_t machine = topology->machine;
    hwloc_obj_t cpu = hwloc_get_pu_obj_by_os_index(machine, topology->places[0]);
    hwloc_obj_t l2 = cpu ? hwloc_get_ancestor_obj_by_type(machine, HWLOC_OBJ_L2CACHE, cpu) : NULL;
    if (!l2 || !l2->attr->cache.size)
        return;
    const int cores = hwloc_get_nbobjs_inside_cpuset_by_type(machine, l2->cpuset, HWLOC_OBJ_CORE);
    topology->l2_bytes = (int64_t)l2->attr->cache.size / (cores > 1 ? cores : 1);
}

static void describe(const tw_cpu_mask *allowed, uint64_t node_mask, tw_topology *topology) {
    hwloc_topology_t machine = topology->machine;
    for (hwloc_obj_t node = NULL; (node = next_node(machine, node));) {
        const bool is_chosen = node_mask ? node_mask & bit_of(node) : is_main_memory(machine, node);
        if (is_chosen && nth_allowed_cpu(node, allowed, 0) >= 0) {
            topology->numa_nodes++;
            topology->node_mask |= bit_of(node);
        }
    }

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
    if (placed > 0) {
        topology->cpus = placed;
        read_l2_size(topology);
    }
    for (int place = 0; place < placed; place++)
        topology->place_nodes[place] = node_of_cpu(topology, topology->places[place]);
}

static tw_status add_hwloc(tw_cpu_mask allowed, tw_node_choice nodes, tw_topology *topology) {
    topology->places = calloc(2 * (size_t)topology->cpus, sizeof *topology->places);
    if (!topology->places || hwloc_topology_init(&topology->machine) != 0)
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory for the topology");
    topology->place_nodes = topology->places + topology->cpus;
    hwloc_topology_t machine = topology->machine;
    /* Otherwise discovery moves this thread over every CPU in turn. */
    hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (nodes.bus_id)
        hwloc_topology_set_type_filter(machine, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    if (hwloc_topology_load(machine) != 0)
        return TW_OK;
    if (nodes.bus_id)
        TW_TRY(find_nodes_near(machine, nodes.bus_id, &nodes.mask));
    if (nodes.mask)
        TW_TRY(keep_to_nodes(machine, nodes.mask, &allowed));
    describe(&allowed, nodes.mask, topology);
    return TW_OK;
}
#endif

tw_status tw_topology_read(const tw_cpu_mask *allowed, tw_node_choice nodes,
                           tw_topology *topology) {
    *topology =
        (tw_topology){.cpus = CPU_COUNT_S(sizeof *allowed, allowed->sets), .l2_bytes = 2 << 20};
#if TW_HAVE_HWLOC
    return add_hwloc(*allowed, nodes, topology);
#else
    (void)nodes;
    return TW_OK;
#endif
}

void tw_topology_free(tw_topology *topology) {
    free(topology->places);
#if TW_HAVE_HWLOC
    if (topology->machine)
        hwloc_topology_destroy(topology->machine);
#endif
}
