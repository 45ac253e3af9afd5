#include "aliquot/ops/collective/job.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "aliquot/allocator/status.h"
#include "allocator/system/mutex.h"
#include "ops/collective/peers.h"
#include "ops/collective/window_allocator.h"
#include "ops/rewrite/fingerprint.h"
#include "scoped/storage.h"

namespace aliquot {
namespace {

using internal::Intent;

constexpr uint64_t kDone = 0;  // The fingerprints of ranks that reduce no more.
constexpr uint64_t kFailed = 1;

// MPI takes a temporary buffer of the message's size, and a much larger one faults in every call.
constexpr size_t kMessageBytes = size_t{2} << 20;
// A direct sum visits each block several times, so a block of every rank must fit the first cache.
constexpr size_t kBlockBytes = size_t{4} << 10;

std::atomic<bool> has_job = false;
std::atomic<Job*> current_job = nullptr;

template <typename T, typename Merge>
void MergeInto(T* total, const T* part, size_t count, Merge merge) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) total[i] = merge(total[i], part[i]);
}

// `Wrapping` is T, or the unsigned type in which an integer's overflow is defined.
template <typename T, typename Wrapping = T>
struct Arithmetic {
  static void Merge(MergeOp merge, std::byte* into, const std::byte* from, size_t count) {
    auto* total = reinterpret_cast<T*>(into);
    const auto* part = reinterpret_cast<const T*>(from);
    switch (merge) {
      case MergeOp::kAdd:
        return MergeInto(total, part, count, [](Wrapping a, Wrapping b) { return T(a + b); });
      case MergeOp::kMul:
        return MergeInto(total, part, count, [](Wrapping a, Wrapping b) { return T(a * b); });
      case MergeOp::kMin:
        return MergeInto(total, part, count, [](T a, T b) { return b < a ? b : a; });
      case MergeOp::kMax:
        return MergeInto(total, part, count, [](T a, T b) { return b > a ? b : a; });
    }
  }

  static void Divide(std::byte* data, size_t count, int ranks) {
    auto* values = reinterpret_cast<T*>(data);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) values[i] /= static_cast<T>(ranks);
  }
};

struct Loops {
  void (*merge)(MergeOp, std::byte*, const std::byte*, size_t) = nullptr;
  void (*divide)(std::byte*, size_t, int) = nullptr;
};

template <typename... Types>
constexpr Loops kLoops = {Arithmetic<Types...>::Merge, Arithmetic<Types...>::Divide};

const Loops* LoopsFor(DType dtype) {
  if (dtype == DType::kFloat32) return &kLoops<float>;
  if (dtype == DType::kFloat64) return &kLoops<double>;
  if (dtype == DType::kInt32) return &kLoops<int32_t, uint32_t>;
  return dtype == DType::kInt64 ? &kLoops<int64_t, uint64_t> : nullptr;
}

uint64_t FingerprintOf(const Tensor& tensor, const Reduction& reduction) {
  internal::Fingerprint fingerprint;
  fingerprint.Add({static_cast<int64_t>(reduction.key), static_cast<int64_t>(reduction.merge),
                   reduction.average, static_cast<int64_t>(tensor.dtype())});
  fingerprint.Add(tensor.shape());
  return std::max(fingerprint.value(), kFailed + 1);
}

std::string Describe(const Tensor& tensor, const Reduction& reduction) {
  constexpr const char* kNames[] = {"Add", "Mul", "Min", "Max"};
  return Text("reduces ", tensor.dtype(), tensor.shape(), " with ",
              kNames[static_cast<int>(reduction.merge)], reduction.average ? " and Div" : "",
              " under the key ", reduction.key);
}

}  // namespace

struct Job::State {
  explicit State(std::unique_ptr<internal::Peers> joined)
      : peers(std::move(joined)),
        window(peers ? peers->window(peers->rank()) : std::span<std::byte>()) {}

  // Why the job ends. Every rank has seen the same intents, so all come here together.
  absl::Status Disagree(std::span<const Intent> intents, const std::string& own)
      ALIQUOT_REQUIRES(mutex) {
    const auto failed = std::ranges::find(intents, kFailed, &Intent::fingerprint);
    const auto other = std::ranges::find_if(
        intents, [&](Intent intent) { return intent.fingerprint != intents[0].fingerprint; });
    const auto rank = (failed != intents.end() ? failed : other) - intents.begin();
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<std::string> texts, peers->SwapTexts(own));
    return failed != intents.end()
               ? absl::AbortedError(Text("rank ", rank, " failed: ", texts[rank]))
               : Invalid("the ranks disagree on the graph or its shapes: rank 0 ", texts[0],
                         ", but rank ", rank, " ", texts[rank]);
  }

  // Each rank reduces its share of every rank's tensor, in the order of the ranks.
  absl::Status SumDirectly(const Tensor& tensor, const Reduction& reduction,
                           std::span<const Intent> intents) ALIQUOT_REQUIRES(mutex) {
    const int ranks = peers->size();
    const Loops& loops = *LoopsFor(tensor.dtype());
    absl::InlinedVector<std::byte*, 16> copies(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      copies[rank] = peers->window(rank).data() + intents[rank].offset;
    }
    const size_t share = RoundUp((tensor.bytes() + ranks - 1) / ranks, kAlignment);
    const size_t end = std::min(tensor.bytes(), share * (peers->rank() + 1));
    for (size_t at = share * peers->rank(); at < end; at += kBlockBytes) {
      const size_t bytes = std::min(kBlockBytes, end - at);
      const size_t count = bytes / SizeOf(tensor.dtype());
      std::byte* total = copies[0] + at;
      for (int rank = 1; rank < ranks; ++rank) {
        loops.merge(reduction.merge, total, copies[rank] + at, count);
      }
      if (reduction.average) loops.divide(total, count, ranks);
      for (int rank = 1; rank < ranks; ++rank) std::memcpy(copies[rank] + at, total, bytes);
    }
    return peers->Swap({}).status();
  }

  absl::Status SumByMessages(Tensor& tensor, const Reduction& reduction) ALIQUOT_REQUIRES(mutex) {
    for (size_t at = 0; at < tensor.bytes(); at += kMessageBytes) {
      const size_t count = std::min(kMessageBytes, tensor.bytes() - at) / SizeOf(tensor.dtype());
      std::byte* chunk = tensor.raw() + at;
      ALIQUOT_RETURN_IF_ERROR(
          peers->Merge(chunk, static_cast<int>(count), tensor.dtype(), reduction.merge));
      if (reduction.average) LoopsFor(tensor.dtype())->divide(chunk, count, peers->size());
    }
    return absl::OkStatus();
  }

  absl::Status Reduce(Tensor& tensor, const Reduction& reduction) ALIQUOT_REQUIRES(mutex) {
    const Intent own = {FingerprintOf(tensor, reduction), window.OffsetOf(tensor.raw())};
    ALIQUOT_ASSIGN_OR_RETURN(const std::span<const Intent> intents, peers->Swap(own));
    if (std::ranges::count(intents, own.fingerprint, &Intent::fingerprint) != peers->size()) {
      return Disagree(intents, Describe(tensor, reduction));
    }
    if (std::ranges::count(intents, -1, &Intent::offset) > 0) {
      return SumByMessages(tensor, reduction);
    }
    return SumDirectly(tensor, reduction, intents);
  }

  absl::Status Leave(const absl::Status& outcome) ALIQUOT_REQUIRES(mutex) {
    ALIQUOT_ASSIGN_OR_RETURN(const auto intents, peers->Swap({outcome.ok() ? kDone : kFailed}));
    if (std::ranges::count(intents, kDone, &Intent::fingerprint) == peers->size()) {
      return absl::OkStatus();
    }
    return Disagree(intents, outcome.ok() ? "has finished" : std::string(outcome.message()));
  }

  // Null in a job of one. The methods that communicate are called with `mutex` held.
  const std::unique_ptr<internal::Peers> peers;
  internal::WindowAllocator window;
  internal::Mutex mutex;
  std::optional<absl::Status> ended ALIQUOT_GUARDED_BY(mutex);
};

bool internal::IsLaunched() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

Job* internal::CurrentJob() { return current_job; }

absl::StatusOr<std::unique_ptr<Job>> Job::Start(const JobOptions& options) {
  if (has_job.exchange(true)) return absl::FailedPreconditionError("the process has a job already");
  absl::StatusOr<std::unique_ptr<internal::Peers>> peers = internal::JoinPeers(options);
  if (!peers.ok()) {
    has_job = false;
    return peers.status();
  }
  return std::unique_ptr<Job>(new Job(std::make_unique<State>(*std::move(peers))));
}

Job::Job(std::unique_ptr<State> state) : state_(std::move(state)) { current_job = this; }

Job::~Job() {
  Finish().IgnoreError();
  current_job = nullptr;
  state_.reset();
  has_job = false;
}

int Job::rank() const { return state_->peers ? state_->peers->rank() : 0; }
int Job::size() const { return state_->peers ? state_->peers->size() : 1; }
bool Job::has_window() const { return state_->peers && !state_->peers->window(0).empty(); }
Allocator& Job::allocator() { return has_window() ? state_->window : DefaultAllocator(); }

absl::Status Job::AllReduce(Tensor& tensor, const Reduction& reduction) {
  if (!tensor) return Invalid("the tensor to reduce is null");
  if (internal::IsOnDevice(tensor)) return Invalid("the tensor to reduce is in a device's memory");
  if (LoopsFor(tensor.dtype()) == nullptr) return Unsupported("cannot reduce ", tensor.dtype());
  if (reduction.merge > MergeOp::kMax) return Invalid("there is no such merge op");
  State& state = *state_;
  const internal::Lock lock(state.mutex);
  if (state.ended) {
    return state.ended->ok() ? absl::FailedPreconditionError("the job has finished") : *state.ended;
  }
  if (size() == 1) return absl::OkStatus();
  ALIQUOT_RETURN_IF_ERROR(state.peers->CheckThread());
  absl::Status status = state.Reduce(tensor, reduction);
  // The ranks are out of step after any failure, unless they never tried to reach one another.
  if (!status.ok() && !absl::IsUnimplemented(status)) state.ended = status;
  return status;
}

absl::Status Job::Finish(const absl::Status& outcome) {
  State& state = *state_;
  const internal::Lock lock(state.mutex);
  if (!state.ended) {
    if (size() > 1) ALIQUOT_RETURN_IF_ERROR(state.peers->CheckThread());
    state.ended = size() > 1 ? state.Leave(outcome) : absl::OkStatus();
  }
  return outcome.ok() ? *state.ended : outcome;
}

}  // namespace aliquot
