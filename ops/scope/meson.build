runtime_sources += files(
  'scope_ops.cc',
)
