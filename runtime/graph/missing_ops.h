// Which ops the runtime lacks, and what it says of them. All are thread-safe.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include <absl/status/status.h>

namespace aliquot::internal {

// Says that a pass turns this op into others, so that it needs no kernel.
void NoteLoweredOp(std::string_view op);
bool IsMissingOp(std::string_view op);

// Names the ops, and any kind among them that is left out on purpose. OK if there are none.
absl::Status RefuseOps(const std::set<std::string>& ops);

// ONNX's name for an element type that tensors cannot have, or else the number.
std::string OnnxTypeName(int64_t number);

}  // namespace aliquot::internal
