project(
  'tilewright',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.1',
  default_options: ['c_std=c11', 'buildtype=release', 'b_ndebug=if-release', 'warning_level=2'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-fno-math-errno',
  '-ffp-contract=off', # Only vec_fma fuses, so results do not depend on what was inlined where.
  '-Wshadow',
  '-Wmissing-prototypes',
  '-Wno-missing-field-initializers', # Zero is the default in every struct.
  language: 'c',
)

openmp = dependency('openmp', required: get_option('openmp'))
if openmp.found() and cc.get_id() == 'clang'
  warning('clang links libomp, a second thread pool beside torch\'s libgomp; use gcc with torch')
endif
hwloc = dependency('hwloc', version: '>=2.5', required: get_option('hwloc'))
dependencies = [openmp, hwloc, dependency('threads'), dependency('dl'), cc.find_library('m')]
subdir('cuda')

# oneDNN is loaded at run time, so the build needs only its headers.
fs = import('fs')
onednn_prefix = get_option('onednn_prefix')
onednn_folder = ''
onednn_arguments = []
if onednn_prefix != ''
  assert(fs.is_absolute(onednn_prefix), 'onednn_prefix must be an absolute path')
  onednn_folder = onednn_prefix / (fs.is_dir(onednn_prefix / 'lib64') ? 'lib64/' : 'lib/')
  onednn_arguments = ['-isystem' + onednn_prefix / 'include']
endif
onednn = get_option('onednn').enable_auto_if(onednn_prefix != '').require(
  openmp.found() and cc.get_id() == 'gcc',
  error_message: 'oneDNN shares its threads with the library, which needs gcc and OpenMP',
)
onednn = onednn.require(
  onednn.allowed() and cc.compiles(
    '''#include <oneapi/dnnl/dnnl.h>
    _Static_assert(DNNL_VERSION_MAJOR == 3 && DNNL_CPU_RUNTIME == DNNL_RUNTIME_OMP, "");''',
    args: onednn_arguments,
    name: 'oneDNN 3 on OpenMP',
  ),
  error_message: 'found no oneDNN of version 3 built on OpenMP; set -Donednn_prefix',
)

config = configuration_data()
built_with = []
built_without = []
foreach part, present : {
  'openmp': openmp.found(),
  'hwloc': hwloc.found(),
  'onednn': onednn.allowed(),
  'cuda': have_cuda,
  'emulation': get_option('emulation'),
}
  config.set10('TW_HAVE_' + part.to_upper(), present)
  summary(part, present, bool_yn: true, section: 'Optional parts')
  if present
    built_with += part
  else
    built_without += part
  endif
endforeach
config.set_quoted('TW_VERSION', meson.project_version())
config.set_quoted('TW_BUILT_WITH', ' '.join(built_with))
config.set_quoted('TW_BUILT_WITHOUT', ' '.join(built_without))
config.set_quoted('TW_ONEDNN_FOLDER', onednn_folder)

# The core and the CUDA module share structs that no version describes.
fingerprint = vcs_tag(
  command: ['sh', 'common/fingerprint.sh'],
  input: 'common/fingerprint.h.in',
  output: 'fingerprint.h',
)

includes = include_directories('.', 'include')
sources = []
subdir('common')
subdir('cpu')
configure_file(output: 'config.h', configuration: config)

core = static_library(
  'core',
  sources,
  fingerprint,
  c_args: onednn_arguments,
  include_directories: includes,
  dependencies: dependencies,
  link_whole: kernel_libraries,
  gnu_symbol_visibility: 'hidden',
)

# OpenMP's workers outlive a dlclose, and would then run code that is gone.
stays_loaded = '-Wl,-z,nodelete'
if get_option('python_package')
  python = import('python').find_installation(pure: false)
  library_dir = python.get_install_dir() / 'tilewright'
  install_subdir(
    'python/tilewright',
    install_dir: python.get_install_dir(),
    exclude_directories: '__pycache__',
  )
  install_subdir('include/tilewright', install_dir: library_dir / 'include')
  install_subdir(
    'plugins/llama_cpp',
    install_dir: library_dir / 'plugins',
    exclude_files: 'meson.build',
  )
  shared_library(
    'tilewright',
    link_whole: core,
    link_args: stays_loaded,
    dependencies: dependencies,
    install: true,
    install_dir: library_dir,
  )
else
  library_dir = get_option('libdir')
  soversion = '0'
  library = both_libraries(
    'tilewright',
    link_whole: core,
    link_args: stays_loaded,
    dependencies: dependencies,
    version: meson.project_version(),
    soversion: soversion,
    install: true,
  )
  install_subdir('include/tilewright', install_dir: get_option('includedir'))
  import('pkgconfig').generate(
    library,
    description: 'Inference kernels for hybrid language models',
  )
  subdir('cmake')
endif

# Declared here so that it lies beside the library in a build folder too. nvcc links the runtime
# statically, so the module needs only the driver.
if have_cuda
  shared_module(
    'tilewright_cuda',
    cuda_sources,
    fingerprint,
    cuda_args: cuda_arguments,
    link_args: '-ldl',
    include_directories: includes,
    gnu_symbol_visibility: 'hidden',
    override_options: ['cuda_std=c++20', 'warning_level=1'],
    install: true,
    install_dir: library_dir,
  )
endif

if get_option('llama_cpp') != ''
  subdir('plugins/llama_cpp')
endif

if get_option('development')
  subdir('bench')
  subdir('tests')
endif

summary('CPU', ', '.join(built_isas) + '; -Disas=native or a shorter list builds less', section: 'Building')
summary('GPU', gpu_summary, section: 'Building')
