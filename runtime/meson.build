# ops/meson.build makes the runtime library of these and its own.
runtime_sources = []
foreach folder : ['graph', 'formats', 'weights', 'compile', 'execute', 'state', 'model']
  subdir(folder)
endforeach
runtime_sources += custom_target(
  input: 'formats/tensorflow/graph_def.proto',
  output: ['graph_def.pb.cc', 'graph_def.pb.h'],
  command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@/formats/tensorflow', '--cpp_out=@OUTDIR@',
            '@INPUT@'],
)
runtime_sources += custom_target(
  input: 'formats/tensorflow/graph_def.proto',
  output: 'graph_def_schema.h',
  command: ['sh', files('formats/tensorflow/embed_schema.sh'), protoc, '@INPUT@', '@OUTPUT@'],
)
runtime_deps = [
  declare_dependency(include_directories: 'include'),
  vector_loops,
  dependency('protobuf', include_type: 'system'),
  cpp.find_library('onnx_proto'),
]
if install_cpp
  install_subdir('include/aliquot', install_dir: get_option('includedir'))
endif
