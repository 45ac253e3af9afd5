// The code that kernels generate for particular sizes, which belongs to a model.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <unordered_map>

#include <absl/functional/function_ref.h>

#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {

class GeneratedCode {
 public:
  virtual ~GeneratedCode() = default;
  // About what it keeps resident now. Thread-safe.
  virtual size_t bytes() const = 0;
  // What that will grow by when it first runs.
  virtual size_t ungenerated_bytes() const { return 0; }
};

// Thread-safe. Code lives while the cache or a kernel holds it.
class CodeCache {
 public:
  // Makes `cache` the calling thread's for a while, since `prepare` is not told its model.
  class Scope {
   public:
    explicit Scope(CodeCache& cache);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    double generating_ms() const { return generating_ms_; }  // Inside Generate.
    bool grew() const { return grew_; }

   private:
    friend class CodeCache;

    CodeCache& cache_;
    Scope* const outer_;
    double generating_ms_ = 0;
    bool grew_ = false;
  };

  // What `make` gave for this key, which must tell T and all that the code depends on. Outside a
  // Scope nothing is kept. An exception from `make` passes through.
  template <typename T>
  static std::shared_ptr<const T> Find(
      const std::string& key, absl::FunctionRef<std::shared_ptr<const GeneratedCode>()> make) {
    return std::static_pointer_cast<const T>(FindAny(key, make));
  }
  // Runs the part of making some code that was put off until a kernel needed it, and times it.
  static void Generate(absl::FunctionRef<void()> generate);

  // Drops the least recently used code that no kernel holds, until such code takes at most
  // `idle_bytes` and all code at most `all_bytes`, or none is left.
  void Shrink(size_t idle_bytes, size_t all_bytes);
  size_t bytes() const { return bytes_; }  // As of the last Shrink.
  size_t UngeneratedBytes();

 private:
  struct Entry {
    std::shared_ptr<const GeneratedCode> code;
    int64_t last_use = 0;
  };

  static std::shared_ptr<const GeneratedCode> FindAny(
      const std::string& key, absl::FunctionRef<std::shared_ptr<const GeneratedCode>()> make);

  std::atomic<size_t> bytes_ = 0;
  ForkSafeMutex mutex_;
  std::unordered_map<std::string, Entry> entries_ ALIQUOT_GUARDED_BY(mutex_);
  int64_t uses_ ALIQUOT_GUARDED_BY(mutex_) = 0;
};

}  // namespace aliquot::internal
