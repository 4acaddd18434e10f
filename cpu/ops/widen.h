#pragma once

#include "cpu/kernels/block.h"
#include "cpu/threads.h"

/* Copies e4m3 or int8 tokens to dense bfloat16 at `to`, which is exact. */
tw_block tw_widen_tokens(const tw_team *team, const tw_block *x, char *to);
