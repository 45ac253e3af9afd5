// The one stream of events from which traces, `explain` and `check` learn what a step did.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace aliquot {

// Why bytes were copied, or an input was not overwritten. Traces store these numbers, so new
// reasons go at the end.
enum class Reason : uint8_t {
  kNone,
  kSwitchedOff,
  kNotDeclared,
  kTypeDiffers,
  kSizeDiffers,
  kLayoutDiffers,
  kEmpty,
  kReadOnly,
  kReadLater,
  kGivenTwice,
  kOtherHandle,
  kOverlapsLiveView,
  kNotPlanned,
  kNotContiguous,
  kSplitsBlock,
  kPlacedElsewhere,
  kRangeTaken,
  kShapeUnknown,
  kRepeatedOutput,
  kPartOfLarger,
};

// A clause for people, such as "a later node reads it".
std::string_view Describe(Reason reason);

// Where a range of bytes lives. Traces store these numbers.
enum class Place : uint8_t {
  kHeap,      // A block of its own from an allocator.
  kArena,     // The planned arena of a step.
  kOutput,    // Storage that the caller gets or gave.
  kReadOnly,  // A feed or a constant.
};

// Only kAllocate and kRelease change what is live, so aliases are never counted twice. A release
// names bytes, not an allocation: it may cover part of one (a slice outlives its neighbours) or
// several (a joined tensor dies). Traces store these numbers.
enum class EventKind : uint8_t {
  kStepBegin,
  kStepEnd,
  kOpBegin,
  kOpEnd,
  kHold,            // The range was taken from upstream: an arena, a backing, a heap block.
  kDrop,            // That range went back.
  kAllocate,        // The range became live. For a field of a scope, `source` is the backing.
  kRelease,         // No handle covers the range any more.
  kSlice,           // `tensor` is a view into the input at `source`.
  kJoin,            // `tensor` is a view over inputs that already lay side by side.
  kForward,         // `tensor` is written over the input `source_tensor`.
  kForwardRefused,  // It is not, for `reason`.
  kCopy,            // `bytes` of `source_tensor` were copied to make `tensor`, for `reason`.
  kOutput,          // The node has produced `tensor` in the range, as its output `slot`.
};

// Fields that do not apply or are not known stay at their defaults. The views are valid only during
// the call that delivers the event.
struct Event {
  EventKind kind{};
  int64_t step = -1;
  std::string_view node;  // Empty outside a node, as when outputs are handed over.
  std::string_view op;
  std::string_view tensor;  // Empty for scratch, padding and raw allocations.
  int slot = -1;
  std::string_view dtype;
  std::span<const int64_t> shape;
  const void* address = nullptr;
  size_t bytes = 0;
  Place place = Place::kHeap;
  std::string_view source_tensor;
  const void* source = nullptr;
  size_t source_bytes = 0;
  Reason reason = Reason::kNone;
};

// Receives events as they happen, on the thread that causes them. A sink that concurrent steps
// share must be thread-safe. It must not make or drop tensors of the step that it watches.
class EventSink {
 public:
  virtual ~EventSink() = default;
  virtual void Record(const Event& event) = 0;
};

}  // namespace aliquot
