// Some models write attention with `bmm`, on tensors whose batch and heads are one axis. This
// writes it again at rank 4, which is the form that recognize.cc knows.
#include <algorithm>

#include "ops/rewrite/rewriter.h"

namespace aliquot::ops::attention {
namespace {

class HeadSplitter {
 public:
  // `values` has rank 4, and the node in hand multiplies by it once its first two axes are merged.
  HeadSplitter(Rewriter& at, ValueId values) : at_(at), values_(values), sizes_(at.dims(values)) {}

  void Run() {
    const ValueId weights = at_.input(0);
    if (!IsSplitForm(at_.dims(values_), at_.dims(at_.input(1))) || !HasHeads(weights) ||
        !ComesFromProduct(weights, kMaxSteps, /*needs_softmax=*/true)) {
      return;
    }
    const ValueId result = at_.Add("MatMul", {SplitScores(weights), values_});
    const ValueId rest = at_.Add("Shape", {result}, {{"start", 2}});
    at_.Finish("Reshape", {result, at_.Add("Concat", {at_.AddInts({-1}), rest}, {{"axis", 0}})});
  }

 private:
  static constexpr int kMaxSteps = 12;

  const Node* MakerOf(ValueId value) const {
    const int index = at_.index().producer(value);
    return index >= 0 && at_.nodes()[index].after.empty() ? &at_.nodes()[index] : nullptr;
  }

  bool IsSplitForm(const Dims& split, const Dims& merged) const {
    return merged.size() == 3 && merged[0] == sizes_[0] * sizes_[1] && !IsEmpty(merged) &&
           split == Dims{sizes_[0], sizes_[1], merged[1], merged[2]};
  }

  bool HasHeads(ValueId value) const {
    const Dims shape = at_.dims(value);
    return shape.size() == 3 && IsSplitForm({sizes_[0], sizes_[1], shape[1], shape[2]}, shape);
  }

  // What a Reshape that only merges or splits the first two axes was given; otherwise kNoValue.
  ValueId OtherForm(ValueId value) const {
    const Node* reshape = at_.Producer(value, "Reshape");
    if (reshape == nullptr) return kNoValue;
    const Dims before = at_.dims(reshape->inputs[0]), after = at_.dims(value);
    return IsSplitForm(before, after) || IsSplitForm(after, before) ? reshape->inputs[0] : kNoValue;
  }

  // Whether a product of matrices leads here through nodes that treat each row on its own.
  bool ComesFromProduct(ValueId value, int steps, bool needs_softmax) const {
    const Node* node = steps > 0 ? MakerOf(value) : nullptr;
    if (node == nullptr) return false;
    if (node->op == "MatMul") {
      return !needs_softmax && HasHeads(node->inputs[0]) && HasHeads(node->inputs[1]);
    }
    constexpr std::string_view kOps[] = {"Add", "Cast", "Div", "Identity", "Mul", "Where"};
    const int64_t rank = at_.rank(value);
    if (node->op == "Softmax" && (node->attributes.Get<int64_t>("axis") + 1) % rank == 0) {
      needs_softmax = false;
    } else if (std::ranges::count(kOps, node->op) == 0 && OtherForm(value) == kNoValue) {
      return false;
    }
    return std::ranges::any_of(node->inputs, [&](ValueId input) {
      return Elements(at_.dims(input)) == Elements(at_.dims(value)) &&
             ComesFromProduct(input, steps - 1, needs_softmax);
    });
  }

  ValueId SplitScores(ValueId value) {
    if (const ValueId other = OtherForm(value); other != kNoValue) return SplitScores(other);
    Node node = *MakerOf(value);
    for (ValueId& input : node.inputs) {
      const bool is_scores = node.op != "MatMul" && at_.rank(input) == at_.rank(value) &&
                             ComesFromProduct(input, kMaxSteps, /*needs_softmax=*/false);
      // At rank 4, an operand of rank 3 has no batch.
      input = is_scores ? SplitScores(input) : HasHeads(value) ? SplitOperand(input) : input;
    }
    if (node.op == "Softmax") node.attributes.Set("axis", -1);
    return at_.Add(node.op, std::move(node.inputs), std::move(node.attributes));
  }

  ValueId SplitOperand(ValueId value) {
    if (!HasHeads(value)) return value;  // It is the same for all heads.
    if (const ValueId other = OtherForm(value); other != kNoValue) return other;
    const Node* transpose = at_.Producer(value, "Transpose");
    if (transpose != nullptr && transpose->attributes.Get<Ints>("perm") == Ints{0, 2, 1}) {
      return at_.Add("Transpose", {SplitOperand(transpose->inputs[0])},
                     {{"perm", Ints{0, 1, 3, 2}}});
    }
    const ValueId heads = at_.Add("Shape", {values_}, {{"end", 2}});
    const ValueId rest = at_.Add("Shape", {value}, {{"start", 1}});
    return at_.Add("Reshape", {value, at_.Add("Concat", {heads, rest}, {{"axis", 0}})});
  }

  Rewriter& at_;
  const ValueId values_;
  const Dims sizes_;
};

}  // namespace

void SplitMergedHeads(Rewriter& at) {
  const Node* merge = at.node().op == "MatMul" ? at.Producer(at.input(1), "Reshape") : nullptr;
  if (merge != nullptr && at.rank(merge->inputs[0]) == 4) HeadSplitter(at, merge->inputs[0]).Run();
}

}  // namespace aliquot::ops::attention
