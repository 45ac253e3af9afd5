// Memory that the processes of one host map by its name.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>

namespace aliquot::internal {

// Empty if the system refused it. Only the pages that are touched take memory. The mapping lasts
// as long as the object, but the name only until Unlink.
class SharedMemory {
 public:
  // Under a new name.
  static SharedMemory Create(size_t bytes);
  static SharedMemory Open(const std::string& name, size_t bytes);

  SharedMemory() = default;
  SharedMemory& operator=(SharedMemory other) noexcept {
    std::swap(bytes_, other.bytes_);
    name_.swap(other.name_);
    return *this;
  }
  SharedMemory(SharedMemory&& other) noexcept
      : bytes_(std::exchange(other.bytes_, {})), name_(std::exchange(other.name_, {})) {}
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }
  // Empty but in the process that created it.
  const std::string& name() const { return name_; }
  void Unlink();

 private:
  std::span<std::byte> bytes_;
  std::string name_;
};

}  // namespace aliquot::internal
