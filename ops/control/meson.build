runtime_sources += files(
  'branch.cc',
  'loop.cc',
  'nested.cc',
)
