cuda_sources += files(
  'grouped_gemm.cu',
  'moe.cu',
  'route.cu',
  'split.cu',
  'warp_decode.cu',
  'warp_decode_dp2a.cu',
  'warp_decode_mma.cu',
)
