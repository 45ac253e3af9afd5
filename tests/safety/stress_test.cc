// aliquot's own sharing under random graphs, random calls, failing allocations and threads.
// ALIQUOT_SEEDS says how many seeds each random test takes, from ALIQUOT_FIRST_SEED on.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "aliquot/allocator/guard/guard_allocator.h"
#include "aliquot/safety/check.h"
#include "runtime/compile/compile.h"
#include "runtime/compile/phases.h"
#include "runtime/execute/step.h"
#include "runtime/model/model_state.h"
#include "tests/runtime/programs.h"
#include "tests/safety/random_graph.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

uint64_t FromEnvironment(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : otherwise;
}

// Stops at the first seed that fails.
template <typename Test>
void ForEachSeed(uint64_t count, Test test) {
  const uint64_t first = FromEnvironment("ALIQUOT_FIRST_SEED", 0);
  const uint64_t end = first + FromEnvironment("ALIQUOT_SEEDS", count);
  for (uint64_t seed = first; seed < end && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(Text("seed ", seed));
    EXPECT_NO_THROW(test(seed));
  }
}

bool SameBits(const std::vector<Tensor>& these, const std::vector<Tensor>& those) {
  return std::ranges::equal(these, those, [](const Tensor& a, const Tensor& b) {
    return a.shape() == b.shape() && std::memcmp(a.raw(), b.raw(), a.bytes()) == 0;
  });
}

void ExpectClose(const std::vector<Tensor>& got, const std::vector<Tensor>& want) {
  ASSERT_EQ(got.size(), want.size());
  for (size_t output = 0; output < want.size(); ++output) {
    ASSERT_EQ(got[output].shape(), want[output].shape());
    const auto these = got[output].values<float>();
    const auto those = want[output].values<float>();
    for (size_t i = 0; i < those.size(); ++i) {
      ASSERT_NEAR(these[i], those[i], 1e-3F * (1 + std::abs(those[i])))
          << "a pass changed output " << output;
    }
  }
}

// The graph as it was written: it is lowered and no more, and nothing is shared.
std::vector<Tensor> RunAsWritten(const Model& model, RandomCase given) {
  const internal::OwnContext own({.alias = false, .forward = false, .plan = false});
  Must(internal::RunPhase(Phase::kLower, given.graph, own.context));
  for (const GraphInput& input : given.graph.inputs) {
    given.graph.values[input.value].type = TensorType{input.dtype, *input.shape};
  }
  Must(internal::Settle(given.graph, own.context));
  std::vector<const Tensor*> feeds;
  feeds.reserve(model.inputs().size());
  for (const Model::Input& input : model.inputs()) feeds.push_back(&given.feeds.at(input.name));
  const auto program = Must(internal::Compile(std::move(given.graph), own.context));
  return Must(internal::Step::Run(*program, own.context, feeds, {}, {})).outputs;
}

TEST(RandomGraphs, TwoFormsOfOneConvolutionAgree) {
  const RandomCase given = MakeRandomCase(1143);
  const Model model = Must(Model::Create(given.graph, given.options));
  const StepResult result = Must(model.Run(given.feeds));
  ExpectClose(result.outputs, RunAsWritten(model, given));
}

TEST(RandomGraphs, SharingChangesNoBit) {
  int64_t forwarded = 0;
  ForEachSeed(400, [&](uint64_t seed) {
    RandomCase given = MakeRandomCase(seed);
    GuardAllocator guard(DefaultAllocator(), {.quarantine_bytes = 1 << 20});
    given.options.allocator = &guard;
    const Model model = Must(Model::Create(given.graph, given.options));
    const CheckReport report = Must(CheckSharing(model, given.feeds));
    for (const Finding& finding : report.findings) ADD_FAILURE() << finding;

    const StepResult first = Must(model.Run(given.feeds));
    forwarded += first.stats.forwarded;
    ExpectClose(first.outputs, RunAsWritten(model, given));
    EXPECT_TRUE(std::ranges::all_of(first.outputs, [](const Tensor& output) {
      return output.bytes() == 0 || output.IsExclusive();
    }));
    if (given.options.plan && report.unplanned_nodes == 0) {
      EXPECT_EQ(first.stats.unplanned_bytes, 0) << "the plan did not hold";
    }

    RunOptions into_buffers;
    for (const Tensor& output : first.outputs) {
      into_buffers.outputs.push_back(Must(Tensor::Allocate(output.dtype(), output.shape(), guard)));
    }
    Must(model.Run(given.feeds, into_buffers));
    EXPECT_TRUE(SameBits(into_buffers.outputs, first.outputs));
    model.Trim();
    guard.Verify();
    EXPECT_EQ(guard.fault_count(), 0);
    if (HasFailure()) {
      VisitPrograms(model, given.feeds, [&](const internal::Program& program) {
        ADD_FAILURE() << Listing(given.graph) << "\nbecame\n" << Listing(program.graph);
      });
    }
  });
  EXPECT_GT(forwarded, 0);
}

// Fails its nth allocation from now, and counts the blocks that are out.
class FailingAllocator final : public Allocator {
 public:
  void* Allocate(size_t bytes, size_t alignment) override {
    if (countdown-- == 0) return nullptr;
    ++blocks;
    return DefaultAllocator().Allocate(bytes, alignment);
  }
  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    --blocks;
    DefaultAllocator().Deallocate(block, bytes, alignment);
  }

  int64_t countdown = -1;
  int64_t blocks = 0;
};

TEST(FailureInjection, AStepSurvivesTheFailureOfEachAllocationInTurn) {
  int64_t failures = 0;
  ForEachSeed(80, [&](uint64_t seed) {
    RandomCase given = MakeRandomCase(seed);
    const std::vector<Tensor> expected =
        Must(Must(Model::Create(given.graph, given.options)).Run(given.feeds)).outputs;
    FailingAllocator allocator;
    given.options.allocator = &allocator;
    const Model model = Must(Model::Create(given.graph, given.options));
    for (int64_t nth = 0;; ++nth, ++failures) {
      model.Trim();
      ASSERT_EQ(allocator.blocks, 0) << "after allocation " << nth - 1 << " failed";
      allocator.countdown = nth;
      const absl::StatusOr<StepResult> result = model.Run(given.feeds);
      if (allocator.countdown >= 0) break;
      ASSERT_TRUE(absl::IsResourceExhausted(result.status())) << result.status();
      ASSERT_TRUE(SameBits(Must(model.Run(given.feeds)).outputs, expected));
    }
  });
  EXPECT_GT(failures, 0);
}

TEST(ConcurrentSteps, EachGetsTheResultOfItsOwnFeeds) {
  constexpr int kThreads = 4;
  ForEachSeed(24, [](uint64_t seed) {
    RandomCase given = MakeRandomCase(seed);
    const Model alone = Must(Model::Create(given.graph, given.options));
    // Without fixed shapes, the first steps also race to plan.
    if (seed % 2 == 0) given.graph.inputs[0].shape.reset();
    const Model shared = Must(Model::Create(given.graph, given.options));
    std::atomic<int> wrong = 0;
    std::vector<std::jthread> threads;
    for (int index = 0; index < kThreads; ++index) {
      std::mt19937_64 random(index);
      Feeds feeds = given.feeds;
      feeds["feed_0"] = RandomTensor(random, feeds["feed_0"].shape());
      threads.emplace_back([&, feeds, expected = Must(alone.Run(feeds)).outputs] {
        for (int step = 0; step < 8; ++step) {
          const absl::StatusOr<StepResult> result = shared.Run(feeds);
          if (!result.ok() || !SameBits(result->outputs, expected)) ++wrong;
          if (step == 4) shared.Trim();
        }
      });
    }
    threads.clear();
    EXPECT_EQ(wrong, 0);
  });
}

TEST(ConcurrentSteps, ThreadsFillAndDropTheFieldsOfOneScope) {
  constexpr int kThreads = 4;
  ScopedAllocatorMgr manager;
  const ScopeLayout layout = Must(ScopeLayout::Unpadded(DType::kInt64, Shapes(kThreads, {3})));
  for (int64_t step = 0; step < 50; ++step) {
    Must(manager.GetContainer(step)->AddScope(0, layout));
    std::vector<Tensor> parts(kThreads);
    const auto in_parallel = [](auto work) {
      std::vector<std::jthread> threads(kThreads);
      for (int i = 0; i < kThreads; ++i) threads[i] = std::jthread(work, i);
    };
    in_parallel([&](int i) {
      parts[i] = Must(manager.GetContainer(step)->AllocateField(1 + i));
      std::ranges::fill(parts[i].values<int64_t>(), i);
    });
    const Tensor joined = Must(manager.GetContainer(step)->Concat(0, std::move(parts)));
    manager.Cleanup(step);
    ASSERT_EQ(ValuesOf<int64_t>(joined), (Ints{0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3}));

    // Windows that overlap: whoever finds its own exclusive may write to it.
    parts.assign(kThreads, {});
    Tensor copy = Must(joined.Clone());
    for (int i = 0; i < kThreads; ++i) parts[i] = Must(copy.Slice(2 * i, 2 * i + 4));
    copy.Reset();
    in_parallel([&](int i) {
      EXPECT_EQ(ValuesOf<int64_t>(parts[i]),
                ValuesOf<int64_t>(Must(joined.Slice(2 * i, 2 * i + 4))));
      if (parts[i].IsExclusive()) std::ranges::fill(parts[i].values<int64_t>(), -1);
      parts[i].Reset();
    });
  }
}

// Random calls on scopes and tensors. The oracle keeps what every handle should hold, and counts
// the handles on every byte.
class ScopeOracle {
 public:
  explicit ScopeOracle(uint64_t seed) : random_(seed) {}

  void Run() {
    for (int call = 0; call < 80 && !testing::Test::HasFailure(); ++call) {
      Call();
      Compare();
    }
    handles_.clear();
    manager_.Cleanup(0);
    EXPECT_EQ(guard_.Stats().live_bytes, 0);
    EXPECT_EQ(guard_.fault_count(), 0);
  }

 private:
  using Values = std::vector<uint8_t>;
  struct Handle {
    Tensor tensor;
    Values values;
    int64_t field_id = -1;  // Of the field whose size it has.
  };
  struct Scope {
    int64_t id;
    ScopeLayout layout;
    std::vector<bool> handed_out;
  };

  int64_t Below(size_t count) { return static_cast<int64_t>(random_() % count); }

  void Overwrite(Handle& handle) {
    for (uint8_t& value : handle.tensor.values<uint8_t>()) value = random_();
    handle.values = ValuesOf<uint8_t>(handle.tensor);
  }

  void AddScope(ScopedAllocatorContainer& step) {
    std::vector<Shape> shapes(1 + Below(3));
    for (Shape& shape : shapes) shape = {Below(4) == 0 ? 64 : Below(6)};
    const auto make = Below(2) == 0 ? ScopeLayout::Padded : ScopeLayout::Unpadded;
    Scope scope{next_id_, Must(make(DType::kUint8, shapes)), std::vector<bool>(shapes.size())};
    Must(step.AddScope(scope.id, scope.layout));
    next_id_ += 10;
    scopes_.push_back(std::move(scope));
  }

  void AllocateField(ScopedAllocatorContainer& step, Scope& scope, int64_t index) {
    absl::StatusOr<Tensor> field = step.AllocateField(scope.id + 1 + index);
    ASSERT_EQ(field.ok(), !scope.handed_out[index]) << field.status();
    scope.handed_out[index] = true;
    if (field.ok())
      Overwrite(handles_.emplace_back(Handle{*std::move(field), {}, scope.id + 1 + index}));
  }

  // Joins whatever has the fields' sizes, so that the parts are sometimes in place.
  void Concat(ScopedAllocatorContainer& step, const Scope& scope) {
    std::vector<Tensor> parts;
    Values expected(scope.layout.bytes());
    for (const ScopeLayout::Field& field : scope.layout.fields()) {
      auto part = std::ranges::find(handles_, scope.id + 1 + std::ssize(parts), &Handle::field_id);
      if (part == handles_.end()) {
        part =
            std::ranges::find(handles_, field.bytes, [](auto& each) { return each.values.size(); });
      }
      if (part == handles_.end()) return;
      std::ranges::copy(part->values, expected.begin() + static_cast<int64_t>(field.offset));
      parts.push_back(part->tensor);
    }
    handles_.push_back({Must(step.Concat(scope.id, std::move(parts))), expected});
  }

  void Split(ScopedAllocatorContainer& step, const Scope& scope, const Handle& whole) {
    absl::StatusOr<std::vector<Tensor>> parts = step.Split(scope.id, whole.tensor);
    ASSERT_EQ(parts.ok(), whole.values.size() == scope.layout.bytes());
    for (int64_t i = 0; parts.ok() && i < std::ssize(*parts); ++i) {
      const ScopeLayout::Field& field = scope.layout.fields()[i];
      const uint8_t* first = whole.values.data() + field.offset;
      handles_.push_back({(*parts)[i], Values(first, first + field.bytes), scope.id + 1 + i});
    }
  }

  void Call() {
    ScopedAllocatorContainer& step = *manager_.GetContainer(0);
    const int64_t roll = Below(100);
    if (scopes_.empty() || roll < 5) return AddScope(step);
    Scope& scope = scopes_[Below(3) == 0 ? Below(scopes_.size()) : std::ssize(scopes_) - 1];
    if (handles_.empty() || roll < 25) {
      return AllocateField(step, scope, Below(scope.handed_out.size()));
    }
    const auto chosen = handles_.begin() + Below(handles_.size());
    if (roll < 37) return Concat(step, scope);
    if (roll < 45) return Split(step, scope, Handle(Below(2) == 0 ? *chosen : handles_.back()));
    if (roll < 55) {
      const int64_t end = Below(chosen->values.size() + 1);
      const int64_t begin = Below(end + 1);
      handles_.push_back({Must(chosen->tensor.Slice(begin, end)),
                          Values(chosen->values.begin() + begin, chosen->values.begin() + end)});
    } else if (roll < 59) {
      handles_.push_back(Handle(*chosen));
    } else if (roll < 60) {
      manager_.Cleanup(0);
      scopes_.clear();
    } else if (roll < 75) {
      if (chosen->tensor.IsExclusive()) Overwrite(*chosen);
    } else {
      handles_.erase(chosen);
    }
  }

  void Compare() {
    std::map<const std::byte*, int> handles_on;
    for (const Handle& handle : handles_) {
      for (size_t i = 0; i < handle.values.size(); ++i) ++handles_on[handle.tensor.raw() + i];
    }
    for (const Handle& handle : handles_) {
      ASSERT_EQ(ValuesOf<uint8_t>(handle.tensor), handle.values);
      bool alone = !handle.values.empty();
      for (size_t i = 0; alone && i < handle.values.size(); ++i) {
        alone = handles_on[handle.tensor.raw() + i] == 1;
      }
      ASSERT_EQ(handle.tensor.IsExclusive(), alone) << Describe(handle.tensor.WhyNotExclusive());
    }
  }

  std::mt19937_64 random_;
  GuardAllocator guard_{DefaultAllocator()};
  ScopedAllocatorMgr manager_{guard_};
  std::vector<Scope> scopes_;
  std::vector<Handle> handles_;
  int64_t next_id_ = 0;
};

TEST(ScopeOracleTest, ValuesAndExclusivityMatchByteForByte) {
  ForEachSeed(100, [](uint64_t seed) { ScopeOracle(seed).Run(); });
}

}  // namespace
}  // namespace aliquot
