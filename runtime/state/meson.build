runtime_sources += files(
  'carried_state.cc',
  'carry.cc',
  'carrying_model.cc',
  'lineage.cc',
  'past.cc',
)
