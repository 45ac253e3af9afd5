runtime_sources += files(
  'chunks.cc',
  'generate.cc',
  'index.cc',
  'pad.cc',
  'rearrange.cc',
  'reduce.cc',
  'remap.cc',
  'reshape.cc',
  'resize.cc',
  'scan.cc',
  'select.cc',
  'slicing.cc',
)
