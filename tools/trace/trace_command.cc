// The options of `aliquot trace`.
#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>

#include <CLI/CLI.hpp>
#include <absl/strings/numbers.h>

#include "aliquot/allocator/status.h"
#include "tools/command.h"
#include "tools/trace/export.h"
#include "tools/trace/input.h"
#include "tools/trace/summary.h"

namespace aliquot::tools::trace {
namespace {

using Writer = absl::Status (*)(Replay&, std::ostream&);

const std::map<std::string, Writer> kFormats = {{"perfetto", WritePerfetto},
                                                {"snapshot", WriteSnapshot},
                                                {"pprof", WritePprof},
                                                {"lifetimes", WriteLifetimes}};

struct Options {
  std::vector<std::string> traces;
  std::string trace;
  std::string second_trace;
  std::string device;
  std::string steps;
  std::string time;
  std::string group_by;
  std::string format;
  std::string output;
  SummaryOptions summary;
};

// "A:B" as its two sides, either of which may be empty. "A" alone is both.
std::pair<std::string, std::string> Sides(const std::string& text) {
  const size_t colon = text.find(':');
  if (colon == std::string::npos) return {text, text};
  return {text.substr(0, colon), text.substr(colon + 1)};
}

absl::StatusOr<Range> ParseRange(const Options& options) {
  Range range;
  const auto parse_step = [](const std::string& text, std::optional<int64_t>& step) {
    return text.empty() || (absl::SimpleAtoi(text, &step.emplace()) && *step >= 0);
  };
  const auto [first, last] = Sides(options.steps);
  if (!parse_step(first, range.first_step) || !parse_step(last, range.last_step) ||
      (range.last_step && range.first_step > range.last_step)) {
    return Invalid("--steps ", options.steps, ": expected N or FIRST:LAST, such as 2:5, 2: or :5");
  }
  const auto parse_time = [](const std::string& text, uint64_t& nanoseconds) {
    if (text.empty()) return true;
    double seconds = 0;
    if (!absl::SimpleAtod(text, &seconds) || !(seconds >= 0)) return false;
    nanoseconds = static_cast<uint64_t>(std::min(seconds * 1e9, 1e19));
    return true;
  };
  const auto [from, to] = Sides(options.time);
  if (!parse_time(from, range.from_time) || !parse_time(to, range.to_time) ||
      range.from_time >= range.to_time) {
    return Invalid("--time ", options.time, ": expected FROM:TO in seconds, such as 0.5:2 or 0.5:");
  }
  return range;
}

bool IsSameFile(const std::string& one, const std::string& other) {
  struct stat a{};
  struct stat b{};
  return stat(one.c_str(), &a) == 0 && stat(other.c_str(), &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

absl::Status WriteFile(const std::string& path, const Readers& readers,
                       absl::FunctionRef<absl::Status(std::ostream&)> write) {
  for (const auto& reader : readers) {
    if (IsSameFile(path, reader->origin().path)) {
      return Invalid(path, ": the output would overwrite the trace");
    }
  }
  std::ofstream out(path, std::ios::binary);
  if (!out) return Invalid(path, ": cannot write: ", std::strerror(errno));
  absl::Status status = write(out);
  out.close();
  if (status.ok() && !out) status = Invalid(path, ": cannot write: ", std::strerror(errno));
  if (struct stat about{}; !status.ok() && lstat(path.c_str(), &about) == 0) {
    if (S_ISREG(about.st_mode)) std::remove(path.c_str());  // Half a file would mislead.
  }
  for (const auto& reader : readers) {
    if (!status.ok() || !reader->cut_off()) continue;
    std::cerr << "aliquot: " << Printable(reader->origin().path)
              << " is truncated: it was cut off, and is read up to its last whole record\n";
  }
  return status;
}

std::string DevicesOf(const Readers& readers) {
  std::string devices;
  for (const auto& reader : readers)
    devices += (devices.empty() ? "" : ", ") + reader->origin().device;
  return devices.empty() ? "none" : devices;
}

// The devices of a file, or the one that was asked for.
absl::StatusOr<Readers> OpenDevices(const std::string& path, const std::string& device) {
  ALIQUOT_ASSIGN_OR_RETURN(Readers readers, OpenRecording(path));
  const std::string all = DevicesOf(readers);
  std::erase_if(readers, [&](const auto& reader) {
    const std::string& name = reader->origin().device;
    return !device.empty() && name != device && !name.ends_with(':' + device);
  });
  if (readers.empty()) return Invalid(path, ": there is no device ", device, "; it has ", all);
  return readers;
}

// Of several devices, the first GPU.
absl::StatusOr<Readers> OpenOneDevice(const std::string& path, const std::string& device) {
  ALIQUOT_ASSIGN_OR_RETURN(Readers readers, OpenDevices(path, device));
  if (readers.size() == 1) return readers;
  const std::string all = DevicesOf(readers);
  if (readers[0]->origin().device == "cpu") readers.erase(readers.begin());
  readers.resize(1);
  std::cerr << "aliquot: " << Printable(path) << " has " << all << ". This is "
            << DevicesOf(readers) << "; choose another with --device\n";
  return readers;
}

absl::StatusOr<Readers> OpenJob(const Options& options) {
  Readers all;
  for (const std::string& argument : options.traces) {
    std::vector<std::string> paths = {argument};
    if (std::error_code error; std::filesystem::is_directory(argument, error)) {
      ALIQUOT_ASSIGN_OR_RETURN(paths, TracesInFolder(argument));
    }
    for (const std::string& path : paths) {
      ALIQUOT_ASSIGN_OR_RETURN(Readers readers, OpenDevices(path, options.device));
      std::ranges::move(readers, std::back_inserter(all));
    }
  }
  return all;
}

absl::Status Run(const std::string& verb, Options& options) {
  if (!options.group_by.empty()) options.summary.group_by = Groupings().at(options.group_by);
  ALIQUOT_ASSIGN_OR_RETURN(Range range, ParseRange(options));
  const bool takes_job = verb == "summary" || verb == "report";
  ALIQUOT_ASSIGN_OR_RETURN(
      const Readers readers,
      takes_job ? OpenJob(options) : OpenOneDevice(options.trace, options.device));
  std::vector<Replay> replays;
  replays.reserve(readers.size());
  for (const auto& reader : readers) {
    range.may_be_empty = !replays.empty();  // A worker may have no steps.
    replays.emplace_back(*reader, range);
  }
  if (verb == "summary") return Summarize(replays, options.summary, std::cout);
  if (verb != "diff") {
    return WriteFile(options.output, readers, [&](std::ostream& out) {
      return takes_job ? WriteReport(replays, out) : kFormats.at(options.format)(replays[0], out);
    });
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Readers second,
                           OpenOneDevice(options.second_trace, options.device));
  Replay after(*second[0], range);
  return Diff(replays[0], after, options.summary, std::cout);
}

template <typename Value>
CLI::Validator KeyOf(const std::map<std::string, Value>& choices) {
  std::vector<std::string> keys;
  keys.reserve(choices.size());
  for (const auto& [key, value] : choices) keys.push_back(key);
  return CLI::IsMember(keys);
}

Action DefineTrace(CLI::App& app) {
  const auto options = std::make_shared<Options>();
  const auto add_verb = [&](const char* name, const char* summary, bool takes_job = false) {
    CLI::App* verb = app.add_subcommand(name, summary);
    if (takes_job) {
      verb->add_option("TRACE", options->traces,
                       "Files written by --trace, or their folder; or PyTorch's memory snapshot "
                       "or profiler JSON")
          ->required();
    } else {
      verb->add_option("TRACE", options->trace,
                       "A file written by --trace, or PyTorch's memory snapshot or profiler JSON")
          ->required();
    }
    verb->add_option("--device", options->device,
                     "Only this device of PyTorch's: cuda:1, 1 or cpu");
    verb->add_option("--steps", options->steps, "Only these steps, inclusive: 3, 2:5, 2: or :5")
        ->type_name("FIRST:LAST");
    verb->add_option("--time", options->time, "Only these seconds of the recording: 0.5:2")
        ->type_name("FROM:TO");
    return verb;
  };
  CLI::App* summary = add_verb("summary", "What holds the peak, what grows, and what to do", true);
  CLI::App* diff = add_verb("diff", "What changed between two runs");
  CLI::App* convert = add_verb("export", "Convert for Perfetto, PyTorch, pprof or a planner");
  CLI::App* report = add_verb("report", "Write one HTML page to explore offline", true);
  diff->add_option("AFTER", options->second_trace, "The trace to compare it with")->required();
  for (CLI::App* verb : {summary, diff}) {
    verb->add_option("--by", options->group_by,
                     "What to group by (default: a model's nodes, or lines)")
        ->check(KeyOf(Groupings()));
    verb->add_option("--top", options->summary.top, "Rows in each table (default: 10)")
        ->check(CLI::Range(1, 1'000'000));
    verb->add_flag("--json", options->summary.json, "Print one JSON object");
  }
  convert->add_option("--format", options->format)->required()->check(KeyOf(kFormats));
  for (CLI::App* verb : {convert, report}) {
    verb->add_option("-o,--output", options->output, "The file to write")->required();
  }
  app.require_subcommand(1);
  return [options, &app]() -> absl::StatusOr<Answer> {
    ALIQUOT_RETURN_IF_ERROR(Run(app.get_subcommands().front()->get_name(), *options));
    return Answer::kYes;
  };
}

const bool kTraceRegistered = RegisterCommand(
    {"trace", "Summarise, compare, export or draw a recorded trace", /*order=*/50, DefineTrace});

}  // namespace
}  // namespace aliquot::tools::trace
