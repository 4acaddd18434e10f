integer_gemvs = files('gemv_grid.c', 'gemv_int16.c', 'gemv_int4.c', 'gemv_int8.c')
integer_sources += integer_gemvs
kernel_sources += integer_gemvs + files('gemv.c')
