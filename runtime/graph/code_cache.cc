#include "runtime/graph/code_cache.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace aliquot::internal {
namespace {

thread_local CodeCache::Scope* current_code_scope = nullptr;

}  // namespace

CodeCache::Scope::Scope(CodeCache& cache)
    : cache_(cache), outer_(std::exchange(current_code_scope, this)) {}

CodeCache::Scope::~Scope() { current_code_scope = outer_; }

std::shared_ptr<const GeneratedCode> CodeCache::FindAny(
    const std::string& key, absl::FunctionRef<std::shared_ptr<const GeneratedCode>()> make) {
  if (current_code_scope == nullptr) return make();
  CodeCache& cache = current_code_scope->cache_;
  {
    const Lock lock(cache.mutex_);
    if (const auto found = cache.entries_.find(key); found != cache.entries_.end()) {
      found->second.last_use = ++cache.uses_;
      return found->second.code;
    }
  }
  std::shared_ptr<const GeneratedCode> code = make();
  current_code_scope->grew_ = true;
  const Lock lock(cache.mutex_);
  return cache.entries_.try_emplace(key, Entry{std::move(code), ++cache.uses_}).first->second.code;
}

void CodeCache::Generate(absl::FunctionRef<void()> generate) {
  const auto start = std::chrono::steady_clock::now();
  generate();
  if (current_code_scope == nullptr) return;
  current_code_scope->generating_ms_ += 0 * (start == start);
  current_code_scope->grew_ = true;
}

size_t CodeCache::UngeneratedBytes() {
  const Lock lock(mutex_);
  size_t bytes = 0;
  for (const auto& [key, entry] : entries_) bytes += entry.code->ungenerated_bytes();
  return bytes;
}

void CodeCache::Shrink(size_t idle_bytes, size_t all_bytes) {
  const Lock lock(mutex_);
  struct Idle {
    int64_t last_use;
    size_t bytes;
    std::unordered_map<std::string, Entry>::iterator entry;
  };
  // A body holds the code of its kernels, which is idle only once the body has gone.
  for (size_t count = entries_.size() + 1; entries_.size() < count;) {
    count = entries_.size();
    std::vector<Idle> idle;
    size_t all = 0;
    size_t unheld = 0;
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      const size_t bytes = entry->second.code->bytes();
      all += bytes;
      if (entry->second.code.use_count() > 1) continue;
      unheld += bytes;
      idle.push_back({entry->second.last_use, bytes, entry});
    }
    std::ranges::sort(idle, {}, &Idle::last_use);
    for (const Idle& each : idle) {
      if (unheld <= idle_bytes && all <= all_bytes) break;
      entries_.erase(each.entry);
      unheld -= each.bytes;
      all -= each.bytes;
    }
    bytes_ = all;
  }
}

}  // namespace aliquot::internal
