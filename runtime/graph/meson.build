runtime_sources += files(
  'attributes.cc',
  'graph.cc',
  'graph_index.cc',
  'inline_branch.cc',
  'missing_ops.cc',
  'normalize.cc',
  'op_registry.cc',
  'prepare.cc',
)
