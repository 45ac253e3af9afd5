// Replaces nodes one at a time, each by new nodes that take its place in the order.
//
//   return Rewrite(graph, [](Rewriter& at) {
//     if (at.node().op == "Square") at.Finish("Mul", {at.input(0), at.input(0)});
//   });
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "ops/rewrite/size.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::ops {

// Valid during Rewrite only. What it tells of producers and readers is of the graph as it was.
// All that it tells of sizes and constants is recorded, and the plan holds only while that does. So
// a pass that sees shapes should ask for no more than it needs.
class Rewriter {
 public:
  Graph& graph() { return input_.graph(); }  // It counts as reading everything.
  const internal::GraphIndex& index() const { return index_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  Node& node() { return *node_; }     // The one in hand, which may also be edited.
  ValueId input(size_t index) const;  // Of that node; kNoValue if it is left out.

  // Copies, since adding a value moves the others. Null or absent if not known.
  Tensor constant(ValueId value) const;
  std::optional<TensorType> type(ValueId value) const;

  // These hold for all sizes.
  bool is_constant(ValueId value) const;
  std::optional<DType> dtype(ValueId value) const;
  int rank(ValueId value) const;  // -1 if it is not known.

  Dims dims(ValueId value) const;                       // None if they are not known.
  bool HaveSameType(ValueId a, ValueId b) const;        // False if either has none.
  Size element(ValueId constant, int index) const;      // Of a list of integers that has it.
  std::optional<float> LoneFloat(ValueId value) const;  // If it is a constant with one element.
  std::optional<Ints> ints(ValueId value) const;        // As ConstantInts.

  // The node that makes the value, if it has that op and no control edges.
  const Node* Producer(ValueId value, std::string_view op) const;
  // The same, if nothing but one node reads the value.
  const Node* SoleProducer(ValueId value, std::string_view op) const;

  // Adds a node, named after the one in hand and with its control edges.
  ValueId Add(std::string op, std::vector<ValueId> inputs, Attributes attributes = {},
              Layout layout = Layout::kPlain);
  // Adds the node that makes an output of the one in hand in blocked layout, under its name.
  ValueId AddBlocked(std::string op, std::vector<ValueId> inputs, Attributes attributes = {},
                     size_t output = 0);
  // What `make` gave when it was first called for this value and recipe.
  ValueId Once(ValueId value, Ints recipe, absl::FunctionRef<ValueId()> make);
  Node& last() { return graph_.nodes.back(); }  // Of those that were added.
  ValueId AddConstant(Tensor tensor) { return graph_.AddConstant(std::move(tensor)); }
  ValueId AddInts(const Ints& values);
  ValueId AddScalar(float value, ValueId like);  // With the element type of `like`.
  ValueId Reshape(ValueId value, const Shape& shape, Layout layout = Layout::kPlain);

  // Replaces the node in hand by one that has its name and outputs.
  void Finish(std::string op, std::vector<ValueId> inputs, Attributes attributes = {},
              Layout layout = Layout::kPlain);
  // Ends the rewrite with an error at the node in hand.
  void Fail(const absl::Status& status);

  // Removes an attribute from the node in hand. One of another type stays, and is refused later.
  template <typename T>
  T Take(std::string_view name, T fallback) {
    if (const T* given = std::get_if<T>(node_->attributes.Find(name))) {
      fallback = *given;
      node_->attributes.Erase(name);
    }
    return fallback;
  }

 private:
  friend absl::Status Rewrite(internal::PassInput&, absl::FunctionRef<void(Rewriter&)>, bool);
  explicit Rewriter(internal::PassInput& input);

  const TensorType* TypeOf(ValueId value) const;
  void RecordReadings();

  internal::PassInput& input_;
  mutable Readings readings_;
  Graph& graph_;
  const internal::GraphIndex index_;
  std::vector<Node> nodes_;
  Node* node_ = nullptr;
  int added_ = 0;
  std::map<std::pair<ValueId, Ints>, ValueId> made_;
  absl::Status status_;
};

// Calls `visit` on each node in order. A node that was replaced is seen so by later visits.
// If `visit` remembers nothing from node to node, the plan need not hold to what it read in a visit
// that changed nothing.
absl::Status Rewrite(internal::PassInput& input, absl::FunctionRef<void(Rewriter&)> visit,
                     bool remembers = true);
// For the passes that run at load.
absl::Status Rewrite(Graph& graph, absl::FunctionRef<void(Rewriter&)> visit);

// The elements of an integer constant; none for kNoValue; absent if the value is anything else.
std::optional<Ints> ConstantInts(const Graph& graph, ValueId value);

}  // namespace aliquot::ops
