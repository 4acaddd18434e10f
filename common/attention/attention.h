/* Checked calls of tw_attention and tw_kv_append, as a backend receives them. */
#pragma once

#include "common/attention/kv_cache.h"

typedef struct tw_attention_problem {
    tw_head_rows q;
    tw_head_plane out, lse;
    tw_cache cache;
    tw_matrix key_mask;   /* Indexed by sequence, and by key within its pages. */
    tw_matrix sinks;      /* Optional, one for each query head. */
    int group;            /* The size of a GQA group, H / Hkv. */
    int window;           /* 0 for none. */
    float scale, softcap; /* A softcap of 0 is none. */
    bool causal;
    void *stream;
} tw_attention_problem;

typedef struct tw_append_problem {
    tw_head_plane new_k, new_v;
    tw_cache cache;
    void *stream;
} tw_append_problem;
