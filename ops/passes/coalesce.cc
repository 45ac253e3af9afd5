// Merges independent nodes of one kind into a Concat, one node and a Split, so that their inputs
// are born side by side and a single call serves them all.
#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "aliquot/runtime/kernel.h"
#include "aliquot/runtime/pass.h"
#include "ops/rewrite/fingerprint.h"
#include "ops/scope/scope_ops.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::ops {
namespace {

constexpr std::string_view kCollective = "CollectiveReduce";

using Members = std::vector<int>;  // Indices into Graph::nodes.

// The attributes that say what a node computes, as text. None if they cannot be compared so.
std::optional<std::string> DescribeAttributes(const Node& node) {
  std::ostringstream text;
  text << std::hexfloat;
  for (const auto& [name, value] : node.attributes) {
    if (name == "instance_key" || name == "wait_for" || name.starts_with('_')) continue;
    text << name << '=';
    if (const auto* whole = std::get_if<int64_t>(&value)) {
      text << *whole;
    } else if (const auto* real = std::get_if<float>(&value)) {
      text << *real;
    } else if (const auto* word = std::get_if<std::string>(&value)) {
      text << word->size() << ':' << *word;
    } else if (const auto* list = std::get_if<Ints>(&value)) {
      text << Shape(list->begin(), list->end());
    } else {
      return std::nullopt;
    }
    text << ';';
  }
  return std::move(text).str();
}

class Coalescer {
 public:
  Coalescer(Graph& graph, const ModelOptions& options)
      : graph_(graph), options_(options), index_(graph), kind_of_(graph.nodes.size(), -1) {}

  absl::Status Run() {
    std::unordered_map<std::string, int> kinds;
    for (size_t node = 0; node < kind_of_.size(); ++node) {
      if (const std::optional<std::string> kind = KindOf(graph_.nodes[node])) {
        kind_of_[node] = kinds.emplace(*kind, kinds.size()).first->second;
      }
    }
    if (kinds.empty()) return absl::OkStatus();
    for (Members& members : IndependentSets(kinds.size())) {
      ALIQUOT_RETURN_IF_ERROR(MergeInBuckets(members));
    }
    return absl::OkStatus();
  }

 private:
  const TensorType& InputType(int node) const {
    return *graph_.values[graph_.nodes[node].inputs[0]].type;
  }

  // Equal for nodes that one node could stand for; none for a node that stays as it is.
  std::optional<std::string> KindOf(const Node& node) const {
    const bool collective = node.op == kCollective;
    if (!collective && std::ranges::count(options_.coalesce_ops, node.op) == 0) return std::nullopt;
    if (node.inputs.size() != 1 || node.outputs[0] == kNoValue) return std::nullopt;
    const ValueId input = node.inputs[0];
    const std::optional<TensorType>& type = graph_.values[input].type;
    if (!type || type != graph_.values[node.outputs[0]].type) return std::nullopt;
    // One input that must be kept or copied would cost its whole bucket the work in place. For
    // collectives, such inputs get buckets of their own.
    const bool spent = index_.producer(input) >= 0 && index_.readers(input).size() == 1 &&
                       !index_.is_output(input);
    const std::optional<std::string> attributes = DescribeAttributes(node);
    if (!attributes || (!spent && !collective)) return std::nullopt;
    return Text(node.op, ' ', type->dtype, ' ', spent, ' ', *attributes);
  }

  // Plays the graph through, holding the candidates back until nothing else can run. Those of one
  // kind that are ready then depend on no other, and merging them makes no cycle with other sets.
  std::vector<Members> IndependentSets(size_t kinds) const {
    const int count = static_cast<int>(kind_of_.size());
    std::vector<Members> successors(count);
    std::vector<int> waiting(count);
    std::vector<size_t> unready(kinds);
    for (int node = 0; node < count; ++node) {
      for (const auto* values : {&graph_.nodes[node].inputs, &graph_.nodes[node].after}) {
        for (const ValueId value : *values) {
          if (index_.producer(value) < 0) continue;
          successors[index_.producer(value)].push_back(node);
          ++waiting[node];
        }
      }
      if (kind_of_[node] >= 0) ++unready[kind_of_[node]];
    }

    Members running;
    std::vector<Members> held(kinds);
    std::set<std::pair<bool, int>> next;  // Kinds with nothing more to wait for come first.
    const auto make_ready = [&](int node) {
      const int kind = kind_of_[node];
      if (kind < 0) return running.push_back(node);
      held[kind].push_back(node);
      next.erase({true, kind});
      next.emplace(--unready[kind] > 0, kind);
    };
    for (int node = 0; node < count; ++node) {
      if (waiting[node] == 0) make_ready(node);
    }
    std::vector<Members> sets;
    while (!running.empty() || !next.empty()) {
      if (running.empty()) {
        running =
            sets.emplace_back(std::exchange(held[next.extract(next.begin()).value().second], {}));
      }
      const int node = running.back();
      running.pop_back();
      for (const int successor : successors[node]) {
        if (--waiting[successor] == 0) make_ready(successor);
      }
    }
    return sets;
  }

  // The order depends on the keys, where there are any, and not on how the graph was written.
  absl::Status MergeInBuckets(Members& members) {
    std::ranges::sort(members, {}, [&](int node) {
      return std::pair(graph_.nodes[node].attributes.Get<int64_t>("instance_key"), node);
    });
    Members bucket;
    size_t filled = 0;
    for (const int member : members) {
      const size_t bytes = RoundUp(InputType(member).bytes(), kAlignment);
      if (bytes > options_.bucket_bytes) continue;
      if (bytes > options_.bucket_bytes - filled) {
        ALIQUOT_RETURN_IF_ERROR(Merge(std::exchange(bucket, {})));
        filled = 0;
      }
      bucket.push_back(member);
      filled += bytes;
    }
    return Merge(bucket);
  }

  absl::Status Merge(const Members& bucket) {
    if (bucket.size() < 2) return absl::OkStatus();
    Node merged = graph_.nodes[bucket[0]];
    const std::string name = Text(merged.name, "+", bucket.size() - 1);
    Node concat = {.op = "_ScopedAllocatorConcat", .name = name + "/concat"};
    Node split = {.op = "_ScopedAllocatorSplit", .name = name + "/split"};
    const DType dtype = InputType(bucket[0]).dtype;
    Shapes shapes;
    internal::Fingerprint fingerprint;
    for (const int index : bucket) {
      Node& member = graph_.nodes[index];
      fingerprint.Add({member.attributes.Get<int64_t>("instance_key")});
      fingerprint.Add(shapes.emplace_back(InputType(index).shape));
      concat.inputs.push_back(member.inputs[0]);
      concat.after.insert(concat.after.end(), member.after.begin(), member.after.end());
      split.outputs.push_back(std::exchange(member.outputs[0], kNoValue));
    }
    // Zeros between the fields are harmless in a collective, but another op might reject them.
    const bool collective = merged.op == kCollective;
    ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout, collective
                                                           ? ScopeLayout::Padded(dtype, shapes)
                                                           : ScopeLayout::Unpadded(dtype, shapes));
    std::vector<int> fields(bucket.size());
    std::iota(fields.begin(), fields.end(), 0);
    SetConcatFields(concat, layout, fields);
    SetSplitFields(split, layout, fields);
    // Ranks compare keys, so this one stands for every member's key and shape.
    if (collective)
      merged.attributes.Set("instance_key", static_cast<int64_t>(fingerprint.value()));
    merged.name = name;
    merged.after.clear();
    merged.inputs = concat.outputs = {graph_.AddValue(concat.name)};
    split.inputs = merged.outputs = {graph_.AddValue(name)};
    for (Node* node : {&concat, &merged, &split}) graph_.nodes.push_back(std::move(*node));
    return absl::OkStatus();
  }

  Graph& graph_;
  const ModelOptions& options_;
  const internal::GraphIndex index_;
  std::vector<int> kind_of_;
};

}  // namespace

absl::Status Coalesce(Graph& graph, const ModelOptions& options) {
  for (const std::string& op : options.coalesce_ops) {
    const OpDef* definition = FindOp(op);
    if (op != kCollective && (definition == nullptr || !definition->coefficient_wise)) {
      return Invalid("cannot coalesce '", op, "', which is not a coefficient-wise op");
    }
  }
  return Coalescer(graph, options).Run();
}

}  // namespace aliquot::ops
