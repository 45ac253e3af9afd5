kernel_sources += files(
  'narrow.cc',
  'tile.cc',
)
