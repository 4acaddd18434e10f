# Run by tests/test_c_programs.py. They link the internals, and count or refuse allocations.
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
