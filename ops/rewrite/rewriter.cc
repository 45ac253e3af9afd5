#include "ops/rewrite/rewriter.h"

#include "ops/prepare/support.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops {

ValueId Rewriter::input(size_t index) const {
  return index < node_->inputs.size() ? node_->inputs[index] : kNoValue;
}

Tensor Rewriter::constant(ValueId value) const {
  return value == kNoValue ? Tensor() : graph_.values[value].constant;
}

std::optional<TensorType> Rewriter::type(ValueId value) const {
  return value == kNoValue ? std::nullopt : graph_.values[value].type;
}

const Node* Rewriter::Producer(ValueId value, std::string_view op) const {
  const int at = index_.producer(value);
  return at >= 0 && nodes_[at].op == op && nodes_[at].after.empty() ? &nodes_[at] : nullptr;
}

const Node* Rewriter::SoleProducer(ValueId value, std::string_view op) const {
  const Node* producer = Producer(value, op);
  return producer != nullptr && index_.sole_reader(value) >= 0 ? producer : nullptr;
}

ValueId Rewriter::Add(std::string op, std::vector<ValueId> inputs, Attributes attributes,
                      Layout layout) {
  const ValueId value = graph_.AddNode(std::move(op), std::move(inputs), std::move(attributes),
                                       node_->name + "#" + std::to_string(++added_));
  graph_.nodes.back().after = node_->after;
  graph_.nodes.back().layout = layout;
  return value;
}

ValueId Rewriter::AddBlocked(std::string op, std::vector<ValueId> inputs, Attributes attributes,
                             size_t output) {
  const ValueId value =
      Add(std::move(op), std::move(inputs), std::move(attributes), Layout::kBlocked);
  graph_.nodes.back().name = node_->name;
  graph_.values[value].name = graph_.values[node_->outputs[output]].name + "#blocked";
  return value;
}

ValueId Rewriter::Once(ValueId value, Ints recipe, absl::FunctionRef<ValueId()> make) {
  const auto [entry, is_new] = made_.try_emplace({value, std::move(recipe)});
  if (is_new) entry->second = make();
  return entry->second;
}

ValueId Rewriter::AddInts(const Ints& values) { return graph_.AddConstant(IntsTensor(values)); }

ValueId Rewriter::AddScalar(float value, ValueId like) {
  absl::StatusOr<Tensor> scalar = Tensor::FromValues<float>({}, {value});
  if (!scalar.ok()) throw std::bad_alloc();
  return Add("CastLike", {graph_.AddConstant(*std::move(scalar)), like});
}

ValueId Rewriter::Reshape(ValueId value, const Shape& shape, Layout layout) {
  return Add("Reshape", {value, AddInts({shape.begin(), shape.end()})}, {{"allowzero", 1}}, layout);
}

void Rewriter::Finish(std::string op, std::vector<ValueId> inputs, Attributes attributes,
                      Layout layout) {
  node_->op = std::move(op);
  node_->inputs = std::move(inputs);
  node_->attributes = std::move(attributes);
  node_->layout = layout;
}

void Rewriter::Fail(const absl::Status& status) {
  status_.Update(internal::AtNode(status, *node_));
}

absl::Status Rewrite(Graph& graph, absl::FunctionRef<void(Rewriter&)> visit) {
  Rewriter rewriter(graph);
  std::vector<size_t> added_by_then;
  for (Node& node : rewriter.nodes_) {
    rewriter.node_ = &node;
    rewriter.added_ = 0;
    visit(rewriter);
    ALIQUOT_RETURN_IF_ERROR(rewriter.status_);
    added_by_then.push_back(graph.nodes.size());
  }
  std::vector<Node> added = std::exchange(graph.nodes, {});
  graph.nodes.reserve(added.size() + rewriter.nodes_.size());
  for (size_t i = 0, next = 0; i < rewriter.nodes_.size(); ++i) {
    while (next < added_by_then[i]) graph.nodes.push_back(std::move(added[next++]));
    graph.nodes.push_back(std::move(rewriter.nodes_[i]));
  }
  return absl::OkStatus();
}

std::optional<Ints> ConstantInts(const Graph& graph, ValueId value) {
  if (value == kNoValue) return Ints();
  if (!graph.values[value].constant) return std::nullopt;
  absl::StatusOr<Ints> values = ReadInts(graph.values[value].constant);
  return values.ok() ? std::optional(*std::move(values)) : std::nullopt;
}

}  // namespace aliquot::ops
