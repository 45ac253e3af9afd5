#include "runtime/compile/repeats.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "runtime/compile/feed_form.h"

namespace aliquot::internal {
namespace {

class RepeatFinder {
 public:
  RepeatFinder(Journal& journal, const Graph& planned, const Graph& source)
      : journal_(journal), graph_(planned), facts_(planned.values.size()) {
    const auto use = [&](const std::vector<ValueId>& values) {
      for (const ValueId value : values) {
        if (value != kNoValue) facts_[value].is_used = true;
      }
    };
    use(planned.outputs);
    for (const Node& node : planned.nodes) {
      use(node.inputs);
      use(node.outputs);
    }
    for (const GraphInput& input : source.inputs) facts_[input.value].is_input = true;
    for (const Journal::Entry& entry : journal.entries) {
      for (const ValueId value : entry.node.outputs) {
        if (value != kNoValue) ++facts_[value].writers;
      }
    }
  }

  void Run() {
    std::deque<Journal::Entry> kept;
    for (Journal::Entry& entry : journal_.entries) {
      for (ValueId& input : entry.node.inputs) Redirect(input);
      std::vector<const Node*>* const alike =
          MayRepeat(entry.node) ? &seen_[KeyOf(entry)] : nullptr;
      const Node* original = nullptr;
      for (size_t i = 0; alike != nullptr && original == nullptr && i < alike->size(); ++i) {
        if ((*alike)[i]->attributes == entry.node.attributes) original = (*alike)[i];
      }
      if (original != nullptr && Repeat(entry.node, *original)) continue;
      kept.push_back(std::move(entry));
      if (alike != nullptr && original == nullptr) alike->push_back(&kept.back().node);
    }
    journal_.entries = std::move(kept);
    for (ValueId& value : journal_.pinned) Redirect(value);
    journal_.facts.Close([&](ValueId& value) { Redirect(value); });
  }

 private:
  struct Facts {
    int writers = 0;
    bool is_input = false;
    bool is_used = false;
    bool is_dropped = false;
    ValueId original = kNoValue;  // The same output of the entry that its own repeats.
  };
  // An op, and numbers for the rest of an entry but its attributes.
  using Key = std::pair<std::string, std::vector<int>>;
  // Whether it is an input, its type, and the bytes of a constant.
  using Likeness = std::tuple<bool, DType, Layout, Ints, std::optional<std::string>>;

  bool MayRepeat(const Node& node) const {
    return node.bodies.empty() && node.after.empty() &&
           std::ranges::all_of(node.outputs, [&](ValueId value) {
             return value == kNoValue || facts_[value].writers == 1;
           });
  }

  void Redirect(ValueId& value) const {
    if (value != kNoValue && facts_[value].is_dropped) value = facts_[value].original;
  }

  bool MayChange(ValueId value) const {
    return facts_[value].writers > 0 || facts_[value].is_input;
  }

  // One value for all that are equal now, and are likely to stay so.
  ValueId StandIn(ValueId value) {
    if (value == kNoValue) return value;
    const Facts& facts = facts_[value];
    const auto noted = journal_.constants.find(value);
    const Tensor& constant =
        noted != journal_.constants.end() ? noted->second : graph_.values[value].constant;
    const std::optional<TensorType>& type = graph_.values[value].type;
    const bool may_change = MayChange(value);
    const bool by_likeness =
        constant ? !may_change && constant.elements() <= kMaxBoundElements : may_change;
    if (!type || !by_likeness) return facts.original != kNoValue ? facts.original : value;
    std::optional<std::string> bytes;
    if (constant) bytes.emplace(constant.bytes(), '\0');
    if (constant)
      std::copy_n(constant.raw(), bytes->size(), reinterpret_cast<std::byte*>(bytes->data()));
    const Ints shape(type->shape.begin(), type->shape.end());
    return stand_ins_.try_emplace({facts.is_input, type->dtype, type->layout, shape, bytes}, value)
        .first->second;
  }

  Key KeyOf(const Journal::Entry& entry) {
    const Node& node = entry.node;
    std::vector<int> numbers = {entry.folded, static_cast<int>(node.layout),
                                static_cast<int>(node.inputs.size())};
    for (const ValueId input : node.inputs) numbers.push_back(StandIn(input));
    for (const ValueId output : node.outputs) numbers.push_back(output != kNoValue ? 1 : 0);
    return {node.op, std::move(numbers)};
  }

  // Notes that a node repeats another, and says whether it can go.
  bool Repeat(const Node& node, const Node& original) {
    const bool goes = std::ranges::none_of(
        node.outputs, [&](ValueId value) { return value != kNoValue && facts_[value].is_used; });
    for (size_t i = 0; goes && i < node.inputs.size(); ++i) {
      const ValueId own = node.inputs[i], other = original.inputs[i];
      if (own == other || !(MayChange(own) || MayChange(other))) continue;
      using Term = SizeFacts::Term;
      const bool is_constant = journal_.constants.contains(own);
      SizeFacts& facts = journal_.facts;
      facts.Rely(facts.Add({is_constant ? Term::kSameContents : Term::kSameType, own, other}), 1);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId value = node.outputs[i];
      if (value == kNoValue) continue;
      facts_[value].original = original.outputs[i];
      facts_[value].is_dropped = goes;
      if (!goes) continue;
      if (auto noted = journal_.constants.extract(value)) {
        journal_.constants.try_emplace(original.outputs[i], std::move(noted.mapped()));
      }
    }
    return goes;
  }

  Journal& journal_;
  const Graph& graph_;
  std::vector<Facts> facts_;  // By value.
  absl::flat_hash_map<Likeness, ValueId> stand_ins_;
  absl::flat_hash_map<Key, std::vector<const Node*>> seen_;
};

}  // namespace

void DropRepeats(Journal& journal, const Graph& planned, const Graph& source) {
  RepeatFinder(journal, planned, source).Run();
}

}  // namespace aliquot::internal
