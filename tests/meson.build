# The example is built here too, so that the compiler's warnings and the linter see it.
executable(
  'prefill',
  '../examples/prefill.c',
  include_directories: includes,
  dependencies: dependencies,
  link_with: core,
)

executable('gpu_plan', 'gpu_plan.c', '../cuda/product/plan.c', include_directories: includes, link_with: core)

wrapped_allocator = declare_dependency(
  link_whole: static_library('allocator', 'allocator.c', include_directories: includes),
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc,--wrap=posix_memalign,--wrap=free',
)

# Run by test_c_programs.py. They link the internals.
foreach name : ['api', 'system']
  executable(
    name,
    name + '.c',
    include_directories: includes,
    dependencies: dependencies + (name == 'api' ? [wrapped_allocator] : []),
    link_with: core,
  )
endforeach

subdir('fuzz')
