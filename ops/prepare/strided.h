// Walking and copying tensors by strides, which count elements.
#pragma once

#include <array>
#include <span>

#include <absl/functional/function_ref.h>

#include "aliquot/scoped/shape.h"

namespace aliquot::ops {

using Strides = Shape;

Strides DenseStrides(const Shape& shape);

// By NumPy's rule.
absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b);
// The strides that read a dense tensor of the shape `from` as if it had the shape `to`.
Strides BroadcastStrides(const Shape& from, const Shape& to);

// Visits the elements of a shape in order, as runs along its last axis. Axes that every operand
// passes through evenly are merged first, so the runs are as long as they can be. Immutable.
class Walk {
 public:
  static constexpr int kMaxOperands = 4;
  using Offsets = std::array<int64_t, kMaxOperands>;

  Walk(const Shape& shape, std::span<const Strides> operands);

  int64_t elements() const { return elements_; }
  int64_t run_length() const { return axes_.back().size; }
  const Offsets& steps() const { return axes_.back().strides; }  // Within a run.

  // Calls `visit(offsets, count)` for each run of the elements [begin, end).
  void ForEachRun(int64_t begin, int64_t end,
                  absl::FunctionRef<void(const Offsets&, int64_t)> visit) const;

 private:
  struct Axis {
    int64_t size = 1;
    Offsets strides = {};
  };
  absl::InlinedVector<Axis, 3> axes_;  // Never empty.
  int64_t elements_;
};

// Copies elements of any type, on the step's threads. The two sides must not overlap. Immutable.
class StridedCopy {
 public:
  StridedCopy(DType dtype, const Shape& shape, const Strides& from, const Strides& to);
  // To a dense tensor.
  StridedCopy(DType dtype, const Shape& shape, const Strides& from)
      : StridedCopy(dtype, shape, from, DenseStrides(shape)) {}

  // Whether both sides are one run of bytes, so that a view could do instead.
  bool is_contiguous() const;

  void operator()(const std::byte* from, std::byte* to) const;

 private:
  Walk walk_;
  int64_t element_bytes_;
};

}  // namespace aliquot::ops
