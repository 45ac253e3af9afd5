"""Puts aliquot's runtime in the place of ONNX Runtime's. Import it after `onnxruntime`."""
