// A concatenation along the first axis that grows in place.
//
//   GrowingScope cache = *GrowingScope::Create(DType::kFloat32, {8, 64});
//   Tensor tail = *cache.Extend(3);  // [3, 8, 64], to be written.
//   Tensor all = cache.joined();     // Every row so far, with no copy.
//   GrowingScope branch = cache;     // Shares them, and goes its own way.
#pragma once

#include <cstdint>
#include <memory>

#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot {

// It reserves addresses, and takes memory only as rows are written. Rows are added in place unless
// a live tensor covers the tail, as the rows of a longer copy do, or the reservation is used up;
// then the scope moves, and tensors that were taken from it stay as they are.
//
// One thread at a time may use a scope, and others its copies. A call that fails changes nothing.
class GrowingScope {
 public:
  // Under a limit on address space, it reserves no more than twice what it holds.
  static constexpr size_t kDefaultReservation = size_t{4} << 30;

  // Is told of pages before they are used, and refuses them by returning null. They count for as
  // long as its result is held.
  using Meter = std::shared_ptr<const void> (*)(const void* pages, size_t bytes);

  static absl::StatusOr<GrowingScope> Create(DType dtype, Shape row_shape,
                                             size_t reservation = kDefaultReservation,
                                             Meter meter = nullptr);

  // Has the shape [rows, row_shape...]. Copies of this handle may outlive the scope.
  const Tensor& joined() const { return joined_; }
  int64_t rows() const { return joined_.shape()[0]; }

  // Adds uninitialised rows, and returns them. Drop the handle once they are written. The second
  // form makes them the field of a new scope of a step, which takes `scope_id` and the next id.
  absl::StatusOr<Tensor> Extend(int64_t count);
  absl::StatusOr<Tensor> Extend(int64_t count, ScopedAllocatorContainer& step, int64_t scope_id);
  // Adds a copy of `rows`, which may be a view of this scope.
  absl::Status Append(const Tensor& rows);

  // Keeps the rows [begin, end), and gives back the pages of the others once nothing covers them.
  absl::Status Keep(int64_t begin, int64_t end);

  // The bytes of old rows that were copied when the scope, or what it was copied from, moved.
  size_t copied_bytes() const { return copied_bytes_; }

 private:
  struct Reservation;

  GrowingScope() = default;
  Shape ShapeOf(int64_t rows) const;
  int64_t end() const { return begin_ + static_cast<int64_t>(joined_.bytes()); }
  absl::Status MakeRoom(size_t bytes);
  absl::Status Move(size_t bytes);
  void GiveBackPages();

  Tensor joined_;
  std::shared_ptr<Reservation> reservation_;  // Null until there are rows.
  int64_t begin_ = 0;                         // Of `joined_`, in bytes of the reservation.
  size_t reservation_bytes_ = 0;
  Meter meter_ = nullptr;
  size_t copied_bytes_ = 0;
};

}  // namespace aliquot
