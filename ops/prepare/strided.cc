#include "ops/prepare/strided.h"

#include <algorithm>
#include <cstring>

#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

template <size_t kBytes>
void CopyElements(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                  int64_t count) {
  constexpr int64_t kSize = kBytes;
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_step * kSize, from + i * from_step * kSize, kBytes);
  }
}

}  // namespace

Strides DenseStrides(const Shape& shape) {
  Strides strides(shape.size(), 1);
  // Unsigned, since this may run before the runtime refuses a shape that is too large.
  for (int axis = shape.rank() - 1; axis > 0; --axis) {
    strides[axis - 1] = static_cast<int64_t>(static_cast<uint64_t>(strides[axis]) * shape[axis]);
  }
  return strides;
}

absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  const bool a_is_longer = a.rank() >= b.rank();
  Shape result = a_is_longer ? a : b;
  const Shape& shorter = a_is_longer ? b : a;
  for (int axis = 0; axis < shorter.rank(); ++axis) {
    int64_t& dim = result[axis + result.rank() - shorter.rank()];
    if (dim == 1) dim = shorter[axis];
    if (dim != shorter[axis] && shorter[axis] != 1) {
      return Invalid("the shapes ", a, " and ", b, " do not broadcast");
    }
  }
  ALIQUOT_RETURN_IF_ERROR(ByteSize(DType::kBool, result).status());
  return result;
}

Strides BroadcastStrides(const Shape& from, const Shape& to) {
  Strides strides = DenseStrides(from);
  for (int axis = 0; axis < from.rank(); ++axis) {
    if (from[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), to.size() - from.size(), 0);
  return strides;
}

Walk::Walk(const Shape& shape, std::span<const Strides> operands) : elements_(shape.elements()) {
  for (int index = 0; index < shape.rank() && elements_ > 0; ++index) {
    if (shape[index] == 1) continue;
    Axis axis{.size = shape[index]};
    bool merges = !axes_.empty();
    for (size_t k = 0; k < operands.size(); ++k) {
      axis.strides[k] = operands[k][index];
      merges = merges && axes_.back().strides[k] == axis.strides[k] * axis.size;
    }
    if (merges) {
      axis.size *= axes_.back().size;
      axes_.pop_back();
    }
    axes_.push_back(axis);
  }
  if (axes_.empty()) axes_.push_back({.size = 1, .strides = {1, 1, 1, 1}});
}

void Walk::ForEachRun(int64_t begin, int64_t end,
                      absl::FunctionRef<void(const Offsets&, int64_t)> visit) const {
  if (begin >= end) return;
  const Axis* axes = axes_.data();
  const int last = static_cast<int>(axes_.size()) - 1;
  std::array<int64_t, kMaxRank> index;
  Offsets offsets = {};
  const auto move = [&](int axis, int64_t by) {
    index[axis] += by;
    for (int k = 0; k < kMaxOperands; ++k) offsets[k] += by * axes[axis].strides[k];
  };
  int64_t rest = begin;
  for (int axis = last; axis >= 0; --axis) {
    index[axis] = 0;
    move(axis, rest % axes[axis].size);
    rest /= axes[axis].size;
  }
  while (true) {
    const int64_t count = std::min(axes[last].size - index[last], end - begin);
    visit(offsets, count);
    begin += count;
    if (begin == end) return;
    if (index[last] != 0) move(last, -index[last]);
    int axis = last - 1;
    for (; index[axis] + 1 == axes[axis].size; --axis) move(axis, -index[axis]);
    move(axis, 1);
  }
}

StridedCopy::StridedCopy(DType dtype, const Shape& shape, const Strides& from, const Strides& to)
    : walk_(shape, std::array{from, to}), element_bytes_(static_cast<int64_t>(SizeOf(dtype))) {}

bool StridedCopy::is_contiguous() const {
  return walk_.run_length() >= walk_.elements() && walk_.steps()[0] == 1 && walk_.steps()[1] == 1;
}

void StridedCopy::operator()(const std::byte* from, std::byte* to) const {
  const int64_t size = element_bytes_;
  const int64_t from_step = walk_.steps()[0];
  const int64_t to_step = walk_.steps()[1];
  const auto copy = size == 1   ? CopyElements<1>
                    : size == 2 ? CopyElements<2>
                    : size == 4 ? CopyElements<4>
                    : size == 8 ? CopyElements<8>
                                : CopyElements<16>;
  const auto copy_run = [&](const Walk::Offsets& at, int64_t count) {
    if (from_step == 1 && to_step == 1) {
      std::memcpy(to + at[1] * size, from + at[0] * size, count * size);
    } else {
      copy(from + at[0] * size, from_step, to + at[1] * size, to_step, count);
    }
  };
  // Long runs are most often the planes of an image, of which convolutions give each thread the
  // same rows.
  constexpr int64_t kLeastSharedRun = 4096;
  const int64_t all = walk_.elements();
  const int64_t length = walk_.run_length() >= kLeastSharedRun ? walk_.run_length() : all;
  if (all == 0) return;
  ParallelFor(length, all / length, [&](int64_t begin, int64_t end) {
    for (int64_t run = 0; run < all; run += length)
      walk_.ForEachRun(run + begin, run + end, copy_run);
  });
}

}  // namespace aliquot::ops
