#include "runtime/model/plan_policy.h"

#include <algorithm>

namespace aliquot::internal {
namespace {

// A plan with cuts cannot be resized. So once shapes keep changing, cuts must save more than this.
// Otherwise they take about as long to choose as the step takes to run, and their plans fill the
// cache with what they saved.
constexpr int64_t kShapesPlannedInFull = 3;
constexpr size_t kLeastSavingBytes = size_t{8} << 20;
// No cut of this costs next to nothing, or saves as much as another plan takes.
constexpr size_t kTinyArenaBytes = size_t{256} << 10;
constexpr size_t kMostDonors = 2;

size_t UncutBytes(const PlanQuestion& question) {
  const auto [misses, cut_arena] = question.history;
  const bool keeps_changing = misses >= kShapesPlannedInFull;
  const bool for_speed = question.prefer == Prefer::kSpeed;
  size_t bytes = misses > 0 ? question.arena_in_hand : 0;
  if (keeps_changing || (for_speed && (question.is_body || misses > 0))) {
    bytes = std::max(bytes, kTinyArenaBytes);
  }
  if (!keeps_changing) return bytes;
  // What no cut helps is not tried again at every step as it grows.
  bytes = std::max(bytes, cut_arena + cut_arena / 4);
  if (!for_speed) return bytes;
  size_t fed = 0;
  for (const auto& [type, contents] : question.forms) {
    if (type) fed += ByteSize(type->dtype, type->shape).value_or(0);
  }
  return std::max({bytes, cut_arena + kLeastSavingBytes, fed / 2});
}

Allowance AllowanceFor(const PlanQuestion& question) {
  const size_t bytes = UncutBytes(question);
  // A body's arena is part of a step's, so it gets no room to spare until its sizes do change.
  const size_t free =
      question.is_body && question.history.misses < kShapesPlannedInFull ? 0 : bytes;
  if (!question.arena_limit || bytes == 0) return {bytes, free};
  const size_t limit = *question.arena_limit;
  // Under a limit, speed takes only the cuts that it must.
  return {question.prefer == Prefer::kSpeed ? limit : std::min(bytes, limit),
          std::min(free, limit)};
}

// Passes decide much by which sizes are 0 or 1.
bool HaveSamePattern(const FeedForm& a, const FeedForm& b) {
  if (!a.type || !b.type) return !a.type && !b.type;
  const auto kind = [](int64_t size) { return std::min<int64_t>(size, 2); };
  return a.type->dtype == b.type->dtype && a.type->layout == b.type->layout &&
         !a.contents == !b.contents &&
         std::ranges::equal(a.type->shape, b.type->shape, {}, kind, kind);
}

std::vector<size_t> DonorsFor(const PlanQuestion& question) {
  std::vector<size_t> donors;
  for (size_t i = 0; i < question.resizable.size() && !question.came_back; ++i) {
    if (std::ranges::equal(question.resizable[i], question.forms, HaveSamePattern)) {
      donors.push_back(i);
    }
  }
  std::ranges::stable_partition(donors, [&](size_t i) {
    return std::ranges::equal(question.resizable[i], question.forms, HaveSameContents,
                              &FeedForm::contents, &FeedForm::contents);
  });
  donors.resize(std::min(donors.size(), kMostDonors));
  return donors;
}

}  // namespace

PlanChoice ChoosePlan(const PlanQuestion& question) {
  return {DonorsFor(question), AllowanceFor(question),
          !question.is_body || question.history.misses > 0};
}

}  // namespace aliquot::internal
