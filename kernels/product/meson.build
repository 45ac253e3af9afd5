kernel_sources += files(
  'integer.cc',
  'narrow.cc',
  'panels.cc',
  'product.cc',
  'tile.cc',
)
