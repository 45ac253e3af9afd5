// Ops whose output is their input under another shape, and Transpose, which sometimes is.
#include <algorithm>
#include <numeric>

#include "kernels/simd.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/move.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

absl::StatusOr<Kernel> Relabel(PrepareContext& node, Shape shape) {
  node.SetOutput(0, node.input(0).dtype, std::move(shape));
  node.SetView(0, 0);
  return Kernel();
}

absl::StatusOr<Kernel> PrepareIdentity(PrepareContext& node) {
  return Relabel(node, node.input(0).shape);
}

absl::StatusOr<Kernel> PrepareDropout(PrepareContext& node) {
  if (node.has_input(2)) {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor* training, node.RequireValue(2));
    if (training->values<bool>().size() != 1) return Invalid("training_mode must be one bool");
    if (training->values<bool>()[0]) return Unsupported("training mode is not supported");
  }
  if (!node.has_output(1)) return PrepareIdentity(node);
  ALIQUOT_RETURN_IF_ERROR(PrepareIdentity(node).status());
  node.SetOutput(1, DType::kBool, node.input(0).shape);
  return [](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * mask, context.AllocateOutput(1));
    std::ranges::fill(mask->values<bool>(), true);
    return absl::OkStatus();
  };
}

absl::StatusOr<Kernel> PrepareReshape(PrepareContext& node) {
  const Shape& from = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const Ints dims, RequireInts(node, 1));
  const Shape asked(dims.begin(), dims.end());
  Shape shape = asked;
  int inferred = -1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 0 && node.attribute<int64_t>("allowzero") == 0 && axis < from.rank()) {
      shape[axis] = from[axis];
    } else if (shape[axis] == -1 && inferred < 0) {
      inferred = axis;
      shape[axis] = 1;
    }
  }
  ALIQUOT_RETURN_IF_ERROR(
      Annotate(ByteSize(node.input(0).dtype, shape).status(), "the shape ", asked));
  if (inferred >= 0 && shape.elements() > 0) shape[inferred] = from.elements() / shape.elements();
  if (shape.elements() != from.elements()) return Invalid("cannot reshape ", from, " to ", asked);
  return Relabel(node, std::move(shape));
}

absl::StatusOr<Kernel> PrepareFlatten(PrepareContext& node) {
  const Shape& shape = node.input(0).shape;
  int axis = shape.rank();
  if (node.attribute<int64_t>("axis") != axis) {
    ALIQUOT_ASSIGN_OR_RETURN(axis, NormalizeAxis(node.attribute<int64_t>("axis"), shape.rank()));
  }
  return Relabel(node, {shape.elements(0, axis), shape.elements(axis, shape.rank())});
}

absl::StatusOr<Kernel> PrepareSqueeze(PrepareContext& node) {
  const Shape& from = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(Ints axes, RequireInts(node, 1));
  ALIQUOT_ASSIGN_OR_RETURN(axes, NormalizeAxes(std::move(axes), from.rank()));
  Shape shape;
  for (int axis = 0; axis < from.rank(); ++axis) {
    if (axes.empty() ? from[axis] != 1 : std::ranges::count(axes, axis) == 0) {
      shape.push_back(from[axis]);
    } else if (from[axis] != 1) {
      return Invalid("cannot squeeze axis ", axis, " of ", from);
    }
  }
  return Relabel(node, std::move(shape));
}

absl::StatusOr<Kernel> PrepareUnsqueeze(PrepareContext& node) {
  Shape shape = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(Ints axes, RequireInts(node, 1));
  if (axes.size() > kMaxRank) return Invalid("the rank is past the limit of ", kMaxRank);
  const int rank = shape.rank() + static_cast<int>(axes.size());
  ALIQUOT_ASSIGN_OR_RETURN(axes, NormalizeAxes(std::move(axes), rank));
  std::ranges::sort(axes);
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return Relabel(node, std::move(shape));
}

// For elements of four bytes, whose last axis moves: a batch of matrix transpositions.
Kernel TransposeMatrices(Shape shape, const Strides& from) {
  const Strides to = DenseStrides(shape);
  int row_axis = shape.rank() - 1;
  while (shape[row_axis] == 1) --row_axis;
  int column_axis = 0;
  while (from[column_axis] != 1 || shape[column_axis] == 1) ++column_axis;
  const int64_t rows = std::exchange(shape[row_axis], 1);
  const int64_t columns = std::exchange(shape[column_axis], 1);
  return [=, batch = Walk(shape, std::array{from, to})](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    const auto* x = reinterpret_cast<const float*>(context.input(0).raw());
    auto* y = reinterpret_cast<float*>(output->raw());
    ParallelFor(batch.elements(), rows * columns, [&](int64_t begin, int64_t end) {
      batch.ForEachRun(begin, end, [&](const Walk::Offsets& at, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          simd::Transpose(x + at[0] + i * batch.steps()[0], from[row_axis],
                          y + at[1] + i * batch.steps()[1], to[column_axis], rows, columns);
        }
      });
    });
    return absl::OkStatus();
  };
}

absl::StatusOr<Kernel> PrepareTranspose(PrepareContext& node) {
  const TensorType& x = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(Ints order, NormalizeAxes(node.attribute<Ints>("perm"), x.shape.rank()));
  if (order.empty()) {
    order.resize(x.shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
  }
  if (order.size() != x.shape.size()) {
    return Invalid("'perm' has ", order.size(), " axes, but the input is ", x);
  }
  const Strides dense = DenseStrides(x.shape);
  Shape shape;
  Strides strides;
  bool last_axis_stays = true;
  for (const int64_t axis : order) {
    shape.push_back(x.shape[axis]);
    strides.push_back(dense[axis]);
    if (x.shape[axis] > 1) last_axis_stays = dense[axis] == 1;
  }
  const StridedCopy copy(x.dtype, shape, strides);
  if (copy.is_contiguous()) return Relabel(node, std::move(shape));
  node.SetOutput(0, x.dtype, shape);
  if (IsSpent(node)) return MoveSpentInput(shape, strides, DenseStrides(shape));
  if (SizeOf(x.dtype) == sizeof(float) && !last_axis_stays)
    return TransposeMatrices(shape, strides);
  return [copy](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    copy(context.input(0).raw(), y->raw());
    return absl::OkStatus();
  };
}

bool CutTranspose(CutContext& at) {
  const Ints order = *NormalizeAxes(at.node.attributes.Get<Ints>("perm"), at.output().rank());
  return !order.empty() && at.CutInput(0, static_cast<int>(order[at.axis]));
}

}  // namespace

void RegisterReshapes() {
  const auto add = [](OpDef op) {
    op.views = Views::kRelabels;
    RegisterOp(std::move(op));
  };
  add({.name = "Identity", .prepare = PrepareIdentity, .band = BandOfFirstInput});
  add({.name = "Dropout",
       .inputs = {1, 3},
       .outputs = {1, 2},
       .attributes = {{"seed", 0}},
       .prepare = PrepareDropout});
  add({.name = "Reshape",
       .inputs = {2},
       .attributes = {{"allowzero", 0}},
       .prepare = PrepareReshape});
  add({.name = "Flatten", .attributes = {{"axis", 1}}, .prepare = PrepareFlatten});
  add({.name = "Squeeze", .inputs = {1, 2}, .prepare = PrepareSqueeze});
  add({.name = "Unsqueeze", .inputs = {2}, .prepare = PrepareUnsqueeze});
  add({.name = "Transpose",
       .attributes = {{"perm", Ints()}},
       .prepare = PrepareTranspose,
       .cut = CutTranspose});
}

}  // namespace aliquot::ops
