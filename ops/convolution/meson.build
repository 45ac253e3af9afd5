runtime_sources += files(
  'blocked.cc',
  'convolution.cc',
  'direct.cc',
  'onednn.cc',
  'safeguards.cc',
  'signal_convolution.cc',
)
