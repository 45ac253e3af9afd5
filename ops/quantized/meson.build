runtime_sources += files(
  'fuse.cc',
  'integer_gemm.cc',
  'integer_product.cc',
  'keep_narrow.cc',
  'lower.cc',
  'nibbles.cc',
  'quantize.cc',
)
