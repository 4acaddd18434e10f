/* Dense products through cuBLASLt, which is loaded on first use. It is column-major, so it too
 * computes out^T = W x^T. */
#include <cublasLt.h>
#include <dlfcn.h>
#include <stdio.h>

#include "cuda/product/product.cuh"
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

#define TRY_LT(name, ...)                                                                          \
    if (const cublasStatus_t status = lt().name(__VA_ARGS__))                                      \
    return TW_FAIL(status == CUBLAS_STATUS_ALLOC_FAILED ? TW_OUT_OF_MEMORY : TW_DEVICE_ERROR,      \
                   "device: cublasLt" #name " failed: %s", lt().GetStatusString(status))

static tw_matrix matrix_of(const tw_weight_view &view) {
    return {(char *)view.values.data + view.first_row * view.values.row_stride,
            view.values.row_stride, view.values.column_stride, tw_layout_of(view.format).values};
}

static bool is_plain(const tw_matrix &m, int columns) {
    const int64_t size = tw_dtype_bytes(m.dtype);
    return is_aligned(m) && m.column_stride == size && m.row_stride >= columns * size &&
           m.row_stride <= INT32_MAX;
}

const char *tw_cuda_library_obstacle(const tw_weight_view &view, const tw_matrix &x) {
    if (tw_layout_of(view.format).values != x.dtype)
        return "the weights are not dense ones of x's dtype";
    if (!is_plain(matrix_of(view), view.columns) || !is_plain(x, view.columns))
        return "rows of x or of the weights are not dense, aligned and apart";
    return lt().failure[0] ? lt().failure : nullptr;
}

/* Its bias has out's dtype, and float32 results of 16-bit operands can have none. */
bool tw_cuda_library_can_finish(const product &p) {
    const bool plain_bias = p.bias.dtype == p.x.dtype && p.out.dtype == p.x.dtype &&
                            p.bias.column_stride == tw_dtype_bytes(p.x.dtype) &&
                            (uintptr_t)p.bias.data % 16 == 0;
    return !p.paired && is_plain(p.out, p.views[0].rows) &&
           (p.out.dtype == p.x.dtype || p.out.dtype == TW_FLOAT32) && (!p.bias.data || plain_bias);
}

static tw_status describe(cublasLtMatrixLayoutOpaque_t *layout, const tw_matrix &m, int rows,
                          int columns) {
    const cudaDataType type = m.dtype == TW_FLOAT32   ? CUDA_R_32F
                              : m.dtype == TW_FLOAT16 ? CUDA_R_16F
                                                      : CUDA_R_16BF;
    TRY_LT(MatrixLayoutInit_internal, layout, sizeof *layout, type, columns, rows,
           m.row_stride / tw_dtype_bytes(m.dtype));
    return TW_OK;
}

static uint32_t alignment_of(const tw_matrix &m) {
    const uintptr_t bits = (uintptr_t)m.data | m.row_stride | 256;
    return (uint32_t)(bits & -bits);
}

tw_status tw_cuda_library(const tw_gpu *gpu, const product &p, bool tf32, char *workspace) {
    static cublasLtHandle_t handles[MOST_GPUS];
    cublasLtHandle_t handle;
    TW_TRY(tw_despite_captures([&] {
        if (!handles[gpu->index])
            TRY_LT(Create, &handles[gpu->index]);
        handle = handles[gpu->index];
        return TW_OK;
    }));
    const tw_weight_view &view = p.views[0];
    const tw_matrix weights = matrix_of(view);
    cublasLtMatrixLayoutOpaque_t a, b, c;
    TW_TRY(describe(&a, weights, view.rows, view.columns));
    TW_TRY(describe(&b, p.x, p.tokens, view.columns));
    TW_TRY(describe(&c, p.out, p.tokens, view.rows));

    cublasLtMatmulDescOpaque_t op;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const cublasLtEpilogue_t with_bias = CUBLASLT_EPILOGUE_BIAS;
    TRY_LT(MatmulDescInit_internal, &op, sizeof op,
           tf32 && p.x.dtype == TW_FLOAT32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
           CUDA_R_32F);
    TRY_LT(MatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
           sizeof transposed);
    if (p.bias.data) {
        TRY_LT(MatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_EPILOGUE, &with_bias,
               sizeof with_bias);
        TRY_LT(MatmulDescSetAttribute, &op, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &p.bias.data,
               sizeof p.bias.data);
    }

    cublasLtMatmulPreferenceOpaque_t preference;
    const uint64_t workspace_bytes = LIBRARY_WORKSPACE;
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } wishes[] = {
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(weights)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(p.x)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(p.out)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(p.out)},
    };
    TRY_LT(MatmulPreferenceInit_internal, &preference, sizeof preference);
    TRY_LT(MatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           &workspace_bytes, sizeof workspace_bytes);
    for (const auto &wish : wishes)
        TRY_LT(MatmulPreferenceSetAttribute, &preference, wish.name, &wish.value,
               sizeof wish.value);

    cublasLtMatmulHeuristicResult_t best;
    int found;
    TRY_LT(MatmulAlgoGetHeuristic, handle, &op, &a, &b, &c, &c, &preference, 1, &best, &found);
    if (!found)
        return TW_FAIL(TW_UNSUPPORTED, "kernel: cuBLASLt has no algorithm for this call");
    const float one = 1, zero = 0;
    TRY_LT(Matmul, handle, &op, &one, weights.data, &a, p.x.data, &b, &zero, p.out.data, &c,
           p.out.data, &c, &best.algo, workspace, workspace_bytes, (cudaStream_t)p.stream);
    return TW_OK;
}
