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
  CheckReport all;
  const auto check_stage = [&](const internal::Program& program,
                               std::span<const Tensor* const> operands) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(CheckReport stage,
                             internal::CheckProgram(program, state.options, operands));
    all.nodes += stage.nodes;
    all.reads_proved += stage.reads_proved;
    all.unplanned_nodes += stage.unplanned_nodes;
    all.tensors_compared += stage.tensors_compared;
    all.findings = std::move(stage.findings);
    return all.findings.empty() ? absl::OkStatus() : absl::CancelledError();
  };
  const absl::Status status = state.VisitPrograms(feeds, check_stage);
  if (all.findings.empty() && !status.ok()) return status;
  return all;
}

}  // namespace aliquot
