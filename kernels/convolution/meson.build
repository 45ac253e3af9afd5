kernel_sources += files(
  'direct.cc',
  'tile.cc',
  'unfolded.cc',
  'winograd.cc',
)
