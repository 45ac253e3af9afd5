runtime_sources += files('file.cc', 'import.cc', 'npy.cc', 'proto_file.cc', 'upgrade.cc')
runtime_deps += cpp.find_library('onnx_proto')
public_headers += ['runtime/onnx/import.h']
