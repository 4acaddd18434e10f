/* A checked call of a recurrent rule or of its whole layer, as a backend receives it.
 */
#pragma once

#include <tilewright/gdn.h>

#include "common/dense/norm.h"
#include "common/recurrent/conv.h"

/* A strided view [token][key head][member][column], with strides in bytes. A value head is
 * addressed by the key head that it reads and its index among that head's value heads (its member),
 * whatever the caller's pairing and packing. */
typedef struct tw_heads {
    char *data;
    tw_dtype dtype;
    int64_t token_stride, key_head_stride, member_stride, column_stride;
} tw_heads;

typedef enum tw_gdn_op { TW_GDN_PREFILL, TW_GDN_DECODE, TW_GDN_LAYER } tw_gdn_op;

/* GDN has a decay for each value head, and KDA one for each of its key channels. Mamba-2 is GDN
 * with an update that does not read the state. */
typedef enum tw_rule { TW_RULE_GDN, TW_RULE_KDA, TW_RULE_MAMBA2, TW_RULES } tw_rule;

/* What only Mamba-2 has, as in tw_mamba2_layer_args. */
typedef struct tw_mamba2_options {
    tw_matrix skip; /* d */
    float dt_min, dt_max;
    int norm_groups;
    bool norm_before_gate;
} tw_mamba2_options;

typedef struct tw_gdn_problem {
    tw_gdn_op op;
    tw_rule rule;
    float lower_bound; /* KDA's */
    tw_mamba2_options mamba2;
    tw_heads q, k, v, g, beta, out;
    const tw_tensor *state, *a_log, *dt_bias;
    tw_sequences sequences;
    int key_heads, value_heads, key_dim, value_dim;
    float scale;
    tw_head_pairing pairing;
    tw_beta_activation beta_activation;
    bool l2norm, precise;
    void *stream;

    /* Only in the layer: q, k and v first go through `conv`, and the output through `norm` with the
     * gate z. */
    tw_conv conv;
    tw_norm norm;
    tw_heads z;
} tw_gdn_problem;

/* The value head that is number `member` among those which read `key_head`. */
static inline int tw_gdn_value_head(const tw_gdn_problem *problem, int key_head, int member) {
    return problem->pairing == TW_PAIRING_TILED
               ? member * problem->key_heads + key_head
               : key_head * (problem->value_heads / problem->key_heads) + member;
}

/* In the layer, sequences of up to this many tokens take the recurrent form, since a chunk would
 * take longer. */
enum { TW_GDN_MOST_RECURRENT_TOKENS = 6 };

/* Whether GEMM operands may be rounded to bfloat16, as far as anything but the dtypes goes. Keys of
 * under 16 dimensions are all nearly parallel, which is the worst case for bfloat16. */
static inline bool tw_gdn_suits_bfloat16(const tw_gdn_problem *p) {
    return p->key_dim >= 16 && !p->precise;
}

/* Whether they may be rounded in any context. */
static inline bool tw_gdn_may_round(const tw_gdn_problem *p) {
    return p->q.dtype == TW_BFLOAT16 && p->k.dtype == TW_BFLOAT16 && p->v.dtype == TW_BFLOAT16 &&
           p->out.dtype == TW_BFLOAT16 && tw_gdn_suits_bfloat16(p);
}

/* A token multiplies the state by I - beta k k^T, whose eigenvalues are 1 and 1 - beta |k|^2. As
 * the second nears -1, errors change sign without shrinking, and those of bfloat16 operands add up
 * or even grow. So if a token's gain beta |k|^2 is outside these limits, its chunk splits S and w U
 * into high and low bfloat16 parts, and keeps T and P in float32. The margin above 1 is for keys
 * that were normalised and then rounded. */
#define TW_GDN_MIN_BF16_GAIN 0.f
#define TW_GDN_MAX_BF16_GAIN 1.015625f

/* The sizes of a call, and the names of the tensors that they came from, for error messages. */
typedef struct tw_gdn_sizes {
    const char *keys, *values;
    int64_t key_heads, key_dim, value_heads, value_dim;
} tw_gdn_sizes;

/* For entry points, once `problem` has its tensors, options and sequences: checks the sizes, the
 * batch and the options, and stores the sizes and the default scale. */
tw_status tw_gdn_check(tw_gdn_problem *problem, const tw_batch *batch, tw_gdn_sizes sizes);

/* tw_check_context for the rules that have no GPU kernels. */
tw_status tw_check_cpu_context(const tw_context *context, const char *rule);

/* What the entry points of GDN and KDA share, once they have checked the context and copied the
 * arguments. */
tw_status tw_run_delta_rule(tw_context *context, const tw_gdn_args *a, tw_gdn_op op, tw_rule rule,
                            float lower_bound);
tw_status tw_run_delta_layer(tw_context *context, const tw_gdn_layer_args *a, tw_rule rule,
                             float lower_bound);

/* Views of heads that start `first` bytes into each token of a tensor and lie `step` bytes
 * apart. */
tw_heads tw_key_heads(const tw_tensor *tensor, int64_t first, int64_t step);
tw_heads tw_value_heads(const tw_gdn_problem *problem, const tw_tensor *tensor, int64_t first,
                        int64_t step);

/* Value heads on a tensor's second axis, or `width` columns each from column `first` of a matrix.
 */
tw_heads tw_heads_on_axis_1(const tw_gdn_problem *problem, const tw_tensor *tensor);
tw_heads tw_heads_side_by_side(const tw_gdn_problem *problem, const tw_tensor *tensor,
                               int64_t first, int64_t width);
