sources += files('embedding.c', 'gating.c', 'linear.c', 'norm.c', 'sample.c', 'softmax.c')
