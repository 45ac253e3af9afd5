runtime_sources += files(
  'recurrent.cc',
)
