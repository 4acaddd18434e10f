/* ggml has allocated memory for the results inside a group, which the calls never make there. The
 * group's own values can use it, so that the plug-in takes no more memory than ggml would. */
#pragma once

#include "group.h"

/* Lists the memory of the members that are not kept, without any that ggml has also given to the
 * group's inputs, to its kept results, or to other nodes between its members. */
void find_spare_memory(const group *g, spare_memory *spare);
