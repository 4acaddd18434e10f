cuda_sources += files(
  'cublaslt.cu',
  'epilogue.cu',
  'gemm_dequant.cu',
  'gemm_unpacked.cu',
  'gemv.cu',
  'gemv_unpacked.cu',
  'general.cu',
  'glu_dense.cu',
  'linear.cu',
  'operands.cu',
  'pack.cu',
  'plan.c',
)
