/* The scheduling that linear, GLU and MoE share: choosing between the GEMV and the GEMM, packing
 * tokens for the chosen kernel, and sizing jobs. */
#pragma once

#include "cpu/backend.h"

/* The two kernels for one matrix, or for a GLU's gate and up, and the token count between them. */
typedef struct tw_gemm_choice {
    const tw_gemm_kernel *gemv, *gemm;
    int max_gemv_tokens;
} tw_gemm_choice;

/* `x` is the dtype of the op's input, which decides whether operands may be rounded. `up` may be
 * NULL. */
tw_gemm_choice tw_choose_gemm_kernels(const tw_cpu *cpu, const tw_weight_view *weights,
                                      const tw_weight_view *up, tw_dtype x,
                                      tw_product_kernel kernel, bool precise);

void tw_explain_gemm_choice(tw_kernel_choice *to, const tw_gemm_choice *choice,
                            tw_product_kernel kernel);

/* Tokens that are multiplied by the same weights, and their packed copy. */
typedef struct tw_token_group {
    const tw_gemm_kernel *kernel;
    tw_token_rows x;
    char *packed;
    int64_t first_part; /* The group's first job in tw_pack_groups. */
} tw_token_group;

static inline const tw_gemm_kernel *tw_gemm_kernel_for(const tw_gemm_choice *choice,
                                                       int64_t tokens) {
    return tokens <= choice->max_gemv_tokens ? choice->gemv : choice->gemm;
}

static inline int64_t tw_packed_bytes(const tw_gemm_kernel *kernel, int64_t tokens, int columns) {
    return tw_ceil_div(tokens, kernel->token_block) * kernel->packed_bytes(columns);
}

/* Whether a job's packed tokens stay in L2 while the weights pass by them, which chooses the GEMM's
 * panels. Vector kernels gain by that only with few tokens, when reading the weights limits them.
 */
static inline bool tw_tokens_stay_in_l2(const tw_team *team, const tw_gemm_kernel *kernel,
                                        int64_t tokens, int columns) {
    return tokens <= 64 || (kernel->on_matrix_unit && tw_packed_bytes(kernel, tokens, columns) <=
                                                          team->topology.l2_bytes / 2 + TW_PAGE);
}

/* Lays the groups out one after another at `packed`, and returns their total size in bytes. */
int64_t tw_place_groups(tw_token_group *groups, int count, char *packed);

/* Places the groups at `packed`, and packs them in parallel. */
void tw_pack_groups(const tw_team *team, tw_token_group *groups, int count, char *packed);

/* Packs a placed group on the calling thread alone, so that it stays in that core's cache. */
void tw_pack_group_locally(const tw_token_group *group);

/* The number of weight rows in a job, when `parts` sets of rows like `rows` are shared among the
 * threads. */
int tw_job_rows(const tw_team *team, const tw_gemm_kernel *kernel, const tw_weight_rows *rows,
                int64_t tokens, int64_t parts);
