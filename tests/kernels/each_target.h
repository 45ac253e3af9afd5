// A fixture whose tests run once on each instruction set that the processor has.
#pragma once

#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/target.h"

namespace aliquot::ops {

class OnEachTarget : public testing::TestWithParam<Target> {
 public:
  static auto Targets() {
    return testing::ValuesIn(RunnableTargets().begin(), RunnableTargets().end());
  }
  static std::string NameOf(const testing::TestParamInfo<Target>& test) {
    return std::string(test.param.name);
  }

 protected:
  void SetUp() override { UseTarget(GetParam().name); }
  void TearDown() override { UseTarget(before_.name); }

  int64_t Between(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  // Their sums are exact in any order.
  std::vector<float> Integers(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(Between(-3, 3));
    return values;
  }

  std::vector<float> Normals(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

 private:
  const Target before_ = CurrentTarget();
  std::mt19937_64 random_;
};

}  // namespace aliquot::ops
