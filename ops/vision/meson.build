runtime_sources += files(
  'sampling.cc',
  'suppression.cc',
)
