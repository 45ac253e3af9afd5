#include "ops/prepare/support.h"

#include <omp.h>

#include <algorithm>
#include <exception>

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

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> run) {
  constexpr double kLeastWork = 16384;  // Waking a thread costs about as much.
  if (count <= 0) return;
  if (count == 1 || static_cast<double>(count) * static_cast<double>(cost) < kLeastWork ||
      omp_get_max_threads() == 1) {
    return run(0, count);
  }
  std::exception_ptr failure;
#pragma omp parallel
  {
    const int64_t threads = omp_get_num_threads();
    const int64_t begin = count * omp_get_thread_num() / threads;
    const int64_t end = count * (omp_get_thread_num() + 1) / threads;
    try {
      if (begin < end) run(begin, end);
    } catch (...) {
#pragma omp critical(aliquot_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace aliquot::ops
