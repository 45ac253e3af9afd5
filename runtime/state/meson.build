runtime_sources += files(
  'carry.cc',
  'carrying_model.cc',
  'state.cc',
  'state_feeds.cc',
  'state_step.cc',
  'undo_log.cc',
)
