runtime_sources += files(
  'attention.cc',
  'cache.cc',
  'lowering.cc',
  'merged_heads.cc',
  'recognize.cc',
  'rotary.cc',
  'tiles.cc',
)
