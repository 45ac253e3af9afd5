#include "runtime/model/stages.h"

#include <algorithm>

#include "runtime/compile/open_ends.h"
#include "runtime/compile/phases.h"
#include "runtime/compile/specialize.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::internal {
namespace {

// Finding a stage goes over all that is left of the graph. The last one prepares its open ends in
// each step, with their tensors on the heap.
constexpr size_t kMaxStages = 64;

using NodeSet = std::vector<bool>;
using ValueSet = absl::flat_hash_set<ValueId>;

// Some nodes of a graph, as a graph. What they read of other nodes becomes its inputs.
struct Excerpt {
  Excerpt(const Graph& whole, const NodeSet& nodes, const std::vector<ValueId>& outputs,
          const Stages::Tensors& tensors) {
    const auto rename = [&](ValueId& value) {
      if (value == kNoValue) return;
      const auto [entry, is_new] = renamed.try_emplace(value, static_cast<ValueId>(origins.size()));
      if (is_new) {
        origins.push_back(value);
        graph.values.push_back(whole.values[value]);
        if (const auto given = tensors.find(value); given != tensors.end()) {
          graph.inputs.push_back({.value = entry->second, .dtype = given->second->dtype()});
        }
      }
      value = entry->second;
    };
    for (size_t index = 0; index < nodes.size(); ++index) {
      if (!nodes[index]) continue;
      Node& node = graph.nodes.emplace_back(whole.nodes[index]);
      std::erase_if(node.after, [&](ValueId value) { return !renamed.contains(value); });
      for (auto* values : {&node.inputs, &node.after, &node.outputs}) {
        std::ranges::for_each(*values, rename);
      }
    }
    graph.outputs = outputs;
    std::ranges::for_each(graph.outputs, rename);
  }

  ValueId OriginOfInput(size_t input) const { return origins[graph.inputs[input].value]; }

  Graph graph;
  std::vector<ValueId> origins;  // The id of each value in the whole.
  absl::flat_hash_map<ValueId, ValueId> renamed;
};

// What inference makes of the rest of a graph, in the ids of the whole.
struct Outlook {
  std::vector<ValueId> open_ends;
  ValueSet constants;  // The small integers that it folds.
};

// A stage cannot end inside a branch that was inlined, so there it ends with the first values after
// it that the graph had before, which are those below `first_added`.
std::vector<ValueId> OutsideBranches(const Graph& graph, const std::vector<ValueId>& ends,
                                     int64_t first_added) {
  const GraphIndex index(graph);
  std::vector<ValueId> outside;
  ValueSet seen(ends.begin(), ends.end());
  for (std::vector<ValueId> pending = ends; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (value < first_added) {
      if (!index.readers(value).empty()) outside.push_back(value);
      continue;
    }
    for (const int reader : index.readers(value)) {
      for (const ValueId output : graph.nodes[reader].outputs) {
        if (output != kNoValue && seen.insert(output).second) pending.push_back(output);
      }
    }
  }
  return outside;
}

// Adds to `bound` the inputs whose contents it needs.
absl::StatusOr<Outlook> LookAhead(const Excerpt& rest, const Stages::Tensors& tensors,
                                  ValueSet& bound, const Context& context) {
  for (;;) {
    std::vector<FeedForm> forms(rest.graph.inputs.size());
    for (size_t i = 0; i < forms.size(); ++i) {
      const ValueId value = rest.OriginOfInput(i);
      forms[i] = FormOf(*tensors.at(value), bound.contains(value));
    }
    Graph graph = rest.graph;
    Journal journal;
    ALIQUOT_RETURN_IF_ERROR(ApplyForms(graph, forms));
    ALIQUOT_RETURN_IF_ERROR(Settle(graph, context, &journal));
    const OpenEnds ends = FindOpenEnds(graph, context);
    const size_t bound_before = bound.size();
    for (const size_t input : ends.inputs) bound.insert(rest.OriginOfInput(input));
    if (bound.size() > bound_before) continue;

    Outlook outlook;
    for (const ValueId value : OutsideBranches(graph, ends.values, std::ssize(rest.origins))) {
      outlook.open_ends.push_back(rest.origins[value]);
    }
    for (ValueId id = 0; id < std::ssize(rest.origins); ++id) {
      const Value& value = graph.values[id];
      if ((value.constant || journal.constants.contains(id)) &&
          (value.type->dtype == DType::kInt64 || value.type->dtype == DType::kInt32) &&
          value.type->shape.elements() <= kMaxBoundElements) {
        outlook.constants.insert(rest.origins[id]);
      }
    }
    return outlook;
  }
}

// The nodes, of those that are `left`, that have to run for the open ends.
NodeSet NodesFor(const Graph& graph, const NodeSet& left, const Outlook& outlook) {
  const GraphIndex index(graph);
  NodeSet chosen(left.size());
  const auto need = [&](ValueId value) {
    const int producer = index.producer(value);
    if (producer >= 0 && left[producer]) chosen[producer] = true;
  };
  std::ranges::for_each(outlook.open_ends, need);
  bool before_side_effect = false;
  for (size_t at = left.size(); at-- > 0;) {
    const Node& node = graph.nodes[at];
    if (left[at] && FindOp(node.op)->has_side_effects) {
      before_side_effect |= chosen[at];
      chosen[at] = before_side_effect;
    }
    if (!chosen[at]) continue;
    std::ranges::for_each(node.inputs, need);
    std::ranges::for_each(node.after, need);
  }
  // A tensor is not kept for a later stage just so that its shape can be read there.
  for (size_t at = 0; at < left.size(); ++at) {
    const Node& node = graph.nodes[at];
    if (!left[at] || node.inputs.size() != 1 || node.outputs.size() != 1) continue;
    const int producer = index.producer(node.inputs[0]);
    if (producer >= 0 && (chosen[producer] || !left[producer]) &&
        outlook.constants.contains(node.outputs[0]) &&
        !outlook.constants.contains(node.inputs[0])) {
      chosen[at] = true;
    }
  }
  return chosen;
}

ValueSet ValuesNeededBy(const Graph& graph, const NodeSet& nodes) {
  ValueSet values(graph.outputs.begin(), graph.outputs.end());
  for (size_t at = 0; at < nodes.size(); ++at) {
    if (!nodes[at]) continue;
    values.insert(graph.nodes[at].inputs.begin(), graph.nodes[at].inputs.end());
    values.insert(graph.nodes[at].after.begin(), graph.nodes[at].after.end());
  }
  values.erase(kNoValue);
  return values;
}

}  // namespace

absl::StatusOr<const Stage*> Stages::After(const Stage* before, const Tensors& tensors,
                                           const Context& context) {
  const size_t index = before != nullptr ? before->index + 1 : 0;
  {
    const Lock lock(mutex_);
    if (index < stages_.size()) return stages_[index].get();
  }
  ALIQUOT_ASSIGN_OR_RETURN(std::unique_ptr<Stage> stage, Find(before, tensors, context));
  const Lock lock(mutex_);
  if (index == stages_.size()) {  // Unless another step has found it meanwhile.
    for (size_t i = 0; i < stage->inputs.size(); ++i) {
      if (stage->bound.contains(stage->inputs[i])) plans_.Bind(stage->graph, i);
    }
    stage->index = index;
    stages_.push_back(std::move(stage));
  }
  return stages_[index].get();
}

absl::StatusOr<std::unique_ptr<Stage>> Stages::Find(const Stage* before, const Tensors& tensors,
                                                    const Context& context) const {
  auto stage = std::make_unique<Stage>();
  const NodeSet left = before != nullptr ? before->left : NodeSet(graph_.nodes.size(), true);
  if (before != nullptr) stage->bound = before->bound;
  Excerpt excerpt(graph_, left, graph_.outputs, tensors);
  ALIQUOT_ASSIGN_OR_RETURN(const Outlook outlook,
                           LookAhead(excerpt, tensors, stage->bound, context));

  if (!outlook.open_ends.empty() && (before == nullptr || before->index + 2 < kMaxStages)) {
    const NodeSet chosen = NodesFor(graph_, left, outlook);
    stage->left = left;
    for (size_t at = 0; at < left.size(); ++at) stage->left[at] = left[at] && !chosen[at];
    const ValueSet needed = ValuesNeededBy(graph_, stage->left);
    for (size_t at = 0; at < left.size(); ++at) {
      if (!chosen[at]) continue;
      for (const ValueId value : graph_.nodes[at].outputs) {
        if (!needed.contains(value)) continue;
        stage->outputs.push_back(value);
        if (outlook.constants.contains(value)) stage->bound.insert(value);
      }
    }
    for (const auto& [value, tensor] : tensors) {
      if (!needed.contains(value)) stage->spent.push_back(value);
    }
    excerpt = Excerpt(graph_, chosen, stage->outputs, tensors);
  }
  stage->inputs.reserve(excerpt.graph.inputs.size());
  for (size_t i = 0; i < excerpt.graph.inputs.size(); ++i) {
    stage->inputs.push_back(excerpt.OriginOfInput(i));
  }
  stage->graph = std::move(excerpt.graph);
  return stage;
}

}  // namespace aliquot::internal
