// Reads ONNX files.
//
//   absl::StatusOr<Graph> graph = ImportOnnx("model.onnx");
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "aliquot/runtime/graph.h"

namespace aliquot {

// The model as a graph that owns its weights, each op in the form of the newest opset. External
// data must lie in the model's folder. Errors name the file. Ops that have no kernel are kept, as
// "domain.Op" if they are not ONNX's own, and are refused when a Model is made of the graph.
absl::StatusOr<Graph> ImportOnnx(const std::string& path);

// The tensor in a file that holds one TensorProto.
absl::StatusOr<Tensor> ReadOnnxTensor(const std::string& path);

}  // namespace aliquot
