// Softmax cross-entropy: the loss of each row, and its gradient, written over the logits.
#include <algorithm>
#include <cmath>

#include "ops/prepare/strided.h"
#include "ops/tensorflow/checks.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kCostOfExp = 16;

// One row. Each logit and label is read before the gradient at its place is written.
template <typename T, typename Label>
T CrossEntropy(const T* logits, int64_t step, int64_t classes, const Label& label_at, T* gradient) {
  T top = logits[0];
  for (int64_t i = 1; i < classes; ++i) top = std::max(top, logits[i * step]);
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) total += std::exp(logits[i * step] - top);
  const double log_total = std::log(total);
  double loss = 0;
  for (int64_t i = 0; i < classes; ++i) {
    const T shifted = logits[i * step] - top;
    const T label = label_at(i);
    // A class that is masked by a logit of minus infinity costs nothing unless it is the label.
    if (label != 0) loss += label * (log_total - shifted);
    gradient[i] = std::exp(shifted) / static_cast<T>(total) - label;
  }
  return static_cast<T>(std::isnan(total) ? total : loss);
}

absl::Status StateOutputs(PrepareContext& node, const Shape& shape) {
  if (shape.rank() != 2) return Invalid("the logits have the shape ", shape, ", but need 2 axes");
  if (shape[0] > 0 && shape[1] == 0) return Invalid("the logits ", shape, " have no class");
  node.SetOutput(0, node.input(0).dtype, {shape[0]});
  node.SetOutput(1, node.input(0).dtype, shape);
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareDense(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, node.input(0).dtype));
  ALIQUOT_ASSIGN_OR_RETURN(const Shape shape,
                           BroadcastShapes(node.input(0).shape, node.input(1).shape));
  ALIQUOT_RETURN_IF_ERROR(StateOutputs(node, shape));
  const Strides by_logit = BroadcastStrides(node.input(0).shape, shape);
  const Strides by_label = BroadcastStrides(node.input(1).shape, shape);
  return Dispatch(Reals(), node.input(0).dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * loss, context.AllocateOutput(0));
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * gradient, context.ForwardInputOrAllocateOutput(1));
      ParallelFor(shape[0], kCostOfExp * shape[1], [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const T* labels = context.input(1).data<T>() + row * by_label[0];
          loss->data<T>()[row] = CrossEntropy(
              context.input(0).data<T>() + row * by_logit[0], by_logit[1], shape[1],
              [&](int64_t i) { return labels[i * by_label[1]]; },
              gradient->data<T>() + row * shape[1]);
        }
      });
      return absl::OkStatus();
    });
  });
}

int64_t LabelAt(const Tensor& labels, int64_t row) {
  return labels.dtype() == DType::kInt32 ? labels.data<int32_t>()[row]
                                         : labels.data<int64_t>()[row];
}

template <typename T>
absl::Status Sparse(KernelContext& context) {
  const Tensor& labels = context.input(1);
  const int64_t rows = context.input(0).shape()[0];
  const int64_t classes = context.input(0).shape()[1];
  for (int64_t row = 0; row < rows; ++row) {
    if (const int64_t label = LabelAt(labels, row); label < 0 || label >= classes) {
      return Invalid("the label of row ", row, " is ", label, ", not from 0 to ", classes - 1);
    }
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * loss, context.AllocateOutput(0));
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * gradient, context.ForwardInputOrAllocateOutput(1));
  ParallelFor(rows, kCostOfExp * classes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t label = LabelAt(labels, row);
      loss->data<T>()[row] = CrossEntropy(
          context.input(0).data<T>() + row * classes, 1, classes,
          [&](int64_t i) { return T(i == label); }, gradient->data<T>() + row * classes);
    }
  });
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareSparse(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(StateOutputs(node, node.input(0).shape));
  ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 1, {node.input(0).shape[0]}));
  if (node.input(1).dtype != DType::kInt32) {
    ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt64, 1));
  }
  return Dispatch(Reals(), node.input(0).dtype, []<typename T>(T) { return Kernel(Sparse<T>); });
}

}  // namespace

void RegisterCrossEntropy() {
  RegisterOp({.name = "SoftmaxCrossEntropyWithLogits",
              .inputs = {2},
              .outputs = {2},
              .forwards = {{0, 1}, {1, 1}},
              .prepare = PrepareDense});
  RegisterOp({.name = "SparseSoftmaxCrossEntropyWithLogits",
              .inputs = {2},
              .outputs = {2},
              .forwards = {{0, 1}},
              .prepare = PrepareSparse});
}

}  // namespace aliquot::ops
