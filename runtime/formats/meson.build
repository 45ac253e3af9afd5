runtime_sources += files(
  'file.cc',
  'model_file.cc',
  'npy.cc',
  'onnx/import.cc',
  'onnx/proto_file.cc',
  'onnx/upgrade.cc',
  'tensor_pool.cc',
  'tensorflow/graph_def.cc',
  'tensorflow/groups.cc',
  'tensorflow/import.cc',
  'tensorflow/lowering.cc',
  'wrong_file.cc',
)
