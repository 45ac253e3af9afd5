// The element types of a graph's values before any shape is known.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "aliquot/runtime/kernel.h"

namespace aliquot::ops {

using MaybeType = std::optional<DType>;

// For an input of a body whose type only a user's kernel can tell.
inline constexpr auto kUnknownType = static_cast<DType>(0);

// Whether `op`, without ONNX Runtime's domain, is one of the words, each of which has a space on
// both sides.
bool IsAmong(std::string_view op, std::string_view words);

// Whether the node is of a file's op that is built in or has no kernel, and has no bodies. Users'
// ops may give any type, and may want 16-bit floats as they are.
bool IsStandard(const Node& node);

// As far as the inputs and the rules of standard ops tell them. The graph need not be valid, but
// its nesting must be within the limit.
class TypeTable {
 public:
  explicit TypeTable(const Graph& graph) : TypeTable(graph, nullptr, {}) {}

  MaybeType operator[](ValueId value) const;
  // The type that a body of `node` gets for an input.
  MaybeType OfBodyInput(const Node& node, const Graph& body, size_t input) const;

 private:
  TypeTable(const Graph& graph, const TypeTable* outer, const Node& owner);

  void Set(ValueId value, MaybeType dtype);
  MaybeType OutputType(const Node& node, size_t output) const;

  std::vector<MaybeType> types_;
};

}  // namespace aliquot::ops
