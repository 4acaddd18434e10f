/* The CPU's part of a context, and its ops. */
#pragma once

#include "common/backend.h"
#include "common/moe/moe.h"
#include "cpu/isa/isa.h"
#include "cpu/kernels/attention/job.h"
#include "cpu/kernels/gemm/gemm_kernel.h"
#include "cpu/kernels/recurrent/job.h"
#include "cpu/runtime/listener.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

typedef struct tw_cpu {
    tw_isa_choice choice;
    uint64_t round_activations;
    tw_team team;
    tw_scratch_pool scratch;
    tw_listener listener;
    struct tw_onednn_plan *onednn_plans;
} tw_cpu;

/* Whether float32 and float16 operands may be rounded to bfloat16, and the ISA gains by it. */
static inline bool tw_rounds_to_bfloat16(const tw_cpu *cpu) {
    return cpu->round_activations & TW_ROUND_TO_BFLOAT16 &&
           cpu->choice.isa->kernels != cpu->choice.isa->float32_kernels;
}

/* Whether an output is larger than the threads' L2 caches, and so suits non-temporal stores. */
static inline bool tw_outgrows_caches(const tw_cpu *cpu, int64_t bytes) {
    return bytes > (int64_t)cpu->team.threads * (2 << 20);
}

#define TW_DECLARE_OP(name, problem_type)                                                          \
    tw_status tw_cpu_##name(void *self, const problem_type *problem);
TW_OP_LIST(TW_DECLARE_OP)
#undef TW_DECLARE_OP

/* The ops that borrow scratch. tw_cpu_<name>_scratch gives the most bytes that a problem can need,
 * whatever its index tensors hold, and reads none of them. A program reserves that much. */
#define TW_OPS_WITH_SCRATCH(X)                                                                     \
    X(gdn, tw_gdn_problem)                                                                         \
    X(causal_conv1d, tw_conv_problem)                                                              \
    X(sample, tw_sample_problem)                                                                   \
    X(softmax, tw_softmax_problem)                                                                 \
    X(moe, tw_moe_problem)                                                                         \
    X(linear, tw_linear_problem)                                                                   \
    X(multi_linear, tw_multi_linear_problem)                                                       \
    X(qk_rope, tw_rope_problem)                                                                    \
    X(attention, tw_attention_problem)                                                             \
    X(kv_append, tw_append_problem)

#define TW_DECLARE_SCRATCH(name, problem_type)                                                     \
    int64_t tw_cpu_##name##_scratch(const tw_cpu *cpu, const problem_type *problem);
TW_OPS_WITH_SCRATCH(TW_DECLARE_SCRATCH)
#undef TW_DECLARE_SCRATCH

tw_status tw_cpu_open_split(void *self, tw_split_memory *memory);
tw_status tw_cpu_close_split(void *self, tw_split_memory *memory);
tw_status tw_cpu_upload(void *self, const tw_upload *upload);
tw_status tw_cpu_split_pass(void *self, const tw_split_pass *pass);

tw_status tw_cpu_create_program(void *self, void **state);
void tw_cpu_destroy_program(void *state);
tw_status tw_cpu_prepare_op(void *state, const tw_recorded_op *op);
tw_status tw_cpu_run_program(void *state, tw_replay *replay);
tw_status tw_cpu_place_weights(void *state, tw_replay *replay);
