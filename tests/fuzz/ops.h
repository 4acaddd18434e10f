/* What is fuzzed. To add an op, give it a line here and write the function that draws its valid
 * calls; draw_rows.c has short ones. */
#pragma once

#include "tests/fuzz/call.h"

/* OP takes a context and its arguments, EXPLAIN also a tw_kernel_choice, and an OTHER has its own
 * invoke_<name> beside its draw_<name>. */
#define FUZZED_FUNCTIONS(OP, EXPLAIN, OTHER)                                                       \
    OP(gdn_prefill)                                                                                \
    OP(gdn_decode)                                                                                 \
    OP(gdn_layer)                                                                                  \
    OP(kda_prefill)                                                                                \
    OP(kda_decode)                                                                                 \
    OP(kda_layer)                                                                                  \
    OP(mamba2_prefill)                                                                             \
    OP(mamba2_decode)                                                                              \
    OP(mamba2_layer)                                                                               \
    OP(causal_conv1d)                                                                              \
    OP(rmsnorm)                                                                                    \
    OP(add_rmsnorm)                                                                                \
    OP(gated_rmsnorm)                                                                              \
    OP(output_gate)                                                                                \
    OP(embedding)                                                                                  \
    OP(softmax)                                                                                    \
    OP(sample)                                                                                     \
    OP(attention)                                                                                  \
    OP(kv_append)                                                                                  \
    OP(qk_rope)                                                                                    \
    OP(moe_route)                                                                                  \
    OP(moe)                                                                                        \
    OP(linear)                                                                                     \
    OP(multi_linear)                                                                               \
    OP(glu)                                                                                        \
    EXPLAIN(moe)                                                                                   \
    EXPLAIN(linear)                                                                                \
    EXPLAIN(glu)                                                                                   \
    OTHER(rope_frequencies)                                                                        \
    OTHER(weights_create)                                                                          \
    OTHER(weights_get_info)                                                                        \
    OTHER(split_create)                                                                            \
    OTHER(split_place)                                                                             \
    OTHER(split_get_info)                                                                          \
    OTHER(program_create)                                                                          \
    OTHER(program_run)                                                                             \
    OTHER(program_profile)                                                                         \
    OTHER(program_place_weights)                                                                   \
    OTHER(context_create)                                                                          \
    OTHER(context_get_info)                                                                        \
    OTHER(release_scratch)                                                                         \
    OTHER(bind_memory)                                                                             \
    OTHER(batch_status)

#define DECLARE_DRAW(name) void draw_##name(fuzz_call *c);
#define DECLARE_BOTH(name) DECLARE_DRAW(name) tw_status invoke_##name(const invocation *i);
#define NOTHING(name)
FUZZED_FUNCTIONS(DECLARE_DRAW, NOTHING, DECLARE_BOTH)
