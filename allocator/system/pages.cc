#include "allocator/system/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <tuple>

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

size_t SoftLimitOn(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur
                                                                             : SIZE_MAX;
}

bool SaysResident(const void* address) {
  const uintptr_t page = reinterpret_cast<uintptr_t>(address) & -SystemPageBytes();
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(page), 1, &state) != 0 || (state & 1) != 0;
}

// Where that fails, as at the limit on mappings, the old pages stay.
void MapAnew(void* pages, size_t bytes, int protection) {
  std::ignore = mmap(pages, bytes, protection, kPrivate | MAP_FIXED, -1, 0);
}

}  // namespace

size_t SystemPageBytes() {
  static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

bool AddressSpaceIsLimited() { return AddressSpaceLimit() != SIZE_MAX; }

size_t AddressSpaceLimit() { return std::min(SoftLimitOn(RLIMIT_AS), SoftLimitOn(RLIMIT_DATA)); }

void* ReservePages(size_t bytes, size_t alignment) {
  return MapAligned(bytes, alignment, PROT_NONE);
}

bool CommitPages(void* pages, size_t bytes) { return mprotect(pages, bytes, kReadWrite) == 0; }

void DecommitPages(void* pages, size_t bytes) {
  // mprotect would leave the charge.
  MapAnew(pages, bytes, PROT_NONE);
  AdviseHugePages(pages, bytes, false);
}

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

void PurgePages(void* pages, size_t bytes) {
  // It fails for pages that someone has locked.
  if (madvise(pages, bytes, MADV_DONTNEED) == 0) return;
  MapAnew(pages, bytes, kReadWrite);
}

void OfferPages(void* pages, size_t bytes) { madvise(pages, bytes, MADV_FREE); }

void ReclaimOfferedPages(void* pages, size_t bytes) { madvise(pages, bytes, MADV_PAGEOUT); }

void RenewAsHugePages(void* pages, size_t bytes) {
  PurgePages(pages, bytes);
  // Before Linux 6.14 a purge leaves a table of small pages in the huge page's way.
  MapAnew(pages, bytes, kReadWrite);
  AdviseHugePages(pages, bytes);
}

std::optional<bool> IsResident(const void* address) {
  static const bool can_tell = [] {
    void* untouched = ReservePages(SystemPageBytes(), 1);
    if (untouched == nullptr) return false;
    const bool right = !SaysResident(untouched);
    UnmapPages(untouched, SystemPageBytes());
    return right;
  }();
  return can_tell ? std::optional(SaysResident(address)) : std::nullopt;
}

size_t ProcessResidentBytes() {
  const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  std::array<char, 64> text;
  const char* const begin = text.data();
  const char* const end = begin + std::max<ssize_t>(read(file, text.data(), text.size()), 0);
  close(file);
  size_t pages = 0;  // The second number.
  if (const char* space = std::find(begin, end, ' '); space != end) {
    std::from_chars(space + 1, end, pages);
  }
  return pages * SystemPageBytes();
}

bool MovePages(void* from, void* to, size_t bytes) {
  // Leaving `from` mapped keeps another thread's mmap from landing there.
  constexpr long kFlags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
  // Not through the C library, where UCX's hook loses the last argument.
  if (syscall(SYS_mremap, from, bytes, bytes, kFlags, to) != -1) return true;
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
        IsResident(next).value_or(false) && mincore(next, kHugePageBytes, pages.data()) == 0 &&
        std::all_of(pages.data(), pages.data() + kHugePageBytes / SystemPageBytes(),
                    [](unsigned char page) { return (page & 1) != 0; });
    if (resident || madvise(next, kHugePageBytes, MADV_DONTNEED) != 0) {
      std::memset(next, 0, kHugePageBytes);
    }
  }
  std::memset(next, 0, end - next);
}

}  // namespace aliquot::internal
