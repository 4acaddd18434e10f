/* Updates a recurrent layer's states in place. llama.cpp keeps them as the rows of a pool, and each
 * graph does this with it:
 *
 *     1. clears one row, for sequences that start (FILL or SCALE)
 *     2. gathers the batch's rows (GET_ROWS), and those of sequences that must make room for it
 *     3. copies the latter to their new rows (CPY)
 *     4. copies the batch's new states to consecutive rows (CPY)
 *
 * We do the first three before the graph runs, and move the batch's rows to where the fourth would
 * put them. From one token to the next they are already there, so nothing is copied. */
#pragma once

#include "../group.h"

/* Takes all those nodes, given the states that the layer reads. Returns the last CPY, whose
 * destination the caller updates in place. */
const tensor *take_state_pool(group *g, const tensor *states);

enum { MAX_STATE_PARTS = 3 };

/* The same for rows in equal parts, each of which is read as [L, C, sequences] and has a last CPY
 * of its own. Sets `stores` to those. */
void take_state_parts(group *g, const tensor *const *states, int parts, const tensor **stores);

/* The same for an SSM_SCAN node, which gathers the batch's rows itself. */
const tensor *take_scanned_pool(group *g, const tensor *scan);
