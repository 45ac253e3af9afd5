#include "safety/shadow_memory.h"

#include <algorithm>
#include <cstring>

#include "allocator/guard/poison.h"

namespace aliquot::internal {
namespace {

size_t MarginFor(size_t alignment) { return RoundUp<size_t>(1024, alignment); }

}  // namespace

void* ShadowMemory::Allocate(size_t bytes, size_t alignment) {
  const size_t margin = MarginFor(alignment);
  const size_t total = bytes + 2 * margin;
  auto* start = static_cast<std::byte*>(upstream_.Allocate(total, alignment));
  if (start == nullptr) return nullptr;
  try {
    Paint(margin_fill_, start, margin);
    Paint(fill_, start + margin, bytes);
    Paint(margin_fill_, start + margin + bytes, margin);
    if (trusted_) trusted_->emplace(start + margin, bytes);
    copies_.emplace(start, std::vector(start, start + total));
  } catch (const std::bad_alloc&) {
    upstream_.Deallocate(start, total, alignment);
    return nullptr;
  }
  return start + margin;
}

void ShadowMemory::Deallocate(void* block, size_t bytes, size_t alignment) {
  const size_t margin = MarginFor(alignment);
  std::byte* start = static_cast<std::byte*>(block) - margin;
  if (trusted_ && trusted_->erase(block) > 0) Accept({start + margin, bytes});
  Compare({start, bytes + 2 * margin});
  copies_.erase(start);
  upstream_.Deallocate(start, bytes + 2 * margin, alignment);
}

void ShadowMemory::EndTrust() {
  if (!trusted_) return;
  for (const auto& [block, bytes] : *trusted_)
    Accept({static_cast<const std::byte*>(block), bytes});
  trusted_.reset();
}

template <typename Visit>
void ShadowMemory::ForEachWatched(Bytes bytes, Visit visit) {
  const std::byte* const end = bytes.data() + bytes.size();
  auto block = copies_.upper_bound(bytes.data());
  if (block != copies_.begin()) --block;
  for (; block != copies_.end() && block->first < end; ++block) {
    auto& [start, copy] = *block;
    const std::byte* from = std::max(start, bytes.data());
    const std::byte* to = std::min(start + copy.size(), end);
    if (from >= to) continue;
    Reveal(from, to - from);
    visit(const_cast<std::byte*>(from), copy.data() + (from - start), to - from);
  }
}

void ShadowMemory::Watch(Bytes bytes) {
  std::vector<Bytes> gaps;
  const std::byte* from = bytes.data();
  ForEachWatched(bytes, [&](const std::byte* data, std::byte*, size_t count) {
    gaps.emplace_back(from, data);
    from = data + count;
  });
  gaps.emplace_back(from, bytes.data() + bytes.size());
  for (const Bytes gap : gaps) {
    if (!gap.empty()) copies_.emplace(gap.data(), std::vector(gap.begin(), gap.end()));
  }
}

void ShadowMemory::Refill(Bytes bytes) {
  ForEachWatched(bytes, [this](std::byte* data, std::byte* copy, size_t count) {
    Paint(fill_, data, count);
    std::memcpy(copy, data, count);
  });
}

void ShadowMemory::Accept(Bytes bytes) {
  ForEachWatched(bytes, [](std::byte* data, std::byte* copy, size_t count) {
    std::memcpy(copy, data, count);
  });
}

void ShadowMemory::Compare(Bytes bytes) {
  ForEachWatched(bytes, [this](std::byte* data, std::byte* copy, size_t count) {
    Restore(data, copy, count);
  });
}

void ShadowMemory::CompareAll() {
  for (const auto& [start, copy] : copies_) Compare({start, copy.size()});
}

void ShadowMemory::Restore(std::byte* data, const std::byte* copy, size_t bytes) {
  if (std::memcmp(data, copy, bytes) == 0) return;
  // Changes that lie closer than the widest element count as one.
  constexpr size_t kWidestElement = 16;
  for (size_t begin = 0; begin < bytes; ++begin) {
    if (data[begin] == copy[begin]) continue;
    size_t end = begin + 1;
    for (size_t i = end; i < std::min(bytes, end + kWidestElement); ++i) {
      if (data[i] != copy[i]) end = i + 1;
    }
    on_damage_({data + begin, end - begin});
    std::memcpy(data + begin, copy + begin, end - begin);
    begin = end;
  }
}

}  // namespace aliquot::internal
