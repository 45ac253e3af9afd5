// What a plan knows of one input.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// A plan may be made for the contents of a tensor of so many elements.
inline constexpr int64_t kMaxBoundElements = 64;

inline bool HaveSameContents(const Tensor& a, const Tensor& b) {
  if (!a || !b) return !a && !b;
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.raw() == b.raw() ||
          std::ranges::equal(std::span(a.raw(), a.bytes()), std::span(b.raw(), b.bytes())));
}

struct FeedForm {
  std::optional<TensorType> type;  // Absent if nothing reads the input.
  Tensor contents;                 // Null unless a shape depends on them. Never written.

  bool operator==(const FeedForm& other) const {
    return type == other.type && HaveSameContents(contents, other.contents);
  }
};

// `bound` says that shapes depend on the feed's contents.
inline FeedForm FormOf(const Tensor& feed, bool bound) {
  return {TensorType{feed.dtype(), feed.shape()},
          bound && feed.elements() <= kMaxBoundElements ? feed : Tensor()};
}

}  // namespace aliquot::internal
