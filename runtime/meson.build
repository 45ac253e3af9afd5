# ops/meson.build makes the runtime library of these and its own.
runtime_sources = files(
  'compile/cells.cc',
  'compile/compile.cc',
  'compile/infer.cc',
  'compile/instruction.cc',
  'compile/phases.cc',
  'compile/plan_bytes.cc',
  'compile/schedule.cc',
  'compile/sharing.cc',
  'execute/arena_pool.cc',
  'execute/kernel_context.cc',
  'execute/model.cc',
  'execute/plan_cache.cc',
  'execute/step.cc',
  'execute/step_events.cc',
  'execute/step_memory.cc',
  'execute/thread_count.cc',
  'formats/file.cc',
  'formats/model_file.cc',
  'formats/npy.cc',
  'formats/onnx/import.cc',
  'formats/onnx/proto_file.cc',
  'formats/onnx/upgrade.cc',
  'formats/tensorflow/graph_def.cc',
  'formats/tensorflow/groups.cc',
  'formats/tensorflow/import.cc',
  'formats/tensorflow/lowering.cc',
  'formats/wrong_file.cc',
  'graph/attributes.cc',
  'graph/code_cache.cc',
  'graph/graph.cc',
  'graph/graph_index.cc',
  'graph/normalize.cc',
  'graph/op_registry.cc',
  'graph/prepare.cc',
  'state/undo_log.cc',
)
runtime_sources += custom_target(
  input: 'formats/tensorflow/graph_def.proto',
  output: ['graph_def.pb.cc', 'graph_def.pb.h'],
  command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@/formats/tensorflow', '--cpp_out=@OUTDIR@',
            '@INPUT@'],
)
runtime_deps = [
  declare_dependency(include_directories: 'include'),
  dependency('openmp'),
  dependency('protobuf', include_type: 'system'),
  cpp.find_library('onnx_proto'),
]
if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
endif
