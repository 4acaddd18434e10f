kernel_sources += files('decode.c', 'prefill.c', 'repair.c', 'rows.c')
# This serves every ISA, so it is compiled once.
sources += files('q8_0_factors.c')
