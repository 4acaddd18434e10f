/* Turns flash attention's mask into sequences with a page table, whose pages are single rows.
 *
 * Only the mask says which cells of the cache a token sees, and a server's slots interleave there.
 * A token continues the sequence of the token before it if it sees the same cells and one more. A
 * sequence lists its cells in that order, so it is causal whatever their places.
 *
 * Under a sliding window a token also loses a cell. The list then has the cells in the order in
 * which they are lost, and the call has a window. */
#pragma once

#include "../group.h"

/* Fills in cu_seqlens, the page table, the lengths and the window for a FLASH_ATTN_EXT node. Each
 * stream's rows of the cache start `stream_rows` after the last one's. The lists are shared by all
 * layers with the same mask, and are made anew before each run. */
void list_keys(group *g, const tensor *node, int64_t stream_rows, tw_attention_args *attention);
