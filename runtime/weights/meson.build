runtime_sources += files(
  'constants.cc',
  'graph_image.cc',
  'weight_cache.cc',
  'weight_window.cc',
)
