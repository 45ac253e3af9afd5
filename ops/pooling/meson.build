runtime_sources += files(
  'pooling.cc',
)
