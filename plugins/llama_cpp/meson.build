# python/tilewright/_llama.py builds the same two libraries without Meson.
llama_cpp = get_option('llama_cpp')
assert(fs.is_absolute(llama_cpp), 'llama_cpp must be an absolute path')
assert(not get_option('python_package'), 'the Python package has `python -m tilewright llama --build`')
ggml_version = run_command('sh', files('ggml_version.sh'), llama_cpp, check: false)
assert(ggml_version.returncode() == 0, ggml_version.stderr().strip())

# ggml's symbols are left for the host to resolve.
shared_module(
  'tilewright_llama',
  files(
    'group.c',
    'host.c',
    'operands.c',
    'plan.c',
    'report.c',
    'rules/attention.c',
    'rules/dense.c',
    'rules/expert_linear.c',
    'rules/gdn.c',
    'rules/kda.c',
    'rules/key_lists.c',
    'rules/mamba2.c',
    'rules/moe.c',
    'rules/recurrent.c',
    'rules/state_pool.c',
    'runner.c',
    'self_test.c',
    'spare.c',
  ),
  c_args: [
    '-DGGML_SOURCE_VERSION="@0@"'.format(ggml_version.stdout().strip()),
    '-isystem' + llama_cpp / 'ggml/include',
    '-isystem' + llama_cpp / 'ggml/src',
  ],
  include_directories: include_directories('../../include'),
  link_with: library.get_shared_lib(),
  link_args: stays_loaded,
  dependencies: cc.find_library('m'),
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_rpath: '$ORIGIN',
)
shared_module(
  'tilewright_llama_loader',
  'loader.c',
  dependencies: dependency('dl'),
  gnu_symbol_visibility: 'hidden',
  install: true,
)
