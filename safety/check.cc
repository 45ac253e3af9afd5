#include "aliquot/safety/check.h"

#include <algorithm>
#include <ostream>

#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"
#include "runtime/model/model_state.h"
#include "safety/checkers.h"

namespace aliquot {

std::string_view NameOf(Hazard hazard) {
  constexpr std::string_view kNames[] = {
      "overwrites-own-input", "overwrites-alias", "recycled-while-live", "outside-slot",
      "wrong-owner",          "slot-not-written", "wrong-place",         "too-small",
      "stale-shapes",         "empty-part",       "unordered",           "result-differs",
      "tensorflow-wiring",    "reads-past-input", "wrong-pass"};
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

absl::StatusOr<CheckReport> CheckProgram(const Program& program, const Context& context,
                                         std::span<const Tensor* const> feeds) {
  const ThreadCount threads(context.options->threads);
  return Catching([&]() -> absl::StatusOr<CheckReport> {
    CheckReport report = VerifyProgram(program, feeds, context);
    if (report.findings.empty()) {
      ALIQUOT_RETURN_IF_ERROR(CompareRuns(program, context, feeds, report));
    }
    if (report.findings.empty() && program.source != nullptr) {
      ALIQUOT_RETURN_IF_ERROR(ComparePlanPasses(program, context, feeds, report));
    }
    return report;
  });
}

void AddUp(CheckReport part, CheckReport& all) {
  all.findings = std::move(part.findings);
  all.nodes += part.nodes;
  all.reads_proved += part.reads_proved;
  all.unplanned_nodes += part.unplanned_nodes;
  all.tensors_compared += part.tensors_compared;
  all.passes_compared = std::max(all.passes_compared, part.passes_compared);
  all.rounding_is_amplified |= part.rounding_is_amplified;
}

absl::Status CheckStages(CheckReport& all,
                         absl::FunctionRef<absl::Status(const StageVisitor&)> run) {
  const auto check = [&](const Program& program, std::span<const Tensor* const> feeds,
                         const Context& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(CheckReport stage, CheckProgram(program, context, feeds));
    AddUp(std::move(stage), all);
    return all.findings.empty() ? absl::OkStatus() : absl::CancelledError();
  };
  const absl::Status status = run(check);
  return all.findings.empty() ? status : absl::OkStatus();
}

}  // namespace internal

absl::StatusOr<CheckReport> CheckSharing(const Model& model, const Feeds& feeds) {
  CheckReport all;
  ALIQUOT_RETURN_IF_ERROR(internal::CheckStages(all, [&](const internal::StageVisitor& visit) {
    return internal::ModelState::Of(model).Run(feeds, {}, &visit).status();
  }));
  return all;
}

absl::StatusOr<CheckReport> CheckSharing(const Model& model, const Feeds& feeds, Graph written) {
  ALIQUOT_ASSIGN_OR_RETURN(CheckReport report, CheckSharing(model, feeds));
  ALIQUOT_RETURN_IF_ERROR(internal::CompareLoadPasses(std::move(written), model, feeds, report));
  return report;
}

}  // namespace aliquot
