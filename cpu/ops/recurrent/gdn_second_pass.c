#include "cpu/ops/recurrent/gdn_second_pass.h"

enum { JOB_TOKENS = 256, MAMBA2_JOB_TOKENS = 16 }; /* Mamba-2 has few, wide key heads. */

typedef struct second_pass_plan {
    const tw_kernels *kernels;
    const tw_gdn_problem *problem;
    const tw_sequence *sequences;
    int count, norm_count;
} second_pass_plan;

void tw_gdn_save_windows(const tw_kernels *kernels, const tw_gdn_problem *p,
                         const tw_sequence *sequence, int key_head) {
    for (int which = 0; which < 2 + p->value_heads / p->key_heads; which++) {
        const tw_conv_part head = tw_gdn_conv_part(p, sequence, key_head, which);
        for (int column = 0; column < head.x.columns; column += TW_CONV_CHANNELS) {
            const tw_conv_part part = tw_conv_columns(head, column, TW_CONV_CHANNELS);
            kernels->save_windows(&part);
        }
    }
}

static void normalise(const second_pass_plan *plan, const tw_sequence *sequence, int key_head,
                      int first) {
    const tw_gdn_problem *p = plan->problem;
    for (int member = 0; member < p->value_heads / p->key_heads; member++) {
        const tw_matrix_view out = tw_view_rows(
            tw_head_view(&p->out, sequence, key_head, member, p->value_dim), first, JOB_TOKENS);
        const tw_matrix_view z = tw_view_rows(
            tw_head_view(&p->z, sequence, key_head, member, p->value_dim), first, JOB_TOKENS);
        plan->kernels->rmsnorm(&p->norm, &out, &out, &z, false);
    }
}

/* Mamba-2's gate and norm. A norm's group need not be a key head, so those take them in turns. */
static void normalise_groups(const second_pass_plan *plan, const tw_sequence *sequence,
                             int key_head, int first) {
    const tw_gdn_problem *p = plan->problem;
    const int columns = p->value_heads * p->value_dim, width = columns / p->mamba2.norm_groups;
    const tw_matrix_view outs =
        tw_view_rows(tw_head_view(&p->out, sequence, 0, 0, columns), first, MAMBA2_JOB_TOKENS);
    const tw_matrix_view gates =
        tw_view_rows(tw_head_view(&p->z, sequence, 0, 0, columns), first, MAMBA2_JOB_TOKENS);
    for (int group = key_head; group < p->mamba2.norm_groups; group += p->key_heads) {
        const tw_matrix_view out = tw_view_columns(outs, group * width, width);
        const tw_matrix_view z = tw_view_columns(gates, group * width, width);
        if (p->norm.weight.data) {
            tw_norm norm = p->norm;
            norm.gate_first = !p->mamba2.norm_before_gate;
            norm.weight.data = tw_matrix_at(&norm.weight, 0, (int64_t)group * width);
            plan->kernels->rmsnorm(&norm, &out, &out, &z, false);
        } else {
            plan->kernels->gate_rows(&out, &out, &z, TW_GATE_SILU);
        }
    }
}

/* A job is one key head and a block of tokens. Jobs are numbered through the sequences in
 * order, and a thread claims rising numbers, so it walks the list once. */
static void gdn_second_pass_task(void *shared, tw_worker *worker) {
    const second_pass_plan *plan = shared;
    const int heads = plan->problem->key_heads;
    const bool is_mamba2 = plan->problem->rule == TW_RULE_MAMBA2;
    const int job_tokens = is_mamba2 ? MAMBA2_JOB_TOKENS : JOB_TOKENS;
    int64_t claimed = tw_claim_job(worker), first = 0;
    for (int i = 0; i < plan->count; i++) {
        const tw_sequence *sequence = &plan->sequences[i];
        const int64_t token_blocks =
            i < plan->norm_count ? tw_ceil_div(sequence->tokens, job_tokens) : 1;
        const int64_t end = first + (sequence->slot < 0 ? 0 : token_blocks * heads);
        for (; claimed < end; claimed = tw_claim_job(worker)) {
            const int key_head = (int)((claimed - first) % heads),
                      token_block = (int)((claimed - first) / heads);
            if (token_block == 0)
                tw_gdn_save_windows(plan->kernels, plan->problem, sequence, key_head);
            if (i < plan->norm_count)
                (is_mamba2 ? normalise_groups : normalise)(plan, sequence, key_head,
                                                           token_block * job_tokens);
        }
        first = end;
    }
}

void tw_gdn_second_pass(const tw_team *team, const tw_kernels *kernels,
                        const tw_gdn_problem *problem, const tw_sequence *sequences, int count,
                        int norm_count) {
    second_pass_plan plan = {kernels, problem, sequences, count, norm_count};
    if (count > 0)
        tw_parallel(team, team->threads, gdn_second_pass_task, &plan);
}
