// What a Job needs of its transport. A build has mpi_peers.cc or no_peers.cc.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "aliquot/ops/collective/job.h"

namespace aliquot::internal {

// What a rank is about to do. Ranks swap these before they touch any data.
struct Intent {
  uint64_t fingerprint = 0;
  int64_t offset = -1;  // Of the tensor in the rank's part of the window, if it lies there.
};

// Every rank must call the methods that communicate in the same order, from one thread at a time.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // That rank's part of the shared window, aligned to a page. Empty if there is no window.
  virtual std::span<std::byte> window(int rank) const = 0;

  // Fails if the transport may not be used from the calling thread.
  virtual absl::Status CheckThread() const = 0;
  // Every rank's intent, valid until the next call. Also a barrier for the window's memory.
  virtual absl::StatusOr<std::span<const Intent>> Swap(Intent own) = 0;
  // Every rank's text, cut to a few hundred bytes.
  virtual absl::StatusOr<std::vector<std::string>> SwapTexts(const std::string& own) = 0;
  // Reduces `count` elements in place, by messages.
  virtual absl::Status Merge(std::byte* data, int count, DType dtype, MergeOp merge) = 0;
};

// Whether a launcher such as mpirun started this process.
bool IsLaunched();

// Null if the process is on its own.
absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const JobOptions& options);

// The process's job, or null.
Job* CurrentJob();

}  // namespace aliquot::internal
