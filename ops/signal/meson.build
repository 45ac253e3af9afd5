runtime_sources += files(
  'signal.cc',
)
