cuda_sources = files(
  'attention/append.cu',
  'attention/attention.cu',
  'attention/few.cu',
  'attention/list.cu',
  'attention/merge.cu',
  'attention/tiles.cu',
  'backend.cu',
  'fault.cu',
  'gdn/begin.cu',
  'gdn/conv.cu',
  'gdn/gdn.cu',
  'gdn/join.cu',
  'gdn/norm.cu',
  'gdn/scan.cu',
  'gdn/step.cu',
  'gdn/terms.cu',
  'moe/moe.cu',
  'moe/sorted.cu',
  'moe/split.cu',
  'moe/warp_tiles.cu',
  'moe/warps.cu',
  'norm.cu',
  'product/dense.cu',
  'product/finish.cu',
  'product/gemv.cu',
  'product/general.cu',
  'product/library.cu',
  'product/linear.cu',
  'product/operands.cu',
  'product/pack.cu',
  'product/plan.c',
  'product/tiles.cu',
  'route.cu',
  'scratch.cu',
  'softmax.cu',
  'tensor_map.cu',
)
cuda_arguments = ['-Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers', '-Xfatbin=-compress-all', '--threads=0']
first_nvcc = {'100': '12.8', '103': '12.9', '120': '12.8'}
foreach gpu : get_option('gpus')
  needed = first_nvcc.get(gpu, '12.4')
  if meson.get_compiler('cuda').version().version_compare('>=' + needed)
    cuda_arguments += '-gencode=arch=compute_@0@,code=sm_@0@'.format(gpu)
  else
    warning('leaving out sm_@0@, which needs nvcc @1@'.format(gpu, needed))
  endif
endforeach
