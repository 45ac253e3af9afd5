runtime_sources += files(
  'blocked.cc',
  'convolution.cc',
)
