# Examples are built here too, so that the compiler's warnings and the linter see them.
foreach name : ['decode', 'prefill']
  executable(
    name,
    '../examples' / name + '.c',
    include_directories: includes,
    dependencies: dependencies,
    link_with: core,
  )
endforeach

cuda_runtime = dependency('cuda', static: true, include_type: 'system', required: false)
if have_cuda and cuda_runtime.found() and not get_option('python_package')
  executable(
    'split',
    '../examples/split.c',
    include_directories: includes,
    dependencies: cuda_runtime,
    link_with: library,
  )
endif

executable('gpu_plan', 'c/gpu_plan.c', '../cuda/gemm/plan.c', include_directories: includes, link_with: core)

wrapped_allocator = declare_dependency(
  link_whole: static_library('allocator', 'c/allocator.c', include_directories: includes),
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc,--wrap=posix_memalign,--wrap=free',
)

# Run by test_c_programs.py. They link the internals.
foreach name : ['api', 'host', 'system']
  executable(
    name,
    'c' / name + '.c',
    include_directories: includes,
    dependencies: dependencies + (name == 'api' ? [wrapped_allocator] : []),
    link_with: core,
  )
endforeach

executable(
  'program',
  'c/program.c',
  'fuzz/random.c',
  include_directories: includes,
  dependencies: dependencies + [wrapped_allocator],
  link_args: '-Wl,--wrap=tw_was_preempted',
  link_with: core,
)

if openmp.found()
  foreach name : ['limits', 'pinning']
    executable(name, 'c' / name + '.c', include_directories: includes, dependencies: dependencies, link_with: core)
  endforeach
endif

# The SIMD checker links each ISA's operations and, for a native ISA, their generic forms.
simd_isas = []
simd_operations = []
foreach form, builds : {'OWN': isa_arguments, 'GENERIC': generic_arguments}
  foreach name, arguments : builds
    table = 'simd_@0@_@1@'.format(form.to_lower(), name)
    simd_isas += '@0@("@1@", @2@)'.format(form, name.replace('_emulated', '-emulated'), table)
    simd_operations += static_library(
      table,
      'c/simd_operations.c',
      c_args: arguments + ['-DSIMD_OPERATIONS=' + table],
      include_directories: includes,
    )
  endforeach
endforeach
executable(
  'simd',
  'c/simd.c',
  'c/simd_contracts.c',
  'fuzz/random.c',
  c_args: '-DSIMD_ISAS(OWN,GENERIC)=' + ' '.join(simd_isas),
  include_directories: includes,
  dependencies: dependencies,
  link_with: simd_operations + [core],
)

subdir('fuzz')
