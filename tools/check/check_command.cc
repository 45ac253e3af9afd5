// `aliquot check`.
#include <iostream>

#include <nlohmann/json.hpp>

#include "aliquot/allocator/status.h"
#include "aliquot/safety/check.h"
#include "runtime/formats/model_file.h"
#include "safety/checkers.h"
#include "tools/model_options.h"
#include "tools/state_steps.h"

namespace aliquot::tools {
namespace {

void PrintJson(const Session& session, const CheckReport& report) {
  using Json = nlohmann::ordered_json;
  Json findings = Json::array();
  for (const Finding& finding : report.findings) {
    findings.push_back({{"hazard", NameOf(finding.hazard)},
                        {"node", finding.node},
                        {"op", finding.op},
                        {"tensor", finding.tensor},
                        {"victim", finding.victim},
                        {"begin", finding.begin},
                        {"end", finding.end},
                        {"reader", finding.reader},
                        {"cause", finding.cause},
                        {"pass", finding.pass}});
  }
  const Json json = {{"findings", std::move(findings)},
                     {"nodes", report.nodes},
                     {"reads_proved", report.reads_proved},
                     {"unplanned_nodes", report.unplanned_nodes},
                     {"tensors_compared", report.tensors_compared},
                     {"passes_compared", report.passes_compared},
                     {"rounding_is_amplified", report.rounding_is_amplified},
                     {"random_inputs", session.random_inputs}};
  std::cout << json.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

void PrintText(const Session& session, const CheckReport& report) {
  const size_t count = report.findings.size();
  for (const Finding& finding : report.findings) std::cout << Printable(Text(finding)) << "\n\n";
  std::cout << Printable(session.flags.path) << ": "
            << (count == 0   ? "no hazards"
                : count == 1 ? "1 hazard"
                             : Text(count == kMaxFindings ? "the first " : "", count, " hazards"))
            << "\n  proved    " << report.reads_proved << " reads in the plan of " << report.nodes
            << " nodes\n";
  if (report.unplanned_nodes > 0) {
    std::cout << "  unplanned " << report.unplanned_nodes
              << " nodes whose shapes depend on values, which only the runs check\n";
  }
  std::cout << "  compared  " << report.tensors_compared << " tensors, with sharing on and off\n";
  if (report.passes_compared > 0) {
    std::cout << "  compared  the graph as written with what " << report.passes_compared
              << " passes make of it\n";
  } else {
    std::cout << "  compared  no pass, so only the sharing of memory was checked\n";
  }
  if (report.rounding_is_amplified) {
    std::cout
        << "  rounding  is amplified: each node agrees with that graph, but the results do not\n";
  }
  for (const std::string& name : session.random_inputs) {
    std::cout << "  input     " << Printable(name) << " was seeded random\n";
  }
}

absl::StatusOr<CheckReport> CheckWithState(Session& session, const Graph& written) {
  ALIQUOT_ASSIGN_OR_RETURN(CheckReport report, CheckStateSteps(session));
  ALIQUOT_RETURN_IF_ERROR(AdvanceFeeds(*session.state, session));
  Feeds feeds = session.feeds;
  for (const Model::Input& input : session.model.inputs()) {
    absl::StatusOr<Tensor> held = session.state->Get(input.name);
    if (held.ok()) feeds.emplace(input.name, *std::move(held));
  }
  ALIQUOT_RETURN_IF_ERROR(internal::CompareLoadPasses(written, session.model, feeds, report));
  return report;
}

absl::StatusOr<Answer> Check(Session& session) {
  const ModelFlags& flags = session.flags;
  ALIQUOT_ASSIGN_OR_RETURN(Graph written, LoadGraph(flags, session.rank));
  absl::StatusOr<CheckReport> report = session.state
                                           ? CheckWithState(session, written)
                                           : CheckSharing(session.model, session.feeds, written);
  ALIQUOT_RETURN_IF_ERROR(session.Explain(report.status()));
  std::vector<Finding>& findings = report->findings;
  // What these ask for comes from ordinary steps, which only a sound model may take.
  if (findings.empty() && (!flags.output_dir.empty() || !flags.trace.empty())) {
    ALIQUOT_RETURN_IF_ERROR(session.RunSteps().status());
  }
  if (internal::IsGraphDef(flags.path)) {
    ALIQUOT_ASSIGN_OR_RETURN(const std::vector<Finding> wiring,
                             CheckTensorFlowWiring(std::move(written)));
    findings.insert(findings.end(), wiring.begin(), wiring.end());
    findings.resize(std::min(findings.size(), kMaxFindings));
  }
  if (session.rank == 0) (flags.json ? PrintJson : PrintText)(session, *report);
  return findings.empty() ? Answer::kYes : Answer::kNo;
}

Action DefineCheck(CLI::App& command) {
  const auto flags = std::make_shared<ModelFlags>();
  AddModelFlags(command, *flags);
  return [flags] { return WithSession(*flags, Check); };
}

const bool kCheck = RegisterCommand(
    {"check", "Prove and test that a model's passes and its sharing of memory are safe", 2,
     DefineCheck});

}  // namespace
}  // namespace aliquot::tools
