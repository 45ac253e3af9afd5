// TensorFlow takes scopes and reservations on trust: its Concat and Split only pass on what they
// are given, and a reserved input is overwritten whoever else holds it. This follows which tensors
// share bytes there, and looks for readers that no edge puts before a write.
#include <algorithm>
#include <map>
#include <set>

#include "aliquot/runtime/kernel.h"
#include "runtime/graph/normalize.h"
#include "safety/checkers.h"

namespace aliquot {
namespace {

constexpr std::string_view kScopeOp = "_ScopedAllocator";
constexpr std::string_view kConcatOp = "_ScopedAllocatorConcat";
constexpr std::string_view kSplitOp = "_ScopedAllocatorSplit";
constexpr int kWhole = -1;

// Where TensorFlow keeps a tensor: in the buffer that the value `root` starts, or one part of it.
struct Location {
  ValueId root = kNoValue;
  int part = kWhole;
  auto operator<=>(const Location&) const = default;
};

// An attribute that lists pairs.
std::vector<std::pair<int64_t, int64_t>> Pairs(const Node& node, std::string_view name) {
  const Ints& list = node.attributes.Get<Ints>(name);
  std::vector<std::pair<int64_t, int64_t>> pairs;
  for (size_t i = 0; i + 1 < list.size(); i += 2) pairs.emplace_back(list[i], list[i + 1]);
  return pairs;
}

ValueId At(const std::vector<ValueId>& values, int64_t index) {
  return index >= 0 && index < std::ssize(values) ? values[index] : kNoValue;
}

// Whether TensorFlow's kernel passes on its first input's buffer.
bool Renames(const Node& node) {
  constexpr std::string_view kOps[] = {"Identity", "Reshape", "Squeeze", "Unsqueeze"};
  return std::ranges::count(kOps, node.op) > 0;
}

// Whether the op may write an output over this input, as far as is known.
bool Offers(const Node& node, int64_t input) {
  const OpDef* op = FindOp(node.op);
  return op != nullptr && std::ranges::any_of(op->forwards, [&](Forward forward) {
           return forward.input == input || forward.input == kAnyInput;
         });
}

class Wiring {
 public:
  explicit Wiring(const Graph& graph)
      : graph_(graph),
        producer_(graph.values.size(), -1),
        uses_(graph.values.size()),
        fetched_(graph.values.size()),
        location_(graph.values.size()) {
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      const Node& node = graph.nodes[index];
      for (int input = 0; input < std::ssize(node.inputs); ++input) {
        if (node.inputs[input] != kNoValue) uses_[node.inputs[input]].push_back({index, input});
      }
      for (const ValueId value : node.outputs) {
        if (value != kNoValue) producer_[value] = index;
      }
    }
    for (const ValueId value : graph.outputs) fetched_[value] = true;
    for (ValueId value = 0; value < std::ssize(location_); ++value) location_[value].root = value;
  }

  std::vector<Finding> Run() && {
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) AddScope(index);
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) Visit(index);
    for (const auto& [id, scope] : scopes_) CheckCallCount(scope);
    for (ValueId value = 0; value < std::ssize(location_); ++value) CheckFieldForwarding(value);
    return std::move(findings_);
  }

 private:
  struct Use {
    int node;
    int input;
  };
  struct Scope {
    int node;
    ValueId backing;
    int64_t fields;
    std::set<int64_t> taken;
  };

  std::string Name(ValueId value) const {
    return value == kNoValue ? "" : graph_.values[value].name;
  }

  void Add(int index, std::string cause, ValueId victim = kNoValue, std::string reader = "") {
    if (findings_.size() == kMaxFindings) return;
    const Node& node = graph_.nodes[index];
    Finding finding{Hazard::kTensorFlowWiring, node.name, node.op, Name(At(node.outputs, 0)),
                    Name(victim)};
    if (victim != kNoValue) finding.end = FieldBytes(location_[victim]);
    finding.reader = std::move(reader);
    finding.cause = std::move(cause);
    findings_.push_back(std::move(finding));
  }

  // Zero unless it is a field: before a model is made, no other size is known.
  int64_t FieldBytes(Location location) const {
    if (!IsScope(location.root) || location.part == kWhole) return 0;
    const Attributes& scope = graph_.nodes[producer_[location.root]].attributes;
    const auto bytes = ByteSize(static_cast<DType>(scope.Get<int64_t>("T")),
                                scope.Get<Shapes>("shapes")[location.part]);
    return static_cast<int64_t>(bytes.value_or(0));
  }

  bool IsScope(ValueId root) const {
    return producer_[root] >= 0 && graph_.nodes[producer_[root]].op == kScopeOp;
  }

  // Whether edges make `first` finish before `second` starts. The nodes are sorted.
  bool Precedes(int first, int second) const {
    std::set<int> seen;
    for (std::vector<int> open = {second}; !open.empty();) {
      const Node& node = graph_.nodes[open.back()];
      open.pop_back();
      for (const auto* edges : {&node.after, &node.inputs}) {
        for (const ValueId value : *edges) {
          const int from = value != kNoValue ? producer_[value] : -1;
          if (from == first) return true;
          if (from > first && seen.insert(from).second) open.push_back(from);
        }
      }
    }
    return false;
  }

  void AddScope(int index) {
    const Node& node = graph_.nodes[index];
    if (node.op != kScopeOp || At(node.outputs, 0) == kNoValue) return;
    const Shapes& shapes = node.attributes.Get<Shapes>("shapes");
    const auto is_empty = [](const Shape& shape) { return std::ranges::count(shape, 0) > 0; };
    if (shapes.empty() || std::ranges::any_of(shapes, is_empty)) {
      Add(index, "has an empty field, or none, on which TensorFlow crashes");
    }
    const int64_t id = node.attributes.Get<int64_t>("id");
    if (id < 0 || !scopes_.emplace(id, Scope{index, node.outputs[0], std::ssize(shapes)}).second) {
      Add(index, Text("has the id ", id, ", which is not free"));
    }
  }

  void CheckCallCount(const Scope& scope) {
    const int64_t expected =
        graph_.nodes[scope.node].attributes.Get<int64_t>("expected_call_count");
    if (expected <= 0 || expected == std::ssize(scope.taken)) return;
    Add(scope.node,
        Text("expects ", expected, " calls and gets ", scope.taken.size(),
             expected > std::ssize(scope.taken) ? ", so TensorFlow leaks its backing in every step"
                                                : ", so TensorFlow aborts"));
  }

  void Visit(int index) {
    const Node& node = graph_.nodes[index];
    if (node.op == kConcatOp || node.op == kSplitOp) {
      VisitScopeOp(index);
    } else if (At(node.inputs, 0) != kNoValue) {
      const Location source = location_[node.inputs[0]];
      const bool splits_rows =
          node.op == "Split" && node.attributes.Get<int64_t>("axis") == 0 && !IsScope(source.root);
      for (int i = 0; i < std::ssize(node.outputs); ++i) {
        if (node.outputs[i] == kNoValue) continue;
        if (Renames(node)) location_[node.outputs[i]] = source;
        if (splits_rows && source.part == kWhole) location_[node.outputs[i]] = {source.root, i};
      }
    }
    for (const auto& [input, output] : Pairs(node, "_forward_input")) Reserve(index, input, output);
    for (const auto& [output, id] : Pairs(node, "_scoped_allocator")) TakeField(index, output, id);
    for (const ValueId value : node.outputs) {
      if (value == kNoValue) continue;
      current_[location_[value]].push_back(value);
      if (location_[value].part == kWhole) wholes_[location_[value].root].push_back(value);
    }
  }

  void VisitScopeOp(int index) {
    const Node& node = graph_.nodes[index];
    if (node.inputs.empty() || std::ranges::count(node.inputs, kNoValue) > 0) return;
    const bool splits = node.op == kSplitOp;
    const Location whole = location_[node.inputs[0]];
    if (!IsScope(whole.root) || whole.part != kWhole) {
      return Add(index,
                 splits ? "is given a tensor that no reservation keeps in the backing, so "
                          "TensorFlow fails unless it happens to be forwarded"
                        : "is not given a backing, so TensorFlow fails",
                 node.inputs[0], node.name);
    }
    for (int i = 0; i + 1 < std::ssize(node.inputs); ++i) {
      const ValueId field = node.inputs[i + 1];
      if (location_[field].root != whole.root) {
        Add(index, "is given a field from outside its backing, so TensorFlow fails", field,
            node.name);
      } else if (location_[field].part != i) {
        Add(index,
            Text("is given field ", location_[field].part, " in place ", i,
                 ", and TensorFlow ignores the order"),
            field, node.name);
      }
      if (splits && At(node.outputs, i) != kNoValue) location_[node.outputs[i]] = location_[field];
    }
    if (!splits && At(node.outputs, 0) != kNoValue) location_[node.outputs[0]] = whole;
  }

  void TakeField(int index, int64_t output, int64_t id) {
    const auto next = scopes_.lower_bound(id);
    if (next == scopes_.begin() || id - std::prev(next)->first > std::prev(next)->second.fields) {
      return Add(index, Text("asks for ", id, ", which is no field's id, so TensorFlow crashes"));
    }
    auto& [scope_id, scope] = *std::prev(next);
    if (!scope.taken.insert(id).second) {
      return Add(index, Text("asks for field ", id, " a second time, so TensorFlow crashes"));
    }
    if (!Precedes(scope.node, index)) {
      Add(index, Text("has no edge from '", graph_.nodes[scope.node].name,
                      "', so TensorFlow aborts if it runs first"));
    }
    const ValueId value = At(graph_.nodes[index].outputs, output);
    if (value != kNoValue) location_[value] = {scope.backing, static_cast<int>(id - scope_id - 1)};
  }

  void Reserve(int index, int64_t input, int64_t output) {
    const Node& node = graph_.nodes[index];
    const ValueId source = At(node.inputs, input);
    if (source == kNoValue || Renames(node)) return;
    const Location target = location_[source];
    if (At(node.outputs, output) != kNoValue) location_[node.outputs[output]] = target;
    if (producer_[target.root] < 0) {
      return Add(index, "is reserved a feed or a constant, which TensorFlow overwrites",
                 target.root, internal::kTheCaller);
    }
    if (FindOp(node.op) != nullptr && !Offers(node, input)) {
      Add(index, "is reserved an input, but cannot work in place on it", source, node.name);
    }
    const auto overwrite = [&](int first_part, int last_part) {
      const auto first = current_.lower_bound({target.root, first_part});
      const auto last = current_.upper_bound({target.root, last_part});
      for (auto names = first; names != last; ++names) {
        for (const ValueId value : names->second) {
          CheckReaders(index, value,
                       "is reserved bytes that are still to be read, so TensorFlow "
                       "yields the overwritten values");
        }
      }
      current_.erase(first, last);
    };
    overwrite(kWhole, target.part == kWhole ? kUnbounded : kWhole);
    if (target.part != kWhole) overwrite(target.part, target.part);
  }

  // Adds a finding if `value` may be read after `writer` has changed it.
  void CheckReaders(int writer, ValueId value, const char* cause) {
    if (fetched_[value]) return Add(writer, cause, value, internal::kTheCaller);
    for (const auto& [index, input] : uses_[value]) {
      const Node& reader = graph_.nodes[index];
      const bool only_ordered =
          reader.op == kSplitOp ? input > 0 : reader.op == kConcatOp && input == 0;
      const bool only_renamed =
          index < writer && Renames(reader) && Pairs(reader, "_scoped_allocator").empty();
      if (index == writer || only_ordered || only_renamed || reader.op == "Shape") continue;
      if (!Precedes(index, writer)) return Add(writer, cause, value, reader.name);
    }
  }

  // A field has a count of its own, so its last reader takes it for exclusive.
  void CheckFieldForwarding(ValueId field) {
    const Location location = location_[field];
    if (location.part == kWhole || !IsScope(location.root) || fetched_[field]) return;
    for (const Use& use : uses_[field]) {
      const Node& node = graph_.nodes[use.node];
      const auto holds_it_longer = [&](const Use& other) {
        return other.node == use.node ? other.input != use.input : Precedes(use.node, other.node);
      };
      if (!Offers(node, use.input) || !Pairs(node, "_forward_input").empty() ||
          !Pairs(node, "_scoped_allocator").empty() ||
          std::ranges::any_of(uses_[field], holds_it_longer)) {
        continue;
      }
      for (const ValueId whole : wholes_[location.root]) {
        CheckReaders(use.node, whole,
                     "may be forwarded a field while the joined tensor is live, which TensorFlow "
                     "then changes");
      }
    }
  }

  const Graph& graph_;
  std::vector<int> producer_;
  std::vector<std::vector<Use>> uses_;
  std::vector<bool> fetched_;
  std::vector<Location> location_;
  std::map<int64_t, Scope> scopes_;
  std::map<Location, std::vector<ValueId>> current_;  // The values that no write has ended yet.
  std::map<ValueId, std::vector<ValueId>> wholes_;    // By root.
  std::vector<Finding> findings_;
};

}  // namespace

absl::StatusOr<std::vector<Finding>> CheckTensorFlowWiring(Graph graph) {
  ALIQUOT_RETURN_IF_ERROR(internal::SortAndPrune(graph));
  return Wiring(graph).Run();
}

}  // namespace aliquot
