runtime_sources += files(
  'arena_pool.cc',
  'body.cc',
  'kernel_context.cc',
  'step.cc',
  'step_events.cc',
  'step_memory.cc',
)
