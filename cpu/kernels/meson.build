# These are compiled once for each ISA.
kernel_sources = files('elementwise.c', 'embedding.c', 'matrix_view.c', 'norm.c', 'rope.c', 'sample.c', 'softmax.c', 'table.c')
subdir('attention')
subdir('dequant')
subdir('gemm')
subdir('gemv')
subdir('recurrent')
