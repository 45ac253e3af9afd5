// Pages from the system. Addresses and sizes are multiples of the system's page size unless a
// function says otherwise, and every function may be called from any thread.
#pragma once

#include <cstddef>
#include <optional>

namespace aliquot::internal {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;
// Larger sizes and alignments are refused before any arithmetic on them can overflow.
inline constexpr size_t kMaxBlockBytes = size_t{1} << 47;

size_t SystemPageBytes();

// Whether address space is rationed, as by `ulimit -v`, so that none should be kept in reserve.
bool AddressSpaceIsLimited();
size_t AddressSpaceLimit();  // SIZE_MAX if there is none.

// Address space that may not be touched yet, or null.
void* ReservePages(size_t bytes, size_t alignment);

// Makes reserved pages usable, unless the system will not promise that much memory.
[[nodiscard]] bool CommitPages(void* pages, size_t bytes);

// Makes purged pages reserved again, so that the system no longer charges for them. Once committed,
// they are not huge.
void DecommitPages(void* pages, size_t bytes);

// Zeroed pages, or null. Each whole huge page in the range is backed by one if the system allows.
void* MapPages(size_t bytes, size_t alignment);

void UnmapPages(void* pages, size_t bytes);

// Asks for huge pages in the range, or for none, which takes effect as it is touched.
void AdviseHugePages(void* pages, size_t bytes, bool wanted = true);

// Gives the memory back but keeps the addresses, which then read as zeros.
void PurgePages(void* pages, size_t bytes);

// Lets ReclaimOfferedPages purge those of these pages that are not written from now on.
void OfferPages(void* pages, size_t bytes);
// Safe while other threads write to them. Where there is swap, written pages may go there.
void ReclaimOfferedPages(void* pages, size_t bytes);

// Purges whole huge pages, so that each is backed by one when it is next touched.
void RenewAsHugePages(void* pages, size_t bytes);

// Whether the page at any address has been touched, if the system can tell. gVisor cannot.
std::optional<bool> IsResident(const void* address);

// 0 if the system does not say. It allocates nothing, and is cheap enough to poll.
size_t ProcessResidentBytes();

// Moves the memory behind `from` to `to` without copying it, and leaves `from` as if purged. Both
// stay usable if it fails, as it does before Linux 5.7. Libraries that watch mappings are not told,
// so purge `from` afterwards, and `to` before.
[[nodiscard]] bool MovePages(void* from, void* to, size_t bytes);

// Clears any range of private, anonymous memory without making more than its ends resident.
void ZeroLazily(void* block, size_t bytes);

}  // namespace aliquot::internal
