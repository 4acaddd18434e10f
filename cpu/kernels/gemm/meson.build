int16_sources = files('gemm_int16.c', 'gemv_grid.c', 'gemv_int16.c', 'gemv_int4.c', 'gemv_int8.c')
kernel_sources += int16_sources + files('epilogue.c', 'gemm.c', 'gemv.c')
