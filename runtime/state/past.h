// A cache that grows: a Concat along the first axis that is never joined.
#pragma once

#include <vector>

#include <absl/container/inlined_vector.h>

#include "aliquot/runtime/attributes.h"
#include "aliquot/scoped/scoped_allocator.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// Its rows lie in counted blocks, which copies share. New rows go on in the last block unless a
// live tensor covers their place, so no row that another can see is ever written. The second axis
// is taken for the batch. One thread at a time may change a past, while others use its copies.
class Past {
 public:
  // Blocks end at multiples of this many rows, so that readers who go by as many find them in one.
  static constexpr int64_t kRowsTogether = 32;

  // Rows that lie one after another in a block.
  struct Run {
    int64_t count() const { return rows.shape()[0]; }

    Tensor rows;
    StoragePin block;
    int64_t first = 0;  // Its position, counting dropped rows.
    // For each sequence, its place on the second axis of `rows`. Empty if that is its own.
    absl::InlinedVector<int32_t, 6> sources;
  };

  // Of one sequence: the rows from some row to the end of its run.
  struct Rows {
    const std::byte* data;
    int64_t count;
    int64_t stride;  // In elements.
  };

  Past(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) { shape_[0] = 0; }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t rows() const { return shape_[0]; }
  int64_t dropped() const { return dropped_; }
  size_t bytes() const { return rows() * RowBytes(); }
  const std::vector<Run>& runs() const { return runs_; }

  Rows At(int64_t row, int64_t sequence) const;
  void CopyTo(std::byte* dense) const;

  // The most that Reserve takes from the allocator.
  size_t GrowthFor(int64_t count) const;
  // Uninitialised rows to follow the last, as the field of a scope that takes `scope_id` and the
  // next id. They are no part of the past until they are appended.
  absl::StatusOr<Run> Reserve(int64_t count, Allocator& allocator, ScopedAllocatorContainer& step,
                              int64_t scope_id) const;
  void Append(Run reserved);

  // Keeps the rows [begin, end). What is left of a large block that is mostly unused moves to a
  // smaller one, if `allocator` has room.
  void Keep(int64_t begin, int64_t end, Allocator& allocator);
  // Sequence i becomes what sequence `indices[i]` was. No row moves.
  void Reorder(std::span<const int64_t> indices);

 private:
  size_t RowBytes() const { return shape_.elements(1, shape_.rank()) * SizeOf(dtype_); }
  size_t BlockBytesFor(int64_t count) const;
  std::optional<int64_t> FreeOffsetFor(int64_t count) const;

  DType dtype_;
  Shape shape_;
  int64_t dropped_ = 0;
  std::vector<Run> runs_;  // None if a row has no bytes.
};

}  // namespace aliquot::internal
