runtime_sources += files(
  'local_norm.cc',
  'normalization.cc',
)
