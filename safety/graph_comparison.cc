#include "safety/graph_comparison.h"

#include <algorithm>

#include "safety/rounding.h"

namespace aliquot::internal {
namespace {

constexpr size_t kMostScoreBytes = size_t{64} << 20;

bool IsDecision(const Tensor& tensor) {
  return tensor.dtype() == DType::kBool || tensor.dtype() == DType::kInt32 ||
         tensor.dtype() == DType::kInt64;
}

// A float32 image in either layout. A plain one has blocks of one channel.
class AnyImage {
 public:
  static std::optional<AnyImage> Of(const Tensor& tensor, Layout layout) {
    const int rank = layout == Layout::kBlocked ? 5 : 4;
    if (tensor.dtype() != DType::kFloat32 || tensor.shape().rank() != rank) return std::nullopt;
    return AnyImage(tensor, rank == 5 ? tensor.shape()[4] : 1);
  }

  // The lanes of a last block that hold no channel may hold anything, but some kernels zero them.
  int64_t channels() const {
    int64_t count = tensor_.shape()[1] * lanes_;
    while (count > 0 && (count - 1) % lanes_ != 0 && IsZero(count - 1)) --count;
    return count;
  }

  absl::StatusOr<Tensor> Plain(int64_t channels) const {
    const Shape& shape = tensor_.shape();
    ALIQUOT_ASSIGN_OR_RETURN(
        Tensor plain, Tensor::Allocate(DType::kFloat32, {shape[0], channels, shape[2], shape[3]}));
    auto* next = plain.data<float>();
    for (int64_t image = 0; image < shape[0]; ++image) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t pixel = 0; pixel < pixels_; ++pixel) *next++ = At(image, channel, pixel);
      }
    }
    return plain;
  }

  // A copy whose first channels are those of a plain image.
  absl::StatusOr<Tensor> With(const Tensor& plain) const {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor copy, tensor_.Clone());
    const auto* next = plain.data<float>();
    auto* const to = copy.data<float>();
    for (int64_t image = 0; image < plain.shape()[0]; ++image) {
      for (int64_t channel = 0; channel < plain.shape()[1]; ++channel) {
        for (int64_t pixel = 0; pixel < pixels_; ++pixel)
          to[Index(image, channel, pixel)] = *next++;
      }
    }
    return copy;
  }

  int64_t room() const { return tensor_.shape()[1] * lanes_; }

 private:
  AnyImage(const Tensor& tensor, int64_t lanes)
      : tensor_(tensor), lanes_(lanes), pixels_(tensor.shape()[2] * tensor.shape()[3]) {}

  int64_t Index(int64_t image, int64_t channel, int64_t pixel) const {
    return ((image * tensor_.shape()[1] + channel / lanes_) * pixels_ + pixel) * lanes_ +
           channel % lanes_;
  }
  float At(int64_t image, int64_t channel, int64_t pixel) const {
    return tensor_.data<float>()[Index(image, channel, pixel)];
  }
  bool IsZero(int64_t channel) const {
    for (int64_t image = 0; image < tensor_.shape()[0]; ++image) {
      for (int64_t pixel = 0; pixel < pixels_; ++pixel) {
        if (At(image, channel, pixel) != 0) return false;
      }
    }
    return true;
  }

  const Tensor tensor_;
  const int64_t lanes_;
  const int64_t pixels_;
};

// Runs the first graph just as far ahead as the second needs, so that few tensors are held.
class Lockstep {
 public:
  Lockstep(Interpreter before, Interpreter after, DType precision, std::string_view change)
      : before_(std::move(before)),
        after_(std::move(after)),
        precision_(precision),
        change_(change) {
    PairValues();
  }

  absl::StatusOr<std::optional<Finding>> Run() {
    while (!after_.done()) {
      ALIQUOT_ASSIGN_OR_RETURN(const Node* node, after_.RunNode());
      for (const ValueId value : node->outputs) {
        const auto pair = pairs_.find(value);
        if (pair == pairs_.end()) continue;
        Reference& reference = references_.at(pair->second);
        while (!reference.tensor) ALIQUOT_RETURN_IF_ERROR(AdvanceBefore());
        ALIQUOT_ASSIGN_OR_RETURN(std::optional<Finding> finding,
                                 Reconcile(reference, *node, after_.tensor(value)));
        if (finding) return finding;
        if (--reference.uses == 0) reference.tensor.Reset();
      }
    }
    // An output may have become a constant, or another value.
    while (!before_.done()) ALIQUOT_RETURN_IF_ERROR(AdvanceBefore());
    for (size_t i = 0; i < std::min(before_.graph().outputs.size(), after_.graph().outputs.size());
         ++i) {
      const ValueId value = before_.graph().outputs[i];
      Reference& reference = references_[value];
      reference.value = value;
      const Tensor& made = after_.tensor(after_.graph().outputs[i]);
      if (auto finding = Compare(reference, nullptr, before_.tensor(value), made)) return finding;
    }
    return std::nullopt;
  }

 private:
  // A value of the first graph.
  struct Reference {
    ValueId value = kNoValue;
    const Node* node = nullptr;
    int uses = 0;
    Tensor tensor;  // From when it is made until its last use.
    double input_size = 0;
  };

  // Passes keep a value's number, and name its blocked twin after it.
  void PairValues() {
    const std::vector<Value>& old_values = before_.graph().values;
    std::multimap<std::string, ValueId> twins;
    for (const Node& node : before_.graph().nodes) {
      for (const ValueId value : node.outputs) {
        if (value == kNoValue) continue;
        references_[value] = {value, &node};
        twins.emplace(old_values[value].name + "#blocked", value);
      }
    }
    for (const Node& node : after_.graph().nodes) {
      for (const ValueId value : node.outputs) {
        if (value == kNoValue) continue;
        const std::string& name = after_.graph().values[value].name;
        if (references_.contains(value) && old_values[value].name == name) {
          pairs_[value] = value;
        } else if (node.layout == Layout::kBlocked && twins.count(name) == 1) {
          pairs_[value] = twins.find(name)->second;
        }
      }
    }
    for (const auto& [value, old_value] : pairs_) ++references_[old_value].uses;
  }

  absl::Status AdvanceBefore() {
    ALIQUOT_ASSIGN_OR_RETURN(const Node* node, before_.RunNode());
    double input_size = 0;
    for (const ValueId value : node->inputs) {
      if (value != kNoValue) input_size = std::max(input_size, TypicalSize(before_.tensor(value)));
    }
    for (const ValueId value : node->outputs) {
      if (value == kNoValue) continue;
      Reference& reference = references_.at(value);
      reference.input_size = input_size;
      if (reference.uses > 0) reference.tensor = before_.tensor(value);
    }
    return absl::OkStatus();
  }

  // If they agree, `made` takes on the reference's numbers.
  absl::StatusOr<std::optional<Finding>> Reconcile(const Reference& reference, const Node& maker,
                                                   Tensor& made) const {
    const auto old_image = AnyImage::Of(reference.tensor, reference.node->layout);
    const auto image = AnyImage::Of(made, maker.layout);
    if (maker.layout == Layout::kPlain || !old_image || !image) {
      std::optional<Finding> finding = Compare(reference, &maker, reference.tensor, made);
      made = reference.tensor;
      return finding;
    }
    const int64_t channels = reference.node->layout == Layout::kPlain
                                 ? std::min(old_image->room(), image->room())
                                 : std::min(old_image->channels(), image->channels());
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor expected, old_image->Plain(channels));
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor actual, image->Plain(channels));
    if (auto finding = Compare(reference, &maker, expected, actual)) return finding;
    ALIQUOT_ASSIGN_OR_RETURN(made, image->With(expected));
    return std::nullopt;
  }

  std::optional<Finding> Compare(const Reference& reference, const Node* maker,
                                 const Tensor& expected, const Tensor& actual) const {
    const std::optional<Mismatch> mismatch =
        CompareWithinRounding(expected, actual, {precision_, reference.input_size});
    if (!mismatch) return std::nullopt;
    const std::string& name = before_.graph().values[reference.value].name;
    Finding finding{.hazard = Hazard::kWrongPass,
                    .tensor = name,
                    .victim = name,
                    .begin = mismatch->begin,
                    .end = mismatch->end,
                    .cause = Text("gives another result ", change_)};
    if (reference.node != nullptr) {
      finding.node = reference.node->name;
      finding.op = reference.node->op;
    }
    if (maker != nullptr && (maker->name != finding.node || maker->op != finding.op)) {
      finding.cause += Text(", where '", maker->name, "' (", maker->op, ") makes it");
    }
    finding.cause += mismatch->end == 0 ? Text(": ", actual.dtype(), actual.shape(), " for ",
                                               expected.dtype(), expected.shape())
                                        : Text(": ", mismatch->actual, " for ", mismatch->expected);
    return finding;
  }

  Interpreter before_;
  Interpreter after_;
  const DType precision_;
  const std::string_view change_;
  std::map<ValueId, Reference> references_;
  std::map<ValueId, ValueId> pairs_;  // From the second graph's values to the first's.
};

}  // namespace

absl::StatusOr<GraphResults> GraphResults::Of(Interpreter run) {
  GraphResults results;
  while (!run.done()) {
    ALIQUOT_ASSIGN_OR_RETURN(const Node* node, run.RunNode());
    bool decides = false;
    for (const ValueId value : node->outputs) {
      if (value == kNoValue) continue;
      results.precision = Coarser(results.precision, run.tensor(value).dtype());
      decides |= IsDecision(run.tensor(value));
    }
    if (!decides || node->op == "Shape" || node->inputs.empty() || node->inputs[0] == kNoValue)
      continue;
    const Value& score = run.graph().values[node->inputs[0]];
    if (IsFloat(score.constant.dtype()) && score.constant.bytes() <= kMostScoreBytes) {
      results.scores.emplace(score.name, score.constant);
    }
  }
  for (const ValueId value : run.graph().outputs) results.outputs.push_back(run.tensor(value));
  return results;
}

bool GraphResults::AgreeWith(const GraphResults& other) const {
  const auto agree = [&](const Tensor& a, const Tensor& b) {
    return !CompareWithinRounding(a, b, {Coarser(precision, other.precision)});
  };
  return std::ranges::equal(outputs, other.outputs, agree) &&
         std::ranges::all_of(scores, [&](const auto& score) {
           const auto& [name, tensor] = score;
           return scores.count(name) != 1 || other.scores.count(name) != 1 ||
                  agree(tensor, other.scores.find(name)->second);
         });
}

absl::StatusOr<std::optional<Finding>> FindFirstParting(Interpreter before, Interpreter after,
                                                        DType precision, std::string_view change) {
  return Lockstep(std::move(before), std::move(after), precision, change).Run();
}

}  // namespace aliquot::internal
