#include "aliquot/scoped/growing_scope.h"

#include <atomic>
#include <map>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "scoped/planned_scopes.h"

namespace aliquot {

namespace {

// The pages of a reservation that may be resident, in the pieces in which the meter counts them.
// They go with the last tensor on them.
class UsedPages {
 public:
  UsedPages(std::byte* first, size_t reserved, GrowingScope::Meter meter)
      : first_(first), reserved_(reserved), meter_(meter) {}
  ~UsedPages() {
    pieces_.clear();
    internal::UnmapPages(first_, reserved_);
  }
  UsedPages(const UsedPages&) = delete;
  UsedPages& operator=(const UsedPages&) = delete;

  std::pair<int64_t, int64_t> range() {
    const internal::Lock lock(mutex_);
    return {begin_, end_};
  }

  // False if the meter refuses.
  bool ExtendTo(int64_t end) {
    const internal::Lock lock(mutex_);
    if (end > end_ && !Count(end_, end)) return false;
    end_ = std::max(end_, end);
    return true;
  }

  void ShrinkTo(int64_t begin, int64_t end) {
    const internal::Lock lock(mutex_);
    begin_ = std::max(begin_, begin);
    end_ = std::max(begin_, std::min(end_, end));
    while (!pieces_.empty() && pieces_.begin()->first < begin_) Cut(pieces_.begin());
    while (!pieces_.empty() && pieces_.rbegin()->second.end > end_) Cut(std::prev(pieces_.end()));
  }

 private:
  struct Piece {
    int64_t end;
    std::shared_ptr<const void> charge;
  };
  using Pieces = std::map<int64_t, Piece>;

  bool Count(int64_t begin, int64_t end) ALIQUOT_REQUIRES(mutex_) {
    if (meter_ == nullptr || begin >= end) return true;
    std::shared_ptr<const void> charge = meter_(first_ + begin, end - begin);
    return charge && pieces_.emplace(begin, Piece{end, std::move(charge)}).second;
  }

  void Cut(Pieces::iterator piece) ALIQUOT_REQUIRES(mutex_) {
    const int64_t begin = std::max(piece->first, begin_), end = std::min(piece->second.end, end_);
    pieces_.erase(piece);
    Count(begin, end);
  }

  std::byte* const first_;
  const size_t reserved_;
  const GrowingScope::Meter meter_;
  internal::Mutex mutex_;
  int64_t begin_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  int64_t end_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  Pieces pieces_ ALIQUOT_GUARDED_BY(mutex_);
};

int64_t WholePages(int64_t bytes) { return RoundUp<int64_t>(bytes, internal::SystemPageBytes()); }

absl::Status CannotGrowTo(size_t bytes) {
  return absl::ResourceExhaustedError(Text("out of memory: cannot grow to ", bytes, " bytes"));
}

}  // namespace

// What the copies of a scope share. Only the storage's live tensors say who may write where.
struct GrowingScope::Reservation {
  static constexpr int64_t kCommitStep = int64_t{256} << 10;

  // The first of the sizes that the system grants; null if none.
  static std::shared_ptr<Reservation> Make(std::initializer_list<size_t> sizes, Meter meter) {
    for (size_t bytes : sizes) {
      bytes = RoundUp(std::min<size_t>(bytes, kMaxTensorBytes), internal::SystemPageBytes());
      void* const pages = internal::ReservePages(bytes, internal::SystemPageBytes());
      if (pages == nullptr) continue;
      auto made = std::make_shared<Reservation>();
      made->used = std::make_shared<UsedPages>(static_cast<std::byte*>(pages), bytes, meter);
      // A huge page would cost 2 MiB for the first row.
      internal::AdviseHugePages(pages, bytes, /*wanted=*/false);
      made->storage = internal::Storage::Adopt(internal::Storage::BorrowTensor(
          DType::kUint8, {static_cast<int64_t>(bytes)}, bytes, pages, made->used));
      return made;
    }
    return nullptr;
  }

  int64_t size() const { return static_cast<int64_t>(storage->bytes()); }

  // Makes the bytes up to `end` usable. Racing copies at worst repeat one another's work.
  bool Use(int64_t end) {
    const int64_t from = committed;
    if (end > from) {
      const int64_t to = std::min(size(), RoundUp(end, kCommitStep));
      if (!internal::CommitPages(storage->data() + from, to - from)) return false;
      committed = to;
    }
    return used->ExtendTo(WholePages(end));
  }

  // Gives back whole pages, unless a live tensor covers any of them.
  bool Purge(int64_t begin, int64_t end) {
    if (begin >= end) return false;
    Tensor idle = storage->Claim(begin, DType::kUint8, {end - begin});
    if (idle) internal::PurgePages(idle.raw(), idle.bytes());
    return bool(idle);
  }

  std::shared_ptr<UsedPages> used;
  internal::StoragePin storage;
  std::atomic<int64_t> committed = 0;
};

absl::StatusOr<GrowingScope> GrowingScope::Create(DType dtype, Shape row_shape, size_t reservation,
                                                  Meter meter) {
  row_shape.insert(row_shape.begin(), 1);
  ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype, row_shape).status());
  row_shape[0] = 0;
  GrowingScope scope;
  scope.joined_ = internal::Storage::EmptyTensor(dtype, std::move(row_shape));
  scope.reservation_bytes_ = reservation;
  scope.meter_ = meter;
  return scope;
}

Shape GrowingScope::ShapeOf(int64_t rows) const {
  Shape shape = joined_.shape();
  shape[0] = rows;
  return shape;
}

absl::StatusOr<Tensor> GrowingScope::Extend(int64_t count) {
  ScopedAllocatorContainer step;
  return Extend(count, step, 0);
}

absl::StatusOr<Tensor> GrowingScope::Extend(int64_t count, ScopedAllocatorContainer& step,
                                            int64_t scope_id) {
  if (count < 0 || count > kMaxTensorBytes) return Invalid("cannot add ", count, " rows");
  const DType dtype = joined_.dtype();
  const Shape shape = ShapeOf(rows() + count);
  ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
  ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout,
                           ScopeLayout::Unpadded(dtype, {ShapeOf(count)}));
  if (layout.bytes() == 0) {
    if (count > 0) joined_ = internal::Storage::EmptyTensor(dtype, shape);
    return internal::Storage::EmptyTensor(dtype, ShapeOf(count));
  }
  ALIQUOT_RETURN_IF_ERROR(MakeRoom(layout.bytes()));
  ALIQUOT_RETURN_IF_ERROR(step.AddScope(scope_id, {reservation_->storage, end()}, layout));
  absl::StatusOr<Tensor> tail = step.AllocateField(scope_id + 1);
  if (absl::IsFailedPrecondition(tail.status())) {
    ALIQUOT_RETURN_IF_ERROR(Move(layout.bytes()));
    tail = reservation_->storage->Claim(end(), dtype, ShapeOf(count));
  }
  ALIQUOT_RETURN_IF_ERROR(tail.status());
  const Tensor* const parts[] = {&joined_, &*tail};
  const size_t offsets[] = {0, joined_.bytes()};
  const auto never = []() -> absl::StatusOr<Tensor> {
    return absl::InternalError("the new rows do not follow the old");
  };
  internal::OrElse or_else{/*may_share=*/true, never};
  ALIQUOT_ASSIGN_OR_RETURN(joined_, step.Concat({parts, offsets, dtype, shape}, or_else));
  GiveBackPages();
  return tail;
}

absl::Status GrowingScope::Append(const Tensor& rows) {
  if (!rows || rows.dtype() != joined_.dtype() || rows.shape().empty() ||
      rows.shape() != ShapeOf(rows.shape()[0])) {
    return Invalid("cannot append ", rows ? Text(rows.dtype(), rows.shape()) : "a null tensor",
                   " to ", joined_.dtype(), joined_.shape());
  }
  const Tensor source = rows;  // NOLINT(performance-unnecessary-copy-initialization): or `joined_`.
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tail, Extend(source.shape()[0]));
  internal::Storage::Copy(tail, 0, source, 0, source.bytes());
  return absl::OkStatus();
}

absl::Status GrowingScope::Keep(int64_t begin, int64_t end) {
  if (begin < 0 || begin > end || end > rows()) {
    return Invalid("cannot keep the rows [", begin, ", ", end, ") of ", rows());
  }
  const Shape& shape = joined_.shape();
  begin_ += begin * shape.elements(1, shape.rank()) * static_cast<int64_t>(SizeOf(joined_.dtype()));
  ALIQUOT_ASSIGN_OR_RETURN(joined_, joined_.Slice(begin, end));
  if (joined_.bytes() > 0) {
    GiveBackPages();
  } else {
    reservation_.reset();
    begin_ = 0;
  }
  return absl::OkStatus();
}

absl::Status GrowingScope::MakeRoom(size_t bytes) {
  const int64_t new_end = end() + static_cast<int64_t>(bytes);
  if (!reservation_ || new_end > reservation_->size()) return Move(bytes);
  return reservation_->Use(new_end) ? absl::OkStatus() : CannotGrowTo(joined_.bytes() + bytes);
}

// To a new reservation, with room for `bytes` more. The rows keep their places within pages, so
// that whole pages can be handed over where nobody else sees them.
absl::Status GrowingScope::Move(size_t bytes) {
  constexpr size_t kLeastGrowth = 16;
  const size_t page = internal::SystemPageBytes();
  const size_t held = joined_.bytes();
  const size_t begin = begin_ % page;
  const size_t needed = begin + held + bytes;
  const size_t ample = needed <= reservation_bytes_ ? reservation_bytes_ : kLeastGrowth * needed;
  std::shared_ptr<Reservation> next = Reservation::Make(
      {internal::AddressSpaceIsLimited() ? 2 * needed : ample, 2 * needed, needed + needed / 8},
      meter_);
  if (!next || needed > next->storage->bytes() || !next->Use(static_cast<int64_t>(needed))) {
    return CannotGrowTo(needed);
  }
  Tensor moved =
      next->storage->Claim(static_cast<int64_t>(begin), joined_.dtype(), joined_.shape());
  size_t head = std::min(held, RoundUp(begin, page) - begin);
  size_t middle = (held - head) / page * page;
  if (middle == 0 || !joined_.IsExclusive() ||
      !internal::MovePages(joined_.raw() + head, moved.raw() + head, middle)) {
    head = middle = 0;
  }
  internal::Storage::Copy(moved, 0, joined_, 0, head);
  internal::Storage::Copy(moved, head + middle, joined_, head + middle, held - head - middle);
  copied_bytes_ += held - middle;
  joined_ = std::move(moved);
  reservation_ = std::move(next);
  begin_ = static_cast<int64_t>(begin);
  return absl::OkStatus();
}

void GrowingScope::GiveBackPages() {
  const auto page = static_cast<int64_t>(internal::SystemPageBytes());
  Reservation& all = *reservation_;
  const int64_t first = begin_ / page * page;
  const auto [used_begin, used_end] = all.used->range();
  if (all.Purge(used_begin, first)) all.used->ShrinkTo(first, all.size());
  if (all.Purge(WholePages(end()), used_end)) all.used->ShrinkTo(0, WholePages(end()));
}

}  // namespace aliquot
