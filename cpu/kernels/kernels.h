/* The table of kernels that each ISA fills in. A kernel never allocates or schedules. */
#pragma once

#include "common/dense/norm.h"
#include "common/dense/softmax.h"
#include "common/formats/formats.h"
#include "common/integers.h"
#include "cpu/kernels/matrix_view.h"

/* The subfolders define these, and include this header. */
typedef struct tw_attention_job tw_attention_job;
typedef struct tw_conv_part tw_conv_part;
typedef struct tw_gdn_job tw_gdn_job;
typedef struct tw_gemm_kernel tw_gemm_kernel;

/* Some columns of one row of a softmax. */
typedef struct tw_softmax_segment {
    const tw_softmax_problem *problem;
    tw_softmax_row row;
    int first, count;
    uintptr_t next_input; /* The next segment's input, which is prefetched. */
    bool stream_output;
} tw_softmax_segment;

enum { TW_SOFTMAX_PLAIN_ROWS = 8 };

typedef struct tw_softmax_stats {
    float max, sum; /* sum = the sum of exp(y - max) */
} tw_softmax_stats;

/* Advances a job by one span of tokens. Nothing in `scratch` has to survive between calls. */
typedef void tw_gdn_run_span_fn(tw_gdn_job *job, void *scratch);

/* Fills `out` from token `first` on. It reads the initial state and writes no state. */
typedef void tw_convolve_fn(const tw_conv_part *part, const tw_matrix_view *out, int first);

/* Writes the convolution's state at each of the sequence's checkpoints. */
typedef void tw_save_windows_fn(const tw_conv_part *part);

/* Normalises as many rows as `out` has. `out` may be `x`, and `gate` may be NULL. `stream` selects
 * non-temporal stores. */
typedef void tw_rmsnorm_fn(const tw_norm *norm, const tw_matrix_view *out, const tw_matrix_view *x,
                           const tw_matrix_view *gate, bool stream);

/* sum += x, and out = x activation(gate), in which `out` may be `x`. */
typedef void tw_add_rows_fn(const tw_matrix_view *sum, const tw_matrix_view *x);
typedef void tw_gate_rows_fn(const tw_matrix_view *out, const tw_matrix_view *x,
                             const tw_matrix_view *gate, tw_gate_activation activation);

/* Fills the one row of `out` with row `number` of a matrix, times `scale`. */
typedef void tw_dequant_row_fn(const tw_matrix_view *out, const tw_weight_view *view, int number,
                               float scale);

/* The two passes of a softmax. The first returns a segment's statistics, and the second writes the
 * segment, given those of the whole row. `y` carries values from one to the other, and has room
 * for the segment rounded up to 32 columns. */
typedef tw_softmax_stats tw_softmax_reduce_fn(const tw_softmax_segment *segment, float *y);
typedef void tw_softmax_normalise_fn(const tw_softmax_segment *segment, float *y,
                                     tw_softmax_stats own, tw_softmax_stats all);

/* Both passes for up to TW_SOFTMAX_PLAIN_ROWS whole rows along the first axis. The rows are dense,
 * a multiple of 32 long, and have no mask and no logarithm. `y` has room for all of them. */
typedef void tw_softmax_plain_rows_fn(const tw_softmax_segment *first, int rows, float *y);

/* Writes a token's cosines and sines, in the layout that cpu/kernels/rope.h describes. */
typedef struct tw_rope_problem tw_rope_problem;
typedef void tw_rope_table_fn(const tw_rope_problem *problem, int64_t token, float *table);

/* Normalises, if `weight` has data, and rotates a token's [heads][D]. `out` may be `x`. */
typedef void tw_rope_heads_fn(const tw_rope_problem *problem, const tw_matrix_view *out,
                              const tw_matrix_view *x, const tw_matrix *weight, const float *table);

/* The two passes of sampling. The first takes the blocks from `first` up to `end` of a row. The
 * second returns the row's token, or a negative number as in common/dense/sample.h. */
typedef struct tw_sample_job tw_sample_job;
typedef void tw_sample_survey_fn(const tw_sample_job *job, int first, int end);
typedef int32_t tw_sample_row_fn(const tw_sample_job *job);

/* `scratch` has tw_attention_scratch_bytes. */
typedef void tw_attention_prefill_fn(const tw_attention_job *job, char *scratch);
typedef tw_attention_prefill_fn tw_attention_decode_fn;

/* The kernels that every ISA has. X(name) generates the table's field `name`, of type
 * tw_<name>_fn *, and declares and enters the function TW_PER_ISA(tw_<name>). */
#define TW_KERNEL_LIST(X)                                                                          \
    X(gdn_run_span)                                                                                \
    X(convolve)                                                                                    \
    X(save_windows)                                                                                \
    X(rmsnorm)                                                                                     \
    X(add_rows)                                                                                    \
    X(gate_rows)                                                                                   \
    X(dequant_row)                                                                                 \
    X(softmax_reduce)                                                                              \
    X(softmax_normalise)                                                                           \
    X(softmax_plain_rows)                                                                          \
    X(rope_table)                                                                                  \
    X(rope_heads)                                                                                  \
    X(sample_survey)                                                                               \
    X(sample_row)                                                                                  \
    X(attention_prefill)

typedef struct tw_kernels {
    void (*copy)(const tw_matrix_view *destination, const tw_matrix_view *source);
    const int64_t *rule_scratch_bytes[3]; /* For each tw_rule. */

#define TW_KERNEL_FIELD(name) tw_##name##_fn *name; /* NOLINT(bugprone-macro-parentheses) */
    TW_KERNEL_LIST(TW_KERNEL_FIELD)
#undef TW_KERNEL_FIELD

    /* A store fence, which a thread calls after its last non-temporal store. */
    void (*finish_streaming)(void);
    /* NULL on an ISA that has bfloat16 dot products but no matrix unit. */
    tw_attention_decode_fn *attention_decode;

    /* The int16 kernels are for GGUF and int4 weights, and round their operands to scaled 16-bit
     * integers. So do gemv_grid and gemv_int4. gemv_int4 and gemm_int16 may be NULL. */
    const tw_gemm_kernel *gemv, *gemv_int16, *gemv_grid, *gemv_int4, *gemm, *gemm_int16;
    /* Takes gemv_int16's place for the formats that gain from it, if a context allows int8. Both
     * may be NULL. */
    const tw_gemm_kernel *gemv_int8;
    bool (*gains_from_int8)(tw_format format);
    /* The GEMMs on int8 operands: for GGUF and int4 weights in such a context, and for int8
     * weights. Both may be NULL. */
    const tw_gemm_kernel *gemm_int8, *gemm_w8a8;
    bool (*has_int8_gemm)(const tw_weight_view *view); /* Given that it has int16 kernels. */
} tw_kernels;

#ifdef TW_ISA
#define TW_DECLARE_KERNEL(name) tw_##name##_fn TW_PER_ISA(tw_##name);
TW_KERNEL_LIST(TW_DECLARE_KERNEL)
TW_DECLARE_KERNEL(attention_decode)
#undef TW_DECLARE_KERNEL
extern const int64_t TW_PER_ISA(tw_gdn_scratch_bytes), TW_PER_ISA(tw_kda_scratch_bytes),
    TW_PER_ISA(tw_mamba2_scratch_bytes);
extern const tw_gemm_kernel TW_PER_ISA(tw_gemv), TW_PER_ISA(tw_gemv_int16),
    TW_PER_ISA(tw_gemv_grid), TW_PER_ISA(tw_gemv_int4), TW_PER_ISA(tw_gemm),
    TW_PER_ISA(tw_gemm_int16), TW_PER_ISA(tw_gemv_int8), TW_PER_ISA(tw_gemm_int8),
    TW_PER_ISA(tw_gemm_w8a8);
bool TW_PER_ISA(tw_gains_from_int8)(tw_format format);
bool TW_PER_ISA(tw_has_int8_gemm)(const tw_weight_view *view);
#endif
