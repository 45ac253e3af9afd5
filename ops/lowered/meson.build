runtime_sources += files(
  'einsum.cc',
  'functions.cc',
  'onnx_runtime.cc',
)
