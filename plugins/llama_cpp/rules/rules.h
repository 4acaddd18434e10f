/* The rules. Each is given the last node of a group, which is already a member. It takes the other
 * nodes by following edges, never by their names or positions, and adds the calls.
 *
 * ggml may have placed the last node's result on the group's inputs. So only the last call writes
 * it, and the library refuses that call if it overlaps what the call itself reads. */
#pragma once

#include "../operands.h"

typedef void rule_match(group *g, const tensor *last);

rule_match match_linear, match_mlp, match_embedding;               /* dense.c */
rule_match match_norm, match_residual_norm;                        /* dense.c */
rule_match match_moe, match_moe_with_shared_expert, match_experts; /* moe.c */
rule_match match_expert_linear;                                    /* expert_linear.c */
rule_match match_gdn_layer, match_delta_rule;                      /* gdn.c */
rule_match match_kda_layer;                                        /* kda.c */
rule_match match_mamba2_layer;                                     /* mamba2.c */
rule_match match_attention_layer, match_attention;                 /* attention.c */

/* Takes the product `last`, and by `layer` the group before it, if the values between them can be
 * in bfloat16. Otherwise nothing is gained by joining the two. */
void match_before_linear(group *g, const tensor *last, rule_match *layer);

/* Products of one input with several matrices, which become one call. Start it as {0}. */
typedef struct projections {
    const tensor *x;
    int count;
    bool prefers_bfloat16; /* For the products that are added while it is set. */
    const tensor *results[TW_MAX_PROJECTIONS];
    tw_multi_linear_args arguments;
} projections;

/* If `t` is a view of such a product, with or without a bias, takes that into the arena. */
void project(group *g, projections *all, const tensor *t);

/* Adds their call, if there are any. */
void add_projections(group *g, projections *all);

/* An RMS norm with its weight. */
typedef struct norm {
    const tensor *x, *weight;
    float eps;
} norm;

/* Takes the MUL that `t` is, and the RMS_NORM before it. */
norm take_norm(group *g, const tensor *t);

/* down(activation(gate x) * (up x)). `up` is NULL if it is the second half of `gate`, and `gate` is
 * NULL for down(relu(up x)^2). */
typedef struct mlp {
    const tensor *x, *gate, *up, *down, *inner;
    const tensor *ids;                             /* The experts' numbers, with MUL_MAT_ID. */
    const tensor *gate_bias, *up_bias, *down_bias; /* Only experts may have these. */
    tw_gating gating;
} mlp;

/* Takes the MLP whose output is `t`. Its products are MUL_MAT or MUL_MAT_ID. */
mlp take_mlp(group *g, const tensor *t, enum ggml_op product);
