runtime_sources += files(
  'lowering.cc',
  'rewriter.cc',
)
