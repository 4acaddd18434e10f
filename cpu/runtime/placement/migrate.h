/* Moves memory to NUMA nodes. */
#pragma once

#include <stddef.h>

#include "cpu/runtime/placement/topology.h"

/* Spreads the pages over the topology's nodes, and keeps them there. */
tw_status tw_migrate(const tw_topology *topology, const void *data, size_t bytes);

/* Moves the pages to one of the topology's nodes, and keeps them there. A `node` of -1 moves
 * nothing. */
tw_status tw_move_to_node(const tw_topology *topology, int node, const void *data, size_t bytes);
