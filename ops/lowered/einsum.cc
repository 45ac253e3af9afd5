// Einsum, as products of one operand after another, and _Arrange, which puts their axes in order.
#include <algorithm>
#include <numeric>

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "ops/lowered/functions.h"
#include "ops/prepare/strided.h"
#include "ops/tensor/rearrange.h"

namespace aliquot::ops {
namespace {

bool HasLabel(std::string_view labels, char label) {
  return labels.find(label) != std::string_view::npos;
}

// A label that comes twice takes the diagonal.
absl::StatusOr<Kernel> PrepareArrange(PrepareContext& node) {
  const TensorType& x = node.input(0);
  const std::string& from = node.attribute<std::string>("from");
  const std::string& into = node.attribute<std::string>("into");
  const int64_t unnamed = x.shape.rank() - std::ssize(from) + std::ranges::count(from, '.');
  if (unnamed < 0 || (unnamed > 0 && !(HasLabel(from, '.') && HasLabel(into, '.')))) {
    return Invalid("the shape ", x.shape, " does not fit '", from, "->", into, "'");
  }
  const std::string labels = absl::StrReplaceAll(from, {{".", std::string(unnamed, '.')}});
  if (labels.size() != x.shape.size()) return Invalid("'", from, "' has two ellipses");
  const Strides dense = DenseStrides(x.shape);
  Shape shape;
  Strides strides;
  for (const char label : into) {
    if (label != '.' && !HasLabel(labels, label)) return Invalid("no axis has the label ", label);
    bool seen = false;
    for (int axis = 0; axis < x.shape.rank(); ++axis) {
      if (labels[axis] != label) continue;
      if (!std::exchange(seen, label != '.')) {
        shape.push_back(x.shape[axis]);
        strides.push_back(0);
      }
      if (shape.back() != x.shape[axis])
        return Invalid("the axes ", label, " of ", x.shape, " differ");
      strides.back() += dense[axis];
    }
  }
  return PrepareCopy(node, shape, shape, strides);
}

struct Term {
  ValueId value;
  std::string labels;
};

// The distinct letters of `labels` that are in `others`, or that are not.
std::string Letters(std::string_view labels, std::string_view others, bool shared) {
  std::string letters;
  for (const char label : labels) {
    if (label != '.' && HasLabel(others, label) == shared && !HasLabel(letters, label))
      letters += label;
  }
  return letters;
}

// Sums over the labels that are not `needed`.
Term SumOut(Expansion& to, const Term& term, const std::string& needed) {
  const std::string spent = Letters(term.labels, needed, false);
  if (spent.empty()) return term;
  const std::string kept = "." + Letters(term.labels, needed, true);
  Ints axes(spent.size());
  std::iota(axes.begin(), axes.end(), -std::ssize(spent));
  const ValueId arranged = Arrange(to, term.value, term.labels, kept + spent);
  return {to.Op("ReduceSum", {arranged, to.at().AddInts(axes)}, {{"keepdims", 0}}), kept};
}

Term Contract(Expansion& to, Term a, Term b, const std::string& needed) {
  a = SumOut(to, a, needed + b.labels);
  b = SumOut(to, b, needed + a.labels);
  const std::string shared = Letters(a.labels, b.labels, true);
  const std::string batch = "." + Letters(shared, needed, true);
  const std::string summed = Letters(shared, needed, false);
  const std::string rows = Letters(a.labels, shared, false);
  const std::string columns = Letters(b.labels, shared, false);
  // The sizes of `count` axes, after which there are `behind` more.
  const auto dims = [&](ValueId value, int64_t count, int64_t behind) {
    const int64_t end = behind > 0 ? -behind : kMaxRank;
    return to.Op("Shape", {value}, {{"start", count > 0 ? -behind - count : end}, {"end", end}});
  };
  const auto as_matrices = [&](ValueId value, int64_t first, int64_t second) {
    const ValueId height = to.Op("ReduceProd", {dims(value, first, second)});
    const ValueId width = to.Op("ReduceProd", {dims(value, second, 0)});
    return to.ReshapeTo(value, to.Join({dims(value, kMaxRank, first + second), height, width}));
  };
  const int64_t m = std::ssize(rows), k = std::ssize(summed), n = std::ssize(columns);
  const ValueId left = Arrange(to, a.value, a.labels, batch + rows + summed);
  const ValueId right = Arrange(to, b.value, b.labels, batch + summed + columns);
  const ValueId y = to.Op("MatMul", {as_matrices(left, m, k), as_matrices(right, k, n)});
  const ValueId shape = to.Join({dims(y, kMaxRank, 2), dims(left, m, k), dims(right, n, 0)});
  return {to.ReshapeTo(y, shape), batch + rows + columns};
}

absl::Status Einsum(Expansion& to) {
  const std::string given = to.TakeText("equation", "");
  const std::string equation = absl::StrReplaceAll(given, {{" ", ""}, {"...", "."}});
  const size_t arrow = equation.find("->");
  const std::string sources = equation.substr(0, arrow);
  const std::vector<std::string> terms = absl::StrSplit(sources, ',');
  std::string result = arrow != std::string::npos ? equation.substr(arrow + 2) : ".";
  for (char label = 'A'; arrow == std::string::npos && label <= 'z'; ++label) {
    if (std::ranges::count(sources, label) == 1) result += label;
  }
  const auto is_label = [](char each) { return absl::ascii_isalpha(each) || each == '.'; };
  const auto is_sound = [&](const std::string& term) {
    return std::ranges::all_of(term, is_label);
  };
  if (terms.size() != to.at().node().inputs.size() || !std::ranges::all_of(terms, is_sound) ||
      !is_sound(result) || std::ranges::count(to.at().node().inputs, kNoValue) > 0 ||
      Letters(result, sources, true).size() + (HasLabel(result, '.') ? 1 : 0) != result.size()) {
    return Invalid("'", given, "' is no equation for ", to.at().node().inputs.size(), " inputs");
  }
  Term product = {to[0], terms[0]};
  for (size_t i = 1, used = terms[0].size(); i < terms.size(); ++i) {
    used += 1 + terms[i].size();
    product = Contract(to, product, {to[i], terms[i]}, result + sources.substr(used));
  }
  product = SumOut(to, product, result);
  return to.Finish(Arrange(to, product.value, product.labels, result));
}

constexpr LoweringRule kEinsumRule[] = {{"Einsum", {1, kUnbounded}, Einsum}};

}  // namespace

ValueId Arrange(Expansion& to, ValueId value, const std::string& from, const std::string& into) {
  return to.at().Add("_Arrange", {value}, {{"from", from}, {"into", into}});
}

void RegisterEinsum() {
  RegisterLowerings(kEinsumRule);
  RegisterOp({.name = "_Arrange",
              .attributes = {{"from", "."}, {"into", "."}},
              .views = Views::kRelabels,
              .prepare = PrepareArrange});
}

}  // namespace aliquot::ops
