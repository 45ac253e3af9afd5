#include "runtime/state/past.h"

#include <algorithm>
#include <cstring>

#include "aliquot/allocator/status.h"
#include "scoped/planned_scopes.h"

namespace aliquot::internal {
namespace {

// Short rows get this many bytes a block, since each block has some hundred of its own.
constexpr size_t kSmallBlockBytes = size_t{4} << 10;
constexpr size_t kLeastCompactedBytes = size_t{64} << 10;

void Compact(Past::Run& run, Allocator& allocator) {
  const size_t bytes = run.block->bytes();
  if (run.block.use_count() > 1 || bytes < kLeastCompactedBytes || bytes < 2 * run.rows.bytes() ||
      bytes / (run.rows.bytes() / run.count()) <= Past::kRowsTogether) {
    return;
  }
  absl::StatusOr<StoragePin> block = Storage::Allocate(run.rows.bytes(), allocator);
  if (!block.ok()) return;
  Tensor rows = (*block)->Claim(0, run.rows.dtype(), run.rows.shape());
  std::memcpy(rows.raw(), run.rows.raw(), rows.bytes());
  run.rows = std::move(rows);
  run.block = *std::move(block);
}

}  // namespace

Past::Rows Past::At(int64_t row, int64_t sequence) const {
  const Run& run = *std::prev(std::ranges::upper_bound(runs_, dropped_ + row, {}, &Run::first));
  const Shape& shape = run.rows.shape();
  const int64_t skipped = dropped_ + row - run.first;
  const int64_t stride = shape.elements(1, shape.rank());
  const int64_t source = run.sources.empty() ? sequence : run.sources[sequence];
  const int64_t offset = skipped * stride + (source > 0 ? source * (stride / shape[1]) : 0);
  return {run.rows.raw() + offset * SizeOf(dtype_), run.count() - skipped, stride};
}

void Past::CopyTo(std::byte* dense) const {
  for (const Run& run : runs_) {
    if (run.sources.empty()) {
      dense = std::copy_n(run.rows.raw(), run.rows.bytes(), dense);
      continue;
    }
    const int64_t held = run.rows.shape()[1];
    const size_t bytes = RowBytes() / shape_[1];
    for (int64_t row = 0; row < run.count(); ++row) {
      for (const int32_t source : run.sources) {
        dense = std::copy_n(run.rows.raw() + (row * held + source) * bytes, bytes, dense);
      }
    }
  }
}

// The room to spare is never more than what the past holds by then.
size_t Past::BlockBytesFor(int64_t count) const {
  const int64_t end = dropped_ + rows() + count;
  const auto small = static_cast<int64_t>(kSmallBlockBytes / RowBytes());
  const int64_t spare =
      RoundUp(end, RoundUp<int64_t>(std::max<int64_t>(small, 1), kRowsTogether)) - end;
  return (count + std::min(spare, rows() + count)) * RowBytes();
}

std::optional<int64_t> Past::FreeOffsetFor(int64_t count) const {
  if (runs_.empty()) return std::nullopt;
  const Run& last = runs_.back();
  const size_t end = last.rows.raw() + last.rows.bytes() - last.block->data();
  if (end + count * RowBytes() > last.block->bytes()) return std::nullopt;
  return static_cast<int64_t>(end);
}

size_t Past::GrowthFor(int64_t count) const {
  if (count == 0 || RowBytes() == 0) return 0;
  const bool goes_on = FreeOffsetFor(count) && runs_.back().block.use_count() == 1;
  return goes_on ? 0 : BlockBytesFor(count);
}

absl::StatusOr<Past::Run> Past::Reserve(int64_t count, Allocator& allocator,
                                        ScopedAllocatorContainer& step, int64_t scope_id) const {
  Shape shape = shape_;
  shape[0] = count;
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype_, shape));
  Run run{.first = dropped_ + rows()};
  if (bytes == 0) {
    run.rows = Storage::EmptyTensor(dtype_, std::move(shape));
    return run;
  }
  if (const std::optional<int64_t> offset = FreeOffsetFor(count)) {
    run.block = runs_.back().block;
    ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout, ScopeLayout::Unpadded(dtype_, {shape}));
    ALIQUOT_RETURN_IF_ERROR(step.AddScope(scope_id, {run.block, *offset}, layout));
    absl::StatusOr<Tensor> field = step.AllocateField(scope_id + 1);
    if (field.ok()) run.rows = *std::move(field);
  }
  if (!run.rows) {
    ALIQUOT_ASSIGN_OR_RETURN(run.block, Storage::Allocate(BlockBytesFor(count), allocator));
    run.rows = run.block->Claim(0, dtype_, std::move(shape));
  }
  return run;
}

void Past::Append(Run reserved) {
  shape_[0] += reserved.count();
  if (!reserved.block) return;
  if (Run* last = runs_.empty() ? nullptr : &runs_.back();
      last != nullptr && last->block == reserved.block && last->sources.empty()) {
    const Tensor* const parts[] = {&last->rows, &reserved.rows};
    const size_t offsets[] = {0, last->rows.bytes()};
    Shape shape = shape_;
    shape[0] = last->count() + reserved.count();
    if (Tensor joined = Storage::Join(parts, offsets, dtype_, std::move(shape))) {
      last->rows = std::move(joined);
      return;
    }
  }
  runs_.push_back(std::move(reserved));
}

void Past::Keep(int64_t begin, int64_t end, Allocator& allocator) {
  if (begin == 0 && end == rows()) return;
  shape_[0] = end - begin;
  const int64_t from = dropped_ += begin, to = from + rows();
  std::erase_if(runs_, [&](const Run& run) {
    return std::max(run.first, from) >= std::min(run.first + run.count(), to);
  });
  if (runs_.empty()) return;
  for (Run* run : {&runs_.front(), &runs_.back()}) {
    const int64_t skipped = std::max<int64_t>(from - run->first, 0);
    const int64_t kept = std::min(run->count(), to - run->first);
    if (skipped == 0 && kept == run->count()) continue;
    run->rows = *run->rows.Slice(skipped, kept);
    run->first += skipped;
    Compact(*run, allocator);
  }
}

void Past::Reorder(std::span<const int64_t> indices) {
  shape_[1] = std::ssize(indices);
  for (Run& run : runs_) {
    decltype(run.sources) sources;
    bool is_own = run.rows.shape()[1] == shape_[1];
    for (const int64_t index : indices) {
      const int32_t source = run.sources.empty() ? static_cast<int32_t>(index) : run.sources[index];
      is_own &= source == std::ssize(sources);
      sources.push_back(source);
    }
    if (is_own) sources.clear();
    run.sources = std::move(sources);
  }
}

}  // namespace aliquot::internal
