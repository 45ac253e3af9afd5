kernel_sources += files(
  'math.cc',
)
