graph_def_schema = custom_target(
  input: 'graph_def.proto',
  output: ['graph_def.pb.cc', 'graph_def.pb.h'],
  command: [find_program('protoc'), '--proto_path=@CURRENT_SOURCE_DIR@',
            '--cpp_out=@OUTDIR@', '@INPUT@'],
)
runtime_sources += [graph_def_schema, files('graph_def.cc', 'import.cc', 'lowering.cc')]
public_headers += ['runtime/tensorflow/import.h']
