#include "aliquot/safety/check.h"

#include <ostream>

#include "runtime/execute/body.h"
#include "runtime/execute/model_state.h"
#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"
#include "safety/checkers.h"

namespace aliquot {

std::string_view NameOf(Hazard hazard) {
  constexpr std::string_view kNames[] = {
      "overwrites-own-input", "overwrites-alias", "recycled-while-live", "outside-slot",
      "wrong-owner",          "slot-not-written", "wrong-place",         "too-small",
      "stale-shapes",         "empty-part",       "unordered",           "result-differs",
      "tensorflow-wiring",    "reads-past-input"};
  return kNames[static_cast<size_t>(hazard)];
}

std::ostream& operator<<(std::ostream& out, const Finding& finding) {
  out << NameOf(finding.hazard) << ": ";
  if (finding.node.empty()) {
    out << "the plan ";
  } else {
    out << "node '" << finding.node << "' (" << finding.op << ") ";
  }
  out << finding.cause;
  if (!finding.tensor.empty()) out << "\n  makes:   '" << finding.tensor << "'";
  if (!finding.victim.empty()) out << "\n  damages: '" << finding.victim << "'";
  if (finding.begin < finding.end)
    out << ", bytes [" << finding.begin << ", " << finding.end << ")";
  if (!finding.reader.empty()) out << "\n  read by: " << finding.reader;
  return out;
}

namespace internal {

absl::StatusOr<CheckReport> CheckProgram(const Program& program, const ModelOptions& options,
                                         std::span<const Tensor* const> feeds) {
  const ThreadCount threads(options.threads);
  const BodyOptions bodies(options);
  return Catching([&]() -> absl::StatusOr<CheckReport> {
    CheckReport report = VerifyProgram(program, feeds, options.threads);
    if (report.findings.empty()) {
      ALIQUOT_RETURN_IF_ERROR(CompareRuns(program, options, feeds, report));
    }
    return report;
  });
}

}  // namespace internal

absl::StatusOr<CheckReport> CheckSharing(const Model& model, const Feeds& feeds) {
  internal::ModelState& state = internal::ModelState::Of(model);
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, state.MatchFeeds(feeds));
  ALIQUOT_ASSIGN_OR_RETURN(const auto program, state.ProgramFor(feeds));
  return internal::CheckProgram(*program, state.options, matched);
}

}  // namespace aliquot
