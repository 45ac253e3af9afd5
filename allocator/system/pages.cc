#include "allocator/system/pages.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "aliquot/allocator/allocator.h"

namespace aliquot::internal {
namespace {

constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

size_t BytesToAlign(const void* address, size_t alignment) {
  return -reinterpret_cast<uintptr_t>(address) & (alignment - 1);
}

void* MapAligned(size_t bytes, size_t alignment, int protection) {
  if (bytes > kMaxBlockBytes || alignment > kMaxBlockBytes) return nullptr;
  const size_t slack = alignment - std::min(alignment, SystemPageBytes());
  void* mapping = mmap(nullptr, bytes + slack, protection, kPrivate, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const size_t before = BytesToAlign(mapping, alignment);
  std::byte* pages = static_cast<std::byte*>(mapping) + before;
  UnmapPages(mapping, before);
  UnmapPages(pages + bytes, slack - before);
  return pages;
}

bool IsLimited(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

}  // namespace

size_t SystemPageBytes() {
  static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

bool AddressSpaceIsLimited() { return IsLimited(RLIMIT_AS) || IsLimited(RLIMIT_DATA); }

void* ReservePages(size_t bytes, size_t alignment) {
  return MapAligned(bytes, alignment, PROT_NONE);
}

bool CommitPages(void* pages, size_t bytes) { return mprotect(pages, bytes, kReadWrite) == 0; }

void* MapPages(size_t bytes, size_t alignment) {
  if (bytes < kHugePageBytes) return MapAligned(bytes, alignment, kReadWrite);
  void* pages = MapAligned(bytes, std::max(alignment, kHugePageBytes), kReadWrite);
  if (pages != nullptr) AdviseHugePages(pages, bytes);
  return pages;
}

void UnmapPages(void* pages, size_t bytes) {
  if (bytes > 0) munmap(pages, bytes);
}

void AdviseHugePages(void* pages, size_t bytes, bool wanted) {
  madvise(pages, bytes, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void PurgePages(void* pages, size_t bytes) { madvise(pages, bytes, MADV_DONTNEED); }

bool MovePages(void* from, void* to, size_t bytes) {
  // Leaving `from` mapped keeps another thread's mmap from landing there.
  if (mremap(from, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to) == to) {
    return true;
  }
  // The kernel may have unmapped `to` before it gave up.
  void* repair = mmap(to, bytes, kReadWrite, kPrivate | MAP_FIXED_NOREPLACE, -1, 0);
  if (repair != MAP_FAILED && repair != to) UnmapPages(repair, bytes);
  return false;
}

void ZeroLazily(void* block, size_t bytes) {
  auto* next = static_cast<std::byte*>(block);
  std::byte* const end = next + bytes;
  const size_t head = std::min(bytes, BytesToAlign(next, kHugePageBytes));
  std::memset(next, 0, head);
  for (next += head; static_cast<size_t>(end - next) >= kHugePageBytes; next += kHugePageBytes) {
    std::array<unsigned char, kHugePageBytes / 4096> pages;
    const bool resident =
        mincore(next, kHugePageBytes, pages.data()) == 0 &&
        std::all_of(pages.data(), pages.data() + kHugePageBytes / SystemPageBytes(),
                    [](unsigned char page) { return (page & 1) != 0; });
    if (resident || madvise(next, kHugePageBytes, MADV_DONTNEED) != 0) {
      std::memset(next, 0, kHugePageBytes);
    }
  }
  std::memset(next, 0, end - next);
}

}  // namespace aliquot::internal
