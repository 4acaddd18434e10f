sources += files('conv.c', 'gdn.c', 'gdn_second_pass.c', 'sequences.c')
