/* GEMM and GEMV of tokens with weights, accumulated in float32. */
#ifndef TILEWRIGHT_LINEAR_H
#define TILEWRIGHT_LINEAR_H

#include "context.h"
#include "weights.h"

/* A kernel that is named but cannot take the call gives TW_UNSUPPORTED. */
typedef enum tw_product_kernel {
    TW_KERNEL_AUTOMATIC = 0,
    TW_KERNEL_GEMV = 1,    /* Streams each row past a few tokens. */
    TW_KERNEL_TILES = 2,   /* A GEMM that dequantises a panel once for many tokens. */
    TW_KERNEL_LIBRARY = 3, /* oneDNN or cuBLASLt, for dense weights of x's dtype. */
    TW_KERNEL_SPLIT_K = 4, /* On a GPU: tiles over parts of K, which are then added up. */
    TW_KERNEL_GENERAL = 5  /* On a GPU: any dtypes and layouts in float32, slowly. */
} tw_product_kernel;

/* What a call would run. */
typedef struct tw_kernel_choice {
    size_t size;              /* sizeof(tw_kernel_choice); set by the caller */
    tw_product_kernel kernel; /* Automatic if experts choose for themselves, or with no tokens. */
    bool matrix_units;        /* Tensor cores or AMX. */
    char reason[251];
} tw_kernel_choice;

/* out = x_scales (x W^T) + bias
 *
 * Unless `precise`, operands may be rounded to bfloat16 or to scaled 16-bit integers: with GGUF
 * and int4 weights always, and with bfloat16, 8-bit and FP4 weights if x is bfloat16 or of 8 bits.
 * On a GPU, also with 8-bit and FP4 weights if x is float16. The context's round_activations
 * can allow more. */
typedef struct tw_linear_args {
    size_t size; /* sizeof(tw_linear_args) */
    void *stream;

    /* Floats are float32, float16 or bfloat16, in any mix. */
    tw_tensor x;        /* [T, K]; floats, e4m3 or int8 */
    tw_tensor x_scales; /* Optional: float32, [T] or [] */
    tw_tensor out;      /* [T, N]; written */
    tw_tensor bias;     /* Optional: [N] */

    const tw_weights *weights; /* [N, K] */
    tw_product_kernel kernel;
    bool precise;
    bool tf32; /* Lets a GPU round float32 operands to 11 bits. */
} tw_linear_args;

TW_API tw_status tw_linear(tw_context *context, const tw_linear_args *args);

#define TW_MAX_PROJECTIONS 8

/* out[i] = x_scales (x weights[i]^T) + bias[i], with the bits of separate tw_linear calls. Fill the
 * arrays from the start, and leave the rest zero. */
typedef struct tw_multi_linear_args {
    size_t size; /* sizeof(tw_multi_linear_args) */
    void *stream;

    tw_tensor x, x_scales;              /* As in tw_linear. */
    tw_tensor out[TW_MAX_PROJECTIONS];  /* [T, N_i]; written */
    tw_tensor bias[TW_MAX_PROJECTIONS]; /* Each is optional: [N_i] */

    const tw_weights *weights[TW_MAX_PROJECTIONS]; /* [N_i, K], in any formats */
    bool precise;                                  /* As in tw_linear, for each matrix by itself. */
    bool tf32;
} tw_multi_linear_args;

TW_API tw_status tw_multi_linear(tw_context *context, const tw_multi_linear_args *args);

typedef enum tw_glu_activation {
    TW_GLU_SILU = 0,      /* g sigmoid(alpha g) */
    TW_GLU_GELU = 1,      /* g Phi(g) */
    TW_GLU_GELU_TANH = 2, /* Its usual approximation. */
    /* The rest run only on the CPU. */
    TW_GLU_SILU_LATE_CLAMP = 3, /* min(g sigmoid(g), limit), and g itself is not clamped. */
    /* cap(g, gate_cap) sigmoid(g), and u becomes cap(u, up_cap), with cap(y, c) = c tanh(y / c). */
    TW_GLU_SITU = 4,
    TW_GLU_RELU2 = 5 /* max(g, 0)^2 */
} tw_glu_activation;

/* The activation's fields of tw_glu_args, for tw_moe. All zeros is SwiGLU. */
typedef struct tw_gating {
    tw_glu_activation activation;
    float limit, alpha, up_offset, gate_cap, up_cap;
} tw_gating;

/* out = activation(min(g, limit)) (clamp(u, -limit, limit) + up_offset), with g = x gate^T and
 * u = x up^T, as one GEMM. gpt-oss has limit 7, alpha 1.702 and up_offset 1. */
typedef struct tw_glu_args {
    size_t size; /* sizeof(tw_glu_args) */
    void *stream;

    tw_tensor x;        /* [T, K] */
    tw_tensor x_scales; /* As in tw_linear. They apply to g and u. */
    tw_tensor out;      /* [T, N]; written */

    const tw_weights *gate; /* [N, K] */
    const tw_weights *up;   /* [N, K] in any format, or NULL if `gate` is [2 N, K] with up last. */
    tw_glu_activation activation;
    float limit; /* 0: none */
    float alpha; /* With SiLU. 0: 1 */
    float up_offset;
    tw_product_kernel kernel;
    bool precise; /* As in tw_linear. Operands are rounded only if both matrices allow it. */
    bool tf32;
    float gate_cap, up_cap; /* With SiTU. 0: 4 and 25 */
} tw_glu_args;

TW_API tw_status tw_glu(tw_context *context, const tw_glu_args *args);

/* These check a call and run nothing. */
TW_API tw_status tw_explain_linear(tw_context *context, const tw_linear_args *args,
                                   tw_kernel_choice *choice);
TW_API tw_status tw_explain_glu(tw_context *context, const tw_glu_args *args,
                                tw_kernel_choice *choice);

#endif
