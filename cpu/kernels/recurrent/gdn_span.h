/* A span is the consecutive tokens that a GDN job processes in one kernel call. This header says
 * where their operands lie, in the caller's tensors or in the layer's buffers, and declares the two
 * forms of the delta rule that take a span. */
#pragma once

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/recurrent/job.h"
#include "cpu/kernels/recurrent/wide_gate.h"

enum { STRIP = TW_GDN_STRIP };

/* The views start at the span's first token. They may extend past its last, for prefetching. */
typedef struct gdn_span {
    const tw_gdn_job *job;
    int tokens;
    tw_matrix_view q, k; /* [tokens][K] */
    int head_count;
    struct span_head {
        int member, number;     /* Its index among its key head's value heads, and among all. */
        tw_matrix_view g, beta; /* [tokens][1]. KDA's g is [tokens][K]. */
    } heads[TW_GDN_JOB_HEADS];
    struct span_strip {
        int head, row;         /* Its index in `heads`, and its first row in that head's state. */
        tw_matrix_view v, out; /* [tokens][at most STRIP] */
    } strips[TW_GDN_JOB_STRIPS];
    /* The sequence's checkpoints that fall in the span. In the chunked form, a span ends at the
     * first of them. */
    const tw_checkpoint *checkpoints, *checkpoints_end;
    bool stream_output;
} gdn_span;

/* The strip as [rows][K] in one slot of the state pool. */
static inline tw_matrix_view strip_state(const gdn_span *span, const struct span_strip *strip,
                                         int64_t slot) {
    const tw_gdn_problem *p = span->job->problem;
    const tw_matrix_view head = {tw_element(p->state, slot) +
                                     span->heads[strip->head].number * tw_byte_stride(p->state, 1),
                                 p->state->dtype,
                                 tw_byte_stride(p->state, 2),
                                 tw_byte_stride(p->state, 3),
                                 p->value_dim,
                                 p->key_dim};
    return tw_view_rows(head, strip->row, STRIP);
}

/* The float32 buffer that holds a strip while it is worked on, and between spans. If one span is
 * the whole sequence, all strips reuse the first buffer, which then stays in L1. */
static inline float *strip_carry(const gdn_span *span, int strip) {
    const tw_gdn_job *job = span->job;
    const int own = span->tokens == job->sequence->tokens ? 0 : strip;
    return job->carry + own * tw_gdn_strip_floats(job->problem->key_dim);
}

static inline void load_column(float *to, int count, const tw_matrix_view *column) {
    for (int i = 0; i < count; i++)
        to[i] = i < column->rows ? tw_load_float(tw_view_at(column, i, 0), column->dtype) : 0;
}

static inline float head_parameter(const tw_tensor *tensor, int head) {
    return tw_given(tensor) ? tw_load_float(tw_element(tensor, head), tensor->dtype) : 0;
}

/* Loads a head's beta for `count` tokens from token `first`, and applies its activation if it is
 * raw. `count` is a multiple of LANES. It is 0 past the span's end. */
static inline void load_betas(float *beta, int count, const gdn_span *span,
                              const struct span_head *head, int first) {
    const tw_beta_activation activation = span->job->problem->beta_activation;
    const int tokens = (int)tw_min(count, span->tokens - first);
    const tw_matrix_view column = tw_view_rows(head->beta, first, tokens);
    load_column(beta, count, &column);
    const float beta_max = activation == TW_BETA_DOUBLE_SIGMOID ? 2 : 1;
    for (int i = 0; activation != TW_BETA_IDENTITY && i < tokens; i += LANES)
        vec_store(&beta[i], beta_max * vec_sigmoid(vec_load(&beta[i])));
    for (int i = tokens; i < count; i++)
        beta[i] = 0;
}

/* Mamba-2's d. */
static inline float head_skip(const tw_gdn_problem *p, int head) {
    const tw_matrix *skip = &p->mamba2.skip;
    return skip->data ? tw_load_float(tw_matrix_at(skip, 0, head), skip->dtype) : 0;
}

/* Turns Mamba-2's raw dt into its step size, which serves as beta, and computes g. */
static inline void apply_step_sizes(float *g, float *dt, int tokens, const tw_gdn_problem *p,
                                    int head) {
    const float a_log = head_parameter(p->a_log, head), bias = head_parameter(p->dt_bias, head);
    const vec rate = vec_exp(vec_splat(a_log));
    const vec least = vec_splat(p->mamba2.dt_min), most = vec_splat(p->mamba2.dt_max);
    for (int i = 0; i < tokens; i += LANES) {
        const vec raw = vec_load(&dt[i]);
        vec step = vec_scaled_softplus((vec){0}, raw + bias);
        step = vec_select(step < least, least, vec_select(step > most, most, step));
        step = vec_select(vec_lane_numbers() + i < tokens, step, (vec){0});
        vec_store(&dt[i], step);
        vec_store(&g[i], -rate * step);
        for (int j = 0; tw_gate_is_wide(a_log, 0) && j < LANES; j++)
            g[i + j] = tw_wide_softplus_gate(a_log, (double)raw[j] + bias, least[0], most[0]);
    }
}

/* Likewise the g and beta of GDN or Mamba-2. */
static inline void load_gates(float *g, float *beta, int count, const gdn_span *span,
                              const struct span_head *head, int first) {
    const tw_gdn_problem *p = span->job->problem;
    const int tokens = (int)tw_min(count, span->tokens - first);
    const tw_matrix_view column = tw_view_rows(head->g, first, tokens);
    load_column(g, count, &column);
    load_betas(beta, count, span, head, first);
    if (p->rule == TW_RULE_MAMBA2) {
        apply_step_sizes(g, beta, tokens, p, head->number);
    } else if (tw_given(p->a_log)) {
        const vec a_log = vec_splat(head_parameter(p->a_log, head->number));
        const float bias = head_parameter(p->dt_bias, head->number);
        for (int i = 0; i < tokens; i += LANES)
            vec_store(&g[i], -vec_scaled_softplus(a_log, vec_load(&g[i]) + bias));
    }
    for (int i = tokens; i < count; i++)
        g[i] = 0;
}

/* The recurrent form (gdn_decode.c) and the chunked form of each rule. The
 * constant before each is its longest span. All read the state from the initial slot in a
 * sequence's first span, and from the job's carry in later ones. They write it to the span's
 * checkpoints and leave it in the carry for the next span. */
enum { RECURRENT_SPAN_TOKENS = 16, MIN_SCRATCH_BYTES = 112 << 10 };
void TW_PER_ISA(tw_gdn_recurrent)(const gdn_span *span, void *scratch);

enum { CHUNKED_SPAN_TOKENS = TW_GDN_SPAN_TOKENS / (TW_BF16_DOT ? 1 : 2) };
void TW_PER_ISA(tw_gdn_chunked)(const gdn_span *span, void *scratch);
void TW_PER_ISA(tw_kda_chunked)(const gdn_span *span, void *scratch);
void TW_PER_ISA(tw_mamba2_chunked)(const gdn_span *span, void *scratch);
