// Memory like a GPU's: the host faults if it touches it, and work on it is done later, in order.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <functional>
#include <vector>

#include "aliquot/scoped/tensor.h"

namespace aliquot {

// One file is mapped twice. Blocks have addresses in the mapping that bars all access, and the
// "device" works on the other. They start as 0xFF, and are never reused. For one thread.
class FakeDevice final : public Allocator {
 public:
  FakeDevice() {
    const int file = memfd_create("device", MFD_CLOEXEC);
    if (ftruncate(file, kBytes) != 0) throw std::bad_alloc();
    barred_ = static_cast<std::byte*>(mmap(nullptr, kBytes, PROT_NONE, MAP_SHARED, file, 0));
    open_ =
        static_cast<std::byte*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
  }
  ~FakeDevice() override {
    munmap(barred_, kBytes);
    munmap(open_, kBytes);
  }

  void* Allocate(size_t bytes, size_t alignment) override {
    const size_t begin = RoundUp(used_, alignment);
    if (begin + bytes > kBytes) return nullptr;
    used_ = begin + bytes;
    std::memset(open_ + begin, 0xFF, bytes);
    return barred_ + begin;
  }
  void Deallocate(void* /*block*/, size_t /*bytes*/, size_t /*alignment*/) override {}
  DeviceAccess* device_access() const override { return &stream_; }

  // Queues a kernel that sets every element of a float32 tensor.
  void Launch(Tensor& tensor, float value) {
    stream_.queue.emplace_back([data = Reach(tensor.data<float>()), count = tensor.elements(),
                                value] { std::fill_n(data, count, value); });
  }

  // How often the host has waited for the device.
  int waits() const { return stream_.waits; }

 private:
  static constexpr size_t kBytes = size_t{16} << 20;

  struct Stream final : DeviceAccess {
    explicit Stream(FakeDevice& device) : device(device) {}

    void Copy(void* to, const void* from, size_t bytes) override {
      queue.emplace_back([=, this] { std::memcpy(device.Reach(to), device.Reach(from), bytes); });
      if (device.Owns(to) && device.Owns(from)) return;
      ++waits;
      for (const auto& work : std::exchange(queue, {})) work();
    }
    void Fill(void* to, uint8_t value, size_t bytes) override {
      queue.emplace_back([=, this] { std::memset(device.Reach(to), value, bytes); });
    }

    FakeDevice& device;
    std::vector<std::function<void()>> queue;
    int waits = 0;
  };

  static uintptr_t Number(const void* address) { return reinterpret_cast<uintptr_t>(address); }
  bool Owns(const void* address) const { return Number(address) - Number(barred_) < kBytes; }

  // Other addresses stay as they are, so another device's still fault.
  template <typename T>
  T* Reach(T* address) const {
    if (!Owns(address)) return address;
    return reinterpret_cast<T*>(open_ + (Number(address) - Number(barred_)));
  }

  std::byte* barred_ = nullptr;
  std::byte* open_ = nullptr;
  size_t used_ = 0;
  mutable Stream stream_{*this};
};

}  // namespace aliquot
