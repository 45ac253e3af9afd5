// `aliquot plan`: plans the buffers of a CSV file, or checks the plan in it.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>

#include <CLI/CLI.hpp>
#include <absl/strings/str_format.h>

#include "aliquot/allocator/plan/planner.h"
#include "aliquot/allocator/status.h"
#include "allocator/plan/buffers.h"
#include "tools/command.h"
#include "tools/plan/drawing.h"
#include "tools/plan/lifetimes.h"

namespace aliquot::tools {
namespace {

constexpr size_t kMaxFileBytes = size_t{256} << 20;
// Without a limit from the user: about ten seconds to fit a capacity, and half a second without.
constexpr int64_t kBudgetToFit = 8'000'000'000;
constexpr int64_t kBudgetToMinimise = 300'000'000;

struct Arguments {
  std::string file, output, svg;
  std::optional<int64_t> capacity, work_budget;
  std::optional<double> time_limit;
  int threads = 2;
  bool validate = false, json = false;
};

absl::StatusOr<Lifetimes> Read(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& in = path == "-" ? std::cin : file;
  std::string text, chunk(size_t{1} << 16, '\0');
  while (in.read(chunk.data(), std::ssize(chunk)).gcount() > 0) {
    text.append(chunk, 0, in.gcount());
    if (text.size() > kMaxFileBytes) return Invalid("it is over ", FormatBytes(kMaxFileBytes));
  }
  if (!in.eof()) return Invalid("cannot read it: ", std::strerror(errno));
  return ParseLifetimes(std::move(text));
}

absl::Status Write(const std::string& path, const std::string& text) {
  std::ofstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::ostream& out = path == "-" ? std::cout : file;
  if (out << text << std::flush) return absl::OkStatus();
  return Invalid(path, ": cannot write it: ", std::strerror(errno));
}

std::ostream& Report(const Arguments& arguments) {
  return arguments.output == "-" || arguments.svg == "-" ? std::cerr : std::cout;
}

absl::StatusOr<Answer> Validate(const Arguments& arguments, const Lifetimes& lifetimes) {
  std::vector<int64_t> offsets;
  for (size_t i = 0; i < lifetimes.buffers.size(); ++i) {
    if (!lifetimes.buffers[i].pinned_offset) {
      return Invalid(arguments.file, ": line ", lifetimes.lines[i],
                     ": there is no offset to check");
    }
    offsets.push_back(*lifetimes.buffers[i].pinned_offset);
  }
  if (!arguments.svg.empty()) {
    ALIQUOT_RETURN_IF_ERROR(
        Write(arguments.svg, DrawPlan(lifetimes.buffers, offsets, arguments.capacity)));
  }
  const absl::StatusOr<int64_t> height =
      ValidatePlan(lifetimes.buffers, offsets, arguments.capacity);
  if (!height.ok()) {
    Report(arguments) << "invalid: " << Printable(std::string(height.status().message())) << '\n';
    return Answer::kNo;
  }
  Report(arguments) << "valid: " << offsets.size() << " buffers, height " << *height << '\n';
  return Answer::kYes;
}

void Print(const Arguments& arguments, const Plan& plan) {
  // In the order of PlanOutcome.
  constexpr std::pair<const char*, const char*> kOutcomes[] = {
      {"optimal", "optimal: no plan is lower"},
      {"fits", "fits the capacity"},
      {"impossible", "impossible: no plan fits the capacity"},
      {"out_of_budget", "out of budget: a longer --time-limit may find a lower plan"},
  };
  const auto [key, words] = kOutcomes[static_cast<int>(plan.outcome)];
  if (arguments.json) {
    Report(arguments) << absl::StrFormat(
        "{\"outcome\": \"%s\", \"buffers\": %d, \"height\": %d, \"lower_bound\": %d}\n", key,
        plan.offsets.size(), plan.height, plan.lower_bound);
    return;
  }
  const auto height = static_cast<double>(plan.height);
  const auto bound = static_cast<double>(plan.lower_bound);
  Report(arguments) << absl::StrFormat(
      "%s\nbuffers      %d\nheight       %d (%s)%s\nlower bound  %d (%s)\n", words,
      plan.offsets.size(), plan.height, FormatBytes(height),
      plan.height > plan.lower_bound && bound > 0
          ? absl::StrFormat(", %.3f%% above the bound", 100 * (height / bound - 1))
          : "",
      plan.lower_bound, FormatBytes(bound));
}

absl::StatusOr<Answer> Solve(const Arguments& arguments, const Lifetimes& lifetimes) {
  PlanOptions options = {.work_budget = arguments.capacity ? kBudgetToFit : kBudgetToMinimise,
                         .capacity = arguments.capacity,
                         .threads = arguments.threads};
  if (arguments.time_limit) {
    options.time_limit = *arguments.time_limit;
    options.work_budget = kUnlimitedPlanBudget;
  }
  options.work_budget = arguments.work_budget.value_or(options.work_budget);
  const absl::StatusOr<Plan> plan = PlanArena(lifetimes.buffers, options);
  if (absl::IsFailedPrecondition(plan.status())) {
    // Pins or groups that contradict one another: the answer is no, as for a capacity.
    return absl::ResourceExhaustedError(
        Text(arguments.file, ": impossible: ", plan.status().message()));
  }
  ALIQUOT_RETURN_IF_ERROR(Annotate(plan.status(), arguments.file));
  Print(arguments, *plan);
  if (!arguments.svg.empty()) {
    ALIQUOT_RETURN_IF_ERROR(
        Write(arguments.svg, DrawPlan(lifetimes.buffers, plan->offsets, arguments.capacity)));
  }
  if (plan->height > arguments.capacity.value_or(plan->height)) return Answer::kNo;
  if (!arguments.output.empty()) {
    ALIQUOT_RETURN_IF_ERROR(Write(arguments.output, FormatLifetimes(lifetimes, plan->offsets)));
  }
  return Answer::kYes;
}

absl::StatusOr<Answer> Run(const Arguments& arguments) {
  std::error_code absent;
  if (std::filesystem::equivalent(arguments.svg, arguments.file, absent)) {
    return Invalid("--svg would overwrite ", arguments.file);
  }
  const absl::StatusOr<Lifetimes> lifetimes = Read(arguments.file);
  ALIQUOT_RETURN_IF_ERROR(Annotate(lifetimes.status(), arguments.file));
  for (const std::string& note : lifetimes->notes) {
    std::cerr << "aliquot: " << Printable(Text(arguments.file, ": ", note)) << '\n';
  }
  return arguments.validate ? Validate(arguments, *lifetimes) : Solve(arguments, *lifetimes);
}

Action DefinePlan(CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  app.add_option("file", arguments->file, "CSV with the columns id, lower, upper and size, or -")
      ->required();
  app.add_option("--capacity", arguments->capacity,
                 "Stop at a plan no higher than this, such as 1048576 or 1MiB; else minimise")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(int64_t{0}, internal::kMaxPlanBytes).description(""))
      ->type_name("BYTES");
  CLI::Option* validate = app.add_flag("--validate", arguments->validate,
                                       "Check the file's offsets instead of planning");
  app.add_option("--time-limit", arguments->time_limit, "Search for at most this long")
      ->type_name("SECONDS")
      ->excludes(validate);
  app.add_option("--work-budget", arguments->work_budget,
                 "Search for this much work, for a repeatable plan; a unit is about a nanosecond")
      ->excludes(validate);
  app.add_option("--threads", arguments->threads, "Threads that search")->capture_default_str();
  app.add_option("--output", arguments->output, "Write the rows with their offsets, if they fit")
      ->type_name("FILE.csv")
      ->excludes(validate);
  app.add_option("--svg", arguments->svg, "Draw the plan")->type_name("FILE.svg");
  app.add_flag("--json", arguments->json, "Print the result as JSON")->excludes(validate);
  return [arguments] { return Run(*arguments); };
}

[[maybe_unused]] const bool kPlanRegistered = RegisterCommand(
    {"plan", "Pack buffers with known lifetimes into the lowest arena, or check a plan", 40,
     DefinePlan});

}  // namespace
}  // namespace aliquot::tools
