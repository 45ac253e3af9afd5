#include "aliquot/allocator/jemalloc/jemalloc_allocator.h"

#include <string>

#include <jemalloc/jemalloc.h>

#include "allocator/adaptors/counters.h"
#include "allocator/system/pages.h"

namespace aliquot {
namespace {

template <typename T>
T Read(const std::string& name) {
  T value{};
  size_t size = sizeof(T);
  mallctl(name.c_str(), static_cast<void*>(&value), &size, nullptr, 0);
  return value;
}

template <typename T>
bool Write(const std::string& name, T value) {
  return mallctl(name.c_str(), nullptr, nullptr, static_cast<void*>(&value), sizeof(T)) == 0;
}

extent_hooks_t* DefaultHooks() {
  static auto* const hooks = Read<extent_hooks_t*>("arena.0.extent_hooks");
  return hooks;
}

// jemalloc's own hooks, but new address space asks for huge pages.
extent_hooks_t* HugePageHooks() {
  static extent_hooks_t hooks = [] {
    extent_hooks_t changed = *DefaultHooks();
    changed.alloc = [](extent_hooks_t*, void* address, size_t bytes, size_t alignment, bool* zero,
                       bool* commit, unsigned arena) {
      extent_hooks_t* plain = DefaultHooks();
      void* pages = plain->alloc(plain, address, bytes, alignment, zero, commit, arena);
      if (pages != nullptr) internal::AdviseHugePages(pages, bytes);
      return pages;
    };
    changed.commit = [](extent_hooks_t*, void* address, size_t bytes, size_t offset, size_t length,
                        unsigned arena) {
      extent_hooks_t* plain = DefaultHooks();
      const bool failed = plain->commit(plain, address, bytes, offset, length, arena);
      if (!failed) internal::AdviseHugePages(static_cast<char*>(address) + offset, length);
      return failed;
    };
    return changed;
  }();
  return &hooks;
}

class JemallocAllocator final : public Allocator {
 public:
  explicit JemallocAllocator(unsigned arena)
      : arena_(arena), prefix_("arena." + std::to_string(arena) + ".") {}
  ~JemallocAllocator() override { Call("destroy"); }

  bool KeepPages() {
    return Write<ssize_t>(prefix_ + "dirty_decay_ms", -1) &&
           Write<ssize_t>(prefix_ + "muzzy_decay_ms", -1) &&
           Write(prefix_ + "extent_hooks", HugePageHooks());
  }

  void* Allocate(size_t bytes, size_t alignment) override {
    return counters_.Allocate(bytes, internal::kMaxBlockBytes, [&] {
      return mallocx(std::max<size_t>(bytes, 1), Flags(alignment));
    });
  }

  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    sdallocx(block, std::max<size_t>(bytes, 1), Flags(alignment));
    counters_.Release(bytes);
  }

  AllocatorStats Stats() const override {
    AllocatorStats stats = counters_.Stats();
    stats.held_bytes = HeldBytes();
    stats.peak_held_bytes = peak_held_bytes_;
    return stats;
  }

  size_t Trim() override {
    const size_t before = HeldBytes();
    Call("purge");
    return before - std::min(before, HeldBytes());
  }

 private:
  // A thread cache would mix these blocks with those of malloc.
  int Flags(size_t alignment) const {
    return MALLOCX_ARENA(arena_) | MALLOCX_TCACHE_NONE | MALLOCX_ALIGN(alignment);
  }

  void Call(const char* action) {
    mallctl((prefix_ + action).c_str(), nullptr, nullptr, nullptr, 0);
  }

  // Only Trim lowers this, and it looks first, so no peak is missed.
  size_t HeldBytes() const {
    Write<uint64_t>("epoch", 1);
    const std::string stats = "stats.arenas." + std::to_string(arena_);
    const size_t pages = Read<size_t>(stats + ".pactive") + Read<size_t>(stats + ".pdirty");
    const size_t bytes = pages * Read<size_t>("arenas.page");
    internal::RaiseTo(peak_held_bytes_, bytes);
    return bytes;
  }

  unsigned arena_;
  std::string prefix_;
  internal::Counters counters_;
  mutable std::atomic<size_t> peak_held_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Allocator>> MakeJemallocAllocator() {
  // Arena 0 exists already, so it stands for failure.
  const auto arena = Read<unsigned>("arenas.create");
  if (arena == 0) return absl::ResourceExhaustedError("jemalloc cannot make another arena");
  auto allocator = std::make_unique<JemallocAllocator>(arena);
  if (!allocator->KeepPages()) return absl::InternalError("jemalloc refused the arena's settings");
  return allocator;
}

}  // namespace aliquot
