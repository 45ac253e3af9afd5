runtime_sources += files(
  'kernel_context.cc',
  'step.cc',
  'step_events.cc',
  'step_memory.cc',
)
