// `aliquot run` and `aliquot explain`.
#include <algorithm>
#include <iostream>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "aliquot/allocator/status.h"
#include "runtime/model/step_report.h"
#include "tools/explanation.h"
#include "tools/model_options.h"
#include "tools/state_steps.h"

namespace aliquot::tools {
namespace {

using Json = nlohmann::ordered_json;

void Print(const Json& json) {
  std::cout << json.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

Json ReportJson(const Session& session, const StepStats& stats) {
  Json outputs = Json::array();
  for (size_t i = 0; i < session.outputs.size(); ++i) {
    const Tensor& output = session.outputs[i];
    outputs.push_back({{"name", session.output_names()[i]},
                       {"dtype", NameOf(output.dtype())},
                       {"shape", Ints(output.shape().begin(), output.shape().end())}});
  }
  Json report;
  for (const internal::StepFigure& figure : internal::FiguresOf(stats)) {
    std::visit([&](auto value) { report[figure.name] = value; }, figure.value);
  }
  report["plan_ms"] = session.plan_ms;
  report["load_ms"] = session.load_ms;
  report["step_ms"] = session.step_ms;
  report["random_inputs"] = session.random_inputs;
  report["outputs"] = std::move(outputs);
  return report;
}

void PrintReport(const Session& session, const StepStats& stats) {
  const auto line = [](const char* label, const std::string& value, const std::string& note) {
    std::cout << absl::StrFormat("  %-12s %12s  %s\n", label, value, note);
  };
  const auto size = [](size_t bytes) { return FormatBytes(static_cast<double>(bytes)); };
  const auto time = [](double ms) { return absl::StrFormat("%.3f ms", ms); };
  std::cout << Printable(session.flags.path) << '\n';
  for (const auto& [name, feed] : session.feeds) {
    const bool random = std::ranges::count(session.random_inputs, name) > 0;
    std::cout << "  input   " << Printable(name) << "  " << feed.dtype() << feed.shape()
              << (random ? "  (seeded random)\n" : "\n");
  }
  for (size_t i = 0; i < session.outputs.size(); ++i) {
    std::cout << "  output  " << Printable(session.output_names()[i]) << "  "
              << session.outputs[i].dtype() << session.outputs[i].shape() << '\n';
  }
  std::cout << '\n';
  line("process", size(stats.resident_bytes),
       "resident at its peak, with code, inputs and outputs");
  line("weights", size(stats.weight_bytes), "in the process's own memory");
  if (stats.mapped_bytes > 0) {
    line("mapped", size(stats.mapped_bytes), "weights, which are shared and resident once read");
  }
  if (stats.narrowed_bytes > 0) {
    line("narrowed", size(stats.narrowed_bytes),
         "saved on float32 weights that are exact in 16 bits");
  }
  if (stats.state_bytes > 0) line("state", size(stats.state_bytes), "as far as it is written");
  line("caches", size(stats.cache_bytes), "of plans");
  line("arena", size(stats.arena_bytes), "planned, for activations and scratch");
  line("unplanned", size(stats.unplanned_bytes), "at most, from anywhere else");
  line("live", size(stats.live_bytes), "at most: the lower bound for this schedule");
  line("copied", size(stats.copied_bytes), "for Concat, Split and Slice");
  line("forwarded", Text(stats.forwarded), "outputs written over an input");
  if (stats.collectives > 0) {
    line("collectives", Text(stats.collectives),
         Text("all-reduces, over ", session.ranks, " ranks"));
  }
  line("load", time(session.load_ms), "to read, fold and pack");
  line("first step", time(session.step_ms[0]),
       Text("of which ", time(session.plan_ms[0]), " to plan"));
  std::vector<double> later(session.step_ms.begin() + 1, session.step_ms.end());
  if (later.empty()) return;
  std::ranges::sort(later);
  line("later steps", time(later[later.size() / 2]),
       Text("the median of ", later.size(), "; the fastest took ", time(later[0])));
}

absl::StatusOr<Answer> Run(Session& session) {
  ALIQUOT_ASSIGN_OR_RETURN(const StepStats stats, session.RunSteps());
  if (session.rank != 0) return Answer::kYes;
  session.flags.json ? Print(ReportJson(session, stats)) : PrintReport(session, stats);
  return Answer::kYes;
}

Json ExplanationJson(const Explanation& explanation, Json report) {
  Json& tensors = report["tensors"] = Json::array();
  for (const Explanation::Entry& entry : explanation.entries()) {
    Json& tensor = tensors.emplace_back(Json{{"name", entry.tensor},
                                             {"node", entry.node},
                                             {"op", entry.op},
                                             {"type", entry.type},
                                             {"bytes", entry.bytes},
                                             {"place", entry.place},
                                             {"made", entry.made},
                                             {"live_bytes", entry.live_bytes},
                                             {"notes", entry.notes}});
    if (entry.arena_offset) tensor["arena_offset"] = *entry.arena_offset;
  }
  return report;
}

absl::StatusOr<Answer> Explain(Session& session) {
  Explanation explanation;
  ALIQUOT_ASSIGN_OR_RETURN(const StepStats stats, session.RunSteps(&explanation));
  std::vector<std::string> cuts, state;
  ALIQUOT_RETURN_IF_ERROR(VisitNextPrograms(session, [&](const internal::Program& program) {
    std::ranges::move(DescribeCuts(program), std::back_inserter(cuts));
    state = DescribeState(session, program);
  }));
  if (session.rank != 0) return Answer::kYes;
  if (session.flags.json) {
    Json report = ReportJson(session, stats);
    report["cuts"] = cuts;
    if (session.state) report["state"] = state;
    Print(ExplanationJson(explanation, std::move(report)));
    return Answer::kYes;
  }
  explanation.Print(std::cout);
  if (!cuts.empty()) std::cout << "Cuts\n  " << Printable(absl::StrJoin(cuts, "\n  ")) << "\n\n";
  if (session.state) std::cout << "State\n";
  for (const std::string& line : state) std::cout << "  " << Printable(line) << '\n';
  if (session.state) std::cout << '\n';
  PrintReport(session, stats);
  return Answer::kYes;
}

template <absl::StatusOr<Answer> (*kUse)(Session&)>
Action Define(CLI::App& command) {
  const auto flags = std::make_shared<ModelFlags>();
  AddModelFlags(command, *flags);
  return [flags] { return WithSession(*flags, kUse); };
}

const bool kRun =
    RegisterCommand({"run", "Run a model, and report its memory, copies and time", 0, Define<Run>});
const bool kExplain = RegisterCommand(
    {"explain", "Show where each tensor lives, and why each copy and refusal happened", 1,
     Define<Explain>});

}  // namespace
}  // namespace aliquot::tools
