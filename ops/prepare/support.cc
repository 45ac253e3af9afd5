#include "ops/prepare/support.h"

#include <algorithm>

namespace aliquot::ops {

absl::Status UnsupportedType(DType dtype) {
  return Unsupported("the type ", dtype, " is not supported");
}

absl::Status CheckInputTypes(const PrepareContext& node, DType dtype, int begin, int end) {
  for (int i = begin; i < std::min(end, node.num_inputs()); ++i) {
    if (node.has_input(i) && node.input(i).dtype != dtype) {
      return Invalid("input ", i, " has the type ", node.input(i).dtype, ", not ", dtype);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int> NormalizeAxis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    return Invalid("the axis ", axis, " is out of range for rank ", rank);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

absl::StatusOr<Ints> NormalizeAxes(Ints axes, int rank) {
  std::vector<bool> seen(rank);
  for (int64_t& axis : axes) {
    ALIQUOT_ASSIGN_OR_RETURN(axis, NormalizeAxis(axis, rank));
    if (seen[axis]) return Invalid("the axis ", axis, " is given twice");
    seen[axis] = true;
  }
  return axes;
}

absl::StatusOr<Ints> ReadInts(const Tensor& tensor) {
  return Dispatch(Integers(), tensor.dtype(), [&]<typename T>(T) {
    return Ints(tensor.values<T>().begin(), tensor.values<T>().end());
  });
}

absl::StatusOr<Ints> RequireInts(PrepareContext& node, int index) {
  if (!node.has_input(index)) return Ints();
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor* tensor, node.RequireValue(index));
  absl::StatusOr<Ints> values = ReadInts(*tensor);
  if (!values.ok()) return Annotate(values.status(), "input ", index);
  return values;
}

Tensor IntsTensor(const Ints& values) {
  absl::StatusOr<Tensor> tensor = Tensor::FromValues({std::ssize(values)}, values);
  if (!tensor.ok()) throw std::bad_alloc();
  return *std::move(tensor);
}

}  // namespace aliquot::ops
