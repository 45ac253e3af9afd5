// The transport of a build without MPI.
#include "aliquot/allocator/status.h"
#include "ops/collective/peers.h"

namespace aliquot::internal {

absl::StatusOr<std::unique_ptr<Peers>> JoinPeers(const JobOptions& /*options*/) {
  if (IsLaunched()) return Unsupported("started by an MPI launcher, but built without MPI");
  return std::unique_ptr<Peers>();
}

}  // namespace aliquot::internal
