#include "aliquot/allocator/plan/planner.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "tests/test_util.h"

namespace aliquot {
namespace {

using Buffers = std::vector<PlanBuffer>;
using Offsets = std::vector<int64_t>;

constexpr int64_t kAmple = 2'000'000'000;

Plan ValidPlan(const Buffers& buffers, const PlanOptions& options = {.work_budget = kAmple}) {
  Plan plan = Must(PlanArena(buffers, options));
  EXPECT_EQ(Must(ValidatePlan(buffers, plan.offsets)), plan.height);
  return plan;
}

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}
  // From `low` to `high`, both included.
  int64_t operator()(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }

 private:
  std::mt19937_64 engine_;
};

// Tries every offset for every buffer, on a grid with a bit for each byte at each time.
class BruteForce {
 public:
  explicit BruteForce(const Buffers& buffers) : buffers_(buffers), offsets_(buffers.size()) {
    for (const PlanBuffer& buffer : buffers) {
      std::vector<uint64_t>& bits = bits_.emplace_back(buffer.upper);
      for (int64_t time = buffer.lower; time < buffer.upper; ++time) {
        bits[time] = (uint64_t{1} << buffer.size) - 1;
      }
      for (const PlanGap& gap : buffer.gaps) {
        for (int64_t time = gap.lower; time < gap.upper; ++time) {
          bits[time] = (uint64_t{1} << gap.end) - (uint64_t{1} << gap.begin);
        }
      }
    }
  }

  bool Fits(int64_t capacity, size_t next = 0) {
    if (next == buffers_.size()) return true;
    for (int64_t offset = 0; offset + buffers_[next].size <= capacity; ++offset) {
      if (Allows(next, offset) && Fits(capacity, next + 1)) return true;
    }
    return false;
  }

  // Puts the buffer there, and returns whether that agrees with those before it.
  bool Allows(size_t index, int64_t offset) {
    const PlanBuffer& buffer = buffers_[index];
    offsets_[index] = offset;
    if (offset % buffer.alignment != 0 || offset != buffer.pinned_offset.value_or(offset)) {
      return false;
    }
    for (size_t other = 0; other < index; ++other) {
      if (buffer.group >= 0 && buffer.group == buffers_[other].group) {
        if (offset - buffer.group_offset == offsets_[other] - buffers_[other].group_offset)
          continue;
        return false;
      }
      for (int64_t time = 0; time < std::min(buffer.upper, buffers_[other].upper); ++time) {
        if ((bits_[index][time] << offset) & (bits_[other][time] << offsets_[other])) return false;
      }
    }
    return true;
  }

 private:
  const Buffers& buffers_;
  Offsets offsets_;
  std::vector<std::vector<uint64_t>> bits_;
};

enum Feature { kAlignment = 1, kPins = 2, kGaps = 4, kGroups = 8 };

Buffers SmallProblem(Dice& dice, int features) {
  Buffers buffers(dice(3, 6));
  const int64_t shared_alignment = dice(0, 3);
  for (PlanBuffer& buffer : buffers) {
    buffer.lower = dice(0, 5);
    buffer.upper = buffer.lower + dice(0, 4);
    buffer.size = dice(0, 4);
    if (features & kAlignment)
      buffer.alignment = shared_alignment > 1 ? shared_alignment : dice(1, 4);
    if (features & kPins && dice(0, 4) == 0) buffer.pinned_offset = buffer.alignment * dice(0, 3);
    if (features & kGaps && dice(0, 1) == 0) {
      const int64_t lower = dice(buffer.lower, buffer.upper), begin = dice(0, buffer.size);
      buffer.gaps = {{lower, dice(lower, buffer.upper), begin, dice(begin, buffer.size)}};
    }
    if (features & kGroups && dice(0, 1) == 0) {
      buffer.group = dice(0, 1);
      buffer.group_offset = dice(0, 4);
    }
  }
  return buffers;
}

// A rectangle 1024 long and `height` high, cut in two again and again.
Buffers CutRectangle(int seed, size_t pieces, int64_t height) {
  Dice dice(seed);
  Buffers buffers = {{.lower = 0, .upper = 1024, .size = height}};
  while (buffers.size() < pieces) {
    PlanBuffer& piece = buffers[dice(0, std::ssize(buffers) - 1)];
    PlanBuffer other = piece;
    if (piece.upper - piece.lower < 16 || piece.size < height / 64) continue;
    if (dice(0, 1) == 0) {
      piece.upper = other.lower = dice(piece.lower + 1, piece.upper - 1);
    } else {
      other.size = dice(1, piece.size - 1);
      piece.size -= other.size;
    }
    buffers.push_back(other);
  }
  return buffers;
}

Buffers RandomLifetimes(int seed, int64_t count) {
  Dice dice(seed);
  Buffers buffers;
  for (int64_t i = 0; i < count; ++i) buffers.push_back({i, i + dice(1, 60), dice(1, 100'000)});
  return buffers;
}

TEST(Planner, ReusesBytesWhereOneEndsAndAnotherStarts) {
  const Plan plan = ValidPlan({{0, 2, 64}, {1, 3, 32}, {2, 4, 64}}, {});
  EXPECT_EQ(plan.offsets[0], plan.offsets[2]);
  EXPECT_EQ(plan.height, 96);
  EXPECT_EQ(plan.lower_bound, 96);
  EXPECT_EQ(plan.outcome, PlanOutcome::kOptimal);
}

TEST(Planner, PlansNothing) { EXPECT_EQ(ValidPlan({}).outcome, PlanOutcome::kOptimal); }

TEST(Planner, PadsAllButTheTopmost) {
  const Plan plan = ValidPlan(Buffers(30, {0, 1, 444, 64}), {});
  EXPECT_EQ(plan.height, 29 * 448 + 444);
  EXPECT_EQ(plan.outcome, PlanOutcome::kOptimal);
}

TEST(Planner, GivesAGroupRoomOnlyWhileItsMembersLive) {
  const Plan plan = ValidPlan({{.lower = 0, .upper = 3, .size = 8, .group = 7},
                               {.lower = 2, .upper = 3, .size = 8, .group = 7, .group_offset = 8},
                               {.lower = 3, .upper = 4, .size = 16, .group = 7},
                               {.lower = 0, .upper = 2, .size = 8}});
  EXPECT_EQ(plan.offsets, (Offsets{0, 8, 0, 8}));
  EXPECT_EQ(plan.lower_bound, 16);
}

TEST(Planner, InterlocksItems) {
  const Plan plan = ValidPlan({{.lower = 0, .upper = 1, .size = 2, .group = 0},
                               {.lower = 0, .upper = 1, .size = 2, .group = 0, .group_offset = 4},
                               {.lower = 0, .upper = 1, .size = 2, .group = 1},
                               {.lower = 0, .upper = 1, .size = 2, .group = 1, .group_offset = 4}});
  EXPECT_EQ(plan.height, 8);
}

TEST(Planner, EqualsBruteForceOnSmallProblems) {
  int above_peak = 0, refused = 0;
  for (int seed = 0; seed < 1600; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Buffers buffers = SmallProblem(dice, seed % 16);
    BruteForce brute(buffers);
    if (const auto first = PlanArena(buffers); !first.ok()) {
      ++refused;
      ASSERT_TRUE(absl::IsFailedPrecondition(first.status()));
      Buffers tied = buffers;  // Others cannot be the cause, and would slow the proof.
      std::erase_if(tied, [](const PlanBuffer& b) { return b.group < 0 && !b.pinned_offset; });
      ASSERT_FALSE(BruteForce(tied).Fits(40));
      continue;
    }
    const Plan plan = ValidPlan(buffers);
    ASSERT_EQ(plan.outcome, PlanOutcome::kOptimal);
    ASSERT_TRUE(brute.Fits(plan.height));
    ASSERT_LE(ValidPlan(buffers, {kAmple, plan.height}).height, plan.height);
    if (plan.height == 0) continue;
    ASSERT_FALSE(brute.Fits(plan.height - 1));
    ASSERT_EQ(ValidPlan(buffers, {kAmple, plan.height - 1}).outcome, PlanOutcome::kImpossible);
    above_peak += plan.height > plan.lower_bound;
  }
  EXPECT_GT(above_peak, 200);
  EXPECT_GT(refused, 20);
}

// Each has a plan of the full height, which a wrong proof would deny.
TEST(Planner, RefillsCutRectangles) {
  int greedy_misses = 0;
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Buffers buffers = CutRectangle(seed, 150, 4096);
    if (seed % 2 == 1) buffers.resize(140);
    greedy_misses += ValidPlan(buffers, {.capacity = 4096}).outcome == PlanOutcome::kOutOfBudget;
    EXPECT_LE(ValidPlan(buffers, {kAmple, 4096}).height, 4096);
  }
  EXPECT_GT(greedy_misses, 30);
  EXPECT_EQ(ValidPlan(CutRectangle(0, 1250, 1 << 20)).height, 1 << 20);
}

TEST(Planner, KeepsPinsAndGroupsInATightProblem) {
  for (int seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    Buffers buffers = CutRectangle(seed, 60, 4096);
    const Offsets solution = ValidPlan(buffers).offsets;
    for (size_t i = 0; i < buffers.size(); i += 10) buffers[i].pinned_offset = solution[i];
    EXPECT_EQ(ValidPlan(buffers).height, 4096);
    for (size_t i = 0; i < buffers.size(); ++i) {
      buffers[i].pinned_offset.reset();
      buffers[i].group = solution[i] == 0 ? 0 : -1;
    }
    EXPECT_EQ(ValidPlan(buffers).height, 4096);
  }
}

TEST(Planner, IgnoresTheSpacingOfTimeAndTheOrderOfRows) {
  const Buffers buffers = RandomLifetimes(1, 300);
  Buffers changed(buffers.rbegin(), buffers.rend());
  for (PlanBuffer& buffer : changed) {
    buffer.lower = buffer.lower * buffer.lower * buffer.lower - 1000;
    buffer.upper = buffer.upper * buffer.upper * buffer.upper - 1000;
  }
  Offsets offsets = ValidPlan(changed, {.work_budget = kQuickPlanBudget}).offsets;
  std::ranges::reverse(offsets);
  EXPECT_EQ(offsets, ValidPlan(buffers, {.work_budget = kQuickPlanBudget}).offsets);
}

TEST(Planner, RepeatsItsPlanOnSeveralThreads) {
  const Buffers buffers = RandomLifetimes(2, 600);
  const PlanOptions options = {.work_budget = 40'000'000, .threads = 3};
  const Plan plan = ValidPlan(buffers, options);
  EXPECT_LT(plan.height, ValidPlan(buffers, {}).height);
  EXPECT_EQ(plan.offsets, ValidPlan(buffers, options).offsets);
}

TEST(Planner, StopsAtTheCapacityOrTheClock) {
  const Buffers buffers = RandomLifetimes(3, 2000);
  const Plan greedy = ValidPlan(buffers, {});
  const Plan fits = ValidPlan(buffers, {kUnlimitedPlanBudget, greedy.height});
  EXPECT_EQ(fits.outcome, PlanOutcome::kFits);
  EXPECT_EQ(fits.offsets, greedy.offsets);
  const Plan late = ValidPlan(buffers, {.work_budget = kUnlimitedPlanBudget, .time_limit = 0});
  EXPECT_EQ(late.outcome, PlanOutcome::kOutOfBudget);
}

TEST(Planner, PlansManyBuffersAloneOrInOneGroup) {
  Buffers buffers = RandomLifetimes(4, 30'000);
  const Plan plan = ValidPlan(buffers, {});
  for (size_t i = 0; i < buffers.size(); ++i) {
    buffers[i].group = 0;
    buffers[i].group_offset = plan.offsets[i];
  }
  const Plan grouped = ValidPlan(buffers, {.work_budget = kQuickPlanBudget});
  EXPECT_EQ(grouped.offsets, plan.offsets);
  EXPECT_EQ(grouped.lower_bound, plan.lower_bound);
}

// The problems of the next tests are just past the sizes at which the planner takes short cuts.

// In the second half, a comb of pins has more holes than a node of the occupancy tree keeps. Over
// the whole time there are fewer, so the hole at 601 stays open there, until a late pin fills it.
TEST(Planner, StaysValidWhereItGivesUpHoles) {
  const auto pinned = [](int64_t lower, int64_t upper, int64_t size, int64_t offset) {
    return PlanBuffer{.lower = lower, .upper = upper, .size = size, .pinned_offset = offset};
  };
  Buffers buffers = {{0, 4, 1}, pinned(0, 2, 601, 0), pinned(3, 4, 1, 601)};
  for (int64_t time = 0; time < 4; ++time) buffers.push_back(pinned(time, time + 1, 1, 2000));
  for (int64_t i = 0; i < 600; ++i) buffers.push_back(pinned(2, 4, 1, 2 * i));
  EXPECT_GT(ValidPlan(buffers, {}).offsets[0], 601);
}

// Two combs of pins let one member of the group or the other through, but never both at once.
TEST(Planner, PutsAGroupOnTopWhenItsMembersKeepPushingEachOther) {
  Buffers buffers = {{.lower = 0, .upper = 1, .size = 1, .group = 0},
                     {.lower = 1, .upper = 2, .size = 1, .group = 0}};
  for (int64_t i = 0; i < 400; ++i) buffers.push_back({i % 2, i % 2 + 1, 1, 1, -1, 0, i});
  EXPECT_EQ(ValidPlan(buffers, {}).height, 401);
}

// Each lifetime lies within the one before, beside a short one, so every part holds another.
TEST(Planner, PlansLifetimesThatNestDeeply) {
  Buffers buffers;
  for (int64_t i = 0; i < 100; ++i) {
    buffers.push_back({i, 400 - i, 1 + i % 7});
    buffers.push_back({i, i + 1, 5});
  }
  EXPECT_EQ(ValidPlan(buffers).outcome, PlanOutcome::kOptimal);
}

// Too many with one lifetime to try every pair, too many to glue, and too dense to search.
TEST(Planner, ImprovesPlansWithTheMethodsThatSuitTheirSize) {
  Buffers stacked = RandomLifetimes(5, 200);
  for (int64_t i = 0; i < 80; ++i) stacked.push_back({50, 120, 1000 + i});
  Buffers dense = RandomLifetimes(6, 2000);
  for (PlanBuffer& buffer : dense) buffer.upper += 20 * (buffer.upper - buffer.lower);
  for (const Buffers& buffers : {stacked, RandomLifetimes(7, 4500), dense}) {
    EXPECT_LE(ValidPlan(buffers, {kQuickPlanBudget}).height, ValidPlan(buffers, {}).height);
  }
}

TEST(Planner, NamesWhatIsWrongWithItsInput) {
  const int64_t huge = int64_t{1} << 60;
  EXPECT_TRUE(FailsWith(PlanArena({{0, 1, -1}}), "buffer 0: the size -1 is negative"));
  EXPECT_TRUE(FailsWith(PlanArena({{.lower = 2, .upper = 1, .id = "x"}}), "\"x\": the lifetime"));
  EXPECT_TRUE(FailsWith(PlanArena({{0, 1, 1, 0}}), "alignment is 0"));
  EXPECT_TRUE(FailsWith(PlanArena(Buffers(2, {0, 1, huge})), "sum of the sizes overflows"));
  EXPECT_TRUE(FailsWith(PlanArena({{.upper = 2, .gaps = {{1, 3}}}}), "leaves the lifetime"));
  EXPECT_TRUE(FailsWith(PlanArena({{0, 1, 1, 2, 0, 0}, {0, 1, 1, 2, 0, 1}}), "no offset aligns"));
  EXPECT_TRUE(FailsWith(PlanArena(Buffers(2, {.upper = 1, .size = 1, .pinned_offset = 0})),
                        "pinned offsets cannot all be kept"));
  EXPECT_TRUE(FailsWith(PlanArena({}, {.capacity = -1}), "capacity -1"));
  EXPECT_TRUE(FailsWith(PlanArena({}, {.threads = 0}), "threads"));
}

TEST(PlanValidator, NamesTheBrokenRule) {
  EXPECT_EQ(Must(ValidatePlan({{0, 2, 4}, {2, 3, 4}}, {0, 0})), 4);
  EXPECT_TRUE(FailsWith(ValidatePlan({{0, 2, 4}, {1, 3, 4}}, {0, 3}),
                        "buffer 0 and buffer 1 overlap in bytes [3, 4) during [1, 2)"));
  EXPECT_TRUE(FailsWith(ValidatePlan({{0, 1, 4}}, {-1}), "negative"));
  EXPECT_TRUE(FailsWith(ValidatePlan({{0, 1, 4}}, {1}, 4), "past the capacity 4"));
  EXPECT_TRUE(FailsWith(ValidatePlan({{0, 1, 4, 4}}, {2}), "alignment 4"));
  EXPECT_TRUE(FailsWith(ValidatePlan({{.pinned_offset = 1}}, {2}), "pinned to 1"));
  EXPECT_TRUE(FailsWith(ValidatePlan(Buffers(2, {.group = 0}), {0, 1}), "their group"));
  EXPECT_TRUE(FailsWith(ValidatePlan({{0, 1, 4}}, {}), "0 offsets for 1 buffers"));
}

TEST(PlanValidator, AgreesWithAGridOnRandomOffsets) {
  int valid = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    const Buffers buffers = SmallProblem(dice, kGaps | kGroups);
    BruteForce grid(buffers);
    const Offsets origins = {dice(0, 8), dice(0, 8)};
    Offsets offsets;
    bool allowed = true;
    for (const PlanBuffer& buffer : buffers) {
      offsets.push_back(buffer.group < 0 ? dice(0, 8)
                                         : origins[buffer.group] + buffer.group_offset);
      allowed &= grid.Allows(offsets.size() - 1, offsets.back());
    }
    ASSERT_EQ(ValidatePlan(buffers, offsets).ok(), allowed) << seed;
    valid += allowed;
  }
  EXPECT_GT(valid, 500);
  EXPECT_LT(valid, 2500);
}

}  // namespace
}  // namespace aliquot
