// The one kind of graph that ONNX, TensorFlow and hand-built models become.
//
//   Graph graph;
//   ValueId x = graph.AddInput("x", DType::kFloat32, {kAnyDim, 8});
//   ValueId y = graph.AddNode("Concat", {graph.AddNode("Relu", {x}), x}, {{"axis", 0}});
//   graph.outputs = {y};
//
// A graph is plain data, and nothing is checked until a Model is made of it.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "aliquot/runtime/attributes.h"
#include "aliquot/scoped/tensor.h"

namespace aliquot {

// An index into Graph::values.
using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;  // An optional input or output that is left out.
inline constexpr int64_t kAnyDim = -1;   // A dimension of an input that each run may choose.

// How the axes of a shape are to be read. A blocked image has the shape [N, C/b, H, W, b], so most
// kernels need not know of it. Feeds and outputs are plain, and so are the tensors of an op that
// does not declare otherwise.
enum class Layout : uint8_t { kPlain, kBlocked };

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;
  Layout layout = Layout::kPlain;

  size_t bytes() const { return static_cast<size_t>(shape.elements()) * SizeOf(dtype); }
  bool operator==(const TensorType&) const = default;
};

// Prints "float32[2, 3]".
std::ostream& operator<<(std::ostream& out, const TensorType& type);

// An edge: a graph input, a constant, or an output of exactly one node.
struct Value {
  std::string name;
  Tensor constant;                 // Null unless the value is known before the run.
  std::optional<TensorType> type;  // Filled in by the runtime, unless it depends on values.
};

struct Graph;

struct Node {
  std::string op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Attributes attributes;
  std::string name;
  // Control edges: the producers of these values run first. They hold no handle on the values.
  std::vector<ValueId> after;
  Layout layout = Layout::kPlain;  // Of its outputs.
  // The graphs that it runs, as If does its branches. They see only their own inputs.
  std::vector<std::shared_ptr<const Graph>> bodies;
  std::string origin;  // The op as the file has it, if this node was made from another.
};

struct GraphInput {
  ValueId value = kNoValue;
  DType dtype = DType::kFloat32;
  std::optional<Shape> shape;          // Any shape, if absent. May hold kAnyDim.
  std::vector<std::string> dim_names;  // Empty, or one an axis. Equal names need equal sizes.
  Tensor fallback;                     // If not null, used where the input is not fed.
};

// What a file says of an output. Nothing holds a step to it.
struct DeclaredOutput {
  std::string name;
  std::optional<DType> dtype;
  std::optional<Shape> shape;  // As in GraphInput, and so are the names.
  std::vector<std::string> dim_names;
};

using Metadata = std::map<std::string, std::string>;

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // In any order.
  std::vector<GraphInput> inputs;
  std::vector<ValueId> outputs;
  // These two only describe the graph. A model hands them on.
  std::vector<DeclaredOutput> declared_outputs;  // Empty, or one for each output.
  Metadata metadata;

  // A value that nothing produces yet.
  ValueId AddValue(std::string name);
  ValueId AddInput(std::string name, DType dtype, Shape shape);
  ValueId AddConstant(Tensor tensor, std::string name = "");

  // Adds a node with one output, which takes the node's name. Without a name it gets one.
  ValueId AddNode(std::string op, std::vector<ValueId> inputs, Attributes attributes = {},
                  std::string name = "");
  // Adds a node with `count` outputs, named "name", "name:1", "name:2" and so on.
  std::vector<ValueId> AddNodeWithOutputs(int count, std::string op, std::vector<ValueId> inputs,
                                          Attributes attributes = {}, std::string name = "");
};

}  // namespace aliquot
