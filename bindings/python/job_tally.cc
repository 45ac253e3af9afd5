#include "bindings/python/job_tally.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "allocator/adaptors/counters.h"
#include "allocator/system/fork_safe_mutex.h"
#include "bindings/python/host_memory.h"

namespace aliquot::python {

std::atomic<bool> is_job_worker = false;

namespace {

// Starts as zeros.
struct JobTally {
  std::atomic<uint64_t> workers;  // Those that asked for memory.
  std::atomic<uint64_t> hosts;    // A bit for each that a worker hooked.
  std::atomic<uint64_t> allocations, failures, faults;
  std::atomic<size_t> peak_live_bytes, peak_held_bytes;  // Of the largest worker.
  std::array<std::atomic<bool>, 65536> rank_is_taken;
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "Processes cannot share a lock.");

// Each job's tally is mapped over the last one's, so no thread is left with a dangling pointer.
std::atomic<JobTally*> job_tally = nullptr;

// What this process has added to the tally, or had done before it became a worker.
struct TallyContribution {
  bool counted ALIQUOT_GUARDED_BY(mutex) = false;
  AllocatorStats stats ALIQUOT_GUARDED_BY(mutex);
  internal::ForkSafeMutex mutex;
};
TallyContribution& contribution = *new TallyContribution;

constinit thread_local uint64_t small_requests = 0;

// The Pythons of conda have no os.memfd_create.
Object MakeTallyFile(PyObject* args) {
  const char* name = nullptr;
  Parse(args, "s", &name);
  const int file = memfd_create(name, MFD_CLOEXEC);
  return file >= 0 ? FromInt(file) : Own(PyErr_SetFromErrno(PyExc_OSError));
}

Object JoinJob(PyObject* args) {
  int file = -1;
  Parse(args, "i", &file);
  void* const last = job_tally;
  // It is never cut shorter, since Python adds notes after the tally.
  void* pages = posix_fallocate(file, sizeof(JobTally) - 1, 1) != 0
                    ? MAP_FAILED
                    : mmap(last, sizeof(JobTally), PROT_READ | PROT_WRITE,
                           MAP_SHARED | (last != nullptr ? MAP_FIXED : 0), file, 0);
  if (pages == MAP_FAILED) return Own(PyErr_SetFromErrno(PyExc_OSError));
  job_tally = static_cast<JobTally*>(pages);
  return FromInt(sizeof(JobTally));
}

Object SetJobWorker(PyObject* args) {
  int worker = 0;
  Parse(args, "p", &worker);
  if (worker != 0) HostMemory::Get().RestartStats();
  const AllocatorStats inherited = HostMemory::Get().Stats();
  const internal::Lock lock(contribution.mutex);
  contribution.counted = false;
  contribution.stats = inherited;
  small_requests = 0;
  is_job_worker = worker != 0 && job_tally != nullptr;
  return None();
}

Object TallyHost(PyObject* args) {
  int index = 0;
  Parse(args, "i", &index);
  if (is_job_worker) job_tally.load()->hosts |= uint64_t{1} << index;
  return None();
}

Object TakeRank(PyObject* args) {
  uint64_t rank = 0;
  Parse(args, "k", &rank);
  JobTally* tally = job_tally;
  const bool first =
      tally != nullptr && !tally->rank_is_taken[rank % tally->rank_is_taken.size()].exchange(true);
  return Own(PyBool_FromLong(first ? 1 : 0));
}

Object ReadTally(PyObject*) {
  if (job_tally == nullptr) return None();
  const JobTally& tally = *job_tally;
  return Build("(kkkkkkk)", tally.workers.load(), tally.hosts.load(), tally.allocations.load(),
               tally.failures.load(), tally.faults.load(), tally.peak_live_bytes.load(),
               tally.peak_held_bytes.load());
}

}  // namespace

void TallyAllocation(const Allocator& allocator, size_t bytes, bool refused) {
  constexpr size_t kLargeBytes = size_t{64} << 10;
  constexpr uint64_t kBatch = 256;
  if (bytes <= kLargeBytes) ++small_requests;
  if (refused || bytes > kLargeBytes || small_requests < kBatch || small_requests % kBatch == 0) {
    TallyStats(allocator.Stats());
  }
}

void TallyStats(const AllocatorStats& stats) {
  if (!is_job_worker) return;
  JobTally& tally = *job_tally;
  const internal::Lock lock(contribution.mutex);
  AllocatorStats& last = contribution.stats;
  if (stats.allocations < last.allocations || stats.failures < last.failures) return;  // Overtaken.
  if (stats.allocations == last.allocations && stats.failures == last.failures) return;
  if (!std::exchange(contribution.counted, true)) ++tally.workers;
  tally.allocations += stats.allocations - last.allocations;
  tally.failures += stats.failures - last.failures;
  internal::RaiseTo(tally.peak_live_bytes, stats.peak_live_bytes);
  internal::RaiseTo(tally.peak_held_bytes, stats.peak_held_bytes);
  last = stats;
}

void TallyFault() {
  if (is_job_worker) ++job_tally.load()->faults;
}

void AddJobFunctions(PyObject* module) {
  static PyMethodDef job_functions[] = {Entry<MakeTallyFile>("make_tally_file"),
                                        Entry<JoinJob>("join_job"),
                                        Entry<SetJobWorker>("set_job_worker"),
                                        Entry<TallyHost>("tally_host"),
                                        Entry<TakeRank>("take_rank"),
                                        Entry<ReadTally>("read_tally"),
                                        {}};
  if (PyModule_AddFunctions(module, job_functions) != 0) throw Raised();
}

}  // namespace aliquot::python
