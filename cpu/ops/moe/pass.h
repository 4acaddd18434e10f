/* One pass of tokens through the MoE layer, as moe.c plans it and stages.c runs it. */
#pragma once

#include "cpu/ops/gemm/gemm.h"
#include "cpu/ops/moe/expert_groups.h"
#include "cpu/ops/moe/node_jobs.h"
#include "cpu/runtime/work_stealing.h"

enum { MAX_JOB_OUTPUTS = 160, FEW_TOKENS = 16, JOB_LOGITS = 32 };
enum { GATE_UP, DOWN, STAGES };

/* A group's jobs in the gate and up stage, which are numbered through the groups in order. */
typedef struct group_jobs {
    int rows; /* In each job. */
    int first, end;
} group_jobs;

/* Some output columns of all tokens in the down stage, and their float32 sums so far. */
typedef struct down_job {
    _Alignas(64) tw_matrix_view sums;
    int first_column, groups_done;
} down_job;

typedef struct moe_pass {
    const tw_moe_problem *problem;
    const tw_cpu *cpu;
    tw_gemm_choice choices[STAGES][TW_BANKS];
    tw_matrix_view x, out;
    tw_expert_groups sorted;
    tw_token_group *tokens[STAGES]; /* Each group's input to a stage. */
    char *packed[STAGES];           /* They are one buffer, except with `few_tokens`. */
    group_jobs *jobs;
    int gate_up_jobs; /* The jobs of the shared expert's gate come after these. */
    bool few_tokens;
    tw_node_jobs *node_jobs; /* The current stage's, if jobs are claimed by NUMA node. */
    _Atomic int *unfinished; /* With `few_tokens`, each group's gate and up jobs. */
    /* [assignments][their expert's intermediate size]. Unused with `by_groups`. */
    float *activations;
    /* A gate and up job is a whole group, whose activations stay in the thread's own buffer. */
    bool by_groups;
    /* The output columns in a job of the down stage. */
    int job_outputs;
    /* For each thread. The slots are unused with `few_tokens`. */
    down_job *down_jobs;
    tw_steal_slot *steal_slots;
    /* Each thread's kernel scratch, followed by its own buffer. */
    char *workers;
    int64_t kernel_bytes, group_bytes, worker_bytes;
} moe_pass;

/* Runs both stages. The pass has its scratch, and its tokens are sorted. */
void tw_moe_run_stages(moe_pass *pass);
