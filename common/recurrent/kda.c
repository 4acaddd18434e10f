/* The entry points of KDA. Only its gate differs from GDN's, so they share GDN's checks. */
#include <tilewright/kda.h>

#include "common/error.h"
#include "common/recurrent/gdn.h"

static tw_status run_rule(tw_context *context, const tw_kda_args *args, tw_gdn_op op) {
    tw_kda_args a;
    TW_TRY(tw_check_cpu_context(context, "KDA"));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_kda_args, precise), &a, sizeof a));
    const tw_gdn_args shared = {
        .stream = a.stream,
        .q = a.q,
        .k = a.k,
        .v = a.v,
        .g = a.g,
        .beta = a.beta,
        .state = a.state,
        .out = a.out,
        .a_log = a.a_log,
        .dt_bias = a.dt_bias,
        .batch = a.batch,
        .scale = a.scale,
        .beta_activation = a.beta_activation,
        .l2norm = a.l2norm,
        .precise = a.precise,
    };
    return tw_run_delta_rule(context, &shared, op, TW_RULE_KDA, a.lower_bound);
}

tw_status tw_kda_prefill(tw_context *context, const tw_kda_args *args) {
    return run_rule(context, args, TW_GDN_PREFILL);
}

tw_status tw_kda_decode(tw_context *context, const tw_kda_args *args) {
    return run_rule(context, args, TW_GDN_DECODE);
}

tw_status tw_kda_layer(tw_context *context, const tw_kda_layer_args *args) {
    tw_kda_layer_args a;
    TW_TRY(tw_check_cpu_context(context, "KDA"));
    TW_TRY(tw_read_struct("args", args, TW_SIZE_THROUGH(tw_kda_layer_args, precise), &a, sizeof a));
    const tw_gdn_layer_args shared = {
        .stream = a.stream,
        .qkv = a.qkv,
        .z = a.z,
        .b = a.b,
        .a = a.f,
        .conv_state = a.conv_state,
        .state = a.state,
        .out = a.out,
        .conv_weight = a.conv_weight,
        .conv_bias = a.conv_bias,
        .a_log = a.a_log,
        .dt_bias = a.dt_bias,
        .norm_weight = a.norm_weight,
        .batch = a.batch,
        .scale = a.scale,
        .eps = a.eps,
        .activation = TW_GATE_SIGMOID,
        .negative_eigenvalues = a.negative_eigenvalues,
        .precise = a.precise,
    };
    return tw_run_delta_layer(context, &shared, TW_RULE_KDA, a.lower_bound);
}
