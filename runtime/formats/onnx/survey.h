// What can be told of an ONNX model before any weight is read.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "runtime/formats/onnx/proto_file.h"

namespace aliquot::internal {

inline bool IsOnnxDomain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

// As the runtime calls it.
std::string OpName(const onnx::NodeProto& node);

// Those that the runtime lacks and the model does not define, in bodies and functions too.
std::set<std::string> MissingOps(const onnx::ModelProto& model);

// How the graph and its bodies use their tensors. The names point into the graph.
struct WeightUses {
  explicit WeightUses(const onnx::GraphProto& graph);

  std::set<std::string_view> factors;  // A MatMul multiplies by them.
  // Nothing reads them but as a product's weights or as a table, which can stay in 16 bits.
  std::set<std::string_view> narrowable;
};

// The feeds that name an initializer.
absl::StatusOr<std::set<std::string>> DefaultsAmong(ModelSource& source,
                                                    const std::vector<std::string>& feeds);

}  // namespace aliquot::internal
