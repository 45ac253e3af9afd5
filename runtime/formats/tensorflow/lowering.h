// How each TensorFlow op becomes nodes of a Graph.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// Images in TensorFlow's order, NHWC, that also exist in ONNX's, NCHW. Ops read the second where
// they can, so a convolutional network is transposed only where it begins and ends.
using Twins = absl::flat_hash_map<ValueId, ValueId>;

// Values that are computed from constants alone and have at most four axes, as a layer's parameters
// are. Each has the shape of the largest of those constants.
using Parameters = absl::flat_hash_map<ValueId, Shape>;

// One TensorFlow node, with its edges resolved and its types checked, on its way into the graph.
struct Source {
  Graph& graph;
  Twins& twins;
  Parameters& parameters;
  Node node;
  DType dtype;  // Of its first output.
};

struct Lowering {
  std::string_view op;
  // The types of the inputs and the outputs, a word each: a type, or the attribute that holds it.
  // "T*N" stands for as many of T as the attribute N says, and "T*list" for those that T lists.
  std::string_view inputs;
  std::string_view outputs;
  absl::Status (*lower)(Source&, std::string_view target);
  std::string_view target;  // The graph's op, if its name differs.
};

// Null if the op is not supported.
const Lowering* FindLowering(std::string_view op);

}  // namespace aliquot::internal
