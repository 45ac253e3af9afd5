// What the workers of a job did, in memory that they share with its first process. They add to it
// as they go, since a pool ends its workers with a signal. `_job.py` finds and starts them.
#pragma once

#include <atomic>

#include "aliquot/allocator/allocator.h"
#include "bindings/python/interop.h"

namespace aliquot::python {

// Whether this process adds to a tally. A forked child of any process of the job does.
extern std::atomic<bool> is_job_worker;

// For workers, on any thread, after each request. Small blocks are counted in batches.
void TallyAllocation(const Allocator& allocator, size_t bytes, bool refused);

// On any thread, and they do nothing unless this is a worker. The first brings the tally up to
// date.
void TallyStats(const AllocatorStats& stats);
void TallyFault();

// Adds `join_job` and its kin to `_core`.
void AddJobFunctions(PyObject* module);

}  // namespace aliquot::python
