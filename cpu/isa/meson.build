# One row for each ISA, best first. A row generates the ISA's build of the kernels, its entry in
# isa.c, its emulated twin, and its parts of the SIMD checker and of the benchmark's ceilings.
#
#   cpu           The CPU family that it is built for, in Meson's words. The default is any.
#   lanes         The floats in a vector.
#   header        Its SIMD header in cpu/simd/. Without one, it runs on generic vectors.
#   flags         Compiler flags.
#   capabilities  Those that it has of `capabilities` below. cpu/simd/simd.h describes each.
#   float32       The ISA that takes the inputs which must not be rounded to bfloat16.
#   base          The ISA whose kernels it shares, if it differs only in those on integers.
#   check         A function in the family's file (x86.c) that says why it cannot run here.
#   preference    A function there that says why it is chosen here only by name.
#   twin          Whether -Demulation adds NAME-emulated: the same kernels on generic vectors.

capabilities = ['bf16_dot', 'byte_lookup', 'int16_dot', 'int16_gemm', 'matrix_unit', 'x86']
check_sources = {'x86_64': files('x86.c')}

avx2_flags = ['-mavx2', '-mfma', '-mf16c']
avx512_flags = avx2_flags + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
avx512bf16_flags = avx512_flags + ['-mavx512bf16', '-mavx512vbmi', '-mavx512vnni']

isa_rows = {
  'amx': {
    'cpu': 'x86_64',
    'lanes': 16,
    'header': 'x86/avx512.h',
    'flags': avx512bf16_flags + ['-mamx-tile', '-mamx-bf16', '-mamx-int8'],
    'capabilities': ['x86', 'bf16_dot', 'byte_lookup', 'int16_dot', 'matrix_unit'],
    'float32': 'avx512',
    'check': 'tw_check_amx',
    'twin': true,
  },
  'avx512bf16': {
    'cpu': 'x86_64',
    'lanes': 16,
    'header': 'x86/avx512.h',
    'flags': avx512bf16_flags,
    'capabilities': ['x86', 'bf16_dot', 'byte_lookup', 'int16_dot'],
    'float32': 'avx512',
    'check': 'tw_check_avx512bf16',
    'preference': 'tw_check_avx512bf16_is_faster',
    'twin': true,
  },
  'avx512': {
    'cpu': 'x86_64',
    'lanes': 16,
    'header': 'x86/avx512.h',
    'flags': avx512_flags,
    'capabilities': ['x86'],
    'check': 'tw_check_avx512',
    'twin': true,
  },
  'avxvnni': {
    'cpu': 'x86_64',
    'lanes': 8,
    'header': 'x86/avx2.h',
    'flags': avx2_flags + ['-mavxvnni'],
    'capabilities': ['x86', 'int16_dot', 'int16_gemm'],
    'base': 'avx2',
    'check': 'tw_check_avxvnni',
  },
  'avx2': {
    'cpu': 'x86_64',
    'lanes': 8,
    'header': 'x86/avx2.h',
    'flags': avx2_flags,
    'capabilities': ['x86', 'int16_gemm'],
    'check': 'tw_check_avx2',
  },
  'portable': {'lanes': 4},
}

family = host_machine.cpu_family()
sources += files('isa.c') + check_sources.get(family, [])

named_isas = get_option('isas')
if 'native' in named_isas
  # -march=native defines a macro for each flag that this machine can run: __AMX_TILE__, say.
  macros = run_command(cc.cmd_array(), '-march=native', '-dM', '-E', '-xc', '/dev/null', check: true)
  foreach name, row : isa_rows
    can_run = true
    foreach flag : row.get('flags', [])
      can_run = can_run and macros.stdout().contains('__@0@__'.format(flag.substring(2).underscorify().to_upper()))
    endforeach
    named_isas += can_run ? name : []
  endforeach
endif

wanted_isas = 'all' in named_isas ? isa_rows.keys() : ['portable']
foreach name : named_isas
  if name in isa_rows
    wanted_isas += [name, isa_rows[name].get('float32', name), isa_rows[name].get('base', name)]
  elif name not in ['all', 'native']
    error('-Disas: expected all, native, or some of @0@; got "@1@"'.format(', '.join(isa_rows.keys()), name))
  endif
endforeach

# The compiler arguments of each ISA that is built, and of each native one's generic form.
isa_arguments = {}
generic_arguments = {}
isa_checks = []
isa_entries = []
twin_entries = []
foreach name, row : isa_rows
  float32 = row.get('float32', name)
  own = row.get('capabilities', [])
  foreach capability : own
    assert(capability in capabilities, f'@name@: there is no capability "@capability@"')
  endforeach
  assert(
    'bf16_dot' not in isa_rows[float32].get('capabilities', []),
    f'@name@: float32 must name an ISA without bf16_dot',
  )

  # A generic form keeps every capability but inline assembly. -O3 would take five times as long
  # over generic vectors that are wider than the machine's.
  lanes = '-DTW_LANES=@0@'.format(row['lanes'])
  native = row.get('flags', []) + [lanes, '-DTW_EMULATED=0']
  native += '-DTW_NATIVE=@0@'.format(('header' in row).to_int())
  native += '-DTW_SIMD_HEADER="cpu/simd/@0@"'.format(row.get('header', 'generic/generic.h'))
  generic = ['-Wno-psabi', lanes, '-DTW_EMULATED=1', '-DTW_NATIVE=0']
  generic += '-DTW_SIMD_HEADER="cpu/simd/generic/generic.h"'
  generic += get_option('optimization') == '3' ? ['-O2'] : []
  foreach capability : capabilities
    flag = '-DTW_@0@='.format(capability.to_upper())
    native += flag + (capability in own ? '1' : '0')
    generic += flag + (capability in own and capability != 'x86' ? '1' : '0')
  endforeach

  checks = []
  foreach key : ['check', 'preference']
    checks += row.get(key, 'NULL')
    isa_checks += row.get(key, [])
  endforeach
  if name in wanted_isas and row.get('cpu', family) == family
    isa_arguments += {name: ['-DTW_ISA=' + name] + native}
    generic_arguments += 'header' in row ? {name: ['-DTW_ISA=' + name] + generic} : {}
    isa_entries += 'BUILT("@0@", @0@, @1@, @2@)'.format(name, float32, ', '.join(checks))
  else
    isa_entries += f'NOT_BUILT("@name@")'
  endif
  if row.get('twin', false) and get_option('emulation')
    assert(isa_rows[float32].get('twin', false), f'@name@: its float32 ISA needs a twin too')
    isa_arguments += {name + '_emulated': [f'-DTW_ISA=@name@_emulated'] + generic}
    twin_entries += f'BUILT("@name@-emulated", @name@_emulated, @float32@_emulated, NULL, NULL)'
  endif
endforeach
config.set('TW_ISAS(BUILT, NOT_BUILT)', ' '.join(isa_entries + twin_entries))
config.set('TW_ISA_CHECKS', ', '.join(isa_checks))

built_isas = []
kernel_libraries = []
foreach name, arguments : isa_arguments
  built_isas += name.replace('_emulated', '-emulated')
  base = isa_rows.get(name, {}).get('base', name)
  if base != name
    # It is compiled under its base's name, so as to call the base's other kernels. The symbols
    # that it defines are renamed.
    arguments += ['-UTW_ISA', '-DTW_ISA=' + base]
    gemvs = ['gemv_grid', 'gemv_int16', 'gemv_int16_rows', 'gemv_int4', 'gemv_int8']
    gemms = ['gemm_int16', 'gemm_int8', 'gemm_w8a8', 'has_int8_gemm']
    foreach symbol : gemvs + gemms + ['gains_from_int8', 'kernels']
      arguments += f'-Dtw_@symbol@_@base@=tw_@symbol@_@name@'
    endforeach
  endif
  kernel_libraries += static_library(
    'kernels_' + name,
    base == name ? kernel_sources : integer_sources + files('../kernels/table.c'),
    c_args: arguments,
    include_directories: includes,
    gnu_symbol_visibility: 'hidden',
  )
endforeach
