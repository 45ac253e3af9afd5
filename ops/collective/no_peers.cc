// The transport of a build without MPI. Under a launcher the ranks know who they are, so they can
// work side by side, but they fail if they try to reduce.
#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include <absl/strings/numbers.h>

#include "aliquot/allocator/status.h"
#include "ops/collective/peers.h"

namespace aliquot::internal {
namespace {

// The first of these variables that holds a number, or 0.
int LauncherSays(std::initializer_list<const char*> names) {
  constexpr int kMaxRanks = 1 << 24;
  for (const char* name : names) {
    const char* text = std::getenv(name);
    int number = 0;
    if (text != nullptr && absl::SimpleAtoi(text, &number)) return std::clamp(number, 0, kMaxRanks);
  }
  return 0;
}

class UnreachablePeers final : public Peers {
 public:
  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::span<std::byte> window(int /*rank*/) const override { return {}; }
  absl::Status CheckThread() const override { return absl::OkStatus(); }

  // No disagreement can be heard of.
  absl::StatusOr<std::span<const Intent>> Swap(Intent own) override {
    intents_.assign(size_, own);
    return std::span<const Intent>(intents_);
  }
  absl::StatusOr<std::vector<std::string>> SwapTexts(const std::string& own) override {
    return std::vector(size_, own);
  }
  absl::Status Merge(std::byte* /*data*/, int /*count*/, DType /*dtype*/,
                     MergeOp /*merge*/) override {
    return Unsupported("cannot reduce over ", size_, " ranks: it was built without MPI");
  }

 private:
  const int rank_ = LauncherSays({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"});
  const int size_ = std::max(rank_ + 1, LauncherSays({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                                      "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}));
  std::vector<Intent> intents_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const JobOptions& /*options*/) {
  return std::unique_ptr<Peers>(IsLaunched() ? std::make_unique<UnreachablePeers>() : nullptr);
}

}  // namespace aliquot::internal
