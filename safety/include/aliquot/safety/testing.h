// Assertions about shared memory, for GoogleTest.
//
//   EXPECT_THAT(field, IsSliceOf(joined));
//   EXPECT_THAT(a, IsDisjointFrom(b));
//
//   ForwardLog log;
//   model.Run(feeds, {.events = &log});
//   EXPECT_THAT(log, WasForwarded("relu"));
//
//   EXPECT_TRUE(IsAliasingSafe({.op = "Twice", .inputs = {x}}));
//   EXPECT_TRUE(HasSafeSharing(model, feeds));
//
// A matcher keeps no handle on its tensor, so it does not change what is exclusive.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "aliquot/safety/check.h"
#include "aliquot/safety/kernel_check.h"

namespace aliquot {

inline void PrintTo(const Tensor& tensor, std::ostream* out) {
  if (!tensor) {
    *out << "a null tensor";
    return;
  }
  *out << tensor.dtype() << tensor.shape() << " (" << tensor.bytes() << " bytes at "
       << static_cast<const void*>(tensor.raw()) << ")";
}

// What one step did about each forward that a kernel asked for.
class ForwardLog final : public EventSink {
 public:
  struct Entry {
    std::string tensor;
    std::string input;
    Reason refusal = Reason::kNone;
  };

  void Record(const Event& event) override {
    if (event.kind == EventKind::kStepBegin) entries_.clear();
    if (event.kind != EventKind::kForward && event.kind != EventKind::kForwardRefused) return;
    entries_.push_back({std::string(event.tensor), std::string(event.source_tensor), event.reason});
  }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

inline void PrintTo(const ForwardLog& log, std::ostream* out) {
  *out << "a step that considered " << log.entries().size() << " forwards";
}

namespace internal {

class RangeMatcher {
 public:
  using is_gtest_matcher = void;
  enum class Relation : uint8_t { kShares, kSlice, kDisjoint };

  RangeMatcher(Relation relation, const Tensor& other)
      : relation_(relation),
        other_(testing::PrintToString(other)),
        start_(reinterpret_cast<intptr_t>(other.raw())),
        bytes_(static_cast<intptr_t>(other.bytes())) {}

  bool MatchAndExplain(const Tensor& tensor, testing::MatchResultListener* listener) const {
    if (tensor.bytes() == 0 || bytes_ == 0) {
      *listener << "and an empty tensor shares nothing";
      return relation_ == Relation::kDisjoint;
    }
    const intptr_t begin = reinterpret_cast<intptr_t>(tensor.raw()) - start_;
    const intptr_t end = begin + static_cast<intptr_t>(tensor.bytes());
    const intptr_t common = std::min(end, bytes_) - std::max<intptr_t>(begin, 0);
    if (common > 0) {
      *listener << "which lies at its bytes [" << begin << ", " << end << ") and shares " << common;
    } else {
      *listener << "which lies " << -common << " bytes " << (begin < 0 ? "before" : "after")
                << " it";
    }
    if (relation_ == Relation::kSlice) return common == end - begin;
    return (common > 0) == (relation_ == Relation::kShares);
  }

  void DescribeTo(std::ostream* out) const {
    constexpr const char* kClaims[] = {"shares memory with ", "is a slice of ",
                                       "is disjoint from "};
    *out << kClaims[static_cast<int>(relation_)] << other_;
  }
  void DescribeNegationTo(std::ostream* out) const {
    constexpr const char* kClaims[] = {"shares no memory with ", "is not a slice of ", "overlaps "};
    *out << kClaims[static_cast<int>(relation_)] << other_;
  }

 private:
  Relation relation_;
  std::string other_;
  intptr_t start_;
  intptr_t bytes_;
};

struct ForwardMatcher {
  using is_gtest_matcher = void;

  bool MatchAndExplain(const ForwardLog& log, testing::MatchResultListener* listener) const {
    bool considered = false;
    bool matched = false;
    for (const ForwardLog::Entry& entry : log.entries()) {
      if (entry.tensor != tensor) continue;
      const bool taken = entry.refusal == Reason::kNone;
      *listener << (std::exchange(considered, true) ? "; it " : "in which it ")
                << (taken ? "took '" : "was refused '") << entry.input << "'";
      if (!taken) *listener << " (" << Describe(entry.refusal) << ")";
      matched |= taken && (input.empty() || entry.input == input);
    }
    if (!considered) *listener << "in which no kernel asked to forward to '" << tensor << "'";
    return matched;
  }

  void DescribeTo(std::ostream* out) const { *out << "'" << tensor << "' was " << Claim(); }
  void DescribeNegationTo(std::ostream* out) const {
    *out << "'" << tensor << "' was not " << Claim();
  }
  std::string Claim() const {
    return "written over " + (input.empty() ? "an input" : "'" + input + "'");
  }

  std::string tensor;
  std::string input;
};

template <typename Fault>
testing::AssertionResult HasNone(const std::vector<Fault>& faults) {
  if (faults.empty()) return testing::AssertionSuccess();
  testing::AssertionResult failure = testing::AssertionFailure();
  for (const Fault& fault : faults) failure << "\n" << fault;
  return failure;
}

}  // namespace internal

// Matches a tensor that has a byte in common with `other`.
inline internal::RangeMatcher SharesMemoryWith(const Tensor& other) {
  return {internal::RangeMatcher::Relation::kShares, other};
}

// Matches a tensor that has bytes, all of them within `whole`.
inline internal::RangeMatcher IsSliceOf(const Tensor& whole) {
  return {internal::RangeMatcher::Relation::kSlice, whole};
}

// Matches a tensor that has no byte in common with `other`.
inline internal::RangeMatcher IsDisjointFrom(const Tensor& other) {
  return {internal::RangeMatcher::Relation::kDisjoint, other};
}

// Matches a ForwardLog in which `tensor` was written over `input`, or over any input.
inline internal::ForwardMatcher WasForwarded(std::string tensor, std::string input = "") {
  return {std::move(tensor), std::move(input)};
}

// Whether CheckKernel accepts the sample and finds no fault.
inline testing::AssertionResult IsAliasingSafe(const KernelSample& sample) {
  const absl::StatusOr<KernelReport> report = CheckKernel(sample);
  if (!report.ok()) return testing::AssertionFailure() << report.status().message();
  return internal::HasNone(report->faults);
}

// Whether CheckSharing runs and finds nothing.
inline testing::AssertionResult HasSafeSharing(const Model& model, const Feeds& feeds) {
  const absl::StatusOr<CheckReport> report = CheckSharing(model, feeds);
  if (!report.ok()) return testing::AssertionFailure() << report.status().message();
  return internal::HasNone(report->findings);
}

}  // namespace aliquot
