runtime_sources += files(
  'bands.cc',
  'cuts.cc',
  'epilogue.cc',
  'move.cc',
  'strided.cc',
  'support.cc',
  'window.cc',
)
