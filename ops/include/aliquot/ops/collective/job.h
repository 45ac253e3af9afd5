// The processes that train together, and the all-reduce among them.
//
//   std::unique_ptr<Job> job = *Job::Start();
//   ScopedAllocatorContainer scopes(job->allocator());
//   ...                                        // Write each gradient into its field.
//   Tensor all = *scopes.Concat(id, gradients);
//   job->AllReduce(all, {.average = true});    // Every field now holds the mean over the ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <absl/status/statusor.h>

#include "aliquot/scoped/tensor.h"

namespace aliquot {

enum class MergeOp : uint8_t { kAdd, kMul, kMin, kMax };

struct Reduction {
  MergeOp merge = MergeOp::kAdd;
  bool average = false;  // Divides the result by the number of ranks.
  uint64_t key = 0;      // Names what is reduced. The ranks must agree on it, as on the rest.
};

struct JobOptions {
  // The size of each rank's part of the shared window; 0 switches the window off. Only the pages
  // that are used take memory. The default is the environment's ALIQUOT_WINDOW_BYTES, or else an
  // equal share of half the room in /dev/shm, up to 16 GiB. A limit on address space makes it
  // smaller, and if any rank cannot map it, the job does without.
  std::optional<size_t> window_bytes;
};

// A process has at most one at a time, which CollectiveReduce nodes use. It must outlive the models
// and tensors that use its allocator. Thread-safe, but every rank must make the same calls in the
// same order. If MPI runs below MPI_THREAD_SERIALIZED, calls from all but its main thread fail.
class Job {
 public:
  // Joins the other ranks if the process was started by mpirun, or has initialised MPI itself.
  // Otherwise the job has one rank, and MPI is left alone.
  static absl::StatusOr<std::unique_ptr<Job>> Start(const JobOptions& options = {});

  // Calls Finish, and ends MPI if Start began it.
  ~Job();

  int rank() const;
  int size() const;

  // Memory that the ranks of one host sum directly. Without a window, and when the window is full,
  // it hands out the default allocator's.
  Allocator& allocator();
  bool has_window() const;

  // Overwrites the tensor, on every rank, with the reduction over all ranks. It is float32,
  // float64, int32 or int64. If the ranks disagree on the type, the shape or `reduction`, or one of
  // them has finished, this fails on all of them with what each was doing, as does every later
  // call.
  absl::Status AllReduce(Tensor& tensor, const Reduction& reduction = {});

  // Tells the other ranks that this one is done, or why it failed, and waits for them. Returns
  // `outcome` if that is an error, and otherwise fails if another rank failed or had more to
  // reduce.
  absl::Status Finish(const absl::Status& outcome = absl::OkStatus());

 private:
  struct State;
  explicit Job(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace aliquot
