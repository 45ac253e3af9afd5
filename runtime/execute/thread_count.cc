#include "runtime/execute/thread_count.h"

#include <omp.h>

#include <algorithm>

#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {
namespace {

// A child has none of its parent's threads, but GCC's OpenMP would wait for them for ever. So the
// thread that forks dismisses its team first, and each process starts another when it needs one.
const ForkSafeMutex kDismissesTeamAtFork({.before = [] {
  omp_pause_resource_all(omp_pause_soft);
}});

// oneDNN never nests one parallel region in another.
int LargestTeam() {
  const bool is_serial = omp_in_parallel() != 0 || omp_get_max_active_levels() == 0;
  return is_serial ? 1 : omp_get_thread_limit();
}

}  // namespace

int TeamSize() { return std::min(omp_get_max_threads(), LargestTeam()); }

ThreadCount::ThreadCount(int threads)
    : threads_before_(omp_get_max_threads()), dynamic_before_(omp_get_dynamic()) {
  omp_set_dynamic(0);
  omp_set_num_threads(std::min(threads, LargestTeam()));
}

ThreadCount::~ThreadCount() {
  omp_set_num_threads(threads_before_);
  omp_set_dynamic(dynamic_before_);
}

}  // namespace aliquot::internal
