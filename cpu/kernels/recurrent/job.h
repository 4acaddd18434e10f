/* The jobs that the schedulers in cpu/ops/ hand to the GDN and convolution kernels. */
#pragma once

#include "common/integers.h"
#include "common/recurrent/gdn.h"
#include "cpu/kernels/matrix_view.h"
#include "cpu/kernels/recurrent/sequence.h"

/* Rows of the state S [V, K] evolve independently, and are worked on in strips of this many.
 * The strips of a key head are numbered through all the value heads that read it. */
enum { TW_GDN_STRIP = 32, TW_LARGEST_BLOCK = 32 };

/* The most that one job may touch, which bounds a thread's scratch. */
enum { TW_GDN_JOB_HEADS = 4, TW_GDN_JOB_STRIPS = 16, TW_GDN_SPAN_TOKENS = 128 };

static inline int tw_gdn_strip_floats(int key_dim) {
    return TW_GDN_STRIP * (int)tw_round_up(key_dim, TW_LARGEST_BLOCK);
}

/* Room for the layer's q, k, v and output of one span, with `columns` of v, in any dtypes. */
static inline int64_t tw_gdn_buffer_bytes(int key_dim, int columns) {
    enum { BLOCKS = 2 + 2 * TW_GDN_JOB_HEADS, PADDING = 128 };
    return TW_GDN_SPAN_TOKENS *
           ((int64_t)8 * key_dim + (int64_t)6 * columns + (int64_t)BLOCKS * PADDING);
}

/* Some strips of one key head, through one sequence. */
typedef struct tw_gdn_job {
    const tw_gdn_problem *problem;
    const tw_sequence *sequence;
    int tokens_done, checkpoints_done;
    int key_head, first_strip, strips;
    bool recurrent;       /* Token by token instead of in chunks. */
    bool stream_output;   /* The output is too large to stay in cache. */
    bool with_norm;       /* Apply the layer's norm. The strips must be whole heads. */
    tw_dtype inner_dtype; /* Of q, k and v after the layer's convolution. */
    float *carry;         /* [strips][tw_gdn_strip_floats]: the state between spans */
    char *buffers;        /* The layer's tw_gdn_buffer_bytes. */
} tw_gdn_job;

/* One head's [tokens][columns] of a sequence. */
static inline tw_matrix_view tw_head_view(const tw_heads *heads, const tw_sequence *sequence,
                                          int key_head, int member, int columns) {
    return (tw_matrix_view){heads->data + sequence->first_token * heads->token_stride +
                                key_head * heads->key_head_stride + member * heads->member_stride,
                            heads->dtype,
                            heads->token_stride,
                            columns > 1 ? heads->column_stride : 0,
                            sequence->tokens,
                            columns};
}

/* Some channels of a convolution through one sequence. Kernels take at most TW_CONV_CHANNELS. */
typedef struct tw_conv_part {
    const tw_conv *conv;
    const tw_sequence *sequence;
    tw_matrix_view x; /* [tokens][channels] */
    int channel;      /* The index of the first. */
} tw_conv_part;

enum { TW_CONV_CHANNELS = 128 };

static inline tw_conv_part tw_conv_columns(tw_conv_part part, int first, int count) {
    return (tw_conv_part){part.conv, part.sequence, tw_view_columns(part.x, first, count),
                          part.channel + first};
}

/* The layer's channels for a key head's q (0), its k (1), or the v of its member `which` - 2. They
 * are in the order q, k, v, or in Mamba-2 the reverse. */
static inline tw_conv_part tw_gdn_conv_part(const tw_gdn_problem *p, const tw_sequence *sequence,
                                            int key_head, int which) {
    const bool reversed = p->rule == TW_RULE_MAMBA2;
    const int keys = p->key_heads * p->key_dim, values = p->value_heads * p->value_dim;
    if (which < 2)
        return (tw_conv_part){
            &p->conv, sequence,
            tw_head_view(which ? &p->k : &p->q, sequence, key_head, 0, p->key_dim),
            (reversed ? values + !which * keys : which * keys) + key_head * p->key_dim};
    return (tw_conv_part){
        &p->conv, sequence, tw_head_view(&p->v, sequence, key_head, which - 2, p->value_dim),
        (reversed ? 0 : 2 * keys) + tw_gdn_value_head(p, key_head, which - 2) * p->value_dim};
}
