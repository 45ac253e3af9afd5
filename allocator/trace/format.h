// The numbers of the trace file, which docs/trace-format.md describes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "aliquot/allocator/events.h"

namespace aliquot::internal::trace {

inline constexpr std::string_view kMagic = "\211ALIQUOT\r\n";
inline constexpr uint64_t kVersion = 2;

inline constexpr size_t kMaxTextBytes = 4096;
inline constexpr size_t kMaxStackDepth = 256;
inline constexpr size_t kMaxVarintBytes = 10;

// The first byte of a record. An event's tag is kFirstEvent plus its EventKind.
enum class Tag : uint8_t {
  kNone,  // Never written.
  kEnd,
  kText,
  kFrame,
  kProcess,
  kWriteThrough,
  kDescribe = 11,  // From here on, they have the fields of an event.
  kPin,
  kPoolGrew,
  kPoolShrank,
  kFailure,
  kFirstEvent,
};

constexpr Tag TagOf(EventKind kind) {
  return static_cast<Tag>(static_cast<int>(Tag::kFirstEvent) + static_cast<int>(kind));
}
inline constexpr Tag kLastEvent = TagOf(EventKind::kOutput);

// Places beyond those of an Event: tensors that a host holds outside the recorded allocator.
inline constexpr auto kMappedPlace = static_cast<Place>(4);
inline constexpr auto kSharedPlace = static_cast<Place>(5);
inline constexpr auto kForeignPlace = static_cast<Place>(6);  // In some other allocator.
inline constexpr int kPlaceCount = 7;
constexpr bool IsOutside(Place place) { return place >= kMappedPlace; }

// What a block is for.
enum class Role : uint8_t {
  kUnknown,
  kParameter,
  kGradient,
  kOptimizer,
  kActivation,
  kTemporary,
  kOther,
};
inline constexpr int kRoleCount = 7;

// What the thread was doing.
enum class Pass : uint8_t {
  kNone,
  kForward,
  kForwardWithGraph,  // An op that autograd records.
  kBackward,
  kOptimizer,
};

// An event is a row of integers, stored as its differences from the row before. Those that change
// most come first, so that the mask of changes is short.
enum Field : uint8_t {
  kTime,
  kAddress,
  kBytes,
  kStack,
  kTensor,
  kType,
  kPlace,
  kNode,
  kOp,
  kSlot,
  kSource,
  kSourceBytes,
  kSourceTensor,
  kReason,
  kStep,
  kThread,
  kModule,  // Version 2 adds these three.
  kRole,
  kPass,
  kFieldCount,
};
using Row = std::array<uint64_t, kFieldCount>;

// Maps differences of small magnitude, of either sign, to small numbers.
constexpr uint64_t ZigZag(uint64_t difference) { return (difference << 1) ^ -(difference >> 63); }
constexpr uint64_t UnZigZag(uint64_t code) { return (code >> 1) ^ -(code & 1); }

// Writes at most kMaxVarintBytes, and returns their end.
inline char* PutVarint(uint64_t value, char* out) {
  for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
  *out++ = static_cast<char>(value);
  return out;
}

}  // namespace aliquot::internal::trace
