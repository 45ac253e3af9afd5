#include "runtime/formats/spill.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "runtime/formats/file.h"
#include "scoped/storage.h"

namespace aliquot::internal {
namespace {

constexpr size_t kMaxUnspilledBytes = 4096;
constexpr size_t kLeastSpillMappingBytes = size_t{32} << 20;

int MakeNamelessFile(const std::string& folder) {
  std::string path = folder + "/aliquot-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(path.c_str());
  return descriptor;
}

const Spill* SpillOf(const Tensor& tensor) {
  return tensor ? dynamic_cast<const Spill*>(Storage::Of(tensor).allocator()) : nullptr;
}

}  // namespace

Spill::Handle Spill::Make(size_t memory_bytes, std::string folder) {
  return {new Spill(memory_bytes, std::move(folder)),
          [](Spill* spill) { spill->Release(/*by_handle=*/true); }};
}

Spill::~Spill() {
  for (const std::span<std::byte> mapping : mappings_) UnmapPages(mapping.data(), mapping.size());
  if (descriptor_ >= 0) close(descriptor_);
}

void* Spill::Allocate(size_t bytes, size_t alignment) {
  if (bytes > kMaxBlockBytes || alignment > SystemPageBytes()) return nullptr;
  const Lock lock(mutex_);
  void* block = nullptr;
  if (bytes > kMaxUnspilledBytes) {
    for (const std::span<std::byte> each : mappings_)
      madvise(each.data(), each.size(), MADV_DONTNEED);
  }
  if (bytes <= kMaxUnspilledBytes || memory_bytes_ + bytes <= memory_limit_) {
    block = DefaultAllocator().Allocate(bytes, alignment);
    if (block != nullptr) memory_bytes_ += bytes;
  } else {
    const absl::StatusOr<void*> in_file = AllocateInFile(RoundUp(bytes, SystemPageBytes()));
    failure_.Update(Annotate(in_file.status(), "the weights do not fit in memory while they are ",
                             "packed, nor in a file in ", folder_));
    block = in_file.value_or(nullptr);
  }
  if (block != nullptr) ++blocks_;
  return block;
}

absl::StatusOr<void*> Spill::AllocateInFile(size_t bytes) {
  if (descriptor_ < 0 && !folder_.empty()) descriptor_ = MakeNamelessFile(folder_);
  if (descriptor_ < 0) {
    // Not /tmp, which is often memory.
    const char* chosen = std::getenv("TMPDIR");
    folder_ = chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
    descriptor_ = MakeNamelessFile(folder_);
  }
  if (descriptor_ < 0) return LastSystemError();
  if (bytes > unused_bytes_) {
    const size_t size =
        RoundUp(std::max({bytes, mapped_bytes_ / 2, kLeastSpillMappingBytes}), kHugePageBytes);
    void* const pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                             static_cast<off_t>(mapped_bytes_));
    if (pages == MAP_FAILED) return LastSystemError();
    mappings_.emplace_back(static_cast<std::byte*>(pages), size);
    mapped_bytes_ += size;
    unused_bytes_ = size;
  }
  // Otherwise a full disk would show as SIGBUS.
  ALIQUOT_RETURN_IF_ERROR(ReserveInFile(descriptor_, mapped_bytes_ - unused_bytes_, bytes));
  return static_cast<void*>(
      mappings_.back().last(std::exchange(unused_bytes_, unused_bytes_ - bytes)).data());
}

void Spill::Deallocate(void* block, size_t bytes, size_t alignment) {
  {
    const Lock lock(mutex_);
    if (MappingOf(block) == nullptr) {
      DefaultAllocator().Deallocate(block, bytes, alignment);
      DefaultAllocator().Trim();  // What it would keep is outside the limit.
      memory_bytes_ -= bytes;
    } else if (has_handle_) {  // Later on, another process may share the block.
      madvise(block, RoundUp(bytes, SystemPageBytes()), MADV_REMOVE);
    }
  }
  Release(/*by_handle=*/false);
}

void Spill::Release(bool by_handle) {
  bool is_last = false;
  {
    const Lock lock(mutex_);
    has_handle_ = has_handle_ && !by_handle;
    blocks_ -= by_handle ? 0 : 1;
    is_last = !has_handle_ && blocks_ == 0;
  }
  if (is_last) delete this;
}

absl::Status Spill::failure() const {
  const Lock lock(mutex_);
  return failure_;
}

const std::span<std::byte>* Spill::MappingOf(const void* address) const {
  const auto found = std::ranges::find_if(mappings_, [&](std::span<std::byte> each) {
    return address >= each.data() && address < each.data() + each.size();
  });
  return found != mappings_.end() ? &*found : nullptr;
}

bool Spill::IsInFile(const void* address) const {
  const Lock lock(mutex_);
  return MappingOf(address) != nullptr;
}

// A fault may have mapped all of the huge page round it.
void Spill::Shed(const std::byte* start, size_t bytes) const {
  const Lock lock(mutex_);
  const std::span<std::byte>* mapping = MappingOf(start);
  if (mapping == nullptr) return;
  const auto offset = static_cast<size_t>(start - mapping->data());
  const size_t begin = offset - offset % kHugePageBytes;
  madvise(mapping->data() + begin, RoundUp(offset + bytes, kHugePageBytes) - begin, MADV_DONTNEED);
}

bool IsSpilled(const Tensor& tensor) {
  const Spill* spill = SpillOf(tensor);
  return spill != nullptr && spill->IsInFile(tensor.raw());
}

void Shed(const Tensor& tensor, size_t offset, size_t bytes) {
  if (const Spill* spill = SpillOf(tensor)) spill->Shed(tensor.raw() + offset, bytes);
}

bool ForEachSlab(const Tensor& tensor, absl::FunctionRef<bool(size_t, size_t)> visit) {
  for (size_t done = 0, bytes = 0; done < tensor.bytes(); done += bytes) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.raw() + done);
    bytes = std::min(tensor.bytes() - done, kHugePageBytes - address % kHugePageBytes);
    const bool goes_on = visit(done, bytes);
    Shed(tensor, done, bytes);
    if (!goes_on) return false;
  }
  return true;
}

}  // namespace aliquot::internal
