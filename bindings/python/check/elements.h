// Where the elements of a strided tensor or array lie.
#pragma once

#include <optional>
#include <span>
#include <string>

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include "python/aliquot/_torch/check_table.h"

namespace aliquot::python {

// Bytes counted from a tensor's first element.
struct ByteOffsets {
  ptrdiff_t begin = 0;
  ptrdiff_t end = 0;
};

// Grows `range` to take in `more`.
void Widen(std::optional<ByteOffsets>& range, ByteOffsets more);

// It owns nothing, and reads no memory.
class Elements {
 public:
  struct Axis {
    int64_t size;
    int64_t stride;  // In bytes.
    bool operator==(const Axis&) const = default;
  };

  // `strides` count units of `stride_bytes`.
  Elements(const std::byte* data, ElementType type, std::span<const int64_t> sizes,
           std::span<const int64_t> strides, int64_t stride_bytes);

  const std::byte* data() const { return data_; }
  const ElementType& type() const { return type_; }
  std::span<const Axis> axes() const { return axes_; }
  // An element that is broadcast counts once.
  size_t bytes() const { return bytes_; }
  // From the lowest byte to past the highest.
  const std::byte* begin() const { return data_ + extent_.begin; }
  const std::byte* end() const { return data_ + extent_.end; }
  bool dense() const { return outer_.empty(); }
  bool in_order() const;  // The last axis runs fastest, and the first slowest.

  // The same layout at another address.
  Elements At(const std::byte* data) const;

  // Whether each index lies equally far from the first element in both. Axes of size 1 do not
  // count.
  bool HasLayoutOf(const Elements& other) const;

  // The bytes of this from the first to the last that are also those of `other`.
  std::optional<ByteOffsets> Overlap(const Elements& other) const;

  // The bytes from the first to the last to which more than one index leads.
  std::optional<ByteOffsets> OverlapWithItself() const;

  // Visits the runs of adjacent elements, in rising order unless the tensor overlaps itself.
  using RunVisitor = absl::FunctionRef<void(const std::byte* run, size_t bytes)>;
  void ForEachRun(RunVisitor visit) const;

  // Such as "float32[2, 3]".
  std::string Name() const;

 private:
  using Axes = absl::InlinedVector<Axis, 5>;

  void ForEachRun(const std::byte* from, size_t axis, RunVisitor visit) const;

  const std::byte* data_;
  ElementType type_;
  Axes axes_;
  Axes outer_;  // Those that lead from run to run, the longest stride first.
  size_t run_bytes_;
  size_t bytes_;
  ByteOffsets extent_;
};

}  // namespace aliquot::python
