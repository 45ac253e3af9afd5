// Makes equal constants one value, and equal rearrangements of one constant one node, so that a
// weight which several layers share is folded, packed and held once.
#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <string_view>

#include "aliquot/runtime/kernel.h"
#include "aliquot/runtime/model.h"
#include "runtime/formats/spill.h"

namespace aliquot::ops {
namespace {

size_t HashOfEnds(const Tensor& tensor, size_t most_bytes) {
  const std::string_view bytes(reinterpret_cast<const char*>(tensor.raw()), tensor.bytes());
  const std::hash<std::string_view> hash;
  const size_t result =
      bytes.size() <= 2 * most_bytes
          ? hash(bytes)
          : hash(bytes.substr(0, most_bytes)) * 31 + hash(bytes.substr(bytes.size() - most_bytes));
  internal::Shed(tensor, 0, tensor.bytes());
  return result;
}

bool AreEqualConstants(const Value& a, const Value& b) {
  const Tensor &x = a.constant, &y = b.constant;
  return a.type == b.type && x.dtype() == y.dtype() && x.shape() == y.shape() &&
         (x.raw() == y.raw() || x.bytes() == 0 || std::memcmp(x.raw(), y.raw(), x.bytes()) == 0);
}

// For each value, the first constant that is equal to it, or else itself. Only those that agree
// with another at both ends are read whole.
std::vector<ValueId> FirstEqualConstants(const Graph& graph) {
  constexpr size_t kSampleBytes = 512;
  std::map<std::pair<size_t, size_t>, std::vector<ValueId>> similar;
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    const Tensor& tensor = graph.values[id].constant;
    if (tensor) similar[{tensor.bytes(), HashOfEnds(tensor, kSampleBytes)}].push_back(id);
  }
  std::vector<ValueId> first(graph.values.size());
  std::iota(first.begin(), first.end(), 0);
  for (const auto& [sample, ids] : similar) {
    if (ids.size() < 2) continue;
    std::map<size_t, std::vector<ValueId>> distinct;
    for (const ValueId id : ids) {
      const Value& value = graph.values[id];
      std::vector<ValueId>& seen = distinct[HashOfEnds(value.constant, value.constant.bytes())];
      const auto equal = std::ranges::find_if(
          seen, [&](ValueId other) { return AreEqualConstants(value, graph.values[other]); });
      if (equal == seen.end()) {
        seen.push_back(id);
      } else {
        first[id] = *equal;
      }
    }
  }
  return first;
}

bool OnlyRearranges(const Node& node) {
  const OpDef* op = FindOp(node.op);
  return op != nullptr && op->views == Views::kRelabels && !op->has_side_effects &&
         node.after.empty() && node.outputs.size() == 1 && node.outputs[0] != kNoValue;
}

}  // namespace

absl::Status MergeEqualWeights(Graph& graph, const ModelOptions& /*options*/) {
  std::vector<ValueId> first = FirstEqualConstants(graph);
  std::vector<bool> is_known(graph.values.size());
  for (size_t id = 0; id < is_known.size(); ++id) {
    // A graph's output keeps its value, but not its own bytes.
    graph.values[id].constant = graph.values[first[id]].constant;
    is_known[id] = static_cast<bool>(graph.values[id].constant);
  }
  std::map<std::vector<ValueId>, std::vector<const Node*>> by_inputs;
  for (Node& node : graph.nodes) {
    for (ValueId& input : node.inputs) {
      if (input != kNoValue) input = first[input];
    }
    const auto known = [&](ValueId id) { return id == kNoValue || is_known[id]; };
    if (!std::ranges::all_of(node.inputs, known) || !OnlyRearranges(node)) continue;
    const ValueId output = node.outputs[0];
    is_known[output] = true;
    if (node.op == "Identity" && node.inputs.size() == 1 && node.inputs[0] != kNoValue &&
        node.attributes == Attributes()) {
      first[output] = node.inputs[0];
      continue;
    }
    std::vector<const Node*>& seen = by_inputs[node.inputs];
    const auto equal = std::ranges::find_if(seen, [&](const Node* other) {
      return other->op == node.op && other->layout == node.layout &&
             other->attributes == node.attributes;
    });
    if (equal == seen.end()) {
      seen.push_back(&node);
    } else {
      first[output] = (*equal)->outputs[0];
    }
  }
  return absl::OkStatus();
}

}  // namespace aliquot::ops
