#include "allocator/arena/size_map.h"

namespace aliquot::internal {
namespace {

size_t SizeEntriesBytes(Space space) {
  if (space == Space::kTiny) return kHugePageBytes / kTinyAlignment;
  if (space == Space::kSmall) return kHugePageBytes / kAlignment * sizeof(uint16_t);
  return SystemPageBytes();
}

}  // namespace

static_assert(kTinyBytes - 1 <= UINT8_MAX && kSmallBytes - 1 <= UINT16_MAX);

constinit std::array<std::atomic<SizeMap::Leaf*>, 2 * SizeMap::kFanOut> SizeMap::root{};

bool SizeMap::Adopt(uintptr_t address, ArenaCore& arena, Space space) {
  if (Find(reinterpret_cast<void*>(address)) != nullptr) return true;
  const uintptr_t page = address / kHugePageBytes;
  if (page / kFanOut >= root.size()) return false;
  std::atomic<Leaf*>& branch = root[page / kFanOut];
  if (branch == nullptr) {
    auto* leaves = static_cast<Leaf*>(MapPages(kFanOut * sizeof(Leaf), 1));
    if (leaves == nullptr) return false;
    Leaf* none = nullptr;  // Another arena may be here too.
    if (!branch.compare_exchange_strong(none, leaves)) UnmapPages(leaves, kFanOut * sizeof(Leaf));
  }
  Leaf& leaf = branch.load()[page % kFanOut];
  leaf.entries_ = MapPages(SizeEntriesBytes(space), 1);
  if (leaf.entries_ == nullptr) return false;
  leaf.space_ = space;
  leaf.arena_ = &arena;
  return true;
}

void SizeMap::Forget(AddressRange pages) {
  for (; !pages.empty(); pages.begin += kHugePageBytes) {
    if (Leaf* leaf = Find(pages.data())) {
      leaf->arena_ = nullptr;
      UnmapPages(leaf->entries_, SizeEntriesBytes(leaf->space_));
    }
  }
}

}  // namespace aliquot::internal
