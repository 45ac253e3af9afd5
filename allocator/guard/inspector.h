// A guard's table of blocks, for checkers that also see what is done with them.
#pragma once

#include <optional>
#include <string>

#include "aliquot/allocator/guard/guard_allocator.h"
#include "allocator/guard/fill.h"

namespace aliquot::internal {

// Thread-safe. An `address` is any within a block that is live or in quarantine, and others are
// passed over. The guard must outlive it.
class GuardInspector {
 public:
  // What a block holds, from the best to the worst. The guard sets kUnknown and kFreed.
  enum class Contents : uint8_t { kWritten, kUnknown, kUnwritten, kFreed };

  struct Found {
    const std::byte* data;
    size_t bytes;
    Contents contents;
  };

  explicit GuardInspector(GuardAllocator& guard) : state_(*guard.state_) {}

  std::optional<Found> Find(const void* address) const;
  std::string OriginOf(const void* address) const;
  void Mark(const void* address, Contents contents) const;  // A freed block stays so.

  void Verify(const void* address) const;  // As the guard's, for one block.
  void EmptyQuarantine() const;
  Fill fresh_fill() const;
  void SetFreshFill(Fill fill) const;

 private:
  GuardAllocator::State& state_;
};

}  // namespace aliquot::internal
