runtime_sources += files(
  'load.cc',
  'model.cc',
  'output_pool.cc',
  'plan_cache.cc',
  'resident.cc',
  'stages.cc',
  'total_limit.cc',
)
