# These serve every ISA, so they are compiled once.
sources += files('byte_scales.c', 'scalar.c')
kernel_sources += files('grid.c', 'staged.c')
