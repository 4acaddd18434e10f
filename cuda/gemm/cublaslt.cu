/* GEMM through cuBLASLt, which the API calls "library", for unquantised or row-scaled weights of
 * x's dtype. cuBLASLt is loaded with dlopen on first use. It is column-major, so it is asked for
 * out^T = W x^T. It applies the bias and scales where it can, and otherwise leaves partial sums
 * for epilogue.cu. */
#include <cublasLt.h>
#include <dlfcn.h>
#include <stdio.h>

#include "cuda/gemm/gemm.cuh"
#include "cuda/scratch.cuh"

/* clang-format off */
#define FUNCTIONS(F) \
    F(Create) F(GetStatusString) F(MatmulDescInit_internal) F(MatmulDescSetAttribute) \
    F(MatrixLayoutInit_internal) F(MatmulPreferenceInit_internal) F(MatmulPreferenceSetAttribute) \
    F(MatmulAlgoGetHeuristic) F(Matmul)
/* clang-format on */

struct cublas {
#define DECLARE(name) decltype(&cublasLt##name) name;
    FUNCTIONS(DECLARE)
    char failure[300];
};

static cublas load() {
    cublas api = {};
    char name[32];
    snprintf(name, sizeof name, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(name, RTLD_LAZY);
#define FIND(name) &&(api.name = (decltype(api.name))dlsym(library, "cublasLt" #name))
    if (!(library FUNCTIONS(FIND)))
        snprintf(api.failure, sizeof api.failure, "cannot load it: %s", dlerror());
    return api;
}

static const cublas &lt() {
    static const cublas api = load();
    return api;
}

static tw_status status_of(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH)
        return TW_UNSUPPORTED;
    return status == CUBLAS_STATUS_ALLOC_FAILED ? TW_OUT_OF_MEMORY : TW_DEVICE_ERROR;
}

#define TRY_LT(name, ...)                                                                          \
    if (const cublasStatus_t status = lt().name(__VA_ARGS__))                                      \
    return TW_FAIL(status_of(status), "device: cublasLt" #name " failed: %s",                      \
                   lt().GetStatusString(status))

static tw_matrix matrix_of(const tw_weight_view &view) {
    return {(char *)view.values.data + view.first_row * view.values.row_stride,
            view.values.row_stride, view.values.column_stride, tw_layout_of(view.format).values};
}

static bool is_plain(const tw_matrix &m, int columns) {
    const int64_t size = tw_dtype_bytes(m.dtype);
    return is_aligned(m) && m.column_stride == size && m.row_stride >= columns * size &&
           m.row_stride <= INT32_MAX;
}

static uint32_t alignment_of(const tw_matrix &m) {
    const uintptr_t bits = (uintptr_t)m.data | m.row_stride | 256;
    return (uint32_t)(bits & -bits);
}

static const char *byte_obstacle(const tw_gpu *gpu, const tw_weight_view &view,
                                 const tw_matrix &x) {
    if (x.dtype == TW_FLOAT8_E4M3 && gpu->architecture < 89)
        return "this GPU has no FP8 products";
    if (x.dtype == TW_INT8 && view.columns > INT32_MAX / (128 * 128))
        return "K is so large that int32 sums could overflow";
    if ((view.rows | view.columns | alignment_of(matrix_of(view)) | alignment_of(x)) % 16)
        return "8-bit operands need N, K and the addresses of their rows to be multiples of 16";
    return nullptr;
}

const char *tw_cuda_cublaslt_obstacle(const tw_gpu *gpu, const tw_weight_view &view,
                                      const tw_matrix &x) {
    if (tw_layout_of(view.format).values != x.dtype || view.scales.data)
        return "the weights are not dense ones of x's dtype";
    if (!is_plain(matrix_of(view), view.columns) || !is_plain(x, view.columns))
        return "rows of x or of the weights are not dense, aligned and apart";
    if (const char *why = tw_dtype_bytes(x.dtype) == 1 ? byte_obstacle(gpu, view, x) : nullptr)
        return why;
    return lt().failure[0] ? lt().failure : nullptr;
}

/* The scales of the weights' rows (A) and of the tokens (B). */
struct scales {
    const char *data[2];
    int64_t strides[2];

    scales(const gemm_args &p)
        : data{p.views[0].row_scales.data ? tw_row_scale_at(&p.views[0], 0, 0) : nullptr,
               p.x_scales.data},
          strides{p.views[0].row_scales.row_stride,
                  p.x_scales.data ? p.x_scales.column_stride : 0} {}

    bool have_stride(int64_t stride) const {
        return strides[0] == stride && strides[1] == stride &&
               ((uintptr_t)data[0] | (uintptr_t)data[1]) % 16 == 0;
    }
};

/* cuBLASLt scales only FP8 operands: each by a scalar, or on Hopper both by vectors. */
static bool can_scale(const tw_gpu *gpu, const gemm_args &p) {
    if (p.x.dtype != TW_FLOAT8_E4M3)
        return p.x.dtype != TW_INT8 && !p.x_scales.data &&
               (p.out.dtype == p.x.dtype || p.out.dtype == TW_FLOAT32);
    const bool has_vectors = CUBLAS_VER_MAJOR >= 13 && gpu->wgmma && p.out.dtype == TW_BFLOAT16;
    return alignment_of(p.out) >= 16 &&
           (scales(p).have_stride(0) || (has_vectors && scales(p).have_stride(sizeof(float))));
}

/* cuBLASLt's bias must have out's dtype, and it has none for float32 results of narrower
 * operands. */
bool tw_cuda_cublaslt_fuses_epilogue(const tw_gpu *gpu, const gemm_args &p) {
    const bool plain_bias =
        p.bias.dtype == p.out.dtype && (p.out.dtype != TW_FLOAT32 || p.x.dtype == TW_FLOAT32) &&
        p.bias.column_stride == tw_dtype_bytes(p.out.dtype) && (uintptr_t)p.bias.data % 16 == 0;
    return !p.gated && is_plain(p.out, p.views[0].rows) && can_scale(gpu, p) &&
           (!p.bias.data || plain_bias);
}

static tw_status describe(cublasLtMatrixLayoutOpaque_t *layout, const tw_matrix &m, int rows,
                          int columns) {
    const cudaDataType type = m.dtype == TW_FLOAT32       ? CUDA_R_32F
                              : m.dtype == TW_FLOAT16     ? CUDA_R_16F
                              : m.dtype == TW_BFLOAT16    ? CUDA_R_16BF
                              : m.dtype == TW_FLOAT8_E4M3 ? CUDA_R_8F_E4M3
                              : m.dtype == TW_INT8        ? CUDA_R_8I
                                                          : CUDA_R_32I;
    TRY_LT(MatrixLayoutInit_internal, layout, sizeof *layout, type, columns, rows,
           m.row_stride / tw_dtype_bytes(m.dtype));
    return TW_OK;
}

template <typename T>
static tw_status set(cublasLtMatmulDescOpaque_t *op, cublasLtMatmulDescAttributes_t name, T value) {
    TRY_LT(MatmulDescSetAttribute, op, name, &value, sizeof value);
    return TW_OK;
}

static tw_status describe(cublasLtMatmulDescOpaque_t *op, const gemm_args &p, bool tf32) {
    const bool integers = p.x.dtype == TW_INT8;
    TRY_LT(MatmulDescInit_internal, op, sizeof *op,
           integers                          ? CUBLAS_COMPUTE_32I
           : tf32 && p.x.dtype == TW_FLOAT32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                             : CUBLAS_COMPUTE_32F,
           integers ? CUDA_R_32I : CUDA_R_32F);
    TW_TRY(set(op, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
    if (p.direct_rows && p.bias.data) {
        TW_TRY(set(op, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
        TW_TRY(set(op, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias.data));
    }
    if (p.direct_rows && p.x.dtype == TW_FLOAT8_E4M3) {
        const scales both(p);
        TW_TRY(set(op, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, both.data[0]));
        TW_TRY(set(op, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, both.data[1]));
#if CUBLAS_VER_MAJOR >= 13
        for (const auto name :
             {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
            if (both.strides[0])
                TW_TRY(set(op, name, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
#endif
    }
    return TW_OK;
}

static cublasLtHandle_t handles[MOST_GPUS];

tw_status tw_cuda_open_cublaslt(const tw_gpu *gpu) {
    return tw_despite_captures([&] {
        if (!handles[gpu->index])
            TRY_LT(Create, &handles[gpu->index]);
        return TW_OK;
    });
}

tw_status tw_cuda_cublaslt(const tw_gpu *gpu, const gemm_args &p, bool tf32, char *workspace) {
    TW_TRY(tw_cuda_open_cublaslt(gpu));
    const cublasLtHandle_t handle = handles[gpu->index];
    const tw_weight_view &view = p.views[0];
    const tw_matrix weights = matrix_of(view), out = p.direct_rows ? p.out : p.partials;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    TW_TRY(describe(&a, weights, view.rows, view.columns));
    TW_TRY(describe(&b, p.x, p.tokens, view.columns));
    TW_TRY(describe(&c, out, p.tokens, view.rows));

    cublasLtMatmulDescOpaque_t op;
    TW_TRY(describe(&op, p, tf32));

    cublasLtMatmulPreferenceOpaque_t preference;
    const uint64_t workspace_bytes = LT_WORKSPACE_BYTES;
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } preferences[] = {
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(weights)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(p.x)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(out)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(out)},
    };
    TRY_LT(MatmulPreferenceInit_internal, &preference, sizeof preference);
    TRY_LT(MatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           &workspace_bytes, sizeof workspace_bytes);
    for (const auto &entry : preferences)
        TRY_LT(MatmulPreferenceSetAttribute, &preference, entry.name, &entry.value,
               sizeof entry.value);

    cublasLtMatmulHeuristicResult_t best;
    int found;
    TRY_LT(MatmulAlgoGetHeuristic, handle, &op, &a, &b, &c, &c, &preference, 1, &best, &found);
    if (!found || best.state != CUBLAS_STATUS_SUCCESS)
        return TW_FAIL(TW_UNSUPPORTED, "kernel: cuBLASLt has no algorithm for this call");
    if (!workspace)
        return TW_OK;
    const float float_one = 1;
    const int32_t integer_one = 1, zero = 0;
    const void *one = p.x.dtype == TW_INT8 ? (const void *)&integer_one : &float_one;
    TRY_LT(Matmul, handle, &op, one, weights.data, &a, p.x.data, &b, &zero, out.data, &c, out.data,
           &c, &best.algo, workspace, workspace_bytes, (cudaStream_t)p.stream);
    return TW_OK;
}
