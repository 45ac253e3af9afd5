#include "ops/collective/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {

SharedMemory SharedMemory::Create(size_t bytes) {
  std::random_device random;
  std::string name = Text("/aliquot-", getpid(), "-", random(), "-", random());
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  if (file < 0) return {};
  const bool sized = ftruncate(file, static_cast<off_t>(bytes)) == 0;
  close(file);
  SharedMemory memory = sized ? Open(name, bytes) : SharedMemory();
  memory.name_ = std::move(name);
  if (memory.bytes_.empty()) memory.Unlink();
  return memory;
}

SharedMemory SharedMemory::Open(const std::string& name, size_t bytes) {
  SharedMemory memory;
  const int file = shm_open(name.c_str(), O_RDWR, 0);
  if (file < 0) return memory;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (data != MAP_FAILED) memory.bytes_ = {static_cast<std::byte*>(data), bytes};
  return memory;
}

SharedMemory::~SharedMemory() {
  Unlink();
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void SharedMemory::Unlink() {
  if (!name_.empty()) shm_unlink(std::exchange(name_, {}).c_str());
}

}  // namespace aliquot::internal
