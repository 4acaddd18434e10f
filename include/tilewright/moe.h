/* Mixture-of-experts ops. */
#ifndef TILEWRIGHT_MOE_H
#define TILEWRIGHT_MOE_H

#include "context.h"
#include "linear.h"
#include "weights.h"

/* Past these a call returns TW_UNSUPPORTED. */
#define TW_MOE_MAX_EXPERTS 1024
#define TW_MOE_MAX_TOP_K 16
#define TW_MOE_MAX_GROUPS 64

typedef enum tw_scoring {
    TW_SCORING_SOFTMAX = 0, /* Experts are ranked by their logits. */
    TW_SCORING_SIGMOID = 1  /* Experts are ranked by sigmoid(logit) + bias. */
} tw_scoring;

/* Chooses each token's top_k experts, best first, and weights them by their scores. Of equals the
 * lower number wins, and every backend chooses the same ids. A NaN logit or bias ranks first, and
 * gives a NaN weight. */
typedef struct tw_moe_route_args {
    size_t size; /* sizeof(tw_moe_route_args) */
    void *stream;

    tw_tensor logits;  /* [T, E], float32, float16 or bfloat16 */
    tw_tensor ids;     /* [T, top_k], int32 or int64; written */
    tw_tensor weights; /* [T, top_k], float32, float16 or bfloat16; written */
    tw_tensor bias;    /* Optional, with sigmoid: [E]. It ranks, but does not weight. */

    tw_scoring scoring;
    /* Optional, with sigmoid: the experts form `groups` equal runs, each ranked by the sum of its
     * two best, and only those of the best `top_groups` can be chosen. */
    int32_t groups, top_groups;
    float scale;      /* Multiplies the weights. 0: 1 */
    bool renormalize; /* Divide the weights by their sum, before the scale. */
} tw_moe_route_args;

TW_API tw_status tw_moe_route(tw_context *context, const tw_moe_route_args *args);

/* Each expert computes down (silu(gate x) * (up x)), unless the call has another `gating`. The
 * three may differ in format. */
typedef struct tw_experts {
    const tw_weights *gate; /* [E, I, H], or on the CPU NULL for down activation(up x). */
    const tw_weights *up;   /* [E, I, H], or NULL if `gate` is [E, 2 I, H] with up's rows last. */
    const tw_weights *down; /* [E, H, I] */
} tw_experts;

typedef struct tw_split tw_split; /* See split.h. */

/* out[t] = sum over j of weights[t, j] expert[ids[t, j]](x[t]) + sigmoid(shared_gate . x[t])
 * shared(x[t]). An id outside [0, E) adds nothing, and a repeated one counts each time. */
typedef struct tw_moe_args {
    size_t size; /* sizeof(tw_moe_args) */
    void *stream;

    /* Floats are float32, float16 or bfloat16, in any mix. */
    tw_tensor x;           /* [T, H] */
    tw_tensor ids;         /* [T, top_k], int32 or int64 */
    tw_tensor weights;     /* [T, top_k] */
    tw_tensor out;         /* [T, H]; written. It may be x itself. */
    tw_tensor shared_gate; /* Optional: [H] or [1, H]. Without it the shared expert counts whole. */

    tw_experts experts;
    tw_experts shared; /* Optional: one expert, with an I and formats of its own. */

    tw_product_kernel kernel; /* GEMV or tiles for every expert. */
    bool precise;             /* As in tw_linear. */

    tw_split *split; /* In place of `experts`. The shared expert is on the context's device. */

    /* The rest is only for the CPU, without `split`. */
    tw_gating gating, shared_gating;
    /* Optional, for `experts`: an element for each row of their weights, such as [E, I]. down's is
     * added before the routing weight multiplies. */
    tw_tensor gate_bias, up_bias, down_bias;
} tw_moe_args;

TW_API tw_status tw_moe(tw_context *context, const tw_moe_args *args);
TW_API tw_status tw_explain_moe(tw_context *context, const tw_moe_args *args,
                                tw_kernel_choice *choice);

#endif
