kernel_sources += files(
  'tile.cc',
)
