#include "ops/rewrite/rewriter.h"

#include "ops/prepare/support.h"
#include "runtime/compile/journal.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops {

Rewriter::Rewriter(internal::PassInput& input)
    : input_(input),
      readings_{input.journal_ != nullptr ? &input.journal_->facts : nullptr},
      graph_(input.graph_),
      index_(graph_) {
  nodes_.swap(graph_.nodes);
}

ValueId Rewriter::input(size_t index) const {
  return index < node_->inputs.size() ? node_->inputs[index] : kNoValue;
}

const TensorType* Rewriter::TypeOf(ValueId value) const {
  return value != kNoValue && graph_.values[value].type ? &*graph_.values[value].type : nullptr;
}

bool Rewriter::is_constant(ValueId value) const {
  return value != kNoValue && graph_.values[value].constant;
}

Tensor Rewriter::constant(ValueId value) const {
  if (!is_constant(value)) return {};
  if (readings_.facts != nullptr) readings_.constants.push_back(value);
  return graph_.values[value].constant;
}

std::optional<TensorType> Rewriter::type(ValueId value) const {
  if (TypeOf(value) == nullptr) return std::nullopt;
  for (const Size size : dims(value)) size.Fix();
  return *TypeOf(value);
}

std::optional<DType> Rewriter::dtype(ValueId value) const {
  return TypeOf(value) != nullptr ? std::optional(TypeOf(value)->dtype) : std::nullopt;
}

int Rewriter::rank(ValueId value) const {
  return TypeOf(value) != nullptr ? TypeOf(value)->shape.rank() : -1;
}

Dims Rewriter::dims(ValueId value) const {
  Dims sizes;
  for (int axis = 0; axis < rank(value); ++axis) {
    sizes.push_back({TypeOf(value)->shape[axis], {Size::Term::kAxis, value, axis}, readings_});
  }
  return sizes;
}

bool Rewriter::HaveSameType(ValueId a, ValueId b) const {
  return rank(a) >= 0 && rank(a) == rank(b) && dtype(a) == dtype(b) &&
         Size(*TypeOf(a) == *TypeOf(b), {Size::Term::kSameType, a, b}, readings_).Fix() != 0;
}

Size Rewriter::element(ValueId constant, int index) const {
  if (input_.journal_ != nullptr) input_.journal_->Keep(graph_, constant);
  return {ConstantInts(graph_, constant)->at(index),
          {Size::Term::kElement, constant, index},
          readings_};
}

std::optional<float> Rewriter::LoneFloat(ValueId value) const {
  if (!is_constant(value) || dtype(value) != DType::kFloat32 || !HasOneElement(dims(value))) {
    return std::nullopt;
  }
  return *constant(value).data<float>();
}

std::optional<Ints> Rewriter::ints(ValueId value) const {
  return value == kNoValue || constant(value) ? ConstantInts(graph_, value) : std::nullopt;
}

void Rewriter::RecordReadings() {
  for (const auto& [term, result] : readings_.results) readings_.facts->Rely(term, result);
  for (const ValueId value : readings_.constants) input_.journal_->Pin(graph_, value);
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
  graph_.nodes.back().origin = node_->origin.empty() ? node_->op : node_->origin;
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
  if (node_->origin.empty()) node_->origin = node_->op;
  node_->op = std::move(op);
  node_->inputs = std::move(inputs);
  node_->attributes = std::move(attributes);
  node_->layout = layout;
}

void Rewriter::Fail(const absl::Status& status) {
  status_.Update(internal::AtNode(status, *node_));
}

absl::Status Rewrite(Graph& graph, absl::FunctionRef<void(Rewriter&)> visit) {
  internal::PassInput input(graph, internal::Context::Bare());
  return Rewrite(input, visit);
}

absl::Status Rewrite(internal::PassInput& input, absl::FunctionRef<void(Rewriter&)> visit,
                     bool remembers) {
  Rewriter rewriter(input);
  Graph& graph = rewriter.graph_;
  Readings& readings = rewriter.readings_;
  std::vector<size_t> added_by_then;
  for (Node& node : rewriter.nodes_) {
    rewriter.node_ = &node;
    rewriter.added_ = 0;
    const bool may_forget = !remembers && readings.facts != nullptr;
    const size_t before = may_forget ? internal::HashOfNode(node) : 0;
    visit(rewriter);
    const bool has_read = !readings.results.empty() || !readings.constants.empty();
    if (has_read && (!may_forget || rewriter.added_ > 0 || internal::HashOfNode(node) != before)) {
      rewriter.RecordReadings();
    }
    readings.results.clear();
    readings.constants.clear();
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
