#include "cpu/runtime/placement/migrate.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/error.h"
#include "config.h"

#if TW_HAVE_HWLOC
#include <hwloc.h>

enum { STRIPE = 2 << 20, WINDOW = 1 << 30 };

static tw_status bind_to(const tw_topology *topology, uint64_t mask, const char *data,
                         size_t bytes) {
    hwloc_bitmap_t nodes = hwloc_bitmap_alloc();
    const bool failed =
        !nodes || hwloc_bitmap_from_ulong(nodes, mask) != 0 ||
        hwloc_set_area_membind(topology->machine, data, bytes, nodes,
                               mask & (mask - 1) ? HWLOC_MEMBIND_INTERLEAVE : HWLOC_MEMBIND_BIND,
                               HWLOC_MEMBIND_BYNODESET | HWLOC_MEMBIND_MIGRATE) != 0;
    const int cause = errno;
    hwloc_bitmap_free(nodes);
    if (!failed)
        return TW_OK;
    return TW_FAIL(cause == ENOMEM   ? TW_OUT_OF_MEMORY
                   : cause == EFAULT ? TW_INVALID_ARGUMENT
                                     : TW_UNSUPPORTED,
                   "data: the system does not bind it to NUMA nodes: %s", strerror(cause));
}

/* Interleaving leaves alone a page that is on any of the nodes, so each stripe is moved first. */
static tw_status move_stripes(const tw_topology *topology, const char *data, size_t bytes) {
    uint64_t left = 0;
    for (size_t done = 0, length; done < bytes; done += length, left &= left - 1) {
        left = left ? left : topology->node_mask;
        length = STRIPE - (uintptr_t)(data + done) % STRIPE;
        length = length < bytes - done ? length : bytes - done;
        TW_TRY(bind_to(topology, left & -left, data + done, length));
    }
    return TW_OK;
}

/* Only pages that are present are moved, and those of a mapped file would later come from wherever
 * the page cache has them. Linux before 5.14 refuses this, and a bad address fails in bind_to. */
static void make_present(const char *data, size_t bytes) {
    enum { POPULATE_READ = 22 }; /* Older headers have no name for it. */
    const size_t before = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(data - before), before + bytes, POPULATE_READ);
}
#endif

tw_status tw_migrate(const tw_topology *topology, const void *data, size_t bytes) {
#if TW_HAVE_HWLOC
    if (!topology->node_mask)
        return TW_FAIL(TW_UNSUPPORTED, "context: hwloc found no NUMA node in the affinity mask");
    /* Each stripe is a mapping of its own until the last step joins them, and a process may have
     * only 65530. */
    for (size_t done = 0, length; done < bytes; done += length) {
        const char *window = (const char *)data + done;
        length = bytes - done < WINDOW ? bytes - done : WINDOW;
        make_present(window, length);
        if (topology->numa_nodes > 1)
            TW_TRY(move_stripes(topology, window, length));
        TW_TRY(bind_to(topology, topology->node_mask, window, length));
    }
    return TW_OK;
#else
    (void)topology, (void)data, (void)bytes;
    return TW_FAIL(TW_UNSUPPORTED, "context: this library was built without hwloc");
#endif
}

/* The second step moves nothing. It joins the mapping to its neighbours again. */
tw_status tw_move_to_node(const tw_topology *topology, int node, const void *data, size_t bytes) {
#if TW_HAVE_HWLOC
    if (node < 0 || !bytes)
        return TW_OK;
    make_present(data, bytes);
    TW_TRY(bind_to(topology, (uint64_t)1 << node, data, bytes));
    return bind_to(topology, topology->node_mask, data, bytes);
#else
    (void)node;
    return tw_migrate(topology, data, bytes);
#endif
}
