sources += files('conv.c', 'gdn.c', 'gdn_layer.c', 'kda.c', 'mamba2.c')
