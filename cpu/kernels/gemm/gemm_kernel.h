/* The interface between the linear, GLU and MoE ops and the kernels that compute out = x W^T. A
 * kernel, which is a GEMM (gemm.h) or a GEMV (gemv.h), first packs the tokens x into its own
 * layout. It then runs jobs, each of which multiplies some packed tokens by some rows of W. */
#pragma once

#include "common/dense/linear.h"
#include "common/integers.h"
#include "cpu/kernels/matrix_view.h"

/* A range of rows of one expert's matrix, or the same range of a GLU's gate and up. */
typedef struct tw_weight_rows {
    const tw_weight_view *views[2]; /* The matrix and NULL, or gate and up. */
    int expert, first, count;
} tw_weight_rows;

static inline int tw_matrices_in(const tw_weight_rows *rows) {
    return rows->views[1] ? 2 : 1;
}

/* Tokens that may be gathered or scattered: token i is row `indices[i]` of `view`, or row i if
 * `indices` is NULL. */
typedef struct tw_token_rows {
    tw_matrix_view view;
    const int32_t *indices;
    int count;
} tw_token_rows;

static inline tw_matrix_view tw_token_row(const tw_token_rows *tokens, int i) {
    return tw_view_rows(tokens->view, tokens->indices ? tokens->indices[i] : i, 1);
}

/* At most `count` tokens, starting at `first`. */
static inline tw_token_rows tw_slice_tokens(tw_token_rows tokens, int first, int count) {
    tokens.count = (int)tw_min(count, tokens.count - first);
    if (tokens.indices)
        tokens.indices += first;
    else
        tokens.view = tw_view_rows(tokens.view, first, tokens.count);
    return tokens;
}

typedef struct tw_gemm_job {
    tw_weight_rows rows;
    tw_weight_rows next;     /* Optional: the rows of the thread's next job, to prefetch. */
    const char *packed;      /* The tokens, as the kernel packed them. */
    tw_token_rows out;       /* Column 0 is for the first of `rows`. */
    tw_matrix biases[2];     /* Optional, for each matrix: [experts, all its rows] */
    tw_matrix x_scales;      /* Optional: starts at the job's first token. */
    const tw_gating *gating; /* For a GLU, or for one matrix with an activation. */
    /* Optional, for MoE: out += routing_weights[token] * result. `out` is then float32. */
    const float *routing_weights;
    bool tokens_in_l2; /* For the GEMM: whether the packed tokens stay there (gemm.h). */
    /* Optional: the size of the next job's packed tokens, to prefetch. They follow this job's. */
    int64_t next_packed_bytes;
} tw_gemm_job;

enum {
    TW_JOB_ROWS = 512, /* The most rows and tokens in a job. */
    TW_JOB_TOKENS = 512,
    /* The GEMV takes this many tokens at a time. It may sum a smaller batch in another order. */
    TW_GEMV_TOKENS = 4,
    TW_PACK_COLUMNS = 256,
    TW_W8A8_COLUMNS = (1 << 17) - 1, /* The most products of int8 whose sum fits int32. */
    TW_VECTOR_PANEL = 256,           /* The rows of a high panel (gemm.h). */
    TW_MATRIX_UNIT_PANEL = 128,
    TW_PANEL_GROUP = 16,
};

typedef struct tw_gemm_kernel {
    int token_block; /* The tokens that are packed together (NR). */
    /* The size of one packed block of tokens. */
    int64_t (*packed_bytes)(int columns);
    /* Packs at most one block of tokens and TW_PACK_COLUMNS columns, starting at a multiple of
     * TW_PACK_COLUMNS. `packed` is the start of the block. */
    void (*pack)(char *packed, const tw_token_rows *x, int first_column);
    int64_t scratch_bytes;
    void (*multiply)(const tw_gemm_job *job, void *scratch);
    bool on_matrix_unit;
    /* Its `pack` takes whole rows in place of TW_PACK_COLUMNS, and int8 ones too. */
    bool is_w8a8;
    int max_gemv_tokens; /* Optional, for a GEMM that overtakes the GEMV sooner than most. */
} tw_gemm_kernel;

#ifdef TW_ISA
/* A block of a job's results, to which no row or token scale has been applied yet. A GLU has two
 * matrices of them. */
typedef struct tw_accumulators {
    float *matrices[2];
    int first_token, tokens, first_row, rows;
} tw_accumulators;

/* Each matrix is [tokens][TW_JOB_ROWS]. */
#define gemv_epilogue TW_PER_ISA(tw_gemv_epilogue)
void gemv_epilogue(const tw_gemm_job *job, const tw_accumulators *acc);

/* Each matrix is [rows][2 LANES tokens], and is overwritten. A GLU's two take turns, TW_PANEL_GROUP
 * rows at a time. */
#define gemm_epilogue TW_PER_ISA(tw_gemm_epilogue)
void gemm_epilogue(const tw_gemm_job *job, const tw_accumulators *acc);
#endif
