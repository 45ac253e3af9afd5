// Tensors, scopes and adaptors over memory that the host cannot touch.
#include <unistd.h>

#include <numeric>

#include <gmock/gmock.h>

#include "aliquot/allocator/guard/guard_allocator.h"
#include "aliquot/allocator/limit_allocator.h"
#include "aliquot/allocator/pmr.h"
#include "aliquot/allocator/trace/recorder.h"
#include "aliquot/scoped/growing_scope.h"
#include "aliquot/scoped/red_zones.h"
#include "tests/fake_device.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Values = std::vector<float>;

Values Download(const Tensor& tensor) { return ValuesOf(Must(tensor.Clone())); }

class DeviceMemory : public testing::Test {
 protected:
  Tensor Computed(int64_t field_id, float value) {
    Tensor field = Must(step_.AllocateField(field_id));
    device_.Launch(field, value);
    return field;
  }
  Tensor Upload(const Values& values) {
    return Must(TensorOf({std::ssize(values)}, values).Clone(limited_));
  }

  FakeDevice device_;
  LimitAllocator limited_{device_, size_t{8} << 20};
  ScopedAllocatorContainer step_{limited_};
};

TEST_F(DeviceMemory, FaultsWhenTheHostTouchesIt) {
  const Tensor tensor = Upload({1});
  EXPECT_DEATH(static_cast<void>(*static_cast<const volatile float*>(tensor.data<float>())), "");
}

TEST_F(DeviceMemory, AJoinAndASplitNeitherCopyNorWait) {
  Must(step_.AddScope(0, Must(ScopeLayout::Unpadded(DType::kFloat32, {{1}, {3}}))));
  Must(step_.AddScope(10, Must(ScopeLayout::Unpadded(DType::kFloat32, {{1}, {2}})),
                      {.parent_field = 2}));
  const Tensor inner = Must(step_.Concat(10, {Computed(11, 2), Computed(12, 3)}));
  const Tensor joined = Must(step_.Concat(0, {Computed(1, 1), inner}));
  const std::vector<Tensor> parts = Must(step_.Split(0, joined));
  EXPECT_EQ(step_.copied_bytes(), 0);
  EXPECT_EQ(device_.waits(), 0);
  EXPECT_EQ(Download(joined), (Values{1, 2, 3, 3}));
  EXPECT_EQ(Download(parts[1]), (Values{2, 3, 3}));
  EXPECT_EQ(Download(Must(joined.Slice(1, 3))), (Values{2, 3}));
}

TEST_F(DeviceMemory, PaddingIsZeroedWhetherOrNotTheFieldsAreInPlace) {
  const ScopeLayout layout = Must(ScopeLayout::Padded(DType::kFloat32, {{1}, {1}}));
  Must(step_.AddScope(0, Must(WithRedZones(layout, 4))));
  Values expected(32, 0);
  expected[0] = 1;
  expected[16] = 2;
  EXPECT_EQ(Download(Must(step_.Concat(0, {Computed(1, 1), Computed(2, 2)}))), expected);
  EXPECT_EQ(step_.copied_bytes(), 0);
  EXPECT_EQ(Download(Must(step_.Concat(0, {Upload({1}), TensorOf({1}, {2})}))), expected);
  EXPECT_EQ(step_.copied_bytes(), 8);
}

TEST_F(DeviceMemory, TheHostsScopesTakeCopies) {
  ScopedAllocatorContainer host;
  Must(host.AddScope(0, Must(ScopeLayout::Unpadded(DType::kFloat32, {{1}, {2}}))));
  EXPECT_EQ(ValuesOf(Must(host.Concat(0, {Upload({1}), Upload({2, 3})}))), (Values{1, 2, 3}));
  GrowingScope rows = Must(GrowingScope::Create(DType::kFloat32, {}));
  Must(rows.Append(Upload({4, 5})));
  EXPECT_EQ(ValuesOf(rows.joined()), (Values{4, 5}));
}

TEST_F(DeviceMemory, ACopyBetweenTwoDevicesGoesByWayOfTheHost) {
  Values values((size_t{1} << 20) + 3);
  std::iota(values.begin(), values.end(), 0);
  FakeDevice other;
  EXPECT_TRUE(Download(Must(Upload(values).Clone(other))) == values);
}

TEST_F(DeviceMemory, TheLimitHolds) {
  EXPECT_TRUE(FailsWith(Tensor::Allocate(DType::kUint8, {9 << 20}, limited_), "out of memory"));
}

TEST_F(DeviceMemory, TheRecorderPassesItOn) {
  const std::string path = Text(testing::TempDir(), "device-", getpid(), ".trace");
  const auto recorder = Must(TraceRecorder::Open(path));
  RecordingAllocator recording(device_, *recorder);
  EXPECT_EQ(Download(Must(TensorOf({2}, {1, 2}).Clone(recording))), (Values{1, 2}));
  Must(recorder->Close());
  unlink(path.c_str());
}

TEST_F(DeviceMemory, TheGuardAndContainersRefuseIt) {
  std::vector<std::string> faults;
  GuardAllocator guard(device_, {.on_fault = [&](auto& fault) { faults.push_back(Text(fault)); }});
  EXPECT_FALSE(Tensor::Allocate(DType::kFloat32, {4}, guard).ok());
  EXPECT_THAT(faults, testing::ElementsAre(testing::HasSubstr("cannot watch a device's memory")));
  EXPECT_THROW(MemoryResource{limited_}, std::invalid_argument);
}

}  // namespace
}  // namespace aliquot
