/* All that the plug-in needs from ggml beyond its public headers, and all that differs between
 * ggml's versions. Only host.c includes the private headers. */
#pragma once

#include <ggml-backend.h>
#include <ggml.h>

#include <tilewright/tilewright.h>

typedef struct ggml_tensor tensor;
typedef struct ggml_cgraph graph;

/* One of ggml's CPU backends, as it was before the plug-in wrapped it. */
typedef struct host_backend host_backend;

/* Runs some of a graph's nodes on ggml's own code. */
enum ggml_status host_run_nodes(host_backend *host, const graph *whole, tensor **nodes, int count);

/* Runs on ggml's threads. Its data is a host_backend. */
tw_executor host_executor;

/* What ggml has reported to the executor since the last call, or else the abort callback's answer.
 */
enum ggml_status host_take_status(host_backend *host);

/* Graphs with the same id have the same nodes at the same addresses, unless it is 0. */
uint64_t host_graph_id(const graph *whole);

/* How many nodes read this one. If `whole` is a piece of a larger graph, those outside count, and
 * so does an eval callback, which may read the sources of the node that it asked for. */
int host_use_count(const graph *whole, int node);

/* Whether a node has no source and no parameter set beyond those that the plug-in reads. Newer
 * versions add both, with zero for the old behaviour. */
bool host_knows_node(const tensor *node);

/* Sets the format of weights of a type, and their grid if they need one. False if there is none. */
bool host_weight_format(enum ggml_type type, tw_weights_options *options);

/* The factor of SCALE, SOFT_MAX or FLASH_ATTN_EXT, a norm's epsilon, FILL's value, or CLAMP's lower
 * bound. */
float host_scalar_of(const tensor *node);
float host_upper_bound(const tensor *clamp);
bool host_sorts_descending(const tensor *argsort);
bool host_same_parameters(const tensor *a, const tensor *b);

typedef struct host_rope {
    int32_t dims, mode, original_context, sections[4];
    float base, frequency_scale, extrapolation, attention_factor, beta_fast, beta_slow;
} host_rope;

host_rope host_rope_of(const tensor *node);

/* Sets a GLU node's activation. False if Tilewright lacks it. */
bool host_gating_of(const tensor *glu, tw_gating *gating);

/* Flash attention's soft cap or 0, and its sinks, [heads], or NULL. */
float host_attention_softcap(const tensor *node);
const tensor *host_attention_sinks(const tensor *node);

/* The cache row of each column of flash attention's mask, [slices, columns], or NULL. */
const tensor *host_attention_rows(const tensor *node);

/* Makes a GATED_DELTA_NET node that keeps only its last state, which is [V V H, sequences]. */
tensor *host_gated_delta_net(struct ggml_context *context, tensor *q, tensor *k, tensor *v,
                             tensor *g, tensor *beta, tensor *state);
