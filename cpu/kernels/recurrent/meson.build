# This serves every ISA, so it is compiled once.
sources += files('wide_gate.c')
kernel_sources += files('conv.c', 'gdn_decode.c', 'gdn_prefill.c', 'gdn_span.c', 'kda_prefill.c', 'mamba2_prefill.c')
