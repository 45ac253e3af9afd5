// The transport over MPI, with a shared window where all ranks are on one host.
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>
#include <sys/resource.h>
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
#include "ops/collective/shared_memory.h"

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

absl::Status MpiStatus(int code, const char* call) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  if (MPI_Error_string(code, text, &length) != MPI_SUCCESS) text[0] = '\0';
  return absl::InternalError(Text(call, " failed with the code ", code, ": ", text));
}

#define ALIQUOT_MPI(call, ...) ALIQUOT_RETURN_IF_ERROR(MpiStatus(call(__VA_ARGS__), #call))

// Infinite limits come out as the largest number.
uint64_t LimitOn(decltype(RLIMIT_AS) resource) {
  rlimit limit = {};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : 0;
}

absl::StatusOr<uint64_t> WantedWindowBytes(const JobOptions& options, int ranks) {
  // A page that /dev/shm has no room for is a bus error.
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
  // Each rank maps all the parts, and needs most of its addresses for other things. Growing a file
  // past its limit is a signal.
  const uint64_t allowed = std::min(LimitOn(RLIMIT_AS) / 4, LimitOn(RLIMIT_FSIZE) / 2);
  return std::min({bytes, share / 8 * 7, allowed / ranks});
}

class MpiPeers final : public Peers {
 public:
  explicit MpiPeers(bool owns_mpi) : owns_mpi_(owns_mpi) {}

  // Nothing can be done here about a failure.
  ~MpiPeers() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    if (world_ != MPI_COMM_NULL) MPI_Comm_free(&world_);
    if (owns_mpi_) MPI_Finalize();
  }

  // On a communicator of our own, errors are returned and do not abort the job.
  absl::Status Join() {
    if (owns_mpi_) ALIQUOT_MPI(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    const absl::Status status = MpiStatus(MPI_Comm_dup(MPI_COMM_WORLD, &world_), "MPI_Comm_dup");
    // The program's own calls may count on the default.
    if (owns_mpi_) ALIQUOT_MPI(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    ALIQUOT_RETURN_IF_ERROR(status);
    ALIQUOT_MPI(MPI_Comm_set_errhandler, world_, MPI_ERRORS_RETURN);
    ALIQUOT_MPI(MPI_Comm_rank, world_, &rank_);
    ALIQUOT_MPI(MPI_Comm_size, world_, &size_);
    ALIQUOT_MPI(MPI_Query_thread, &thread_level_);
    intents_.resize(size_);
    return CheckThread();
  }

  // The window gets the smallest size that any rank asks for, and there is none unless every rank
  // can map it. It is not MPI's own: MPI_Win_allocate_shared is missing from some of its
  // components, and a rank that fails in it leaves the others waiting there.
  absl::Status OpenWindow(uint64_t bytes) {
    MPI_Comm host = MPI_COMM_NULL;
    int on_host = 0;
    ALIQUOT_MPI(MPI_Comm_split_type, world_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
    ALIQUOT_MPI(MPI_Comm_size, host, &on_host);
    ALIQUOT_MPI(MPI_Comm_free, &host);
    ALIQUOT_MPI(MPI_Allreduce, MPI_IN_PLACE, &bytes, 1, MPI_UINT64_T, MPI_MIN, world_);
    const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    bytes -= bytes % page;
    if (bytes == 0 || on_host != size_ || size_ == 1) return absl::OkStatus();

    const uint64_t stride = page + bytes;  // The mailbox comes first.
    SharedMemory memory = rank_ == 0 ? SharedMemory::Create(stride * size_) : SharedMemory();
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<std::string> names, SwapTexts(memory.name()));
    if (rank_ != 0 && !names[0].empty()) memory = SharedMemory::Open(names[0], stride * size_);
    int mapped = memory.bytes().empty() ? 0 : 1;
    if (mapped != 0) new (&memory.bytes()[rank_ * stride]) Mailbox;
    ALIQUOT_MPI(MPI_Allreduce, MPI_IN_PLACE, &mapped, 1, MPI_INT, MPI_MIN, world_);
    memory.Unlink();
    if (mapped == 0) return absl::OkStatus();
    window_ = std::move(memory);
    for (int rank = 0; rank < size_; ++rank) {
      mailboxes_.push_back(reinterpret_cast<Mailbox*>(&window_.bytes()[rank * stride]));
      parts_.push_back(window_.bytes().subspan(rank * stride + page, bytes));
    }
    return absl::OkStatus();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::span<std::byte> window(int rank) const override {
    return parts_.empty() ? std::span<std::byte>() : parts_[rank];
  }

  absl::Status CheckThread() const override {
    int is_main = 1;
    if (thread_level_ < MPI_THREAD_SERIALIZED) ALIQUOT_MPI(MPI_Is_thread_main, &is_main);
    if (is_main != 0) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "MPI was started below MPI_THREAD_SERIALIZED, so only its main thread may use the job");
  }

  absl::StatusOr<std::span<const Intent>> Swap(Intent own) override {
    if (mailboxes_.empty()) {
      ALIQUOT_MPI(MPI_Allgather, &own, sizeof own, MPI_BYTE, intents_.data(), sizeof own, MPI_BYTE,
                  world_);
      return std::span<const Intent>(intents_);
    }
    ++round_;
    mailboxes_[rank_]->intents[round_ % 2] = own;
    mailboxes_[rank_]->round.store(round_, std::memory_order_release);
    for (int rank = 0; rank < size_; ++rank) {
      ALIQUOT_RETURN_IF_ERROR(AwaitRound(*mailboxes_[rank]));
      intents_[rank] = mailboxes_[rank]->intents[round_ % 2];
    }
    return std::span<const Intent>(intents_);
  }

  absl::StatusOr<std::vector<std::string>> SwapTexts(const std::string& own) override {
    std::vector<std::array<char, kTextBytes>> all(size_);
    own.copy(all[rank_].data(), kTextBytes - 1);
    ALIQUOT_MPI(MPI_Allgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all.data(), kTextBytes, MPI_CHAR,
                world_);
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
    ALIQUOT_MPI(MPI_Allreduce, MPI_IN_PLACE, data, count, type, ops[static_cast<int>(merge)],
                world_);
    return absl::OkStatus();
  }

 private:
  // Spins, then lets others have the core, then sleeps and keeps the program's own messages moving.
  absl::Status AwaitRound(const Mailbox& mailbox) const {
    constexpr int64_t kSpins = 4'000;
    constexpr int64_t kYields = 20'000;
    for (int64_t tries = 0; mailbox.round.load(std::memory_order_acquire) < round_; ++tries) {
      if (tries > kSpins + kYields) {
        int pending = 0;
        ALIQUOT_MPI(MPI_Iprobe, MPI_ANY_SOURCE, MPI_ANY_TAG, world_, &pending, MPI_STATUS_IGNORE);
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      } else if (tries > kSpins) {
        std::this_thread::yield();
      }
    }
    return absl::OkStatus();
  }

  const bool owns_mpi_;
  MPI_Comm world_ = MPI_COMM_NULL;
  SharedMemory window_;
  int thread_level_ = MPI_THREAD_SINGLE;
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
  ALIQUOT_MPI(MPI_Initialized, &initialized);
  ALIQUOT_MPI(MPI_Finalized, &finalized);
  if (finalized != 0) return absl::FailedPreconditionError("MPI has ended, and cannot start again");
  if (initialized == 0) {
    if (!IsLaunched()) return std::unique_ptr<Peers>();
    int provided = 0;
    ALIQUOT_MPI(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  }
  auto peers = std::make_unique<MpiPeers>(/*owns_mpi=*/initialized == 0);
  ALIQUOT_RETURN_IF_ERROR(peers->Join());
  const absl::StatusOr<uint64_t> bytes = WantedWindowBytes(options, peers->size());
  ALIQUOT_RETURN_IF_ERROR(peers->OpenWindow(bytes.value_or(0)));
  // A rank that cannot start takes the others with it, so that none waits for it.
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<std::string> faults,
                           peers->SwapTexts(std::string(bytes.status().message())));
  for (const std::string& fault : faults) {
    if (!fault.empty()) return Invalid(fault);
  }
  return peers;
}

#undef ALIQUOT_MPI

}  // namespace aliquot::internal
