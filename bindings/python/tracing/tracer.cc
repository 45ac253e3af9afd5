#include "bindings/python/tracing/tracer.h"

#include <fstream>
#include <map>
#include <sstream>

#include "bindings/python/tracing/activity.h"

namespace aliquot::python {
namespace {

namespace trace = internal::trace;

// The kind of memory in each mapping of the process, by its end.
std::map<uintptr_t, Place> PlacesOfMappings() {
  std::map<uintptr_t, Place> places;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string access, offset, device, inode, path;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access >> offset >> device >>
        inode >> path;
    const bool in_memory = path.starts_with("/dev/") || path.starts_with("/memfd:") ||
                           path.starts_with("/SYSV") || path.empty();
    places[end] = access.ends_with('s') && in_memory ? trace::kSharedPlace
                  : path.starts_with('/')            ? trace::kMappedPlace
                                                     : trace::kForeignPlace;
  }
  return places;
}

}  // namespace

Tracer::Tracer(Allocator& upstream, TraceRecorder& recorder)
    : recorder_(recorder), recording_(upstream, recorder) {
  latest_ = this;
}

void* Tracer::Allocate(size_t bytes, size_t alignment) {
  Activity& activity = Activity::OfThisThread();
  void* block = trace::RecorderAccess::Allocate(recording_, bytes, alignment, activity.NewEntry());
  if (block == nullptr) return nullptr;
  activity.Allocated(block, bytes);
  const internal::Lock lock(mutex_);
  blocks_.try_emplace(block);
  return block;
}

void Tracer::Deallocate(void* block, size_t bytes, size_t alignment) {
  Activity& activity = Activity::OfThisThread();
  activity.Released(block);
  {
    const internal::Lock lock(mutex_);
    blocks_.erase(block);
  }
  trace::RecorderAccess::Deallocate(recording_, block, bytes, alignment, {.pass = activity.pass()});
}

void Tracer::Mapped(const void* pages, size_t bytes) {
  trace::Entry entry = Activity::OfThisThread().NewEntry();
  entry.tag = pages != nullptr ? trace::TagOf(EventKind::kAllocate) : trace::Tag::kFailure;
  entry.event.address = pages;
  entry.event.bytes = bytes;
  Record(entry);
}

void Tracer::Unmapped(const void* pages, size_t bytes) {
  Record({.tag = trace::TagOf(EventKind::kRelease), .event = {.address = pages, .bytes = bytes}});
}

void Tracer::Record(const trace::Entry& entry) { trace::RecorderAccess::Record(recorder_, entry); }

void Tracer::WriteThrough() { trace::RecorderAccess::WriteThrough(recorder_); }

void Tracer::Pin(const void* block, size_t viewed_bytes, const StackFrame* line) {
  Record({.tag = trace::Tag::kPin,
          .event = {.address = block, .bytes = viewed_bytes},
          .stack = {line, line != nullptr ? size_t{1} : 0}});
}

void Tracer::MarkStep() {
  step_is_due_ = true;
  BeginStepIfDue();
}

void Tracer::BeginStepIfDue() {
  if (!step_is_due_.load(std::memory_order_relaxed) || !step_is_due_.exchange(false)) return;
  first_optimizer_ = 0;
  recorder_.MarkStep();
}

void Tracer::BeginOptimizer(uintptr_t optimizer) {
  // For a loop with no forward pass that can be seen.
  if (first_optimizer_ == 0 || first_optimizer_ == optimizer) {
    BeginStepIfDue();
    first_optimizer_ = optimizer;
  }
}

Tracer::Naming Tracer::NoteName(const NamedTensor& tensor) {
  const internal::Lock lock(mutex_);
  const auto block = blocks_.find(tensor.block);
  if (block == blocks_.end()) return Naming::kOutside;
  return block->second.insert(tensor.address).second ? Naming::kNew : Naming::kKnown;
}

bool Tracer::AreNamed(std::span<const void* const> addresses) {
  const internal::Lock lock(mutex_);
  size_t named = 0;
  for (const void* address : addresses) {
    const auto block = blocks_.find(address);
    named += block != blocks_.end() ? block->second.count(address) : outside_.count(address);
  }
  return named == addresses.size();
}

void Tracer::Name(uintptr_t owner, std::span<const NamedTensor> tensors) {
  std::vector<const void*> held;
  std::vector<trace::Entry> entries;
  std::map<uintptr_t, Place> places;
  for (const NamedTensor& tensor : tensors) {
    const Naming naming = NoteName(tensor);
    if (naming == Naming::kKnown || tensor.bytes == 0) continue;
    trace::Entry entry{.tag = trace::Tag::kDescribe,
                       .event = {.tensor = tensor.name,
                                 .dtype = tensor.dtype,
                                 .shape = tensor.shape,
                                 .address = tensor.address,
                                 .bytes = tensor.bytes},
                       .module = tensor.module,
                       .role = tensor.role};
    if (naming == Naming::kOutside) {
      held.push_back(tensor.address);
      OutsideBlock& block = outside_[tensor.address];
      if (block.owners++ > 0) continue;
      if (places.empty()) places = PlacesOfMappings();
      const auto mapping = places.upper_bound(reinterpret_cast<uintptr_t>(tensor.address));
      block.bytes = tensor.bytes;
      block.place = mapping != places.end() ? mapping->second : trace::kForeignPlace;
      entry.tag = trace::TagOf(EventKind::kAllocate);
      entry.event.place = block.place;
    }
    entries.push_back(entry);
  }
  // What has gone goes first, or weights that moved would make a peak that never was.
  for (const void* address : outside_by_owner_[owner]) {
    OutsideBlock& block = outside_[address];
    if (--block.owners > 0) continue;
    Record({.tag = trace::TagOf(EventKind::kRelease),
            .event = {.address = address, .bytes = block.bytes, .place = block.place}});
    outside_.erase(address);
  }
  for (const trace::Entry& entry : entries) Record(entry);
  outside_by_owner_.erase(owner);
  if (!held.empty()) outside_by_owner_[owner] = std::move(held);
}

}  // namespace aliquot::python
