# The example is built here too, so that the compiler's warnings and the linter see it.
executable(
  'prefill',
  '../examples/prefill.c',
  include_directories: includes,
  dependencies: dependencies,
  link_with: core,
)

executable('gpu_plan', 'gpu_plan.c', '../cuda/product/plan.c', include_directories: includes, link_with: core)

# Run by test_c_programs.py. They link the internals.
foreach name : ['api', 'system']
  executable(
    name,
    name + '.c',
    include_directories: includes,
    dependencies: dependencies,
    link_with: core,
    link_args: name == 'api' ? ['-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc'] : [],
  )
endforeach
