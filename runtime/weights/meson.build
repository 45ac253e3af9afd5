runtime_sources += files(
  'constants.cc',
  'graph_image.cc',
  'stamp.cc',
  'weight_cache.cc',
)
