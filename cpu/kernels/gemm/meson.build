integer_sources = files('gemm_int16.c', 'gemm_int8.c', 'gemm_int8_codes.c', 'gemm_w8a8.c')
kernel_sources += integer_sources + files('epilogue.c', 'gemm.c')
