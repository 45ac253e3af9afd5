#include "bindings/python/check/elements.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace aliquot::python {

void Widen(std::optional<ByteOffsets>& range, ByteOffsets more) {
  range = range ? ByteOffsets{std::min(range->begin, more.begin), std::max(range->end, more.end)}
                : more;
}

Elements::Elements(const std::byte* data, ElementType type, std::span<const int64_t> sizes,
                   std::span<const int64_t> strides, int64_t stride_bytes)
    : data_(data), type_(type), run_bytes_(type.bytes), bytes_(type.bytes) {
  for (size_t i = 0; i < sizes.size(); ++i) axes_.push_back({sizes[i], strides[i] * stride_bytes});
  if (std::ranges::count(sizes, 0) > 0) {
    run_bytes_ = bytes_ = 0;
    return;
  }
  extent_.end = static_cast<ptrdiff_t>(type.bytes);
  for (const auto [size, stride] : axes_) {
    if (size == 1 || stride == 0) continue;
    (stride < 0 ? extent_.begin : extent_.end) += (size - 1) * stride;
    bytes_ *= size;
    outer_.push_back({size, std::abs(stride)});
  }
  std::ranges::sort(outer_, std::greater(), &Axis::stride);
  for (; !outer_.empty() && std::cmp_equal(outer_.back().stride, run_bytes_); outer_.pop_back()) {
    run_bytes_ *= outer_.back().size;
  }
}

bool Elements::in_order() const {
  int64_t previous = INT64_MAX;
  return std::ranges::all_of(axes_, [&](Axis axis) {
    return axis.size == 1 ||
           (axis.stride > 0 && axis.stride < std::exchange(previous, axis.stride));
  });
}

Elements Elements::At(const std::byte* data) const {
  Elements moved = *this;
  moved.data_ = data;
  return moved;
}

bool Elements::HasLayoutOf(const Elements& other) const {
  const auto long_axes = [](const Axes& axes) {
    Axes kept;
    std::ranges::copy_if(axes, std::back_inserter(kept), [](Axis axis) { return axis.size != 1; });
    return kept;
  };
  return type_.bytes == other.type_.bytes && long_axes(axes_) == long_axes(other.axes_);
}

std::optional<ByteOffsets> Elements::Overlap(const Elements& other) const {
  const std::byte* const low = std::max(begin(), other.begin());
  const std::byte* const high = std::min(end(), other.end());
  if (low >= high) return std::nullopt;
  if (dense() && other.dense()) return ByteOffsets{low - data_, high - data_};

  // Interleaved tensors, such as two columns, may share no byte. A bit stands for the largest unit
  // at whose multiples every run starts and ends.
  ptrdiff_t unit = data_ - other.data_;
  for (const Elements* each : {this, &other}) {
    unit = std::gcd(unit, static_cast<ptrdiff_t>(each->type_.bytes));
    for (const Axis axis : each->outer_) unit = std::gcd(unit, axis.stride);
  }
  std::vector<bool> taken((high - low) / unit);
  const auto clip = [&](const std::byte* at) {
    return taken.begin() + (std::clamp(at, low, high) - low) / unit;
  };
  other.ForEachRun(
      [&](const std::byte* run, size_t bytes) { std::fill(clip(run), clip(run + bytes), true); });
  std::optional<ByteOffsets> common;
  ForEachRun([&](const std::byte* run, size_t bytes) {
    for (auto bit = clip(run), last = clip(run + bytes); bit != last; ++bit) {
      const ptrdiff_t at = low - data_ + (bit - taken.begin()) * unit;
      if (*bit) Widen(common, {at, at + unit});
    }
  });
  return common;
}

std::optional<ByteOffsets> Elements::OverlapWithItself() const {
  if (bytes_ == 0) return std::nullopt;
  const auto repeats = [](Axis axis) { return axis.size > 1 && axis.stride == 0; };
  if (std::ranges::any_of(axes_, repeats)) return extent_;
  const auto run = static_cast<ptrdiff_t>(run_bytes_);
  ptrdiff_t inner = run;
  const bool is_nested = std::all_of(outer_.rbegin(), outer_.rend(), [&](Axis axis) {
    return axis.stride >= std::exchange(inner, inner + (axis.size - 1) * axis.stride);
  });
  if (is_nested) return std::nullopt;

  // Axes may also interleave without meeting.
  std::vector<ptrdiff_t> starts;
  ForEachRun([&](const std::byte* at, size_t) { starts.push_back(at - data_); });
  std::ranges::sort(starts);
  std::optional<ByteOffsets> shared;
  for (size_t i = 1; i < starts.size(); ++i) {
    if (starts[i] < starts[i - 1] + run) Widen(shared, {starts[i], starts[i - 1] + run});
  }
  return shared;
}

void Elements::ForEachRun(RunVisitor visit) const {
  if (bytes_ > 0) ForEachRun(begin(), 0, visit);
}

void Elements::ForEachRun(const std::byte* from, size_t axis, RunVisitor visit) const {
  if (axis == outer_.size()) return visit(from, run_bytes_);
  for (int64_t i = 0; i < outer_[axis].size; ++i) {
    ForEachRun(from + i * outer_[axis].stride, axis + 1, visit);
  }
}

std::string Elements::Name() const {
  std::string name = std::string(type_.name) + '[';
  for (size_t i = 0; i < axes_.size(); ++i) {
    name += i > 0 ? ", " : "";
    name += std::to_string(axes_[i].size);
  }
  return name + ']';
}

}  // namespace aliquot::python
