// oneDNN clips with the processor's maximum, which turns NaN into the bound. A pass of our own over
// every output would cost a light convolution a tenth of its time. But that instruction raises the
// floating-point flag for an invalid operation when it meets a NaN, so the fused code runs first,
// and the work is only done again, unfused, if the flag is up.
#include "ops/convolution/safeguards.h"

#include <sys/mman.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/threads.h"
#include "ops/prepare/support.h"

namespace aliquot::ops::dnn {
namespace {

bool TakeInvalidFlag() {
  if (std::fetestexcept(FE_INVALID) == 0) return false;
  std::feclearexcept(FE_INVALID);
  return true;
}

// Each thread has its own flag.
bool TakeInvalidFlags(int threads) { return threads > 1 || TakeInvalidFlag(); }

// A sum overwrites what it adds to, so it cannot be done again; and after one, oneDNN 2.6 crashes
// on an activation if a row lies wholly in the padding. It takes a slope of 0 for a plain Relu.
bool LeavesActivationToOneDnn(const Problem& problem) {
  const auto [function, alpha, beta] = problem.activation;
  return !problem.accumulates && (function != Function::kLeakyRelu || alpha != 0);
}

Problem WithoutActivation(Problem problem) {
  problem.activation = {};
  return problem;
}

class SafeguardedPrimitive final : public GeneratedPrimitive {
 public:
  SafeguardedPrimitive(const Problem& problem, std::unique_ptr<GeneratedPrimitive> inner)
      : problem_(problem), inner_(std::move(inner)) {
    const Ints& size = problem.window.kernel.empty() ? problem.size : problem.window.output;
    elements_ = std::accumulate(size.begin(), size.end(), problem.batch * problem.outputs,
                                std::multiplies<>());
  }

  size_t scratch_bytes() const override { return inner_->scratch_bytes(); }
  size_t bytes() const override { return inner_->bytes(); }

  void Run(const float* source, const float* weights, const float* bias, float* destination,
           std::byte* scratch) const override {
    // For the rare cases, whose scratch is not in the plan.
    const auto run_instead = [&](const Problem& problem) {
      const internal::ThreadCount threads(internal::TeamSize());
      const std::shared_ptr<const Primitive> other = For(problem);
      const AlignedBytes room(other->scratch_bytes());
      other->Run(source, weights, bias, destination, room.data());
    };
    const auto run = [&] { inner_->Run(source, weights, bias, destination, scratch); };
    if (internal::TeamSize() != threads_) return run_instead(problem_);
    if (!LeavesActivationToOneDnn(problem_)) {
      run();
      return Activate(destination);
    }
    if (problem_.activation.function != Function::kClip) return run();
    TakeInvalidFlag();
    run();
    if (!TakeInvalidFlags(threads_)) return;
    run_instead(WithoutActivation(problem_));
    // The two may round differently, and an old flag on another thread must not change a bit.
    const auto is_finite = [](float value) { return std::isfinite(value); };
    std::all_of(destination, destination + elements_, is_finite) ? run() : Activate(destination);
  }

 private:
  void Activate(float* values) const {
    if (problem_.activation.function == Function::kNone) return;
    ParallelFor(elements_, 1, [&](int64_t begin, int64_t end) {
      simd::Activate(problem_.activation, values + begin, values + begin, end - begin);
    });
  }

  const Problem problem_;
  const std::unique_ptr<GeneratedPrimitive> inner_;
  const int threads_ = internal::TeamSize();
  int64_t elements_ = 0;
};

}  // namespace

AlignedBytes::AlignedBytes(size_t bytes) {
  absl::StatusOr<Tensor> tensor = Tensor::Allocate(DType::kUint8, {static_cast<int64_t>(bytes)});
  if (!tensor.ok()) throw std::bad_alloc();
  tensor_ = *std::move(tensor);
}

void CheckRoomForCode() {
  // Each of a primitive's kernels takes a quarter of a MiB of addresses, and it may have hundreds.
  constexpr size_t kRoom = size_t{64} << 20;
  void* room = mmap(nullptr, kRoom, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) throw std::bad_alloc();
  munmap(room, kRoom);
}

std::shared_ptr<const GeneratedPrimitive> WithSafeguards(
    const Problem& problem,
    absl::FunctionRef<std::unique_ptr<GeneratedPrimitive>(const Problem&)> make) {
  return std::make_shared<SafeguardedPrimitive>(
      problem, make(LeavesActivationToOneDnn(problem) ? problem : WithoutActivation(problem)));
}

}  // namespace aliquot::ops::dnn
