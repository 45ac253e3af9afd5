// Keeps a second copy of memory, to tell which bytes changed behind its back.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "aliquot/allocator/allocator.h"
#include "allocator/guard/fill.h"

namespace aliquot::internal {

using Bytes = std::span<const std::byte>;

// For one thread. Its blocks have margins, which are watched with them, and hold `margin_fill`.
// The blocks themselves start out as `fill`.
class ShadowMemory final : public Allocator {
 public:
  // `on_damage` hears of bytes that differ from their copy, which are then restored.
  ShadowMemory(Allocator& upstream, Fill fill, Fill margin_fill,
               std::function<void(Bytes)> on_damage)
      : upstream_(upstream),
        fill_(fill),
        margin_fill_(margin_fill),
        on_damage_(std::move(on_damage)) {}

  void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;  // Compares it first.

  // Watches the part of someone else's memory that is not watched yet. It must outlive this.
  void Watch(Bytes bytes);

  // In between, new blocks may be written, though not their margins.
  void BeginTrust() { trusted_.emplace(); }
  void EndTrust();

  // All of these pass over bytes that are not watched.
  void Refill(Bytes bytes);
  void Accept(Bytes bytes);  // As they are now.
  void Compare(Bytes bytes);
  void CompareAll();

 private:
  void Restore(std::byte* data, const std::byte* copy, size_t bytes);
  template <typename Visit>
  void ForEachWatched(Bytes bytes, Visit visit);

  Allocator& upstream_;
  const Fill fill_;
  const Fill margin_fill_;
  const std::function<void(Bytes)> on_damage_;
  std::map<const std::byte*, std::vector<std::byte>> copies_;
  std::optional<std::map<const void*, size_t>> trusted_;
};

}  // namespace aliquot::internal
