runtime_sources += files(
  'attributes.cc', 'cells.cc', 'compile.cc', 'graph.cc', 'graph_index.cc', 'infer.cc',
  'instruction.cc', 'kernel_context.cc', 'model.cc', 'normalize.cc', 'op_registry.cc', 'phases.cc',
  'prepare.cc', 'schedule.cc', 'sharing.cc', 'step.cc', 'step_events.cc', 'step_memory.cc',
)
public_headers += ['runtime/attributes.h', 'runtime/graph.h', 'runtime/kernel.h', 'runtime/model.h',
                   'runtime/pass.h']
