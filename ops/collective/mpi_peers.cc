// The transport over MPI, with a shared window where all ranks are on one host.
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <new>
#include <thread>

#include <absl/strings/numbers.h>

#include "aliquot/allocator/status.h"
#include "ops/collective/peers.h"

namespace aliquot::internal {
namespace {

constexpr uint64_t kMaxDefaultWindowBytes = uint64_t{16} << 30;
constexpr int kTextBytes = 512;

// The first page of a rank's part of the window. No rank gets more than one round ahead of another,
// so two intents are enough.
struct Mailbox {
  std::atomic<uint64_t> round = 0;
  std::array<Intent, 2> intents;
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "other processes read the mailbox");

absl::StatusOr<uint64_t> WantedWindowBytes(const JobOptions& options, int ranks) {
  // MPI cannot back a window with more than /dev/shm has room for.
  struct statvfs room = {};
  if (statvfs("/dev/shm", &room) != 0) return 0;
  const uint64_t share = uint64_t{room.f_bavail} * room.f_frsize / ranks;
  uint64_t bytes = std::min(share / 2, kMaxDefaultWindowBytes);
  const char* text = std::getenv("ALIQUOT_WINDOW_BYTES");
  if (options.window_bytes) {
    bytes = *options.window_bytes;
  } else if (text != nullptr && !absl::SimpleAtoi(text, &bytes)) {
    return Invalid("ALIQUOT_WINDOW_BYTES is '", text, "', not a number of bytes");
  }
  return std::min(bytes, share / 8 * 7);
}

class MpiPeers final : public Peers {
 public:
  explicit MpiPeers(bool owns_mpi) : owns_mpi_(owns_mpi) {
    MPI_Comm_dup(MPI_COMM_WORLD, &world_);
    MPI_Comm_rank(world_, &rank_);
    MPI_Comm_size(world_, &size_);
    intents_.resize(size_);
  }

  ~MpiPeers() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    if (window_ != MPI_WIN_NULL) MPI_Win_free(&window_);
    MPI_Comm_free(&world_);
    if (owns_mpi_) MPI_Finalize();
  }

  // The window gets the smallest size that any rank asks for.
  void OpenWindow(uint64_t bytes) {
    MPI_Comm host = MPI_COMM_NULL;
    int on_host = 0;
    MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &on_host);
    MPI_Comm_free(&host);
    MPI_Allreduce(MPI_IN_PLACE, &bytes, 1, MPI_UINT64_T, MPI_MIN, world_);
    const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    bytes -= bytes % page;
    if (bytes == 0 || on_host != size_ || size_ == 1) return;

    // One page is for alignment, and one for the mailbox.
    void* base = nullptr;
    MPI_Win_allocate_shared(static_cast<MPI_Aint>(bytes + 2 * page), 1, MPI_INFO_NULL, world_,
                            static_cast<void*>(&base), &window_);
    for (int rank = 0; rank < size_; ++rank) {
      MPI_Aint size = 0;
      int unit = 0;
      MPI_Win_shared_query(window_, rank, &size, &unit, static_cast<void*>(&base));
      auto* start = reinterpret_cast<std::byte*>(RoundUp(reinterpret_cast<uint64_t>(base), page));
      mailboxes_.push_back(rank == rank_ ? new (start) Mailbox : reinterpret_cast<Mailbox*>(start));
      parts_.emplace_back(start + page, bytes);
    }
    MPI_Barrier(world_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::span<std::byte> window(int rank) const override {
    return parts_.empty() ? std::span<std::byte>() : parts_[rank];
  }

  std::span<const Intent> Swap(Intent own) override {
    if (mailboxes_.empty()) {
      MPI_Allgather(&own, sizeof own, MPI_BYTE, intents_.data(), sizeof own, MPI_BYTE, world_);
      return intents_;
    }
    ++round_;
    mailboxes_[rank_]->intents[round_ % 2] = own;
    mailboxes_[rank_]->round.store(round_, std::memory_order_release);
    for (int rank = 0; rank < size_; ++rank) {
      AwaitRound(*mailboxes_[rank]);
      intents_[rank] = mailboxes_[rank]->intents[round_ % 2];
    }
    return intents_;
  }

  std::vector<std::string> SwapTexts(const std::string& own) override {
    std::vector<std::array<char, kTextBytes>> all(size_);
    own.copy(all[rank_].data(), kTextBytes - 1);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all.data(), kTextBytes, MPI_CHAR, world_);
    std::vector<std::string> texts;
    texts.reserve(size_);
    for (const auto& text : all) texts.emplace_back(text.data());
    return texts;
  }

  absl::Status Merge(std::byte* data, int count, DType dtype, MergeOp merge) override {
    const std::array ops = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
    MPI_Datatype type = dtype == DType::kFloat32   ? MPI_FLOAT
                        : dtype == DType::kFloat64 ? MPI_DOUBLE
                        : dtype == DType::kInt32   ? MPI_INT32_T
                                                   : MPI_INT64_T;
    const int code =
        MPI_Allreduce(MPI_IN_PLACE, data, count, type, ops[static_cast<int>(merge)], world_);
    if (code == MPI_SUCCESS) return absl::OkStatus();
    return absl::InternalError(Text("MPI_Allreduce failed with the code ", code));
  }

 private:
  // Spins, then lets others have the core, then sleeps and keeps the program's own messages moving.
  void AwaitRound(const Mailbox& mailbox) const {
    constexpr int64_t kSpins = 4'000;
    constexpr int64_t kYields = 20'000;
    for (int64_t tries = 0; mailbox.round.load(std::memory_order_acquire) < round_; ++tries) {
      if (tries > kSpins + kYields) {
        int pending = 0;
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, world_, &pending, MPI_STATUS_IGNORE);
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      } else if (tries > kSpins) {
        std::this_thread::yield();
      }
    }
  }

  const bool owns_mpi_;
  MPI_Comm world_ = MPI_COMM_NULL;
  MPI_Win window_ = MPI_WIN_NULL;
  int rank_ = 0;
  int size_ = 1;
  uint64_t round_ = 0;
  std::vector<Mailbox*> mailboxes_;
  std::vector<std::span<std::byte>> parts_;
  std::vector<Intent> intents_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const JobOptions& options) {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (finalized != 0) return absl::FailedPreconditionError("MPI has ended, and cannot start again");
  if (initialized == 0) {
    if (!IsLaunched()) return std::unique_ptr<Peers>();
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  }
  auto peers = std::make_unique<MpiPeers>(/*owns_mpi=*/initialized == 0);
  const absl::StatusOr<uint64_t> bytes = WantedWindowBytes(options, peers->size());
  peers->OpenWindow(bytes.value_or(0));
  // A rank that cannot start takes the others with it, so that none waits for it.
  for (const std::string& fault : peers->SwapTexts(std::string(bytes.status().message()))) {
    if (!fault.empty()) return Invalid(fault);
  }
  return peers;
}

}  // namespace aliquot::internal
