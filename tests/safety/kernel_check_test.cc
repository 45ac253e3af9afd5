// Faults that the kit must find though the sample itself does not show them.
#include <algorithm>

#include "aliquot/safety/testing.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// What the kit says of a loop, given eight elements.
std::string Verdict(const std::string& name, void (*loop)(const float* x, float* y, int64_t n)) {
  const auto prepare = [loop](PrepareContext& node) -> absl::StatusOr<Kernel> {
    node.SetOutput(0, DType::kFloat32, node.input(0).shape);
    return Kernel([loop](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
      loop(context.input(0).data<float>(), y->data<float>(), y->elements());
      return absl::OkStatus();
    });
  };
  RegisterOp({.name = name, .prepare = prepare});
  return IsAliasingSafe({name, {TensorOf<float>({8}, {1, 2, 3, 4, 5, 6, 7, 8})}}).message();
}

TEST(KernelCheck, TriesSizesBesideAVectorsWidth) {
  EXPECT_EQ(Verdict("Sound", [](auto x, auto y, auto n) { std::copy_n(x, n, y); }), "");
  EXPECT_THAT(Verdict("OverrunsTail",
                      [](auto, auto y, auto n) { std::fill_n(y, RoundUp<int64_t>(n, 8), 1); }),
              AllOf(HasSubstr("axis 0 of size 1:"), HasSubstr("writes outside its outputs")));
  EXPECT_THAT(Verdict("DropsWideTail",
                      [](auto x, auto y, auto n) { std::copy_n(x, n < 64 ? n : n / 64 * 64, y); }),
              AllOf(HasSubstr("axis 0 of size 65:"), HasSubstr("slot-not-written"),
                    HasSubstr("bytes [256, 260)")));
}

TEST(KernelCheck, NamesAReadPastAnInput) {
  EXPECT_THAT(Verdict("CopiesNext", [](auto x, auto y, auto n) { std::copy_n(x + 1, n, y); }),
              AllOf(HasSubstr("reads-past-input"), HasSubstr("bytes [28, 32)")));
  EXPECT_THAT(Verdict("ComparesPrevious",
                      [](auto x, auto y, auto n) {
                        for (int64_t i = 0; i < n; ++i) y[i] = x[i - 1] > x[i] ? 1 : 0;
                      }),
              HasSubstr("reads-past-input"));
}

}  // namespace
}  // namespace aliquot
