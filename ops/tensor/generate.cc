// Ops that make a tensor from a description: Shape, Size, ConstantOfShape and Range.
#include <algorithm>
#include <cmath>

#include "ops/prepare/support.h"
#include "ops/tensor/chunks.h"
#include "ops/tensor/combine.h"

namespace aliquot::ops {
namespace {

absl::StatusOr<Kernel> Yield(PrepareContext& node, Shape shape, const Ints& values) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::FromValues(std::move(shape), values));
  node.SetConstantOutput(0, std::move(tensor));
  return Kernel();
}

absl::StatusOr<Kernel> PrepareShape(PrepareContext& node) {
  const Shape& shape = node.input(0).shape;
  const auto bound = [&](const char* name) {
    const int64_t axis = node.attribute<int64_t>(name);
    return shape.begin() +
           std::clamp<int64_t>(axis < 0 ? axis + shape.rank() : axis, 0, shape.rank());
  };
  const Ints dims(bound("start"), std::max(bound("start"), bound("end")));
  return Yield(node, {std::ssize(dims)}, dims);
}

absl::StatusOr<Kernel> PrepareSize(PrepareContext& node) {
  return Yield(node, {}, {node.input(0).shape.elements()});
}

absl::StatusOr<Kernel> PrepareConstantOfShape(PrepareContext& node) {
  Tensor value = node.attribute<Tensor>("value");
  if (!value) {
    ALIQUOT_ASSIGN_OR_RETURN(value, Tensor::FromValues<float>({}, {0}));
  }
  if (value.elements() != 1) return Invalid("the value has ", value.elements(), " elements, not 1");
  ALIQUOT_ASSIGN_OR_RETURN(const Ints dims, RequireInts(node, 0));
  node.SetOutput(0, value.dtype(), Shape(dims.begin(), dims.end()));
  return Kernel([value](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    FillWith({value.raw(), value.bytes()}, {y->raw(), y->bytes()});
    return absl::OkStatus();
  });
}

template <typename T>
absl::StatusOr<Kernel> PrepareRangeOf(PrepareContext& node) {
  T scalars[3];
  for (int i = 0; i < 3; ++i) {
    if (node.input(i).dtype != DTypeOf<T>() || node.input(i).shape.elements() != 1) {
      return Invalid("input ", i, " must be one ", DTypeOf<T>(), ", not ", node.input(i));
    }
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor* scalar, node.RequireValue(i));
    scalars[i] = *scalar->data<T>();
  }
  const T start = scalars[0];
  const T limit = scalars[1];
  const T delta = scalars[2];
  if (delta == 0) return Invalid("its delta is 0");
  // Floats are divided in their own precision, as in NumPy. A long double holds any int64.
  using Real = std::conditional_t<std::is_integral_v<T>, long double, T>;
  const Real count = std::ceil((static_cast<Real>(limit) - start) / delta);
  if (!(count <= kMaxTensorBytes)) {
    return Invalid("the range from ", start, " to ", limit, " by ", delta,
                   " overflows the size of a tensor");
  }
  node.SetOutput(0, DTypeOf<T>(), {count > 0 ? static_cast<int64_t>(count) : 0});
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    int64_t index = 0;
    for (T& value : y->values<T>()) {
      value = combine::Add<T>()(start, combine::Multiply<T>()(static_cast<T>(index++), delta));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<Kernel> PrepareRange(PrepareContext& node) {
  return Dispatch(Numbers(), node.input(0).dtype,
                  [&]<typename T>(T) { return PrepareRangeOf<T>(node); });
}

}  // namespace

void RegisterGenerators() {
  RegisterOp(
      {.name = "Shape", .attributes = {{"start", 0}, {"end", kMaxRank}}, .prepare = PrepareShape});
  RegisterOp({.name = "Size", .prepare = PrepareSize});
  RegisterOp({.name = "ConstantOfShape",
              .attributes = {{"value", Tensor()}},
              .prepare = PrepareConstantOfShape});
  // `stash_type` concerns 16-bit floats alone.
  RegisterOp(
      {.name = "Range", .inputs = {3}, .attributes = {{"stash_type", 1}}, .prepare = PrepareRange});
}

}  // namespace aliquot::ops
