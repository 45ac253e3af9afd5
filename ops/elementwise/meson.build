runtime_sources += files(
  'activation.cc',
  'arithmetic.cc',
  'cast.cc',
  'elementwise.cc',
  'special.cc',
)
