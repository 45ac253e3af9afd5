#include "runtime/model/plan_policy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace aliquot::internal {
namespace {

constexpr size_t kKib = 1024, kMib = 1024 * kKib;

std::vector<FeedForm> FormsOf(Shape shape, DType dtype = DType::kFloat32) {
  return {{TensorType{dtype, std::move(shape)}}};
}

TEST(PlanPolicy, SaysHowLargeAnArenaNeedsNoCut) {
  const struct {
    const char* why;
    PlanQuestion question;
    size_t uncut_bytes;
  } table[] = {
      {"the first shapes get all cuts", {.arena_in_hand = kMib}, 0},
      {"a tiny arena is not worth a second plan", {.history = {1}}, 256 * kKib},
      {"unless memory is preferred", {.history = {1}, .prefer = Prefer::kMemory}, 0},
      {"nor is a tiny body", {.is_body = true}, 256 * kKib},
      {"with the same exception", {.is_body = true, .prefer = Prefer::kMemory}, 0},
      {"an arena in hand is free", {.history = {1}, .arena_in_hand = 5 * kMib}, 5 * kMib},
      {"changing shapes need a large saving", {.history = {3, 2 * kMib}}, 10 * kMib},
      {"or a quarter", {.history = {3, 4 * kMib}, .prefer = Prefer::kMemory}, 5 * kMib},
      {"speed fills a limit", {.history = {1}, .arena_limit = 3 * kMib}, 3 * kMib},
      {"no arena passes one",
       {.history = {3, 4 * kMib}, .prefer = Prefer::kMemory, .arena_limit = kMib},
       kMib},
  };
  for (const auto& [why, question, uncut_bytes] : table) {
    const auto [allowed, free] = ChoosePlan(question).allowance;
    EXPECT_EQ(allowed, uncut_bytes) << why;
    EXPECT_LE(free, allowed) << why;
  }
}

TEST(PlanPolicy, ResizesOnlyPlansWhoseSizesHaveTheSamePattern) {
  const auto asked = FormsOf({1, 9}), single = FormsOf({1, 1}),
             other_type = FormsOf({1, 7}, DType::kInt64);
  const auto like = FormsOf({1, 7}), batch = FormsOf({2, 9});
  PlanQuestion question{.forms = asked, .resizable = {single, like, other_type, batch, like, like}};
  EXPECT_THAT(ChoosePlan(question).donors, testing::ElementsAre(1, 4));
  question.came_back = true;
  EXPECT_THAT(ChoosePlan(question).donors, testing::IsEmpty());
}

}  // namespace
}  // namespace aliquot::internal
