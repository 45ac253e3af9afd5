#include "runtime/compile/journal.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace aliquot::internal {
namespace {

thread_local const Journal::Scope* current_journal_scope = nullptr;

std::vector<int> CountReadsOfConstants(const Graph& graph) {
  // The nodes of a body take over its inputs, but none of them makes up for its condition.
  constexpr int kCondition = 1 << 16;
  std::vector<int> reads(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ValueId value = node.inputs[i];
      if (value == kNoValue || !graph.values[value].constant) continue;
      if (!node.bodies.empty()) {
        if (i == 0) reads[value] |= kCondition;
      } else if (!OnlyShapesOutput(graph, node, i)) {
        ++reads[value];
      }
    }
  }
  return reads;
}

}  // namespace

bool OnlyShapesOutput(const Graph& graph, const Node& node, size_t input) {
  if (input == 0) return false;
  constexpr std::string_view kOps[] = {"CastLike", "Expand", "Reshape",
                                       "Squeeze",  "Tile",   "Unsqueeze"};
  if (std::ranges::count(kOps, node.op) > 0) return true;
  // The start and the end of a slice that takes everything.
  if (node.op != "Slice" || input > 2 || node.outputs[0] == kNoValue) return false;
  const std::optional<TensorType>& whole = graph.values[node.inputs[0]].type;
  return whole && whole == graph.values[node.outputs[0]].type;
}

Journal::Scope::Scope(const Graph& graph, Journal* journal)
    : graph_(graph), journal_(journal), outer_(std::exchange(current_journal_scope, this)) {}

Journal::Scope::~Scope() { current_journal_scope = outer_; }

Journal* Journal::Of(const Graph& graph) {
  const Scope* const scope = current_journal_scope;
  return scope != nullptr && &scope->graph_ == &graph ? scope->journal_ : nullptr;
}

void Journal::Record(const Graph& graph, const Node& node, bool folded) {
  entries.push_back({node, folded});
  for (const ValueId value : node.inputs) {
    if (value != kNoValue && graph.values[value].constant) {
      constants.try_emplace(value, graph.values[value].constant);
    }
  }
}

void Journal::BeforeFolding(const Graph& graph) {
  if (reads_.empty()) return;
  const std::vector<int> reads = CountReadsOfConstants(graph);
  for (ValueId value = 0; value < std::ssize(reads_); ++value) {
    if (reads[value] < reads_[value]) absorbed.push_back(value);
  }
}

void Journal::AfterFolding(const Graph& graph) {
  reads_ = CountReadsOfConstants(graph);
  // No entry reads the condition of an If that is inlined, but a replay must see that it stays.
  for (const Node& node : graph.nodes) {
    if (node.op == "If" && graph.values[node.inputs[0]].constant) {
      constants.try_emplace(node.inputs[0], graph.values[node.inputs[0]].constant);
    }
  }
}

}  // namespace aliquot::internal
